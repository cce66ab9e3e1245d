"""Exact per-sample gradient norms: by a rule for each operation where one is proven to apply, else sample by sample."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ..._autograd_nodes import GraphNode, leaves_of
from ..._torch_private import function_of, has_gradient_hook, hooks_its_parameters
from ...supervision._criterion import DeepSupervisionLoss
from ...supervision._errors import SupervisionError, listing
from ...supervision._nested import widen
from .._graph import Gradients, Graph, refuse_reentrant
from .._probing import in_own_backward, norm_of, probing
from ._collector import Collector
from ._examination import examine
from ._layout import Layout
from ._uses import derived_nodes, plan_norms, possible_uses

JOINS_RANKS = (
    "Per-sample norms can't be taken through SyncBatchNorm or another layer that joins the ranks' samples. "
    "Use GroupNorm, or go without norms and max_norm."
)
_ROUNDING = 2e-2  # between a sum of gradients and the gradient of the sum, in half precision


class SampleNorms:
    """Gives ``‖∇Lᵢ‖`` over a model's and a criterion's trained parameters, from the graph behind the losses.

    ``seed`` is the gradient that the step's own backward brings to the losses, so that a probe overflows when it would.

    Attributes:
        slow: The names of the model's parameters that took a backward pass per sample in the last step.
    """

    def __init__(self, model: nn.Module, criterion: DeepSupervisionLoss, who: str) -> None:
        self.slow: list[str] = []
        self._model, self._criterion, self._who = model, criterion, who

    def of(self, losses: Tensor, graph: Graph, seed: Tensor) -> Tensor:
        """The norm for each of ``losses``, shape ``(B,)``, by a backward pass of its own. The graph stays usable."""
        seed = torch.where(seed == 0, 1 / len(seed), seed)
        with probing(self._model, losses.device, graph.nodes), torch.no_grad():
            collector, slow = self._start(losses, graph, seed)
            graph.visit(losses, seed, collector.nodes, collector.take)
            return _total(collector.norms() + slow, seed)

    @contextmanager
    def on_the_way(self, losses: Tensor, graph: Graph, seed: Tensor, done: Callable[[Tensor], None]) -> Iterator[None]:
        """Takes them as the step's own backward runs inside, which must start from ``losses`` alone."""
        with probing(self._model, losses.device, graph.nodes), torch.no_grad():
            collector, slow = self._start(losses, graph, seed)
        with ExitStack() as hooks:
            for node in collector.nodes:
                hooks.enter_context(node.register_prehook(partial(collector.take, node)))
            yield
        done(_total(collector.norms() + slow, seed))

    def _start(self, losses: Tensor, graph: Graph, seed: Tensor) -> tuple[Collector, list[Tensor]]:
        """What will take the norms that rules cover, and the norms over all other parameters."""
        refuse_reentrant(graph.nodes, f"{self._who}(norms=True)")
        if any(map(_joins_ranks, graph.nodes)):
            raise RuntimeError(JOINS_RANKS)
        of_criterion = {parameter: f"criterion.{name}" for name, parameter in self._criterion.named_parameters()}
        names = of_criterion | {parameter: name for name, parameter in self._model.named_parameters()}
        if any(isinstance(leaf, nn.Parameter) and leaf not in names for leaf in leaves_of(graph.nodes)):
            raise SupervisionError(
                f"The loss depends on trained parameters outside the model that {self._who} was given, which the norms "
                "would leave out. Give it a module that holds them all, or freeze them."
            )
        derived = derived_nodes(graph, names)
        facts = examine(self._model, graph, losses, possible_uses(graph, derived), derived)
        ruleless = {parameter for parameter in names if has_gradient_hook(parameter) or parameter.is_complex()}
        ruleless.update(*(module.parameters() for module in self._model.modules() if hooks_its_parameters(module)))
        routes, local, rest = in_own_backward(partial(plan_norms, graph, names, facts, ruleless))

        slow = {*rest, *(parameter for each in local.values() for parameter in each)}
        self.slow = [name for parameter, name in names.items() if parameter in slow and parameter not in of_criterion]
        norms: list[Tensor] = []
        linearity = _Linearity(self._who, names)
        arrived: dict[GraphNode, Gradients] = {}
        graph.visit(losses, seed, local, arrived.__setitem__)
        for node, gradients in arrived.items():
            layouts = facts.layouts[node]
            if all(gradient is None or output in layouts for output, gradient in enumerate(gradients)):
                norms += _one_by_one(node, gradients, layouts, local[node], linearity)
            else:
                rest += local[node]
        norms += _one_by_one(losses.grad_fn, (seed,), {0: Layout(0, 1, len(seed), 1)}, rest, linearity)
        linearity.require()
        return Collector(routes), norms


