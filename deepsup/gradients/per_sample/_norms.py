"""Exact per-sample gradient norms: by a rule for each layer where one is proven to apply, else sample by sample."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..._torch_private import (
    function_of,
    has_gradient_hook,
    hooks_its_parameters,
    is_view,
    running_backward,
    version_of,
)
from ...supervision._criterion import DeepSupervisionLoss
from ...supervision._errors import SupervisionError, listing
from ...supervision._nested import widen
from .._graph import GraphNode, consumers_of, leaves_of, nodes_below, refuse_reentrant
from .._probing import PassingHook, norm_of, probing
from ._mixing import keep_samples_apart, may_change
from ._rules import Rule, has_rule, rule_for

JOINS_RANKS = (
    "Per-sample norms can't be taken through SyncBatchNorm or another layer that joins the ranks' samples. "
    "Use GroupNorm, or go without norms and max_norm."
)
_EXAMINATIONS_KEPT = 16
_ROUNDING = 2e-2  # between a sum of gradients and the gradient of the sum, in half precision

_examinations: WeakKeyDictionary[nn.Module, dict[Any, list[bool]]] = WeakKeyDictionary()


@dataclass(eq=False)
class Call:
    """One call of a layer that has a rule."""

    layer: nn.Module
    rule: Rule
    x: Tensor
    version: int
    entry: GraphNode
    output: GradientEdge
    parameters: set[Tensor]

    def squares(self, gradient: Tensor | None) -> Tensor | float:
        if gradient is None:
            return 0.0
        gradient = widen(gradient)
        return self.rule(self.layer, self.x.to(gradient.dtype) if self.x.is_floating_point() else self.x, gradient)


class SampleNorms:
    """Records a model's forward pass, to give ``‖∇Lᵢ‖`` over its and the criterion's trained parameters afterwards.

    ``seed`` is the gradient that the step's own backward brings to the losses, so that a probe overflows when it would.

    Attributes:
        slow: The names of the model's parameters that took a backward pass per sample in the last step.
    """

    def __init__(self, model: nn.Module, criterion: DeepSupervisionLoss, who: str) -> None:
        self.slow: list[str] = []
        self._model, self._criterion, self._who = model, criterion, who
        self._calls: list[Call] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.calls_behind, [])
            for layer in filter(has_rule, self._model.modules()):
                stack.enter_context(layer.register_forward_hook(PassingHook(self._record), prepend=True))
            yield

    def calls_behind(self, nodes: list[GraphNode]) -> list[Call]:
        """The recorded calls that are part of this graph. All others are forgotten."""
        graph = set(nodes)
        self._calls = [call for call in self._calls if call.output.node in graph]
        return list(self._calls)

    def of(self, losses: Tensor, nodes: list[GraphNode], calls: list[Call], seed: Tensor) -> Tensor:
        """The norm for each of ``losses``, shape ``(B,)``, by a backward pass of its own. The graph stays usable."""
        seed = torch.where(seed == 0, 1 / len(seed), seed)
        calls, squares = self._divide(losses, nodes, calls, seed)
        with probing(self._model, losses.device, nodes), torch.no_grad():
            # What autograd.grad returns has passed a hook on that output only if the layer's own backward was not run.
            with _adding(calls, squares, seed) as done:
                gradients = _backward(losses, [call.output for call in calls], seed)
            for call, gradient in zip(calls, gradients, strict=True):
                squares += 0 if call in done else call.squares(gradient) / seed.square()
        return squares.sqrt()

    @contextmanager
    def on_the_way(self, losses: Tensor, nodes: list[GraphNode], calls: list[Call], seed: Tensor) -> Iterator[Tensor]:
        """The squared norms, which fill up as the step's own backward runs. It must start from ``losses`` alone."""
        calls, squares = self._divide(losses, nodes, calls, seed)
        with _adding(calls, squares, seed):
            yield squares

    def _divide(
        self, losses: Tensor, nodes: list[GraphNode], calls: list[Call], seed: Tensor
    ) -> tuple[list[Call], Tensor]:
        """The calls that rules cover, and the squared norms over all other parameters."""
        refuse_reentrant(nodes, f"{self._who}(norms=True)")
        if any(map(_joins_ranks, nodes)):
            raise RuntimeError(JOINS_RANKS)
        of_criterion = {parameter: f"criterion.{name}" for name, parameter in self._criterion.named_parameters()}
        names = of_criterion | {parameter: name for name, parameter in self._model.named_parameters()}
        reached = leaves_of(nodes)
        if any(isinstance(leaf, nn.Parameter) and leaf not in names for leaf in reached):
            raise SupervisionError(
                f"The loss depends on trained parameters outside the model that {self._who} was given, which the norms "
                "would leave out. Give it a module that holds them all, or freeze them."
            )
        with probing(self._model, losses.device, nodes), torch.no_grad():
            calls = self._separate(losses, nodes, _sole_users(calls, nodes, len(losses)))
            left = set(reached) - {parameter for call in calls for parameter in call.layer.parameters()}
            slow: dict[Tensor, str] = {parameter: name for parameter, name in names.items() if parameter in left}
            self.slow = [name for parameter, name in slow.items() if parameter not in of_criterion]
            return calls, self._one_by_one(losses, slow, seed) / seed.square()

    def _one_by_one(self, losses: Tensor, parameters: dict[Tensor, str], seed: Tensor) -> Tensor:
        squares = torch.zeros_like(seed)
        hooked = [parameter for parameter in parameters if has_gradient_hook(parameter)]
        sums, sizes = dict.fromkeys(hooked, seed.new_zeros(())), dict.fromkeys(hooked, seed.new_zeros(()))
        for i, alone in enumerate(seed.diag() if parameters else ()):
            for parameter, gradient in zip(parameters, _backward(losses, list(parameters), alone), strict=True):
                if gradient is not None:
                    squares[i] += (norm := norm_of(gradient)).square()
                    if parameter in sums:
                        sums[parameter], sizes[parameter] = (
                            sums[parameter] + gradient.to_dense(),
                            sizes[parameter] + norm,
                        )
        # A hook has run on each sample's gradient. That is the sample's share of the step only if the hook is linear.
        wholes = zip(hooked, _backward(losses, hooked, seed), strict=True)
        differs = {p: norm_of(sums[p] - g.to_dense()) > _ROUNDING * sizes[p] for p, g in wholes if g is not None}
        if differs and torch.stack(list(differs.values())).any():  # one wait for a GPU, however many hooks
            odd = [parameter for parameter in differs if differs[parameter]]
            raise RuntimeError(
                f"{self._who} can't split the gradient of {listing(parameters[p] for p in odd)} by sample, as a hook "
                "changes it in a way that is not linear. Change .grad after the backward instead."
            )
        return squares

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling() or not inputs or not output.requires_grad or running_backward() is not None:
            return None
        x = inputs[0]
        rule = rule_for(layer, x)
        if rule is None or not any(parameter.requires_grad for parameter in layer.parameters()):
            return None
        if is_view(output):
            output = output.clone()
        entry = get_gradient_edge(x).node if x.requires_grad else None
        self._calls.append(
            Call(layer, rule, x.detach(), version_of(x), entry, get_gradient_edge(output), set(layer.parameters()))
        )
        return output

    def _separate(self, losses: Tensor, nodes: list[GraphNode], calls: list[Call]) -> list[Call]:
        """The calls in whose output row i is reached by the loss of sample i alone."""
        names = tuple(node.name() for node in nodes)
        training = tuple(module.training for module in self._model.modules())
        key = (len(losses), names, training, tuple(id(call.layer) for call in calls))
        examined = _examinations.setdefault(self._model, {})
        if key not in examined or may_change(names):
            if len(examined) == _EXAMINATIONS_KEPT:
                examined.clear()
            examined[key] = keep_samples_apart(losses, nodes, [call.output for call in calls])
        return [call for call, apart in zip(calls, examined[key], strict=True) if apart]


