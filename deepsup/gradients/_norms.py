"""Exact per-sample gradient norms: by a rule for each layer where one is proven to apply, else sample by sample."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..supervision._targets import widen
from ._graph import GraphNode, consumers_of, leaves_of, nodes_below, refuse_reentrant
from ._mixing import keep_samples_apart, may_change
from ._probing import norm_of, probing
from ._rules import Rule, has_rule, rule_for

JOINS_RANKS = (
    "Per-sample norms can't be taken through SyncBatchNorm or another layer that joins the ranks' samples. "
    "Use GroupNorm, or PerSampleBackward() without norms and max_norm."
)
_EXAMINATIONS_KEPT = 16


@dataclass(eq=False)
class _Call:
    layer: nn.Module
    rule: Rule
    x: Tensor
    version: int
    entry: GraphNode
    output: GradientEdge

    def squares(self, gradient: Tensor | None) -> Tensor | float:
        if gradient is None:
            return 0.0
        gradient = widen(gradient)
        return self.rule(self.layer, self.x.to(gradient.dtype) if self.x.is_floating_point() else self.x, gradient)


class SampleNorms:
    """Watches a model's forward pass, to give ``‖∇Lᵢ‖`` over all its trained parameters afterwards.

    Attributes:
        slow: The names of the parameters that took a backward pass per sample in the last step.
    """

    def __init__(self, model: nn.Module) -> None:
        self.slow: list[str] = []
        self._model = model
        self._calls: list[_Call] = []
        self._handles: list[Any] = []
        self._examined: dict[Any, list[bool]] = {}

    def watch(self) -> None:
        """Call this before the forward pass."""
        self.forget()
        layers = [layer for layer in self._model.modules() if has_rule(layer)]
        self._handles = [layer.register_forward_hook(self._record, prepend=True) for layer in layers]

    def forget(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._calls = [], []

    def of(self, losses: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        """The norm for each of ``losses``, shape ``(B,)``, by a backward pass of its own. The graph stays usable.

        ``scale`` multiplies the gradients on their way, as a GradScaler does to keep float16 from underflowing.
        """
        seed = _seed(losses, scale)
        calls, squares = self._divide(losses, seed)
        with probing(self._model, losses.device), torch.no_grad():
            gradients = _backward(losses, [call.output for call in calls], seed)
            for call in reversed(calls):
                squares += call.squares(gradients.pop()) / seed.square()
        return squares.sqrt()

    def on_the_way(self, losses: Tensor, scale: Tensor | float = 1.0) -> Callable[[], Tensor]:
        """Like :meth:`of`, but from the step's own backward, which must start from ``losses`` alone.

        Returns what gives the norms once that has run.
        """
        calls, squares = self._divide(losses, _seed(losses, scale))
        seeds: list[Tensor] = []

        def add(call: _Call, gradients: tuple[Tensor | None, ...]) -> None:
            if seeds:  # else this is someone's probe, which does not pass through `losses`
                with torch.autocast(squares.device.type, enabled=False):
                    squares.add_(call.squares(gradients[call.output.output_nr]) / seeds[-1].square())

        handles = [call.output.node.register_prehook(partial(add, call)) for call in calls]
        handles.append(losses.register_hook(seeds.append))

        def finish() -> Tensor:
            for handle in handles:
                handle.remove()
            return squares.sqrt()

        return finish

    def _divide(self, losses: Tensor, seed: Tensor) -> tuple[list[_Call], Tensor]:
        """The calls that rules cover, and the squared norms over all other parameters."""
        calls = self._calls
        self.forget()
        nodes = nodes_below(losses.grad_fn)
        refuse_reentrant(nodes, "PerSampleBackward(norms=True)")
        if any(map(_joins_ranks, nodes)):
            raise RuntimeError(JOINS_RANKS)
        squares = torch.zeros_like(seed)
        with probing(self._model, losses.device), torch.no_grad():
            calls = self._separate(losses, nodes, _sole_users(calls, nodes, len(losses)))
            reached = set(leaves_of(nodes)) - {parameter for call in calls for parameter in call.layer.parameters()}
            slow = {name: parameter for name, parameter in self._model.named_parameters() if parameter in reached}
            self.slow = list(slow)
            for i, alone in enumerate(seed.diag() if slow else ()):
                found = [g for g in _backward(losses, list(slow.values()), alone) if g is not None]
                squares[i] = sum(norm_of(gradient).square() for gradient in found)
        return calls, squares / seed.square()

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling() or not inputs or not output.requires_grad:
            return None
        x = inputs[0]
        rule = rule_for(layer, x)
        if rule is None or not any(parameter.requires_grad for parameter in layer.parameters()):
            return None
        if output._is_view():  # an in-place operation on a view would cut its node out of the graph
            output = output.clone()
        entry = get_gradient_edge(x).node if x.requires_grad else None
        self._calls.append(_Call(layer, rule, x.detach(), x._version, entry, get_gradient_edge(output)))
        return output

    def _separate(self, losses: Tensor, nodes: list[GraphNode], calls: list[_Call]) -> list[_Call]:
        """The calls in whose output row i is reached by the loss of sample i alone."""
        names = tuple(node.name() for node in nodes)
        training = tuple(module.training for module in self._model.modules())
        key = (len(losses), names, training, tuple(id(call.layer) for call in calls))
        if key not in self._examined or may_change(names):
            if len(self._examined) == _EXAMINATIONS_KEPT:
                self._examined.clear()
            self._examined[key] = keep_samples_apart(losses, nodes, [call.output for call in calls])
        return [call for call, apart in zip(calls, self._examined[key], strict=True) if apart]


def _joins_ranks(node: GraphNode) -> bool:
    module = getattr(node, "_forward_cls", type(node)).__module__
    return module.startswith("torch.distributed") or node.name() == "SyncBatchNormBackward"


def _seed(losses: Tensor, scale: Tensor | float) -> Tensor:
    """The gradient that the step's own backward starts with, so that a probe overflows when that would."""
    return torch.ones_like(losses) * scale / len(losses)


def _backward(losses: Tensor, inputs: list[Any], seed: Tensor) -> list[Any]:
    return list(torch.autograd.grad(losses, inputs, seed, retain_graph=True, allow_unused=True)) if inputs else []


def _sole_users(calls: list[_Call], nodes: list[GraphNode], batch: int) -> list[_Call]:
    """The calls on a whole, still unchanged batch, outside which nothing uses the layer's parameters."""
    consumers, uses = consumers_of(nodes), Counter(call.layer for call in calls)

    def is_sole(call: _Call) -> bool:
        top, *rest = inside = nodes_below(call.output.node, stop=call.entry)
        trained = {parameter for parameter in call.layer.parameters() if parameter.requires_grad}
        private = all(consumer in inside for node in rest for consumer in consumers[node])
        return top in consumers and private and set(leaves_of(inside)) == trained

    intact = [call for call in calls if len(call.x) == batch and call.x._version == call.version]
    return [call for call in intact if uses[call.layer] == 1 and is_sole(call)]
