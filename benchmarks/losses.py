"""The losses through ``DeepSupervisionLoss``, against MONAI, nnU-Net and what users write by hand."""

from collections.abc import Iterator

from .measure import VERSUS, Bench, table, versus
from .work import Work, cross_entropy, dice, edges, heatmaps


def tables(bench: Bench) -> Iterator[str]:
    rows = [
        _row(bench, cross_entropy(bench), rounds=3),
        _row(bench, dice(bench, 8, 19, (256, 256))),
        _row(bench, dice(bench, 2, 14, (96, 96, 96))),
        _row(bench, dice(bench, 2, 3, (96, 96, 96)), rounds=15),
        _row(bench, dice(bench, 2, 3, (64, 64)), rounds=501),
        _row(bench, heatmaps(bench), rounds=15),
        _row(bench, edges(bench), rounds=15),
    ]
    yield table("Losses, forward and backward", VERSUS, rows)


def _row(bench: Bench, work: Work, rounds: int = 5) -> list[str]:
    runs = work.runs()
    return versus(
        work.title,
        bench.seconds(runs, rounds if bench.device.type == "cpu" else 51),
        {name: bench.peak(run) for name, run in runs.items()},
    )
