"""Runs in groups of one setting, each beside the first group."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...supervision._errors import listing
from .._scores import Interval, direction_of, paired, unpaired
from ._run_records import ABOUT, RunRecord


@dataclass
class Group:
    """Runs that differ only in seed and fold.

    Attributes:
        setting: Its values of the keys in which the groups differ.
        scores: By seed and fold. An unseeded run pairs with none.
    """

    setting: dict[str, Any]
    runs: list[RunRecord]
    scores: dict[tuple[Any, Any], float]
    interval: Interval | None = None
    pairs: int = 0
    verdict: str = "the baseline"

    @property
    def label(self) -> str:
        return " ".join(f"{key}={'null' if value is None else value}" for key, value in self.setting.items())

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores.values())

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.scores.values()) if len(self.scores) > 1 else None

    def cost(self, kind: str) -> float | None:
        known = [run.about[kind] for run in self.runs if run.about.get(kind) is not None]
        return statistics.fmean(known) if known else None


class Comparison(NamedTuple):
    score: str
    mode: str
    groups: list[Group]
    remarks: list[str]


def compare(runs: Sequence[RunRecord], score: str | None, mode: str | None, *, same_data: bool = False) -> Comparison:
    """Group the runs and judge each group. With ``same_data``, a difference in their data is one more setting."""
    score = score or _default_score(runs)
    _check_cases(runs, "test" if re.match(r"(head_loss/)?test/", score) else "val")
    runs, of_copies = (_data_as_settings(runs), []) if same_data else (runs, _check_data(runs))
    mode = mode or _mode_of(score, runs)
    remarks = [f"No finite {score}: {run.folder}" for run in runs if run.scores.get(score) is None]
    if len(remarks) == len(runs):
        raise ValueError(f"No run has the score {score}. They have {listing(_tags(runs))}: choose one with --score.")
    runs = [run for run in runs if run.scores.get(score) is not None]
    keys = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.settings)
        if _differ(key, [r.settings for r in runs])
    ]
    groups: list[Group] = []
    for run in runs:
        setting = {key: run.settings.get(key) for key in keys}
        if (group := next((each for each in groups if each.setting == setting), None)) is None:
            groups.append(group := Group(setting, [], {}))
        repeat = (str(run.folder), run.repeat[1]) if run.repeat[0] is None else run.repeat
        if repeat in group.scores:  # it would count as new evidence
            remarks.append(f"Left out, as an earlier run has its settings, seed and fold: {run.folder}")
        else:
            group.runs.append(run)
            group.scores[repeat] = run.scores[score] or 0.0
    first, *others = groups
    for group in others:
        _judge(group, first, score, mode)
    if any(group.verdict == "identical" and group.runs[0].settings.get("model.detach") for group in others):
        remarks.append("Detached side heads don't train the network. To see what they add, set model.detach=false.")
    if of_data := [key for key in keys if key.startswith("data.")]:
        remarks.append(f"The groups differ in {listing(of_data)}. That is taken not to change what is scored.")
    if {run.repeat[1] is None for run in runs} == {True, False}:
        remarks.append("Runs without data.fold are taken for a fold of their own. State it if it is one of the others.")
    remarks += [
        f"Its files are not checked, as it has no {ABOUT}: {r.folder}" for r in runs if "digests" not in r.about
    ]
    return Comparison(score, mode, groups, remarks + of_copies)


def _judge(group: Group, first: Group, score: str, mode: str) -> None:
    shared = [repeat for repeat in group.scores if repeat in first.scores]
    folds = [{fold for _, fold in each.scores} for each in (group, first)]
    changed = [key for key, value in group.setting.items() if value != first.setting[key]]
    has_other_heads = len({tuple(r.about["losses"]) for r in (*group.runs, *first.runs) if "losses" in r.about}) > 1
    if "loss" in score and (has_other_heads or any(key.startswith("criterion.") for key in changed)):
        group.verdict = "its loss is another sum: choose a metric"
        return
    if len(shared) < 2 and folds[0] == folds[1] and min(len(group.scores), len(first.scores)) > 1:
        group.interval, how = unpaired(list(group.scores.values()), list(first.scores.values())), " (unpaired)"
    elif shared:
        group.interval, group.pairs = paired([group.scores[each] - first.scores[each] for each in shared]), len(shared)
        how = f" (on {len(shared)} pairs)" * (1 < len(shared) < max(len(group.scores), len(first.scores)))
    elif folds[0] == folds[1]:
        group.interval, how = Interval(group.mean - first.mean, None), ""
    else:
        group.verdict = "scored on other folds"
        return
    difference, margin = group.interval
    if margin is None:
        group.verdict = "one seed can't tell"
    elif margin < 1e-9 * abs(first.mean) or margin == 0:  # as where a score takes few values
        group.interval = Interval(difference, None)
        group.verdict = "no spread to judge by" if difference else "identical"
    elif abs(difference) <= margin:
        group.verdict = f"not distinguishable{how}"
    else:
        group.verdict = f"{'better' if (difference > 0) == (mode == 'max') else 'worse'}{how}"


def _differ(key: str, settings: Sequence[dict[str, Any]]) -> bool:
    return any(each.get(key) != settings[0].get(key) for each in settings)


def _other_data(runs: Sequence[RunRecord]) -> list[str]:
    """The keys in which the runs' data differs: by digests, and beside a run that has none also by paths."""
    known = [run.scored_on for run in runs if "digests" in run.about]
    views = [known] if len(known) == len(runs) else [known, [run.data for run in runs]]
    return list(dict.fromkeys(key for view in views for each in view for key in each if _differ(key, view)))


