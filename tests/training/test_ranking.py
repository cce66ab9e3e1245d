import csv
from functools import partial

import lightning.pytorch
import monai
import pytest
import pytorch_lightning
import torch
from PIL import Image
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, WeightedRandomSampler, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import deepsup.lightning
from deepsup import DeepSupervisionLoss, DeepSupervisionModule, PerSampleBackward, SampleRanking, SupervisionError, Term
from deepsup.losses import BalancedBCE, DiceCE, Distill
from tests.ranks import on_ranks
from tests.toys import trainer

COUNT = 11
IMAGES = torch.randn(COUNT, 2, 4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.randint(3, (COUNT, 4, 4), generator=torch.Generator().manual_seed(1))
DATA = TensorDataset(IMAGES, LABELS)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.fine, self.coarse, self.dropout = nn.Conv2d(2, 3, 1), nn.Conv2d(2, 3, 2, 2), nn.Dropout(dropout)

    def forward(self, images):
        return {"main": self.fine(self.dropout(images)), "side": self.coarse(images)}


class Noisy(TensorDataset):
    def __getitem__(self, index):
        image, labels = super().__getitem__(index)
        return image + torch.randn_like(image), labels


def module_of(loss=None, lr=0.0, base=DeepSupervisionModule, dropout=0.0, **options):
    torch.manual_seed(0)
    criterion = DeepSupervisionLoss(loss or nn.CrossEntropyLoss(), **options)
    return base(criterion, Net(dropout), optimizer=partial(torch.optim.SGD, lr=lr))


def ranked(module, loader, *others, ckpt_path=None, **options):
    ranking = SampleRanking()
    trainer(callbacks=[ranking, *others], logger=False, **options).fit(module, loader, ckpt_path=ckpt_path)
    return ranking


def scores_of(ranking):
    return torch.tensor([sample.score for sample in sorted(ranking.worst(COUNT))])


def one_by_one(module, loss=F.cross_entropy, data=DATA):
    with torch.no_grad():
        return torch.stack([loss(module(image[None])["main"], labels[None]) for image, labels in data])


def table():
    with open("samples.csv", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def random_loss(head, labels):
    return F.cross_entropy(head, labels) + 0 * torch.rand(())


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]), ignore_index=1), {}),
        (nn.CrossEntropyLoss(reduction="sum"), {}),
        (partial(F.cross_entropy, label_smoothing=0.2), {"rescale": "output"}),
        (DiceCE(ignore_index=2, include_background=False), {}),
        (DiceCE(batch_dice=True), {}),
        (DiceCE(), {"per_sample": True}),
        (random_loss, {}),
    ],
)
def test_a_score_is_the_samples_own_loss(loss, options):
    module = module_of(loss, **options)
    ranking = ranked(module, DataLoader(DATA, 4, shuffle=True), max_epochs=2)
    assert_close(scores_of(ranking), expected := one_by_one(module, loss))
    assert [sample.index for sample in ranking.worst(3)] == expected.argsort(descending=True)[:3].tolist()
    sides = [float(row["loss/side"]) for row in sorted(table(), key=lambda row: int(row["index"]))]
    with torch.no_grad():
        alone = [module.criterion.breakdown(module(x[None]), y[None]).losses["side"].item() for x, y in DATA]
    assert sides == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("loss", [nn.MSELoss(), BalancedBCE()])
def test_losses_on_maps_of_the_heads_shape(loss):
    data, module = TensorDataset(IMAGES, F.one_hot(LABELS).movedim(-1, 1).float()), module_of(loss)
    assert_close(scores_of(ranked(module, DataLoader(data, 4, shuffle=True))), one_by_one(module, loss, data))


def stacked(samples):
    return [torch.stack(column) for column in zip(*samples, strict=True)]


LOADERS = {
    "workers": lambda data: DataLoader(data, 3, shuffle=True, num_workers=2),
    "persistent": lambda data: DataLoader(data, 3, shuffle=True, num_workers=1, persistent_workers=True),
    "weighted": lambda data: DataLoader(data, 4, sampler=WeightedRandomSampler([1] * COUNT, 60), drop_last=True),
    "own collate": lambda data: DataLoader(data, 4, shuffle=True, collate_fn=stacked),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=[[7, 1], [0], [2, 3, 4, 5, 6, 8, 9, -1]]),
}


