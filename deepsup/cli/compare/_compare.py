"""``deepsup-compare``, which a sweep also prints at its end."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback

from ..._spreadsheet import write_csv
from .._report import number, say, show_table
from .._writing import write_whole
from ._comparison import Comparison, Group, compare
from ._run_records import read_runs

_LONGEST_LABEL = 120
_OF_A_REPEAT = re.compile(r"\W*(seed|data\.fold|name|run_dir|ckpt_path)=")


def main() -> None:
    parser = argparse.ArgumentParser(
        "deepsup-compare",
        description="Groups runs by what differs, apart from seed and fold, and compares each group with the first.",
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of a sweep, of a run, or above them")
    parser.add_argument("--score", metavar="TAG", help="such as test/dice; default: the monitored validation score")
    parser.add_argument("--mode", choices=("min", "max"), help="which way the score is better, if its name doesn't say")
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="for comparison.md, .csv and .png; default: the first"
    )
    parser.add_argument(
        "--same-data", action="store_true", help="the runs' data differs, but not what they were scored on"
    )
    arguments = parser.parse_intermixed_args()
    try:
        report(**vars(arguments))
    except (ValueError, OSError) as error:
        sys.exit(str(error))


def report(
    folders: Sequence[Path],
    *,
    score: str | None = None,
    mode: str | None = None,
    output: Path | None = None,
    same_data: bool = False,
) -> None:
    output = output or folders[0]
    runs, remarks = read_runs(folders)
    for remark in remarks:
        say(remark)
    if not runs:
        raise ValueError(
            f"There is no finished run below {', '.join(map(str, folders))}. A finished run has a scores.json."
        )
    comparison = compare(runs, score, mode, same_data=same_data)
    header, rows = _table(comparison)
    direction = "Higher" if comparison.mode == "max" else "Lower"
    notes = [*comparison.remarks, f"{direction} {comparison.score} is better."]
    if len(comparison.groups) > 1:
        notes[-1] += " Differences are from the first group, paired by shared seeds."
    seeds = _seed_table(comparison)
    show_table(header, rows)
    show_table(*seeds)
    for note in notes:
        say(note)

    parts = [_markdown(header, rows), _markdown(*seeds), *map(_plain, [*remarks, *notes])]
    write_whole(output / "comparison.md", "\n\n".join(parts) + "\n")
    _write_csv(comparison, output / "comparison.csv")
    if can_draw := find_spec("matplotlib") is not None:
        _draw(comparison, output / "comparison.png")
    say(f"Wrote {output / 'comparison'}.md, .csv{' and .png' if can_draw else '. The plot needs matplotlib'}.")


class _Sweeps(Callback):
    """Hydra tells only its callbacks where a sweep goes, and tells them nothing of its end if a job has failed."""

    folders: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: Any, **_: Any) -> None:
        self.folders.append(Path(config.hydra.sweep.dir).absolute())


@contextmanager
def compared_after_a_sweep() -> Iterator[list[str]]:
    """Gives the overrides with which Hydra must run a sweep."""
    try:
        yield [f"++hydra.callbacks.compare._target_={__name__}._Sweeps"]
    finally:
        while _Sweeps.folders:
            if (folder := _Sweeps.folders.pop()).is_dir():
                try:
                    report([folder])
                except (ValueError, OSError) as error:
                    say(f"The sweep's runs are not compared. {error}")


def _table(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    def row(group: Group) -> list[str]:
        spread = "" if group.deviation is None else f" ± {group.deviation:.2g}"
        change, minutes, size = "", group.cost("seconds"), group.cost("parameters")
        if group.interval is not None:
            difference, margin = group.interval
            change = f"{difference:+.2g}" + (
                "" if margin is None else f" ({difference - margin:+.2g} to {difference + margin:+.2g})"
            )
        costs = "" if minutes is None else f"{minutes / 60:.1f}", "" if size is None else f"{size:,.0f}"
        return [
            _label(group, comparison),
            str(len(group.runs)),
            number(group.mean) + spread,
            change,
            group.verdict,
            *costs,
        ]

    header = ["group", "runs", comparison.score, "difference (95% interval)", "verdict", "minutes", "parameters"]
    return header, list(map(row, comparison.groups))


def _repeats(comparison: Comparison) -> dict[tuple[Any, Any], str]:
    """A heading for each seed and fold. A run without a seed goes by its folder."""
    found = dict.fromkeys(repeat for group in comparison.groups for repeat in group.scores)
    return {
        (seed, fold): (seed if isinstance(seed, str) else f"seed {seed}") + ("" if fold is None else f" fold {fold}")
        for seed, fold in found
    }


def _seed_table(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    repeats = _repeats(comparison)
    rows = [[_label(g, comparison), *(number(g.scores.get(each)) for each in repeats)] for g in comparison.groups]
    return [f"{comparison.score} of each run", *repeats.values()], rows


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(map(_plain, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + " --- |" * len(header), *lines[1:]])


def _label(group: Group, comparison: Comparison) -> str:
    """Another model changes many keys, so then what was typed names the group. The CSV file has them all."""
    if len(comparison.groups) == 1:
        return "all runs"
    if max(len(each.label) for each in comparison.groups) <= _LONGEST_LABEL:
        return group.label
    typed = [
        [word for word in each.runs[0].about.get("overrides", ()) if not _OF_A_REPEAT.match(word)]
        for each in comparison.groups
    ]
    labels = [" ".join(word for word in words if not all(word in each for each in typed)) for words in typed]
    if len(set(labels)) < len(labels):
        return f"as {group.runs[0].folder}"
    return labels[comparison.groups.index(group)] or "the defaults"


def _plain(text: str) -> str:
    """What Markdown shows as this text."""
    return re.sub(r"[\\|*`<\[]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text).replace("\n", " ")


def _write_csv(comparison: Comparison, path: Path) -> None:
    def row(group: Group) -> list[object]:
        difference, margin = group.interval or (None, None)
        ends = [None, None] if difference is None or margin is None else [difference - margin, difference + margin]
        scores = [comparison.score, len(group.runs), group.mean, group.deviation, difference, *ends, group.pairs]
        costs = group.cost("seconds"), group.cost("parameters")
        return [*group.setting.values(), *scores, group.verdict, *costs, *map(group.scores.get, repeats)]

    repeats = _repeats(comparison)
    columns = ["score", "runs", "mean", "std", "difference", "low", "high", "pairs", "verdict", "seconds", "parameters"]
    write_csv(path, [*comparison.groups[0].setting, *columns, *repeats.values()], map(row, comparison.groups))


def _draw(comparison: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = comparison.groups
    figure = Figure(figsize=(9, 1.2 + 0.45 * len(groups)), layout="constrained")
    scores, differences = figure.subplots(1, 2, sharey=True)
    for row, group in enumerate(groups):
        scores.plot(list(group.scores.values()), [row] * len(group.scores), "o", color="C0", alpha=0.6)
        scores.plot(group.mean, row, "|", color="C1", markersize=18, markeredgewidth=2)
        if group.interval is not None:
            differences.errorbar(
                group.interval.difference, row, xerr=group.interval.margin, fmt="o", color="C1", capsize=4
            )
    differences.axvline(0, color="grey", linewidth=1)
    scores.set_yticks(
        range(len(groups)), [_label(group, comparison).replace(" ", "\n", 3) for group in groups], parse_math=False
    )
    scores.set_ylim(len(groups) - 0.5, -0.5)
    scores.set_xlabel(f"{comparison.score}: each run, and the mean", parse_math=False)
    differences.set_xlabel("difference from the first, with its 95% interval")
    figure.savefig(path, dpi=120)
