"""A run that is stopped anywhere, and resumed, is the unbroken run."""

import random
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, WeightedRandomSampler, default_collate

from deepsup import Anneal, DeepSupervisionModule, SampleRanking
from tests.ranks import on_ranks
from tests.toys import loader, pixels, regressor, trainer, weights_of
from tests.training.test_resume import Augmented, Dropping

SCHEDULERS = [
    None,
    lr_scheduler.CosineAnnealingLR,
    partial(lr_scheduler.OneCycleLR, max_lr=0.02),
    partial(lr_scheduler.StepLR, step_size=1, gamma=0.5),
    partial(lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.5, threshold=0.5),
]
HOOKS = ["on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end"]


class Noted(Augmented):
    def __init__(self):
        self.loaded = []

    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index)


class Stopped(Exception):
    pass


class Stopper(pl.callbacks.Checkpoint):
    """Comes after all other callbacks, as a ModelCheckpoint does, and ends the run at a hook's n-th call."""

    def __init__(self, path, hook, calls):
        self.path, self.calls = path, calls
        setattr(self, hook, self.count)

    def count(self, fit, *_):
        is_between_steps = not fit.fit_loop.epoch_loop._should_accumulate()
        is_over = fit.global_step == fit.max_steps or fit.fit_loop.epoch_progress.current.processed == fit.max_epochs
        self.calls -= is_between_steps and not (fit.sanity_checking or is_over)
        if self.calls == 0:
            fit.save_checkpoint(self.path)
            raise Stopped


def settings_of(seed):
    draw = random.Random(seed)
    options = {"accumulate_grad_batches": draw.choice([1, 1, 2, 3]), "num_sanity_val_steps": draw.choice([0, 1])}
    options |= draw.choice([{"max_epochs": 4}, {"max_epochs": -1, "max_steps": draw.randint(7, 9)}])
    options |= draw.choice([{}, {"check_val_every_n_epoch": 2}, {"val_check_interval": 2}, {"limit_train_batches": 3}])
    stops = [(draw.choice(HOOKS), draw.randint(1, 3)) for _ in range(3)]
    return options, draw.choice(SCHEDULERS), draw.choice(["shuffle", "generator", "weighted"]), stops


def unbroken_and_resumed(seed, folder, **more):
    options, scheduler, sampling, stops = settings_of(seed)

    def run(stops):
        dataset, path, curves = Noted(), Path(folder, "stop.ckpt"), {}
        for life, stop in enumerate([*stops, None]):
            module = regressor(Dropping, weights=[1, Anneal(1, 0), 1], module={"scheduler": scheduler})
            pl.seed_everything(life, verbose=False)  # what a resume starts with must not matter
            sampler = {
                "shuffle": {"shuffle": True},
                "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(life)},
                "weighted": {"sampler": WeightedRandomSampler(range(1, 9), 8)},
            }[sampling]
            ranking, stopper = SampleRanking(), pl.callbacks.EarlyStopping("val/loss", patience=99, min_delta=9.0)
            stopper._check_on_train_epoch_end = False
            callbacks = [ranking, stopper, pl.callbacks.EMAWeightAveraging(decay=0.5)]
            fit = trainer(callbacks=callbacks, default_root_dir=folder, **options, **more)
            fit.callbacks += [Stopper(path, *stop)] if stop else []
            try:
                fit.fit(module, DataLoader(dataset, 2, **sampler), loader(4), ckpt_path=path if life else None)
            except Stopped:
                curves |= fit.logger.curves.get("val/loss", {})
                continue
            rates = [group["lr"] for group in fit.optimizers[0].param_groups]
            counts = fit.global_step, fit.current_epoch, stopper.wait_count
            return weights_of(module), rates, counts, ranking.worst(8), curves | fit.logger.curves["val/loss"]
        raise AssertionError

    return run([]), run(stops)


def assert_same(unbroken, resumed):
    assert_close(resumed[0], unbroken[0], rtol=0, atol=0)
    assert resumed[1:3] == unbroken[1:3]
    assert [each.score for each in resumed[3]] == pytest.approx([each.score for each in unbroken[3]])
    assert resumed[4] == unbroken[4]


@pytest.mark.filterwarnings("ignore:ReduceLROnPlateau conditioned on metric")
@pytest.mark.parametrize("seed", range(60))
def test_a_run_that_is_stopped_anywhere_ends_as_the_unbroken_one(tmp_path, seed):
    assert_same(*unbroken_and_resumed(seed, tmp_path))


class Numbering(DeepSupervisionModule):
    def on_train_batch_start(self, batch, batch_idx):
        self.seen = [*getattr(self, "seen", []), *batch[2].tolist()]

    def split_batch(self, batch):
        return batch[0], batch[1]