@pytest.mark.parametrize("name", LOADERS)
def test_it_knows_each_sample_and_changes_no_weight(name):
    module = module_of()
    assert_close(scores_of(ranked(module, LOADERS[name](DATA), max_epochs=2)), one_by_one(module))

    def weights(callbacks):
        module = module_of(random_loss, lr=0.1, dropout=0.5)
        fitter = trainer(callbacks=callbacks, max_epochs=2, limit_train_batches=2, logger=TensorBoardLogger("logs"))
        fitter.fit(module, LOADERS[name](Noisy(IMAGES, LABELS)), DataLoader(DATA, 4))
        return module.state_dict(), torch.get_rng_state()

    assert_close(weights([SampleRanking()]), weights([]), rtol=0, atol=0)


def test_later_epochs_count_more_and_a_resume_changes_nothing():
    losses = []

    class Noting(DeepSupervisionModule):
        def on_train_epoch_start(self):
            losses.append(one_by_one(self))

    loader, saver = DataLoader(DATA, COUNT, shuffle=True), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    whole = ranked(module_of(lr=1.0, base=Noting), loader, saver, max_epochs=3, enable_checkpointing=True)
    assert_close(scores_of(whole), (losses[0] + 16 * losses[1] + 81 * losses[2]) / 98)
    assert torch.load("saved/epoch=0.ckpt", weights_only=True)["callbacks"]["SampleRanking"]
    resumed = ranked(module_of(lr=1.0), loader, ckpt_path="saved/epoch=0.ckpt", max_epochs=3)
    assert resumed.worst(COUNT) == whole.worst(COUNT)


def on_this_rank():
    module = module_of(DiceCE())
    return scores_of(ranked(module, DataLoader(DATA, 2, shuffle=True), max_epochs=2)), one_by_one(module, DiceCE())


def test_every_rank_has_all_samples():
    for scores, expected in on_ranks(2, on_this_rank):
        assert_close(scores, expected)


def test_the_other_lightning_package():
    module, ranking = module_of(base=deepsup.lightning.DeepSupervisionModule), deepsup.lightning.SampleRanking()
    trainer(lightning.pytorch, callbacks=[ranking], logger=False).fit(module, DataLoader(DATA, 4, shuffle=True))
    assert_close(scores_of(ranking), one_by_one(module))


def test_the_table_has_gradient_norms_and_no_teacher():
    module = module_of([Term(nn.CrossEntropyLoss()), Term(Distill(), teacher="main")])
    ranked(module, DataLoader(DATA, 4, shuffle=True), PerSampleBackward(norms=True))
    assert list(table()[0]) == ["index", "name", "score", "loss/main", "loss/side", "grad_norm"]
    for row in table():
        image, labels = DATA[int(row["index"])]
        gradients = torch.autograd.grad(module.criterion(module(image[None]), labels[None]), list(module.parameters()))
        assert float(row["grad_norm"]) == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-4)


def test_names_stay_text_and_samples_never_drawn_come_last():
    names = ["=1+1", "007", "1e5", "3 May", "SEPT2", "-x", "TRUE", 'a,"b"\nc', "é.png", "case 12", "10.png"]
    ranking = SampleRanking(names.__getitem__)
    trainer(callbacks=[ranking], logger=False).fit(module_of(), DataLoader(DATA, 4, sampler=range(1, COUNT)))
    assert [sample.name for sample in sorted(ranking.worst(99))] == names[1:]
    assert {row["name"] for row in table()} == {*(f"'{name}" for name in names[:7]), *names[7:]}
    assert (table()[-1]["index"], table()[-1]["score"]) == ("0", "")


