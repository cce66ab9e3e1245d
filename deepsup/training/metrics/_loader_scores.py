"""Losses and metrics over one pass through a validation or test loader."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ...supervision._engine import Step
from ...supervision._errors import SupervisionError, Warn, listing, unsaid
from ...supervision._patterns import covered
from ...supervision._ranks import from_every_rank, works_alone
from ...supervision._tree import Node
from ._forms import for_torchmetrics
from ._inputs import MetricsAt, Pair, pair_for
from ._labels import check_ignored, guess_at_logits, ignore_too, want_one_column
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
        sample_means: And each loss as a plain mean over samples.
    """

    def __init__(self, scoring: MetricSettings) -> None:
        self.by_head: dict[str, dict[str, float]] = {}
        self.sample_means: dict[str, float] = {}
        self._scoring = scoring
        self._losses = LossMeans(scoring.stage)
        self._metrics: dict[str, MetricCollection] = {}
        self._ignored: dict[str, int] = {}
        self._has_logits: set[str] = set()
        self._updates: Counter[str] = Counter()
        self._main: str | None = None
        self._matched: dict[str, None] = {}
        self._absent: dict[str, None] = {}
        self._entries: dict[str, str] = {}  # the head behind each entry of the breakdown

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, step: Step, samples: int, batch: Any, targets: Any) -> None:
        scoring, entries = self._scoring, step.plan.entries
        if entries:
            self._losses.add(step, samples)
        self._absent |= dict.fromkeys(step.plan.lacks(scoring.heads))
        self._entries |= {entry.name: entry.node.label for entry in entries}
        shown = [entry.node.as_it_came() for entry in entries]
        matched = [entries[i].node for i in sorted({i for pattern in scoring.heads for i in covered(pattern, shown)})]
        self._matched |= dict.fromkeys(node.label for node in matched)
        if scoring.metrics is None:
            return
        main = step.plan.require_main()
        if self._main not in (None, main.label):
            raise SupervisionError(f"The main head was {self._main!r} and is now {main.label!r}. Name it with main=.")
        self._main = main.label
        for node in {node.label: node for node in (*reversed(matched), main)}.values():
            # Whoever overrides metric_inputs has stated what the metrics get.
            warn = scoring.warn if scoring.own_inputs is None else unsaid
            as_it_came = Pair(node.value, targets, None, [], None)
            pair = pair_for(node, step.plan, scoring.metrics_at, warn) if entries else as_it_came
            self._update(node, pair, samples, batch)

    def results(self) -> dict[str, float]:
        """Each tag's value over all ranks. Every rank calls this, and gets the same tags in the same order."""
        scoring, stage = self._scoring, self._scoring.stage
        ranks = from_every_rank((self._losses.read(), self._main, list(self._matched), self._updates, self._ignored))
        sums, mains, matches, updates, ignored = zip(*ranks, strict=True)
        for head, ignore_index in (item for rank in ignored for item in rank.items()):  # for a rank without batches
            ignore_too(self._metrics_of(head), ignore_index)
        results, self.sample_means = self._losses.results(sums)
        rows: dict[str, dict[str, float]] = defaultdict(dict)
        for entry, head in self._entries.items():
            if (tag := f"head_loss/{stage}/{entry}") in results:
                rows[head][f"{entry.removesuffix(head)}loss"] = results[tag]

        main = sorted({name for name in mains if name is not None})
        matched = list(dict.fromkeys(name for names in matches for name in names))
        if len(main) > 1:
            raise SupervisionError(f"The ranks disagree on the main head: {listing(main)}. Name it with main=.")
        if self._absent:
            scoring.warn(
                f"The heads {listing(self._absent)} get no scores, as the network returns them in training only. Give "
                "the module eval_heads=True (module.eval_heads=true for a command), or narrow metric_heads."
            )
        elif main and scoring.heads and not matched:
            scoring.warn(f"metric_heads={list(scoring.heads)} matches no head that is scored in eval mode.")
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

    def _update(self, node: Node, pair: Pair, samples: int, batch: Any) -> None:
        scoring = self._scoring
        try:
            if scoring.own_inputs is not None:
                inputs: Any = scoring.own_inputs(pair.head, pair.target, batch)
            else:
                inputs = pair.unmasked(is_flat=pair.mask is not None and want_one_column(self._metrics_of(node.label)))
            if inputs is not None and len(inputs) == 2 and all(isinstance(each, Tensor) for each in inputs):
                self._leave_out_void(node, pair, inputs[1])
                inputs = self._in_their_forms(node, pair, *inputs)
                inputs = self._as_probabilities(node, pair, inputs[0]), inputs[1]
            if inputs is not None:
                self._metrics_of(node.label).update(*inputs)
                self._updates.update({node.label: 1, f"{node.label} samples": samples})
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            raise SupervisionError(
                f"Head {node.label!r}: the metrics {listing(scoring.metrics or ())} failed: {error} Override "
                "metric_inputs(head, target, batch) to give them what they take; it gets masked pixels too."
            ) from error

    def _leave_out_void(self, node: Node, pair: Pair, target: Tensor) -> None:
        metrics, void, warn = self._metrics_of(node.label), pair.ignore_index, self._scoring.warn
        if self._scoring.own_inputs is not None:
            # It may have dropped or renumbered the labels. If it has not, the void ones are still void.
            labels = (pair.target, target) if void is not None and isinstance(pair.target, Tensor) else ()
            places: list[Any] = [each.flatten().to(target.device, torch.float32) == void for each in labels]
            void, warn = void if places and places[0].any() and torch.equal(*places) else None, unsaid
        if void is not None:
            self._ignored[node.label] = void
            ignore_too(metrics, void)
        for index in {void, *(traits.ignore_index_of_a_part for traits in pair.losses)}:
            if index is not None:
                check_ignored(metrics, target, index, warn)

    def _in_their_forms(self, node: Node, pair: Pair, head: Tensor, labels: Tensor) -> Any:
        metrics, is_prepared = self._metrics_of(node.label), self._scoring.own_inputs is not None
        activation = next(filter(None, (traits.activation for traits in pair.losses)), None)
        activation = activation if not is_prepared or head is pair.head else None
        for metric in metrics.values(copy_state=False):
            if isinstance(metric, MonaiMetric):
                metric.activation, metric.is_prepared = activation, is_prepared
        return for_torchmetrics(metrics, head, labels, activation)

    def _as_probabilities(self, node: Node, pair: Pair, head: Tensor) -> Tensor:
        is_unchanged = self._scoring.own_inputs is None or head is pair.head
        takes_logits = any(traits.activation == "sigmoid" for traits in pair.losses)
        if not (is_unchanged and takes_logits and guess_at_logits(self._metrics_of(node.label))):
            return head
        # A network may return probabilities in eval mode, so logits must first show themselves.
        if node.label not in self._has_logits and ((head < 0) | (head > 1)).any():
            self._has_logits.add(node.label)
            if self._updates[node.label]:
                self._scoring.warn(
                    f"The first logits of head {node.label!r} all lay in 0..1, and the metrics took them for "
                    "probabilities. Return head.sigmoid() from metric_inputs."
                )
        return head.sigmoid() if node.label in self._has_logits else head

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
