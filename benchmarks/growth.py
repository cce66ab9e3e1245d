"""Time and memory at ten times the pixels, and at ten times the heads."""

from collections.abc import Iterator
from dataclasses import replace

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE

from .measure import OURS, Bench, mib, ms, ratio, table
from .work import Work, edges, heatmaps, label_map, pyramid


def tables(bench: Bench) -> Iterator[str]:
    rows = []
    for name, make, (height, width) in [
        ("DiceCE", _dice, (64, 128)),
        ("HeatmapMSE", heatmaps, (64, 128)),
        ("BalancedBCE", edges, (320, 480)),
    ]:
        works = {
            "base": make(bench, 2, (height, width)),
            "pixels": make(bench, 2, (5 * height, 2 * width)),
            "heads": make(bench, 20, (height, width)),
        }
        runs = {key: replace(work, losses={OURS: work.losses[OURS]}).runs()[OURS] for key, work in works.items()}
        times, peaks = bench.seconds(runs), {key: bench.peak(run) for key, run in runs.items()}
        row = [
            f"`{name}`: {works['base'].title.partition(', ')[2]}",
            f"{ms(times['base'])} ms, {mib(peaks['base'])} MiB",
        ]
        row += [
            f"{ratio(times[key], times['base'])}, {ratio(peaks[key], peaks['base'])}" for key in ("pixels", "heads")
        ]
        rows.append(row)
    yield table("Growth", ["work", "time, memory", "at 10× the pixels", "at 10× the heads"], rows)


def _dice(bench: Bench, stacks: int, size: tuple[int, ...]) -> Work:
    size = bench.size(*size)
    labels, criterion = label_map(bench, 8, 19, size), DeepSupervisionLoss(DiceCE())
    heads = [head for _ in range(stacks) for head in pyramid(bench, 8, 19, size, scales=range(4))]
    title = f"Dice + CE, {stacks} stacks × 4 scales, 8×19×{size[0]}×{size[1]}"
    return Work(title, heads, {OURS: lambda heads: criterion(heads, labels)})
