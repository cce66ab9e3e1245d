"""Losses and metrics over one pass through a validation or test loader."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import MetricCollection

from ...supervision._engine import Step
from ...supervision._errors import SupervisionError, Warn, listing
from ...supervision._patterns import covered
from ...supervision._ranks import from_every_rank, works_alone
from ...supervision._tree import Node
from ...supervision.planning._plan import Plan
from ._forms import tell_void, updates_for
from ._inputs import MetricInputs, MetricsAt, inputs_for
from ._loss_means import LossMeans
from ._ranks import merge_by_hand
from ._tasks import heads_by_task

_Place = tuple[str, str]  # a task, and a head


class MetricSettings(NamedTuple):
    """How a module wants one stage scored.

    Attributes:
        metrics: By task.
        heads: Patterns of the heads that get metrics beside the main one.
        own_inputs: The module's ``metric_inputs``, if it overrides that.
    """

    stage: str
    metrics: dict[str, MetricCollection]
    heads: tuple[str, ...]
    metrics_at: MetricsAt
    own_inputs: Callable[..., Any] | None
    on_computed: Callable[[str, str, MetricCollection], None]
    device: torch.device
    warn: Warn


class LoaderScores:
    """Collects batch by batch.

    Attributes:
        by_head: After :meth:`results`, those of the heads that the patterns match, as a table.
    """

    def __init__(self, settings: MetricSettings) -> None:
        self.by_head: dict[str, dict[str, float]] = {}
        self._settings = settings
        self._losses = LossMeans(settings.stage)
        self._metrics: dict[_Place, MetricCollection] = {}
        self._ignored: dict[_Place, int] = {}
        self._updates: Counter[tuple[str, ...]] = Counter()
        self._mains: dict[str, str] = {}  # by task
        self._matched: dict[str, None] = {}
        self._absent: dict[str, None] = {}
        self._used_patterns: set[str] = set()
        self._entries: dict[str, str] = {}  # the head behind each entry of the breakdown

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, step: Step, samples: int, batch: Any, targets: Any) -> None:
        settings, entries = self._settings, step.plan.entries
        if step.scores:
            self._losses.add(step, samples)
        self._absent |= dict.fromkeys(step.plan.lacks(settings.heads))
        self._entries |= {entry.name: entry.node.label for entry in entries}
        shown = [entry.node.as_returned() for entry in entries]
        hits = {pattern: covered(pattern, shown) for pattern in settings.heads}
        matched = [entries[i].node for i in sorted(set().union(*hits.values()))]
        self._used_patterns.update(pattern for pattern in hits if hits[pattern])
        self._matched |= dict.fromkeys(node.label for node in matched)
        for task, (main, *further) in heads_by_task(settings.metrics, step.plan, matched).items():
            if (before := self._mains.setdefault(task, main.label)) != main.label:
                raise SupervisionError(f"The main head was {before!r} and is now {main.label!r}. Name it with main=.")
            for node in {node.label: node for node in (*reversed(further), main)}.values():
                self._update((task, node.label), self._inputs(node, step.plan, targets), samples, batch)

    def results(self) -> dict[str, float]:
        """Each tag's value over all ranks. Every rank calls this, and gets the same tags in the same order."""
        settings, stage = self._settings, self._settings.stage
        heads = self._mains, list(self._matched), list(self._metrics)
        own = self._losses.read(), *heads, self._used_patterns, self._updates, self._ignored
        sums, mains, matches, places, patterns, updates, ignored = zip(*from_every_rank(own), strict=True)
        for place, ignore_index in (item for rank in ignored for item in rank.items()):  # for a rank without batches
            self._tell_void(place, ignore_index)
        results = self._losses.results(sums)
        rows: dict[str, dict[str, float]] = defaultdict(dict)
        for entry, head in self._entries.items():
            if (tag := f"head_loss/{stage}/{entry}") in results:
                rows[head][f"{entry.removesuffix(head)}loss"] = results[tag]

        main = {place for rank in mains for place in rank.items()}
        matched = list(dict.fromkeys(name for names in matches for name in names))
        if len(main) > len(dict(main)):
            names = listing(sorted(head for _, head in main))
            raise SupervisionError(f"The ranks disagree on the main head: {names}. Name it with main=.")
        if main:
            self._check_patterns(set().union(*patterns))
        # torchmetrics' own exchange goes over all ranks, also where this one is scoring alone.
        is_even = not works_alone() and all(each == updates[0] for each in updates)
        scored = {place for rank in places for place in rank}
        order = [(task, head) for head in matched for task in settings.metrics]
        for place in dict.fromkeys([*sorted(main), *(place for place in order if place in scored)]):
            _, head = place
            for metric, value in _scalars(self._computed(place, is_even=is_even)):
                if metric == "loss":
                    raise SupervisionError(f"A metric named 'loss' would hide {stage}/loss. Rename it.")
                rows[head][metric] = value
                if place in main:
                    results[f"{stage}/{metric}"] = value
                if head in matched:
                    results[f"{stage}/{metric}/{head}"] = value
            settings.on_computed(stage, head, self._metrics[place])
        self.by_head = {head: rows.get(head, {}) for head in matched}
        return results

    def _check_patterns(self, used: set[str]) -> None:
        """A wildcard asks for whichever heads come, and a name for that head."""
        fix = "Give the module eval_heads=True (module.eval_heads=true for a command), or narrow metric_heads."
        if unused := [pattern for pattern in self._settings.heads if pattern not in used and "*" not in pattern]:
            raise SupervisionError(
                f"{listing(unused)} in metric_heads is none of the heads that are scored in eval mode, "
                f"{listing(dict.fromkeys(self._entries.values()))}. Is it returned in training only? {fix}"
            )
        if self._absent:
            self._settings.warn(
                f"The heads {listing(self._absent)} get no scores, as the network returns them in training only. {fix}"
            )

    def _inputs(self, node: Node, plan: Plan, targets: Any) -> MetricInputs:
        if not plan.entries:
            return MetricInputs(node.computed().value, targets)
        return inputs_for(node, plan, self._settings.metrics_at, is_overridden=self._settings.own_inputs is not None)

    def _update(self, place: _Place, inputs: MetricInputs, samples: int, batch: Any) -> None:
        own, metrics, name, (_, head) = self._settings.own_inputs, self._metrics_of(place), "", place
        try:
            arguments = inputs[:2] if own is None else own(inputs.head, inputs.target, batch)
            are_maps = arguments is not None and len(arguments) == 2 and all(map(torch.is_tensor, arguments))
            inputs = inputs.stated(*arguments) if are_maps and own is not None else inputs
            if are_maps and inputs.ignore_index is not None:
                self._tell_void(place, inputs.ignore_index)
            for name, metric in metrics.items(copy_state=False) if arguments is not None else ():
                for each in updates_for(metric, inputs) if are_maps else [arguments]:
                    metric.update(*each)
                    self._updates.update({(head, name): 1, (head, name, "samples"): samples})
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            raise SupervisionError(
                f"Head {head!r}: {f'the metric {name!r}' if name else 'metric_inputs'} failed: {error} Override "
                "metric_inputs(head, target, batch) to give the metrics what they take; it gets masked pixels too."
            ) from error

    def _tell_void(self, place: _Place, ignore_index: int) -> None:
        self._ignored[place] = ignore_index
        for metric in self._metrics_of(place).values(copy_state=False):
            tell_void(metric, ignore_index)

    def _computed(self, place: _Place, *, is_even: bool) -> dict[str, Any]:
        metrics = self._metrics_of(place)
        if is_even:
            return metrics.compute()
        merge_by_hand(metrics)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*called before the ``update``")  # on a rank without batches
            return metrics.compute()

    def _metrics_of(self, place: _Place) -> MetricCollection:
        if place not in self._metrics:
            self._metrics[place] = self._settings.metrics[place[0]].clone().to(self._settings.device)
            self._metrics[place].reset()
        return self._metrics[place]


def _scalars(results: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Each result as numbers: a vector, such as a score per class, is numbered."""
    for name, result in results.items():
        if isinstance(result, int | float) or (isinstance(result, Tensor) and result.numel() == 1):
            yield name, float(result)
        elif isinstance(result, Tensor) and result.ndim == 1:
            yield from ((f"{name}_{i}", value) for i, value in enumerate(result.tolist()))
        else:
            warnings.warn(f"The metric {name!r} is neither a number nor a vector, so it is not logged.", stacklevel=1)