class _Linearity:
    """A hook has run on each sample's gradient. That is the sample's share of the step only if the hook is linear."""

    def __init__(self, who: str, names: dict[nn.Parameter, str]) -> None:
        self._who, self._names = who, names
        self._sums: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._differs: dict[Tensor, Tensor] = {}

    def add(self, parameter: Tensor, gradient: Tensor, norm: Tensor) -> None:
        total, size = self._sums.get(parameter, (0, 0))
        self._sums[parameter] = total + gradient.to_dense(), size + norm

    def compare(self, parameter: Tensor, whole: Tensor) -> None:
        total, size = self._sums.pop(parameter)
        self._differs[parameter] = norm_of(total - whole.to_dense()) > _ROUNDING * size

    def require(self) -> None:
        if self._differs and torch.stack(list(self._differs.values())).any():  # one wait for a GPU, however many hooks
            odd = [name for parameter, name in self._names.items() if self._differs.get(parameter)]
            raise RuntimeError(
                f"{self._who} can't split the gradient of {listing(odd)} by sample, as a hook changes it in a way that "
                "is not linear. Change .grad after the backward instead."
            )


def _one_by_one(
    node: GraphNode, gradients: Gradients, layouts: dict[int, Layout], parameters: list[Tensor], linearity: _Linearity
) -> list[Tensor]:
    """A backward pass for each sample, from the ``gradients`` of a node that all paths to ``parameters`` go through."""
    given = {output: gradient for output, gradient in enumerate(gradients) if gradient is not None}
    if not parameters or not given:
        return []

    def backward(inputs: list[Tensor], sent: dict[int, Tensor]) -> dict[Tensor, Tensor]:
        # The gradients have passed the hooks on the node's outputs. What a second passing makes of them is discarded.
        with node.register_prehook(lambda _: tuple(map(sent.get, range(len(gradients))))):
            edges = [GradientEdge(node, output) for output in sent]
            found = torch.autograd.grad(edges, inputs, list(sent.values()), retain_graph=True, allow_unused=True)
        return {parameter: each for parameter, each in zip(inputs, found, strict=True) if each is not None}

    batch = next(iter(layouts.values())).batch
    norms: dict[Tensor, dict[int, Tensor]] = defaultdict(dict)
    for i in range(batch):
        alone = {output: layouts[output].only(i, gradient) for output, gradient in given.items()}
        for parameter, gradient in backward(parameters, alone).items():
            norms[parameter][i] = norm = norm_of(gradient)
            if has_gradient_hook(parameter):
                linearity.add(parameter, gradient, norm)
    if hooked := list(filter(has_gradient_hook, norms)):
        for parameter, whole in backward(hooked, given).items():
            linearity.compare(parameter, whole)
    zero = widen(parameters[0].real.new_zeros(()))
    return [torch.stack([each.get(i, zero) for i in range(batch)]) for each in norms.values()]


def _total(norms: list[Tensor], seed: Tensor) -> Tensor:
    if not norms:
        return torch.zeros_like(seed)
    total: Tensor = torch.linalg.vector_norm(torch.stack([each.to(seed) for each in norms]), dim=0)
    return total / seed.abs()


def _joins_ranks(node: GraphNode) -> bool:
    module = function_of(node).__module__
    return module.startswith("torch.distributed") or node.name() == "SyncBatchNormBackward"
