"""Losses and metrics over one pass through a validation or test loader."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ...supervision._engine import Step
from ...supervision._errors import SupervisionError, Warn, listing
from ...supervision._patterns import covered
from ...supervision._ranks import from_every_rank, works_alone
from ._forms import tell_void, updates_for
from ._inputs import MetricInputs, MetricsAt, inputs_for
from ._loss_means import LossMeans
from ._monai import MonaiMetric, is_monais
from ._ranks import merge_by_hand


class _Monais(Protocol):
    def aggregate(self) -> Any: ...


Metrics = Metric | _Monais | MetricCollection | Mapping[str, Metric | _Monais] | Sequence[Metric | _Monais]


def as_collection(metrics: Metrics | None) -> MetricCollection | None:
    if metrics is None or isinstance(metrics, MetricCollection):
        return metrics
    members: Any = dict(metrics) if isinstance(metrics, Mapping) else [metrics] if is_monais(metrics) else metrics
    if isinstance(members, Sequence) and any(map(is_monais, members)):
        if len(named := {type(member).__name__: member for member in members}) < len(members):
            raise ValueError("Two of the metrics are of one class. Give them as a dict, with a name for each.")
        members = named
    if isinstance(members, dict):
        members = {name: MonaiMetric(member) if is_monais(member) else member for name, member in members.items()}
    return MetricCollection(members, compute_groups=False) if isinstance(members, Metric) or members else None


class MetricSettings(NamedTuple):
    """How a module wants one stage scored.

    Attributes:
        heads: Patterns of the heads that get metrics beside the main one.
        own_inputs: The module's ``metric_inputs``, if it overrides that.
    """

    stage: str
    metrics: MetricCollection | None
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

    def __init__(self, scoring: MetricSettings) -> None:
        self.by_head: dict[str, dict[str, float]] = {}
        self._scoring = scoring
        self._losses = LossMeans(scoring.stage)
        self._metrics: dict[str, MetricCollection] = {}
        self._ignored: dict[str, int] = {}
        self._updates: Counter[tuple[str, ...]] = Counter()
        self._main: str | None = None
        self._matched: dict[str, None] = {}
        self._absent: dict[str, None] = {}
        self._used_patterns: set[str] = set()
        self._entries: dict[str, str] = {}  # the head behind each entry of the breakdown

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, step: Step, samples: int, batch: Any, targets: Any) -> None:
        scoring, entries = self._scoring, step.plan.entries
        if step.scores:
            self._losses.add(step, samples)
        self._absent |= dict.fromkeys(step.plan.lacks(scoring.heads))
        self._entries |= {entry.name: entry.node.label for entry in entries}
        shown = [entry.node.as_it_came() for entry in entries]
        hits = {pattern: covered(pattern, shown) for pattern in scoring.heads}
        matched = [entries[i].node for i in sorted(set().union(*hits.values()))]
        self._used_patterns.update(pattern for pattern in hits if hits[pattern])
        self._matched |= dict.fromkeys(node.label for node in matched)
        if scoring.metrics is None:
            return
        main = step.plan.require_main()
        if self._main not in (None, main.label):
            raise SupervisionError(f"The main head was {self._main!r} and is now {main.label!r}. Name it with main=.")
        self._main = main.label
        for node in {node.label: node for node in (*reversed(matched), main)}.values():
            inputs = MetricInputs(node.value, targets)
            if entries:
                inputs = inputs_for(node, step.plan, scoring.metrics_at, is_overridden=scoring.own_inputs is not None)
            self._update(node.label, inputs, samples, batch)

    def results(self) -> dict[str, float]:
        """Each tag's value over all ranks. Every rank calls this, and gets the same tags in the same order."""
        scoring, stage = self._scoring, self._scoring.stage
        own = self._losses.read(), self._main, list(self._matched), self._used_patterns, self._updates, self._ignored
        sums, mains, matches, patterns, updates, ignored = zip(*from_every_rank(own), strict=True)
        for head, ignore_index in (item for rank in ignored for item in rank.items()):  # for a rank without batches
            self._tell_void(head, ignore_index)
        results = self._losses.results(sums)
        rows: dict[str, dict[str, float]] = defaultdict(dict)
        for entry, head in self._entries.items():
            if (tag := f"head_loss/{stage}/{entry}") in results:
                rows[head][f"{entry.removesuffix(head)}loss"] = results[tag]

        main = sorted({name for name in mains if name is not None})
        matched = list(dict.fromkeys(name for names in matches for name in names))
        if len(main) > 1:
            raise SupervisionError(f"The ranks disagree on the main head: {listing(main)}. Name it with main=.")
        if main:
            self._check_patterns(set().union(*patterns))
        # torchmetrics' own exchange goes over all ranks, also where this one is scoring alone.
        is_even = not works_alone() and all(each == updates[0] for each in updates)
        for head in dict.fromkeys([*main, *matched]) if scoring.metrics else ():
            for metric, value in _scalars(self._computed(head, is_even=is_even)):
                if metric == "loss":
                    raise SupervisionError(f"A metric named 'loss' would hide {stage}/loss. Rename it.")
                rows[head][metric] = value
                if head in main:
                    results[f"{stage}/{metric}"] = value
                if head in matched:
                    results[f"{stage}/{metric}/{head}"] = value
            scoring.on_computed(stage, head, self._metrics[head])
        self.by_head = {head: rows.get(head, {}) for head in matched}
        return results

    def _check_patterns(self, used: set[str]) -> None:
        """A wildcard asks for whichever heads come, and a name for that head."""
        fix = "Give the module eval_heads=True (module.eval_heads=true for a command), or narrow metric_heads."
        if unused := [pattern for pattern in self._scoring.heads if pattern not in used and "*" not in pattern]:
            raise SupervisionError(
                f"{listing(unused)} in metric_heads is none of the heads that are scored in eval mode, "
                f"{listing(dict.fromkeys(self._entries.values()))}. Is it returned in training only? {fix}"
            )
        if self._absent:
            self._scoring.warn(
                f"The heads {listing(self._absent)} get no scores, as the network returns them in training only. {fix}"
            )

    def _update(self, head: str, inputs: MetricInputs, samples: int, batch: Any) -> None:
        own, name = self._scoring.own_inputs, ""
        try:
            arguments = inputs[:2] if own is None else own(inputs.head, inputs.target, batch)
            are_maps = arguments is not None and len(arguments) == 2 and all(map(torch.is_tensor, arguments))
            inputs = inputs.stated(*arguments) if are_maps and own is not None else inputs
            if are_maps and inputs.ignore_index is not None:
                self._tell_void(head, inputs.ignore_index)
            for name, metric in self._metrics_of(head).items(copy_state=False) if arguments is not None else ():
                for each in updates_for(metric, inputs) if are_maps else [arguments]:
                    metric.update(*each)
                    self._updates.update({(head, name): 1, (head, name, "samples"): samples})
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            raise SupervisionError(
                f"Head {head!r}: {f'the metric {name!r}' if name else 'metric_inputs'} failed: {error} Override "
                "metric_inputs(head, target, batch) to give the metrics what they take; it gets masked pixels too."
            ) from error

    def _tell_void(self, head: str, ignore_index: int) -> None:
        self._ignored[head] = ignore_index
        for metric in self._metrics_of(head).values(copy_state=False):
            tell_void(metric, ignore_index)

    def _computed(self, head: str, *, is_even: bool) -> dict[str, Any]:
        metrics = self._metrics_of(head)
        if is_even:
            return metrics.compute()
        merge_by_hand(metrics)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*called before the ``update``")  # on a rank without batches
            return metrics.compute()

    def _metrics_of(self, head: str) -> MetricCollection:
        assert self._scoring.metrics is not None
        if head not in self._metrics:
            self._metrics[head] = self._scoring.metrics.clone().to(self._scoring.device)
            self._metrics[head].reset()
        return self._metrics[head]


def _scalars(results: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Each result as numbers: a vector, such as a score per class, is numbered."""
    for name, result in results.items():
        if isinstance(result, int | float) or (isinstance(result, Tensor) and result.numel() == 1):
            yield name, float(result)
        elif isinstance(result, Tensor) and result.ndim == 1:
            yield from ((f"{name}_{i}", value) for i, value in enumerate(result.tolist()))
        else:
            warnings.warn(f"The metric {name!r} is neither a number nor a vector, so it is not logged.", stacklevel=1)