def test_a_wrong_label_in_an_image_folder_is_named_and_shown(tmp_path):
    for index in range(12):
        (folder := tmp_path / "data" / ("dark", "light")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), ("black", "white")[(index % 2) ^ (index == 5)]).save(folder / f"<{index}>.png")
    network = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    criterion, optimizer = DeepSupervisionLoss(nn.CrossEntropyLoss()), partial(torch.optim.SGD, lr=0.1)
    data, ranking = Subset(ImageFolder(tmp_path / "data", ToTensor()), range(11, 0, -1)), SampleRanking()
    fitter = trainer(callbacks=[ranking], logger=TensorBoardLogger(tmp_path), max_epochs=10)
    fitter.fit(DeepSupervisionModule(criterion, network, optimizer=optimizer), DataLoader(data, 4, shuffle=True))
    assert ranking.worst(1)[0].name == str(tmp_path / "data/light/<5>.png")
    events = EventAccumulator(fitter.log_dir).Reload()
    assert events.Tags()["images"] == [f"worst_samples/{place}" for place in range(8)]
    first = events.Tensors("worst_samples/text_summary")[0].tensor_proto.string_val[0].decode().splitlines()[0]
    assert ("&lt;5&gt;.png" in first, first.endswith("1, predicted 0")) == (True, True)


def test_monais_several_crops_of_a_case_count_for_that_case():
    items = [{"image": f"scan{index}.nii", "index": index} for index in range(COUNT)]
    data = monai.data.Dataset(
        items, lambda item: [{"image": IMAGES[item["index"]], "label": LABELS[item["index"]]}] * 2
    )
    ranking = ranked(module := module_of(), monai.data.DataLoader(data, batch_size=3, shuffle=True))
    assert_close(scores_of(ranking), one_by_one(module))
    assert ranking.worst(1)[0].name == f"scan{one_by_one(module).argmax()}.nii"


def test_a_collate_function_may_add_noise():
    def noisy(samples):
        images, labels = default_collate(samples)
        return images, {"label": labels, "noise": torch.randn(len(samples), 4)}

    module = module_of([Term(nn.CrossEntropyLoss(), target="label")])
    assert_close(scores_of(ranked(module, DataLoader(DATA, 4, collate_fn=noisy))), one_by_one(module))


def test_a_collate_function_may_draw_for_the_whole_batch():
    def flipped(samples):
        return (
            [each.flip(-1) for each in default_collate(samples)] if torch.rand(()) < 0.5 else default_collate(samples)
        )

    module = module_of()
    assert_close(scores_of(ranked(module, DataLoader(DATA, 2, collate_fn=flipped), max_epochs=2)), one_by_one(module))


@pytest.mark.parametrize(("size", "partners"), [(4, lambda x: x.flip(0)), (2, lambda x: x.roll(1, 0))])
def test_mixup_is_refused_where_a_reversed_batch_has_the_same_pairs(size, partners):
    def mixed(samples):
        share = torch.rand(())
        return [each.lerp(partners(each), share) for each in default_collate(samples)]

    with pytest.raises(SupervisionError, match="sorts, mixes or drops"):
        ranked(module_of(), DataLoader(DATA, size, collate_fn=mixed))


def test_mixup_of_the_images_alone_is_refused():
    def mixed(samples):
        images, labels = default_collate(samples)
        return images.lerp(images.flip(0), 0.3), labels

    with pytest.raises(SupervisionError, match="sorts, mixes or drops"):
        ranked(module_of(), DataLoader(DATA, 4, collate_fn=mixed))


def detection(samples):
    sums = [image.sum() for image, _ in samples]
    return tuple(each.expand(3, 2, 2) for each in sums), tuple({"boxes": torch.ones(2, 4)} for _ in sums)


