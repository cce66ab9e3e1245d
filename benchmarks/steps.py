"""What the faster losses and the cheaper logging are worth in a whole training step."""

from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepsup import DeepSupervisionLoss, DeepSupervisionModule
from deepsup.losses import HeatmapMSE

from .fitting import SGD, fit, gradient
from .measure import OURS, VERSUS, Bench, check_equal, table, versus
from .networks import DeepLab, SegFormer, Stacks, UNet, nnunet
from .work import Loss, dice_losses, enlarging_losses, label_map, shape_name


class HandWritten(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, target = batch
        losses = []
        for index, head in enumerate(self.model(images)):
            by = target.shape[2] // head.shape[2]
            losses.append(F.mse_loss(head, target if by == 1 else F.avg_pool2d(target, by)))
            self.log(f"head_loss/train/{index}", losses[-1])
        total = torch.stack(losses).sum()
        self.log("train/loss", total)
        return total

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return SGD(self.parameters())


def tables(bench: Bench) -> Iterator[str]:
    rows = [
        _enlarging(bench, "SegFormer-B0", SegFormer(150), [1]),
        _enlarging(bench, "DeepLabV3-MobileNet, with its aux head", DeepLab(150), [1, 0.4]),
        _nnunet(bench),
        _unet(bench),
        _lightning(bench),
    ]
    yield table("Whole training steps", VERSUS, rows)


def _lightning(bench: Bench) -> list[str]:
    size, model = bench.size(32, 32), Stacks(keypoints=17)
    batch = torch.rand(4, 3, *size, device=bench.device), torch.rand(4, 17, *size, device=bench.device)
    modules: dict[str, pl.LightningModule] = {
        OURS: DeepSupervisionModule(DeepSupervisionLoss(HeatmapMSE()), deepcopy(model), optimizer=SGD),
        "hand-written": HandWritten(model),
    }
    fits = {name: partial(fit, bench, module, batch) for name, module in modules.items()}
    peaks = {name: bench.peak(run) for name, run in fits.items()}
    check_equal({name: [gradient(module)] for name, module in modules.items()}, 1e-4)
    steps = 2 if bench.quick else 50  # Lightning's default interval of logging
    times = bench.in_turns({name: partial(run, steps=steps) for name, run in fits.items()}, rounds=5)
    return versus(f"Lightning, a small net, 20 logged heads, 4×17×{size[0]}²", times, peaks)


def _enlarging(bench: Bench, name: str, model: nn.Module, weights: list[float]) -> list[str]:
    size = (64, 64) if bench.quick else (512, 512)
    losses = enlarging_losses(label_map(bench, 2, 150, size), weights)
    return _step(bench, f"{name}, {shape_name(2, 150, size)}", model, torch.rand(2, 3, *size), losses)


def _nnunet(bench: Bench) -> list[str]:
    size = bench.size(48, 48, 48)
    losses = dice_losses(label_map(bench, 2, 118, size), scales=3)
    del losses["MONAI"]
    return _step(bench, f"nnU-Net's network, {shape_name(2, 118, size)}", nnunet(118), torch.rand(2, 1, *size), losses)


def _unet(bench: Bench) -> list[str]:
    size = bench.size(256, 256)
    title, losses = f"U-Net, widths 16 to 256, {shape_name(2, 19, size)}", dice_losses(label_map(bench, 2, 19, size))
    return _step(bench, title, UNet(16, classes=19), torch.rand(2, 3, *size), losses)


def _step(bench: Bench, title: str, model: nn.Module, images: Tensor, losses: dict[str, Loss]) -> list[str]:
    """Forward, loss, backward and an SGD step; on a GPU in bfloat16, as is usual there."""
    model, images = model.to(bench.device), images.to(bench.device)
    optimizer = SGD(model.parameters())

    def step(loss: Loss) -> list[Tensor]:
        with torch.autocast("cuda", torch.bfloat16) if images.is_cuda else nullcontext():
            value = loss(model(images))
        torch.autograd.backward(value)
        optimizer.step()
        optimizer.zero_grad()
        return [value.detach()]

    def seeded(loss: Loss) -> list[Tensor]:
        torch.manual_seed(0)  # for dropout
        return step(loss)

    check_equal({name: seeded(loss) for name, loss in losses.items()}, 1e-2 if images.is_cuda else 1e-5)
    runs = {name: partial(step, loss) for name, loss in losses.items()}
    times = bench.seconds(runs, rounds=3 if images.is_cpu else 21)
    return versus(title, times, {name: bench.peak(run) for name, run in runs.items()})
