"""What ``SampleRanking`` adds to a step of the classifier and of the U-Net."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, SampleRanking, Term, WithSideHeads
from deepsup.losses import DiceCE, Distill
from deepsup.recipes.classification import ResNet

from .fitting import SGD, fit_on
from .measure import Bench, ms, table
from .networks import UNet

STEPS = 4


def tables(bench: Bench) -> Iterator[str]:
    size = bench.size(128, 128)
    rows = [
        _row(bench, "the classifier, 128×3×32²", _classifier, torch.randn(128, 3, 32, 32), torch.randint(10, (128,))),
        _row(bench, "a U-Net with Dice + CE, 4×3×128²", _unet, torch.randn(4, 3, *size), torch.randint(3, (4, *size))),
    ]
    yield table("Ranking samples", ["work", "a step, ms", "with `SampleRanking`, ms", "added"], rows)


def _classifier() -> DeepSupervisionModule:
    taps = ["layer1", "layer2.1", "layer3.0"]
    model = WithSideHeads(ResNet(10), taps, 10, [1, 3, 32, 32], head="conv", detach=True)
    criterion = DeepSupervisionLoss([Term(nn.CrossEntropyLoss()), Term(Distill(), teacher="main")])
    return DeepSupervisionModule(criterion, model=model, optimizer=SGD)


def _unet() -> DeepSupervisionModule:
    return DeepSupervisionModule(DeepSupervisionLoss(DiceCE(), weights="halving"), model=UNet(16, 3), optimizer=SGD)


def _row(bench: Bench, work: str, make: Callable[[], DeepSupervisionModule], *batch: Tensor) -> list[str]:
    data = TensorDataset(*(torch.cat([each] * (STEPS + 1)) for each in batch))
    step = partial(fit_on, bench, make(), DataLoader(data, len(batch[0]), shuffle=True))
    plain, ranked = bench.in_turns({"plain": step, "ranked": lambda: step([SampleRanking()])}, rounds=11).values()
    return [work, ms(plain), ms(ranked), f"{ranked / plain - 1:+.1%}"]
