"""What the faster losses and the cheaper logging are worth in a whole training step."""

from collections.abc import Iterator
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
from .networks import Stacks, UNet
from .work import Loss, dice_losses, label_map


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
    rows = [_lightning(bench), _unet(bench, 16), _unet(bench, 32)]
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


def _unet(bench: Bench, width: int) -> list[str]:
    size = bench.size(256, 256)
    model, images = UNet(width, classes=19).to(bench.device), torch.rand(2, 3, *size, device=bench.device)
    optimizer = SGD(model.parameters())

    def step(loss: Loss) -> list[Tensor]:
        value = loss(model(images))
        torch.autograd.backward(value)
        optimizer.step()
        optimizer.zero_grad()
        return [value.detach()]

    runs = {name: partial(step, loss) for name, loss in dice_losses(label_map(bench, 2, 19, size)).items()}
    check_equal({name: run() for name, run in runs.items()})
    times, peaks = bench.seconds(runs, rounds=3), {name: bench.peak(run) for name, run in runs.items()}
    return versus(f"U-Net, widths {width} to {16 * width}, Dice + CE, 2×19×{size[0]}²", times, peaks)
