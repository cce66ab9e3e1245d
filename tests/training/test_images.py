import io

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, SideOutputImages
from deepsup.losses import BalancedBCE, DiceCE, HeatmapMSE
from tests.toys import Pyramid, loader, regressor, trainer


def sheets(folder, module, *loaders, max_epochs=1, **options):
    logger = pl.loggers.TensorBoardLogger(folder, name="", version="")
    trainer(logger=logger, max_epochs=max_epochs, callbacks=[SideOutputImages(**options)]).fit(module, *loaders)
    events = EventAccumulator(str(folder), size_guidance={"images": 0}).Reload()
    return {
        tag: [np.array(Image.open(io.BytesIO(event.encoded_image_string))) for event in events.Images(tag)]
        for tag in events.Tags()["images"]
    }


def test_each_head_stands_above_the_target_that_it_was_scored_on(tmp_path):
    edge = torch.zeros(8, 8)
    edge[0, 0] = 1
    data = DataLoader([(torch.randn(1, 8, 8), edge)], batch_size=1)
    module = DeepSupervisionModule(DeepSupervisionLoss(BalancedBCE()), Pyramid(out=1))
    (sheet,) = sheets(tmp_path, module, data, data)["side_outputs/0"]
    targets = [sheet[-224:, 226 * column : 226 * column + 224] for column in (1, 2, 3)]
    assert [(target == 255).mean() for target in targets] == [1 / 64, 1 / 16, 1 / 4]


@pytest.mark.parametrize("validates", [True, False])
def test_samples_span_batches_and_epochs_are_skipped(tmp_path, validates):
    loaders = [loader(batch_size=2)] * (1 + validates)
    found = sheets(tmp_path, regressor(), *loaders, max_epochs=4, every_n_epochs=2, samples=3)
    assert {tag: len(pictures) for tag, pictures in found.items()} == {f"side_outputs/{i}": 2 for i in range(3)}


def test_volumes_are_drawn_and_class_logits_are_not(tmp_path):
    data = DataLoader([(torch.randn(1, 4, 6, 8), torch.randint(0, 3, (4, 6, 8)))], batch_size=1)
    assert sheets(tmp_path / "a", DeepSupervisionModule(DeepSupervisionLoss(DiceCE()), nn.Conv3d(1, 3, 1)), data, data)
    data = DataLoader([(torch.randn(4), 1)], batch_size=1)
    classifier = DeepSupervisionModule(DeepSupervisionLoss(nn.CrossEntropyLoss()), nn.Linear(4, 3))
    assert not sheets(tmp_path / "b", classifier, data, data)


def test_odd_head_names_stay_distinct_in_tensorboard(tmp_path):
    names = ["a b", "a_b", "a/b", "a.b", "[ab]?", "узел", "头"]

    class Named(Pyramid):
        def forward(self, x):
            return dict.fromkeys(names, super().forward(x)[0])

    assert sheets(tmp_path, regressor(Named), loader(4), loader(4))
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
    for prefix in ("head_loss/train/", "head_loss/val/", "head_weight/"):
        assert sorted(tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)) == sorted(names)


def test_one_hot_targets_are_coloured_and_masked_values_set_no_scale(tmp_path):
    def sheet(folder, loss, head, *targets, **options):
        module = DeepSupervisionModule(DeepSupervisionLoss(loss, **options), nn.Conv2d(3, 3, 1))
        module.model.register_forward_hook(lambda _, __, y: head + 0 * y)
        data = DataLoader([(head[0], *targets)], batch_size=1)
        return torch.tensor(sheets(tmp_path / folder, module, data, data)["side_outputs/0"][0])

    labels = torch.randint(3, (8, 8))
    one_hot = nn.functional.one_hot(labels).movedim(-1, 0).float()
    assert torch.equal(sheet("a", DiceCE(), one_hot[None], one_hot), sheet("b", DiceCE(), one_hot[None], labels))
    valid, options = torch.rand(1, 8, 8) > 0.3, {"target": 0, "mask": 1}
    filled = [
        sheet(f"{fill}", HeatmapMSE(), one_hot[None], one_hot.where(valid, fill), valid, **options) for fill in (0, 999)
    ]
    assert torch.equal(*filled)