def scaled(samples):
    images, labels = default_collate(samples)
    return images / images.max(), labels


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("collate", [detection, scaled])
def test_a_samples_own_axes_and_a_batchs_statistics_are_no_reordering(collate, size):
    module = module_of()
    module.on_before_batch_transfer = lambda *_: (IMAGES[:size], LABELS[:size])
    data = Subset(DATA, range(COUNT // size * size))
    assert len(scores_of(ranked(module, DataLoader(data, size, collate_fn=collate)))) == len(data)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


def mixed(samples):
    images, labels = default_collate(samples)
    return images + images.roll(1, 0), labels.roll(1, 0)


def sorted_with_its_order(samples):
    images, labels = default_collate(samples)
    order = images.flatten(1).sum(1).argsort()
    return {"image": images[order], "label": labels[order], "back": order.argsort()}


def mixed_later(samples):
    return stacked(samples) if len(samples) == 4 else mixed(samples)


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (DataLoader(Stream(), 4), "a stream"),
        ([(IMAGES, LABELS)], "the loader is a"),
        (DataLoader([(IMAGES, LABELS)], batch_size=None), "batch_size=None"),
        (DataLoader(DATA, 4, in_order=False), "in_order=False"),
        (monai.data.ThreadDataLoader(DATA, batch_size=4), "a way of its own"),
        (monai.data.DataLoader([[DATA[0]], [DATA[1]] * 3], batch_size=2), r"they give \[1, 3\] crops"),
        (DataLoader(DATA, 4, collate_fn=lambda each: stacked(sorted(each, key=lambda s: s[0].sum()))), "sorts, mixes"),
        (DataLoader(DATA, 4, collate_fn=mixed), "sorts, mixes"),
        (DataLoader(DATA, 4, collate_fn=mixed_later), "sorts, mixes"),
        (DataLoader(DATA, 4, collate_fn=sorted_with_its_order), "sorts, mixes"),
        (DataLoader(DATA, 4, collate_fn=lambda each: stacked(each[1:])), "drops"),
    ],
)
def test_what_it_cannot_identify_it_refuses(loader, cause):
    with pytest.raises(SupervisionError, match=cause):
        ranked(module_of(), loader)


@pytest.mark.parametrize(("calls", "cause"), [(1, "took 4 samples, and the heads have 8 rows"), (2, "several times")])
def test_a_step_that_regroups_its_samples_is_refused(calls, cause):
    class Regrouping(DeepSupervisionModule):
        def training_step(self, batch, _):
            images, labels = (torch.cat([each] * (3 - calls)) for each in batch)
            return sum(self.criterion(self(images), labels) for _ in range(calls))

    with pytest.raises(SupervisionError, match=cause):
        ranked(module_of(base=Regrouping), DataLoader(DATA, 4))


def test_an_index_must_keep_its_sample():
    class Redrawing(DeepSupervisionModule):
        def train_dataloader(self):
            return DataLoader(Subset(DATA, range(self.current_epoch, self.current_epoch + 4)), 4)

    with pytest.raises(SupervisionError, match="other samples under them"):
        ranked(module_of(base=Redrawing), None, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert len(table()) == 4  # of the epoch that had ended

    first, other = (DataLoader(Subset(DATA, part), 4) for part in (range(4), range(4, 8)))
    ranked(module_of(), first, ModelCheckpoint("saved", "one"), enable_checkpointing=True)
    with pytest.warns(UserWarning, match="starts afresh"):
        ranking = ranked(module := module_of(), other, ckpt_path="saved/one.ckpt", max_epochs=2)
    assert_close(scores_of(ranking), one_by_one(module)[4:8])


def test_a_sample_whose_loss_is_never_finite_comes_first():
    class Skipping(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.criterion = Net(), DeepSupervisionLoss(nn.CrossEntropyLoss())

        def training_step(self, batch, _):
            loss = self.criterion(self.net(batch[0]), batch[1])
            return loss if loss.isfinite() else 0 * self.net.fine.bias.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    data = TensorDataset(IMAGES.index_fill(0, torch.tensor(7), torch.nan), LABELS)
    assert ranked(Skipping(), DataLoader(data, 4)).worst(1) == [(7, "sample 7", torch.inf)]


def test_a_callback_still_reaches_the_loaders_parts():
    def grow(fitter, _):
        fitter.train_dataloader.batch_sampler.batch_size = COUNT

    fitter = trainer(callbacks=[SampleRanking(), LambdaCallback(on_train_epoch_end=grow)], logger=False, max_epochs=2)
    fitter.fit(module_of(), DataLoader(DATA, 4))
    assert fitter.global_step == 3 + 1


def test_a_batch_may_hold_counts_and_share_a_random_crop():
    def collate(samples):
        images, labels = stacked(samples)
        side = int(torch.randint(2, 5, ()))
        return images, labels, images[..., :side], torch.arange(len(samples)), side, None

    class FirstTwo(DeepSupervisionModule):
        def split_batch(self, batch):
            return batch[:2]

    module = module_of(base=FirstTwo)
    assert_close(scores_of(ranked(module, DataLoader(DATA, 4, collate_fn=collate))), one_by_one(module))