@contextmanager
def _adding(calls: list[Call], squares: Tensor, seed: Tensor) -> Iterator[set[Call]]:
    """Adds each call's part to ``squares`` as a backward reaches it. Gives the calls that were reached."""
    done: set[Call] = set()

    def add(call: Call, gradients: tuple[Tensor | None, ...]) -> None:
        with torch.autocast(squares.device.type, enabled=False):
            squares.add_(call.squares(gradients[call.output.output_nr]) / seed.square())
        done.add(call)

    with ExitStack() as hooks:
        for call in calls:
            hooks.enter_context(call.output.node.register_prehook(partial(add, call)))
        yield done


def _joins_ranks(node: GraphNode) -> bool:
    module = function_of(node).__module__
    return module.startswith("torch.distributed") or node.name() == "SyncBatchNormBackward"


def _backward(losses: Tensor, inputs: list[Any], seed: Tensor) -> list[Any]:
    return list(torch.autograd.grad(losses, inputs, seed, retain_graph=True, allow_unused=True)) if inputs else []


def _sole_users(calls: list[Call], nodes: list[GraphNode], batch: int) -> list[Call]:
    """The calls on a whole, still unchanged batch, outside which nothing uses or hooks the layer's parameters."""
    consumers, uses = consumers_of(nodes), Counter(call.layer for call in calls)

    def is_sole(call: Call) -> bool:
        _, *rest = inside = nodes_below(call.output.node, stop=call.entry)
        trained = {parameter for parameter in call.layer.parameters() if parameter.requires_grad}
        private = all(consumer in inside for node in rest for consumer in consumers[node])
        hooked = hooks_its_parameters(call.layer) or any(map(has_gradient_hook, trained))
        own = call.parameters == set(call.layer.parameters())  # functional_call swaps them for a call
        return own and private and not hooked and set(leaves_of(inside)) == trained

    intact = [call for call in calls if len(call.x) == batch and version_of(call.x) == call.version]
    return [call for call in intact if uses[call.layer] == 1 and is_sole(call)]
