"""A step as plan → score → reduce → notify, and all that lasts from one step to the next."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ._combine import Combiner
from ._errors import SupervisionError, Warn, WarnOnce
from ._nested import computed, map_tensors
from ._ranks import world_size
from ._term import spec_of
from ._tree import Node, walk
from ._weights import SideWeights, Weight
from .deferred._call import DeferredCall
from .deferred._head import Deferred, Skipped, call_of
from .deferred._history import DeferredHistory
from .planning._agreement import agreed_plan
from .planning._cached_plan import CachedPlan, form_of
from .planning._eval_plan import make_eval_plan
from .planning._layout import Layout
from .planning._plan import Plan, Request, make_plan
from .planning._untrained import Hints
from .scoring._anchors import anchor
from .scoring._entry import Entry, HeadLoss
from .scoring._step import score_step, weighted_sum
from .scoring._targets import Targets


@dataclass(eq=False)
class Breakdown:
    """One step's loss, head by head.

    Attributes:
        total: The scalar to call ``backward`` on.
        losses: Each head's unweighted loss. A head of weight 0 has none, but in eval mode one that fades out does.
        weights: Each head's weight in effect: a float, or a scalar tensor under ``combine``.
        parts: What the losses returned for logging, as ``"<head>/<name>"``.
    """

    total: Tensor
    losses: dict[str, Tensor]
    weights: dict[str, float | Tensor]
    parts: dict[str, Tensor]


class Step(NamedTuple):
    """One call of a criterion, as callbacks, ``check`` and the commands see it."""

    plan: Plan
    scores: dict[str, HeadLoss]
    breakdown: Breakdown

    @property
    def learns(self) -> bool:
        """Whether anything can learn from it: the network, or only the parameters of a loss."""
        return self.plan.training or self.breakdown.total.requires_grad


class Settings(Protocol):
    """The public attributes of a criterion, which its user may change between steps."""

    @property
    def terms(self) -> Iterable[Any]: ...
    @property
    def side_weight(self) -> Weight: ...
    @property
    def side_share(self) -> Weight | None: ...
    @property
    def progress(self) -> float: ...


def sides_of(settings: Settings) -> SideWeights:
    return SideWeights(settings.side_weight, settings.side_share)


Listener = Callable[[Step], None]
ScoreFunction = Callable[[list[Entry]], tuple[dict[str, HeadLoss], Tensor | None]]
"""Scores a training step's entries in the criterion's place, and may also give their weighted sum."""

NO_GRADIENT = "carries no gradient, so nothing learns from it"

_collectors: list[Listener] = []


@contextmanager
def steps_inside() -> Iterator[list[Step]]:
    """The steps of every criterion that is called inside: a subclass may call itself twice, or call another."""
    steps: list[Step] = []
    _collectors.append(steps.append)
    try:
        yield steps
    finally:
        _collectors.pop()


class Engine:
    """The state of a criterion. A copy, or a pickle, starts without listeners and scorer."""

    def __init__(self, main: str | None) -> None:
        self.main = main
        self.layout = Layout()
        self.combiner: Combiner | None = None
        self.warn: Warn = WarnOnce()
        self._listeners: list[Listener] = []
        self._scorer: ScoreFunction | None = None
        self._trial_scorer: ScoreFunction | None = None
        self._hints = Hints()
        self._always_trains = False
        self._cached_plan: CachedPlan | None = None
        self._history = DeferredHistory()

    def __getstate__(self) -> dict[str, Any]:
        return {"main": self.main, "layout": self.layout, "combiner": self.combiner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Engine(state["main"])), layout=state["layout"], combiner=state["combiner"])

    def step(self, settings: Settings, outputs: Any, targets: Any) -> Step:
        nodes = _heads_of(outputs)
        heads = [node.value for node in nodes if node.is_leaf]
        calls = {node.name: call_of(node.value) for node in nodes if isinstance(node.value, Deferred)}
        training = self._always_trains or (torch.is_grad_enabled() and any(head.requires_grad for head in heads))
        like = next(t for head in heads for t in (call_of(head).tensors if isinstance(head, Deferred) else [head]))
        device = "cpu" if like.is_cpu else like.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.step(settings, outputs, targets)

        request = self._request(settings, nodes, Targets(outputs, targets, training=training, has_deferred=bool(calls)))
        if calls:
            self._recall_shapes(request, calls)
        together = training and world_size() > 1
        make = partial(self._plan, request, settings.progress)
        plan = agreed_plan(make) if together else make()
        for entry in plan.skipped() if calls else ():
            entry.weight, entry.has_faded = 0.0, False
        # Losses may sum over ranks, so all take the heads in one order, whatever their dicts' orders.
        scores, total = self._score(sorted(plan.entries, key=lambda e: e.name) if together else plan.entries, training)
        if calls:  # their shapes are known by now
            self._history.note_shapes(calls, training=training)
            plan.layout = plan.layout and Layout.of(plan.selection, plan.main, request.targets.shape(), self.layout)
        self.layout = plan.layout or self.layout
        step = Step(plan, scores, self._reduce(plan, scores, total, like))
        for listener in (*self._listeners, *_collectors):
            listener(step)
        return step

    def read(self, settings: Settings, outputs: Any) -> Plan:
        """The heads of an eval-mode output, for a prediction: a plan with a main head and no entries."""
        nodes, targets = _heads_of(outputs), Targets(outputs, None, training=False)
        return make_eval_plan(self._request(settings, nodes, targets), self.layout, self._hints, scoring=False)

    def replay(self, settings: Settings, outputs: Any, targets: Any, trained: Plan) -> Plan:
        """The plan that an eval-mode output would get after this training step."""
        request = self._request(settings, _heads_of(outputs), Targets(outputs, targets, training=False))
        return make_eval_plan(request, trained.layout or self.layout, Hints(needs_loss=False), scoring=True)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def scoring_with(self, scorer: ScoreFunction, for_trials: ScoreFunction | None = None) -> Iterator[None]:
        """``for_trials`` scores alike and keeps nothing, for steps within :meth:`trial`."""
        if self._scorer is not None:
            raise SupervisionError(
                "This criterion is already scored sample by sample. Use one PerSampleBackward or SampleGradients."
            )
        with self._set(_scorer=scorer, _trial_scorer=for_trials):
            yield

    @contextmanager
    def with_hints(self, hints: Hints) -> Iterator[None]:
        """Inside, eval-mode outputs are read with these hints."""
        with self._set(_hints=hints):
            yield

    @contextmanager
    def trial(self, scorer: ScoreFunction | None = None, warn: Warn | None = None) -> Iterator[list[Step]]:
        """Inside, calls are training steps that reach no listener. They are collected in the list."""
        steps: list[Step] = []
        with self._set(
            _listeners=[steps.append],
            _scorer=scorer or self._trial_scorer,
            _always_trains=True,
            _cached_plan=None,
            layout=self.layout,
            warn=warn or self.warn,
        ):
            yield steps

    @contextmanager
    def _set(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def _request(self, settings: Settings, nodes: list[Node], targets: Targets) -> Request:
        terms = list(settings.terms)
        return Request(nodes, targets, terms, list(map(spec_of, terms)), self.main, sides_of(settings))

    def _plan(self, request: Request, progress: float) -> Plan:
        if not request.targets.training:
            return make_eval_plan(request, self.layout, self._hints, scoring=True)
        if self._cached_plan is not None and self._cached_plan.form == form_of(request):
            return self._cached_plan.plan(request)
        plan = make_plan(request, progress, self.layout)
        self._cached_plan = CachedPlan.of(plan, request)
        return plan

    def _recall_shapes(self, request: Request, calls: dict[str, DeferredCall]) -> None:
        self._history.recall_shapes(calls, training=request.targets.training)
        for node in request.nodes:
            if isinstance(node.value, Skipped):
                calls[node.name].shape = self.layout.shape_of(node.path, request.targets.shape())

    def _score(self, entries: list[Entry], training: bool) -> tuple[dict[str, HeadLoss], Tensor | None]:
        counted = [entry for entry in entries if entry.is_scored]
        if not training or self._scorer is None:
            return score_step(counted, summed=self.combiner is None)
        if any(entry.targets.has_deferred for entry in counted):  # a scorer gets tensors, one for all of a head's terms
            compute = cache(computed)
            for entry in counted:
                entry.node = replace(entry.node, value=map_tensors(compute, entry.node.value, Deferred)).computed()
        return self._scorer(entries)

    def _reduce(self, plan: Plan, scores: dict[str, HeadLoss], total: Tensor | None, like: Tensor) -> Breakdown:
        losses, parts = {}, {}
        weights: dict[str, float | Tensor] = {}
        active, unreached = [], []  # the latter's gradient does not reach the total
        for entry in plan.entries:
            weights[entry.name] = entry.weight
            if (score := scores.get(entry.name)) is not None:
                active.append(entry)
                losses[entry.name] = score.loss
                for key, part in score.parts.items():
                    parts[f"{entry.name}/{key}"] = part
            if plan.training and not (score is not None and score.loss.requires_grad and entry.has_gradient()):
                unreached.append(entry)
        if self.combiner is not None and plan.training and active:
            total, slopes = self.combiner(list(weights), {e.name: losses[e.name] * e.weight for e in active})
            weights.update({entry.name: slopes[entry.name] * entry.weight for entry in active})
        elif total is None and (summed := [entry for entry in active if entry.weight]):
            total = weighted_sum(summed, losses)
        # A loss may return a constant, which is on the CPU and perhaps an integer.
        if total is None or not total.requires_grad or total.is_cpu != like.is_cpu:
            zero = like.new_zeros((), dtype=torch.float32).as_subclass(Tensor)
            total = zero if total is None else zero + total
        for entry in unreached:
            if entry.name in losses:
                self.warn(
                    f"Head {entry.name!r} is supervised, but {'its loss' if entry.has_gradient() else 'it'} "
                    f"{NO_GRADIENT}. Look for a detach(), no_grad or NumPy step, or exclude it."
                )
        if unreached and (tie := anchor(unreached, active, self._history)) is not None:
            total = total + tie
        return Breakdown(total, losses, weights, parts)


def _heads_of(outputs: Any) -> list[Node]:
    if nodes := walk(outputs):
        return nodes
    raise SupervisionError(
        "The network's output has no head. Return floating-point tensors, alone or in lists, tuples, dicts or "
        "dataclasses."
    )