def samples_seen(folder, stop, **options):
    data, seen = [(x, y, index) for index, (x, y) in enumerate(zip(*pixels(12), strict=True))], []
    for life in range(1 + bool(stop)):
        module, path = regressor(module_class=Numbering), Path(folder, "stop.ckpt")
        pl.seed_everything(life, verbose=False)
        fit = trainer(max_epochs=3, **options.get("fit", {}))
        fit.callbacks += [Stopper(path, "on_train_batch_end", stop)] if stop and not life else []
        with suppress(Stopped):
            fit.fit(
                module, DataLoader(data, 2, shuffle=True, **options.get("load", {})), ckpt_path=path if life else None
            )
        seen += module.seen
    return seen


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop", [2, 9])
def test_with_workers_no_sample_is_repeated_or_missed(tmp_path, stop, persistent):
    seen = samples_seen(tmp_path, stop, load={"num_workers": 1, "persistent_workers": persistent})
    assert [sorted(seen[start : start + 12]) for start in range(0, len(seen), 12)] == [list(range(12))] * 3


def test_skipped_batches_are_not_loaded(tmp_path):
    fit, path = trainer(), tmp_path / "stop.ckpt"
    fit.callbacks.append(Stopper(path, "on_train_batch_end", 3))
    with pytest.raises(Stopped):
        fit.fit(regressor(), DataLoader(before := Noted(), 2, shuffle=True))
    trainer().fit(regressor(), DataLoader(after := Noted(), 2, shuffle=True), ckpt_path=path)
    assert (len(after.loaded), sorted(before.loaded + after.loaded)) == (2, list(range(8)))


def test_a_run_that_max_steps_cut_short_goes_on_in_its_epoch(tmp_path):
    def fit(steps, resume=None):
        pl.seed_everything(0, verbose=False)
        module, run = regressor(Dropping), trainer(max_epochs=-1, max_steps=steps)
        run.fit(module, DataLoader(Augmented(), 2, shuffle=True), ckpt_path=resume)
        run.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return weights_of(module)

    fit(6)
    assert_close(fit(11, tmp_path / "6.ckpt"), fit(11), rtol=0, atol=0)


def test_a_stream_says_that_it_starts_again(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*pixels(8), strict=True)

    fit = trainer()
    fit.callbacks.append(Stopper(tmp_path / "stop.ckpt", "on_train_batch_end", 2))
    with pytest.raises(Stopped):
        fit.fit(regressor(), DataLoader(Stream(), 2))
    with pytest.warns(UserWarning, match="can't place a loader in mid-epoch"):
        trainer().fit(regressor(), DataLoader(Stream(), 2), ckpt_path=tmp_path / "stop.ckpt")


class Hooked(DeepSupervisionModule):
    """Draws each epoch's samples anew, and halves its rate, as do fine-tuning callbacks."""

    def train_dataloader(self):
        return DataLoader(Subset(Augmented(), torch.randperm(8)[:6].tolist()), 2)

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


@pytest.mark.parametrize("stop", [4, 6])
def test_what_an_epochs_start_draws_and_changes_is_as_in_the_unbroken_run(tmp_path, stop):
    def fit(seed, resume=None, *callbacks):
        module, run = regressor(module_class=Hooked), trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1)
        pl.seed_everything(seed, verbose=False)
        run.callbacks += callbacks
        with suppress(Stopped):
            run.fit(module, ckpt_path=resume)
        return weights_of(module)

    fit(0, None, Stopper(tmp_path / "stop.ckpt", "on_train_batch_end", stop))
    assert_close(fit(1, tmp_path / "stop.ckpt"), fit(0), rtol=0, atol=0)


def test_the_users_own_loader_and_sampler_are_still_theirs():
    data, sizes = loader(), []

    def swap(fit, _):
        assert isinstance(fit.train_dataloader.batch_sampler, BatchSampler)
        data.collate_fn = lambda samples: default_collate(samples[:1])

    noting = lambda _, __, batch, ___: sizes.append(len(batch[0]))  # noqa: E731
    callback = pl.callbacks.LambdaCallback(on_train_epoch_end=swap, on_train_batch_start=noting)
    trainer(max_epochs=2, callbacks=[callback]).fit(regressor(), data)
    assert (sizes, type(data.batch_sampler)) == ([4] * 4 + [1] * 4, BatchSampler)


def on_each_rank(folder):
    return [unbroken_and_resumed(seed, folder, devices=2, strategy="ddp") for seed in (1, 2, 3)]


def test_on_two_ranks_too(tmp_path):
    for results in on_ranks(2, on_each_rank, tmp_path):
        for runs in results:
            assert_same(*runs)
