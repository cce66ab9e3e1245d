"""Dice + CE with each library's loss under ``torch.compile``, beside our tuned path."""

from collections.abc import Iterator

from .measure import OURS, Bench, mib, ms, table
from .work import Work, dice_losses, label_map, pyramid


def tables(bench: Bench) -> Iterator[str]:
    size = bench.size(256, 256)
    labels, head = label_map(bench, 8, 19, size), pyramid(bench, 8, 19, size, scales=[0])
    ours = dice_losses(labels, scales=1)[OURS]
    losses = {f"{name}, compiled": loss for name, loss in dice_losses(labels, scales=1, compiled=True).items()}
    runs = Work("", head, {OURS: ours} | losses).runs(tolerance=1e-4)
    rows = [[name, ms(time), mib(bench.peak(runs[name]))] for name, time in bench.seconds(runs).items()]
    yield table(f"Compiled Dice + CE, one head, 8×19×{size[0]}²", ["loss", "ms", "MiB"], rows)
