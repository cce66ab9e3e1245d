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
from ..supervision._patterns import matches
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
        self.by_head: dict[str, dict[str, float]] = defaultdict(dict)  # the results again, as a table

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, breakdown: Breakdown, samples: int, metric_inputs: Callable[[Any, Any], tuple[Any, ...]]) -> None:
        by_head = {**breakdown.losses, **breakdown.parts}
        tags = (f"{self._stage}/loss", *(f"head_loss/{self._stage}/{name}" for name in by_head))
        values = torch.stack([value.detach().float() for value in (breakdown.total, *by_head.values())])
        self._sums[tags] = self._sums.get(tags, 0) + values * samples
        self._counts[tags] += samples
        if self._template is None:
            return
        for name, pair in self._pairs(breakdown):
            try:
                self._metrics_of(name).update(*metric_inputs(*pair))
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
        for tag, value in results.items():
            if tag.startswith("head_loss/"):
                self.by_head[tag.split("/", 2)[2]]["loss"] = value

        mains = sorted({main for _, main, _ in everyone if main is not None})
        matched = list(dict.fromkeys(name for _, _, names in everyone for name in names))
        if len(mains) > 1:
            raise SupervisionError(f"The ranks disagree on the main head: {listing(mains)}. Name it with main=.")
        if mains and self._patterns and not matched:
            warnings.warn(
                f"metric_heads={list(self._patterns)} matches no head that is scored in eval mode.",
                stacklevel=1,
            )
        for head in dict.fromkeys([*mains, *matched]):
            for metric, value in _scalars(self._metrics_of(head).compute()):
                if metric == "loss":
                    raise SupervisionError(f"A metric named 'loss' would hide {self._stage}/loss. Rename it.")
                self.by_head[head][metric] = value
                if head in mains:
                    results[f"{self._stage}/{metric}"] = value
                if head in matched:
                    results[f"{self._stage}/{metric}/{head}"] = value
            on_computed(self._stage, head, self._metrics[head])
        return results

    def _pairs(self, breakdown: Breakdown) -> Iterator[tuple[str, tuple[Any, Any]]]:
        """The main head and those that the patterns match, each with the target of its first term."""
        main = breakdown._selection.answer()
        if self._main not in (None, main.name):
            raise SupervisionError(f"The main head was {self._main!r} and is now {main.name!r}. Name it with main=.")
        self._main = main.name
        done = set()
        for head in breakdown._heads:
            node = head.node
            if any(pattern == node.name or matches(pattern, node.path) for pattern in self._patterns):
                self._matched[node.name] = None
            if node.name not in done and (node.name == main.name or node.name in self._matched):
                done.add(node.name)
                yield node.name, head.pair()
        if main.name not in done:  # a container of heads, or an output that no term scores
            head = next((head for head in breakdown._heads if head.node.lies_in(main)), breakdown._heads[0])
            yield main.name, (main.value, head.targets.choose(head.term._target))

    def _metrics_of(self, head: str) -> MetricCollection:
        assert self._template is not None
        if head not in self._metrics:
            self._metrics[head] = self._template.clone().to(self._device)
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
