"""The pieces of work that the loss benchmarks time: heads, and each library's loss on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepsup import DeepSupervisionLoss
from deepsup.losses import BalancedBCE, DiceCE, HeatmapMSE

from .measure import OURS, Bench, check_equal

Loss = Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True)
class Work:
    title: str
    heads: list[Tensor]
    losses: dict[str, Loss]

    def runs(self, tolerance: float = 1e-5) -> dict[str, Callable[[], list[Tensor]]]:
        """Forward and backward of each loss, once all are seen to give the same value and gradients."""
        runs = self.unchecked_runs()
        check_equal({name: run() for name, run in runs.items()}, tolerance)
        return runs

    def unchecked_runs(self) -> dict[str, Callable[[], list[Tensor]]]:
        return {name: partial(self._step, loss) for name, loss in self.losses.items()}

    def _step(self, loss: Loss) -> list[Tensor]:
        value = loss(self.heads)
        return [value.detach(), *torch.autograd.grad(value, self.heads)]


def label_map(bench: Bench, batch: int, classes: int, size: tuple[int, ...]) -> Tensor:
    """``(B, 1, *S)`` labels in patches, as organs and objects come."""
    coarse = torch.randint(classes, (batch, 1, *(length // 8 for length in size)), device=bench.device)
    return F.interpolate(coarse.float(), size).long()


def dice_losses(labels: Tensor, scales: int = 4, compiled: bool = False) -> dict[str, Loss]:
    """Each library gets the labels as suits it best: nnU-Net's are resized here, outside the timing."""
    from monai import losses as monai
    from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
    from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
    from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

    weights, floats = [0.5**scale for scale in range(scales)], labels.float()
    resized = [F.interpolate(floats, scale_factor=weight, mode="nearest-exact").long() for weight in weights]
    options = {"batch_dice": False, "smooth": 1e-5, "do_bg": True, "ddp": False}
    inner: list[Any] = [
        DiceCE(),
        monai.DiceCELoss(to_onehot_y=True, softmax=True),
        DC_and_CE_loss(options, {}, dice_class=MemoryEfficientSoftDiceLoss),
    ]
    if compiled:
        inner = [torch.compile(loss, dynamic=False) for loss in inner]
    elif labels.is_cuda:  # as nnU-Net's trainer does on a GPU
        inner[2].dc = torch.compile(inner[2].dc)
    nnunet = DeepSupervisionWrapper(inner[2], weights)
    return {
        OURS: partial(DeepSupervisionLoss(inner[0], weights=weights), targets=labels),
        "MONAI": partial(monai.DeepSupervisionLoss(inner[1], weights=weights), target=floats),
        "nnU-Net": lambda heads: nnunet(heads, resized) + sum(weights),  # its Dice is ours minus 1
    }


def dice(bench: Bench, batch: int, classes: int, size: tuple[int, ...]) -> Work:
    size = bench.size(*size)
    return Work(
        f"Dice + CE, 4 scales, {shape_name(batch, classes, size)}",
        pyramid(bench, batch, classes, size, scales=range(4)),
        dice_losses(label_map(bench, batch, classes, size)),
    )


def enlarging_losses(labels: Tensor, weights: Sequence[float]) -> dict[str, Loss]:
    """A stock cross-entropy on heads that are enlarged to the labels, of which a band is void."""
    labels, loss = labels[:, 0].clone(), nn.CrossEntropyLoss(ignore_index=255)
    labels[:, : labels.shape[1] // 16] = 255

    def plain(heads: list[Tensor]) -> Tensor:
        enlarged = (F.interpolate(head, labels.shape[1:], mode="bilinear") for head in heads)
        return torch.stack([weight * loss(head, labels) for weight, head in zip(weights, enlarged, strict=True)]).sum()

    return {
        OURS: partial(DeepSupervisionLoss(loss, weights=list(weights), rescale="output"), targets=labels),
        "plain torch": plain,
    }


def cross_entropy(bench: Bench) -> Work:
    size = bench.size(512, 512)
    heads = pyramid(bench, 2, 150, size, scales=(2, 4))
    title = f"cross-entropy enlarged to {shape_name(2, 150, size)}, heads at ¼ and 1/16"
    return Work(title, heads, enlarging_losses(label_map(bench, 2, 150, size), [1, 0.4]))


def heatmaps(bench: Bench, stacks: int = 4, size: tuple[int, ...] = (128, 128)) -> Work:
    size = bench.size(*size)
    target = torch.rand(8, 17, *size, device=bench.device)

    def per_head(pool: Callable[[int], Tensor], heads: list[Tensor]) -> Tensor:
        ratios = [size[0] // head.shape[2] for head in heads]
        pooled = (target if ratio == 1 else pool(ratio) for ratio in ratios)
        return torch.stack([F.mse_loss(*pair) for pair in zip(heads, pooled, strict=True)]).sum()

    losses: dict[str, Loss] = {
        OURS: partial(DeepSupervisionLoss(HeatmapMSE()), targets=target),
        "`interpolate`": partial(per_head, lambda by: F.interpolate(target, scale_factor=1 / by, mode="area")),
        "`avg_pool2d`": partial(per_head, partial(F.avg_pool2d, target)),
    }
    return Work(
        f"heatmaps, {stacks} stacks × 5 scales, {shape_name(8, 17, size)}",
        [head for _ in range(stacks) for head in pyramid(bench, 8, 17, size, scales=range(5))],
        losses,
    )


def edges(bench: Bench, heads: int = 6, size: tuple[int, ...] = (320, 480)) -> Work:
    size = bench.size(*size)
    target = (torch.rand(4, 1, *size, device=bench.device) < 0.1).float()

    def formula(head: Tensor) -> Tensor:
        share = target.mean((1, 2, 3), keepdim=True)
        return F.binary_cross_entropy_with_logits(head, target, torch.where(target > 0, 1 - share, share))

    return Work(
        f"balanced BCE, {heads} heads, {shape_name(4, 1, size)}",
        [torch.randn_like(target, requires_grad=True) for _ in range(heads)],
        {
            OURS: partial(DeepSupervisionLoss(BalancedBCE()), targets=target),
            "formula per head": lambda heads: torch.stack([formula(head) for head in heads]).sum(),
        },
    )


def pyramid(bench: Bench, batch: int, channels: int, size: tuple[int, ...], scales: Sequence[int]) -> list[Tensor]:
    shapes = [(batch, channels, *(length >> scale for length in size)) for scale in scales]
    return [torch.randn(shape, device=bench.device, requires_grad=True) for shape in shapes]


def shape_name(batch: int, channels: int, size: tuple[int, ...]) -> str:
    return f"{batch}×{channels}×{size_name(size)}"


def size_name(size: tuple[int, ...]) -> str:
    return f"{size[0]}{'²³'[len(size) - 2]}" if len(set(size)) == 1 else "×".join(map(str, size))
