"""FSDP on two real ranks scores as one process does with the checkpoint's weights."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.testing import assert_close
from torch.utils.data import DataLoader

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE
from deepsup.recipes.segmentation import SegmentationModule
from deepsup.training import _sharding
from tests.ranks import on_ranks
from tests.toys import Pyramid, trainer


def segmenter(norm, window):
    torch.manual_seed(1)
    return SegmentationModule(DeepSupervisionLoss(DiceCE()), Pyramid(norm), window=window)


def cases(*sides):
    """Every other one is brighter, so that the ranks see different statistics."""
    generator = torch.Generator().manual_seed(0)
    images = [torch.randn(1, side, side, generator=generator) + 3 * (i % 2) for i, side in enumerate(sides)]
    return DataLoader([(image, (image[0] > image.mean()).long()) for image in images])


def fit_sharded(norm, window, sides, smallest_unit, path):
    def sharded():
        return trainer(strategy=ModelParallelStrategy(2, 1, save_distributed_checkpoint=False), max_epochs=2)

    module, run = segmenter(norm, window), sharded()
    with mock.patch.object(_sharding, "_SMALLEST_UNIT", smallest_unit):
        run.fit(module, cases(8, 8, 8, 8), cases(*sides))
        during = {tag: run.callback_metrics[tag].item() for tag in ("val/loss", "val/dice")}
        blocks = [part for part in module.model.modules() if isinstance(part, FSDPModule)]
        still_sharded = [hasattr(weight, "placements") for block in blocks for weight in block.parameters()]
        run.save_checkpoint(path)
        dist.barrier()
        (loaded,) = sharded().validate(segmenter(norm, window), cases(*sides), ckpt_path=path, verbose=False)
    return during, loaded, list(module.buffers()), still_sharded


@pytest.mark.parametrize("smallest_unit", [100, 10**6], ids=["blocks", "one unit"])
@pytest.mark.parametrize(
    ("norm", "window", "sides"),
    [(nn.BatchNorm2d, None, (8, 8, 8)), (None, (8, 8), (8, 24, 16))],
    ids=["BatchNorm", "unequal numbers of windows"],
)
def test_scores_are_those_of_the_checkpoint(tmp_path, norm, window, sides, smallest_unit):
    path = tmp_path / "last.ckpt"
    ranks = on_ranks(2, fit_sharded, norm, window, sides, smallest_unit, path, timeout=40)
    (alone,) = trainer().validate(segmenter(norm, window), cases(*sides), ckpt_path=path, verbose=False)
    for during, loaded, buffers, still_sharded in ranks:
        for tag, value in during.items():
            assert (value, loaded[tag]) == pytest.approx((alone[tag], alone[tag]), abs=1e-6)
        assert_close(buffers, ranks[0][2])
        assert still_sharded == [True] * (4 if smallest_unit == 100 else 0)