def _check_cases(runs: Sequence[RunRecord], split: str) -> None:
    """A recipe's run knows the cases that it was scored on, whatever was said of its data."""
    first: dict[Any, RunRecord] = {}
    for run in (run for run in runs if split in run.about.get("held_out", {})):
        other = first.setdefault(run.repeat[1], run)
        if other.about["held_out"][split] != run.about["held_out"][split]:
            raise ValueError(
                f"{other.folder} and {run.folder} were scored on different data: their {split} splits have other "
                "cases or labels. To hold a split fixed, copy the first run's cases.csv into data.root."
            )


def _check_data(runs: Sequence[RunRecord]) -> list[str]:
    """Raises, or else remarks on what it can't prove."""
    first = next((run for run in runs if "digests" in run.about), runs[0])
    for run in runs:
        if keys := _other_data([first, run]):
            raise ValueError(
                f"{first.folder} and {run.folder} were scored on different data: they differ in {listing(keys)}, or "
                "in the files there. If only the training data differs, give deepsup-compare --same-data."
            )
    copies = [key for key in runs[0].data if _differ(key, [run.data for run in runs])]
    remark = f"The paths in {listing(copies)} are taken for copies: their files' names, and a sample, agree."
    return [remark] if copies else []


def _data_as_settings(runs: Sequence[RunRecord]) -> list[RunRecord]:
    def shown(run: RunRecord, key: str) -> Any:
        value, digest = run.data.get(key), run.scored_on.get(key)
        return value if value == digest else f"{value}#{digest:.6}"

    keys = _other_data(runs)
    return [run._replace(settings=run.settings | {key: shown(run, key) for key in keys}) for run in runs]


def _tags(runs: Sequence[RunRecord]) -> list[str]:
    return list(dict.fromkeys(tag for run in runs for tag in run.scores))


def _default_score(runs: Sequence[RunRecord]) -> str:
    """What the first run monitors, or else its first metric; a loss only if there is nothing else."""
    tags = [tag for tag in (runs[0].settings.get("monitor"), *_tags(runs)) if tag in _tags(runs)]
    return str(min(tags, key=lambda tag: "loss" in tag, default="val/loss"))


def _mode_of(score: str, runs: Sequence[RunRecord]) -> str:
    settings = runs[0].settings
    is_monitored = str(settings.get("monitor")).partition("/")[2] == score.partition("/")[2]
    if mode := (is_monitored and settings.get("monitor_mode")) or direction_of(score):
        return str(mode)
    if score not in _tags(runs):
        return "max"  # which is refused next
    raise ValueError(f"Is a higher or a lower {score} better? Give deepsup-compare --mode max, or --mode min.")
