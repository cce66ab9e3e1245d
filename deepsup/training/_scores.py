"""Losses and metrics over one pass through a validation or test loader."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..supervision._criterion import Breakdown
from ..supervision._errors import SupervisionError, listing
from ..supervision._patterns import covered
from ..supervision._ranks import from_every_rank

Metrics = Metric | MetricCollection | Mapping[str, Metric] | list[Metric]


def as_collection(metrics: Metrics | None) -> MetricCollection | None:
    if metrics is None or isinstance(metrics, MetricCollection):
        return metrics
    members: Any = dict(metrics) if isinstance(metrics, Mapping) else metrics
    return MetricCollection(members, compute_groups=False) if isinstance(members, Metric) or members else None


class Scores:
    def __init__(self, stage: str, metrics: Metrics | None, patterns: tuple[str, ...], device: torch.device) -> None:
        self._stage = stage
        self._template = as_collection(metrics)
        self._patterns = patterns
        self._device = device
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._counts: dict[tuple[str, ...], int] = defaultdict(int)
        self._metrics: dict[str, MetricCollection] = {}
        self._main: str | None = None
        self._matched: dict[str, None] = {}
        self.by_head: dict[str, dict[str, float]] = {}  # the results of the matched heads again, as a table
        self._entries: dict[str, str] = {}  # the head behind each entry of the breakdown

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, breakdown: Breakdown, samples: int, batch: Any, own_inputs: Callable[..., Any] | None) -> None:
        by_head = {**breakdown.losses, **breakdown.parts}
        tags = (f"{self._stage}/loss", *(f"head_loss/{self._stage}/{name}" for name in by_head))
        values = torch.stack([value.detach().float() for value in (breakdown.total, *by_head.values())])
        self._sums[tags] = self._sums.get(tags, 0) + values * samples
        self._counts[tags] += samples
        nodes = [head.node for head in breakdown._heads]
        self._entries |= {head.name: head.node.name for head in breakdown._heads}
        hits = {i for pattern in self._patterns for i in covered(pattern, nodes)}
        self._matched |= dict.fromkeys(nodes[i].name for i in sorted(hits))
        if self._template is None:
            return
        for name, head, target, mask in self._scored(breakdown):
            try:
                inputs = own_inputs(head, target, batch) if own_inputs else _unmasked(head, target, mask)
                if inputs is not None:
                    self._metrics_of(name).update(*inputs)
            except (ValueError, RuntimeError, TypeError, IndexError) as error:
                raise SupervisionError(
                    f"Head {name!r}: the metrics {listing(self._template)} failed: {error} Override "
                    "metric_inputs(head, target, batch) to give them what they take."
                ) from error

    def results(self, on_computed: Callable[[str, str, MetricCollection], None]) -> dict[str, float]:
        """Each tag's value over all ranks. Every rank calls this, and gets the same tags in the same order."""
        mine = [(tags, sums.tolist(), self._counts[tags]) for tags, sums in self._sums.items()]
        everyone = from_every_rank((mine, self._main, list(self._matched)))
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for tags, values, count in (row for rows, _, _ in everyone for row in rows):
            for tag, value in zip(tags, values, strict=True):
                sums[tag] += value
                counts[tag] += count
        results = {tag: sums[tag] / counts[tag] for tag in sums}
        rows: dict[str, dict[str, float]] = defaultdict(dict)
        for entry, head in self._entries.items():
            if (tag := f"head_loss/{self._stage}/{entry}") in results:
                rows[head][f"{entry.removesuffix(head)}loss"] = results[tag]

        mains = sorted({main for _, main, _ in everyone if main is not None})
        matched = list(dict.fromkeys(name for _, _, names in everyone for name in names))
        if len(mains) > 1:
            raise SupervisionError(f"The ranks disagree on the main head: {listing(mains)}. Name it with main=.")
        if mains and self._patterns and not matched:
            warnings.warn(
                f"metric_heads={list(self._patterns)} matches no head that is scored in eval mode.",
                stacklevel=1,
            )
        for head in dict.fromkeys([*mains, *matched]) if self._template else ():
            for metric, value in _scalars(self._metrics_of(head).compute()):
                if metric == "loss":
                    raise SupervisionError(f"A metric named 'loss' would hide {self._stage}/loss. Rename it.")
                rows[head][metric] = value
                if head in mains:
                    results[f"{self._stage}/{metric}"] = value
                if head in matched:
                    results[f"{self._stage}/{metric}/{head}"] = value
            on_computed(self._stage, head, self._metrics[head])
        self.by_head = {head: rows.get(head, {}) for head in matched}
        return results

    def _scored(self, breakdown: Breakdown) -> Iterator[tuple[str, Any, Any, Any]]:
        """The main head and those that the patterns match, each with the target and mask of its first term."""
        main = breakdown._selection.answer()
        if self._main not in (None, main.name):
            raise SupervisionError(f"The main head was {self._main!r} and is now {main.name!r}. Name it with main=.")
        self._main = main.name
        done = set()
        for head in breakdown._heads:
            node = head.node
            if node.name not in done and (node.name == main.name or node.name in self._matched):
                done.add(node.name)
                yield node.name, *head.pair(), head.fit().mask
        if main.name not in done:  # a container of heads, or an output that no term scores
            head = next((head for head in breakdown._heads if head.node.lies_in(main)), breakdown._heads[0])
            yield main.name, main.value, head.targets.choose(head.term._target), None

    def _metrics_of(self, head: str) -> MetricCollection:
        assert self._template is not None
        if head not in self._metrics:
            self._metrics[head] = self._template.clone().to(self._device)
            self._metrics[head].reset()
        return self._metrics[head]


def _unmasked(head: Any, target: Any, mask: Any) -> tuple[Any, Any] | None:
    """The pixels that count: ``(N,)`` twice, or ``(N, C)`` with ``(N,)`` for a label map; or ``None``."""
    if not (isinstance(head, Tensor) and isinstance(target, Tensor) and isinstance(mask, Tensor)):
        return head, target
    counted = (mask if mask.ndim == head.ndim else mask.unsqueeze(1)) != 0
    if head.numel() == target.numel():
        counted, target = counted.expand_as(head), target.reshape_as(head)
    else:
        head = head.movedim(1, -1)
        counted, target = counted.any(1).expand(head.shape[:-1]), target.reshape(head.shape[:-1])
    return (head[counted], target[counted]) if counted.any() else None


def _scalars(results: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Each result as numbers: a vector, such as a score per class, is numbered."""
    for name, result in results.items():
        if isinstance(result, int | float) or (isinstance(result, Tensor) and result.numel() == 1):
            yield name, float(result)
        elif isinstance(result, Tensor) and result.ndim == 1:
            yield from ((f"{name}_{i}", value) for i, value in enumerate(result.tolist()))
        else:
            warnings.warn(f"The metric {name!r} is neither a number nor a vector, so it is not logged.", stacklevel=1)
