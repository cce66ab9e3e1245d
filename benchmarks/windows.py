"""Prediction by sliding windows, against the bytes of the main output's logits and against MONAI."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from monai.inferers import sliding_window_inference
from torch import Tensor

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE
from deepsup.recipes.segmentation import SegmentationModule, UNet

from .measure import OURS, Bench, check_equal, mib, ms, ratio, table

CLASSES = 14
# No stride divides the second size, so its coarse heads need further windows.
WORK = (((384, 384), (64, 64)), ((383, 381), (64, 64)), ((96, 80, 80), (32, 32, 32)))
COLUMNS = ("work", "by", "ms", "peak, MiB", "peak over the main output's logits")


def tables(bench: Bench) -> Iterator[str]:
    with torch.no_grad():
        rows = [row for size, window in WORK for row in _rows(bench, size, window)]
    yield table(f"Prediction by windows: a U-Net with four heads, {CLASSES} classes", COLUMNS, rows)


def _rows(bench: Bench, size: Sequence[int], window: Sequence[int]) -> Iterator[list[str]]:
    if bench.quick:
        size, window = [24 - length % 2 for length in size], bench.size(*window)
    network = UNet(len(size), 1, CLASSES, widths=(8, 16, 16, 32, 32), depths=(1,) * 5)
    module = SegmentationModule(DeepSupervisionLoss(DiceCE()), network, spatial_dims=len(size), window=window)
    module.to(bench.device).eval()
    images = torch.randn(1, 1, *size, device=bench.device)

    def by_monai() -> Tensor:
        logits = sliding_window_inference(images, window, 4, lambda x: network(x)[0], overlap=0.5, mode="gaussian")
        assert isinstance(logits, Tensor)
        return logits

    runs: dict[str, Callable[[], Tensor]] = {
        OURS: lambda: module.predict_step((images, None)),
        "MONAI": by_monai,
        f"{OURS}, all heads": lambda: module.infer(images)[0],
    }
    # On a GPU, another number of windows in a batch may choose another convolution, which rounds to TF32.
    check_equal({name: [run()] for name, run in runs.items()}, 1e-5 if images.is_cpu else 1e-2)
    times = bench.in_turns({name: partial(bench.time, run, 1) for name, run in runs.items()}, rounds=7)
    work = f"{'×'.join(map(str, size))} in windows of {'×'.join(map(str, window))}"
    for name, run in runs.items():
        peak = bench.peak(run)
        yield [work, name, ms(times[name]), mib(peak), ratio(peak, CLASSES * images.nbytes)]
