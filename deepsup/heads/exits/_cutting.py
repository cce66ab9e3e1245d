"""A network's exported graph, cut into one stage for each head, so that samples can leave between stages."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from ...supervision._errors import SupervisionError, first_line

Values = dict[str, Tensor]


def _eval_batch_norm(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weight, bias, mean, variance, momentum, eps = arguments
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


# On one small sample, a graph runs about a fifth faster on these functions than on the operators that they stand for.
_DIRECT: dict[str, Callable[..., Any]] = {
    "aten._native_batch_norm_legit_no_training.default": _eval_batch_norm,
    "aten.add.Tensor": torch.add,
    "aten.clone.default": torch.clone,
    "aten.conv1d.default": torch.conv1d,
    "aten.conv2d.default": torch.conv2d,
    "aten.conv3d.default": torch.conv3d,
    "aten.detach.default": torch.detach,
    "aten.layer_norm.default": torch.layer_norm,
    "aten.linear.default": nn.functional.linear,
    "aten.mean.dim": torch.mean,
    "aten.mul.Tensor": torch.mul,
    "aten.relu.default": torch.relu,
    "aten.view.default": torch.reshape,  # not view: what is left of a batch may have other strides
}


@dataclass(frozen=True)
class Stage:
    """What one head needs beyond the earlier ones.

    Attributes:
        graph: From the values that it ``takes``, its weights and its sizes, to the logits and the values that it
            ``gives``.
        weights: Each fetches one from the network, which may have loaded others meanwhile.
        sizes: Its integers that depend on the batch size.
        axes: The batch axis of each value that a later stage takes; ``None`` for one that all samples share.
    """

    graph: Callable[..., Any]
    takes: list[str]
    weights: list[Callable[[], Any]]
    sizes: Callable[[int], list[int]]
    gives: list[str]
    axes: dict[str, int | None]

    def run(self, values: Values, count: int) -> tuple[Tensor, Values]:
        """The logits of ``count`` samples, and the values that are still needed."""
        weights = [fetch() for fetch in self.weights]
        logits, *given = self.graph(*map(values.__getitem__, self.takes), *weights, *self.sizes(count))
        values = values | dict(zip(self.gives, given, strict=True))
        return logits, {name: values[name] for name in self.axes}

    def keep(self, values: Values, rows: Tensor) -> Values:
        """The values of these samples alone. Unlike ``index_select``, indexing keeps a layout."""
        return {
            name: values[name] if axis is None else values[name][(slice(None),) * axis + (rows,)]
            for name, axis in self.axes.items()
        }


@dataclass(frozen=True)
class Cut:
    """The stages, the names of the first one's values, and the largest batch that the graph holds for."""

    stages: list[Stage]
    inputs: list[str]
    most: float


def cut(network: nn.Module, example: list[Tensor], names: Sequence[str]) -> Cut:
    """``network`` maps a list of tensors to the heads of these names. Export fixes a batch of 1, so give it more."""
    try:
        program = torch.export.export(network, (example,), dynamic_shapes=([{0: Dim.DYNAMIC}] * len(example),))
        program = program.run_decompositions({})  # else a write through a view would be lost with its stage
    except Exception as error:
        raise SupervisionError(
            f"EarlyExit needs the network's graph at any batch size, and torch.export failed: {first_line(error)}. "
            "Take Python's decisions on values out of forward, and write x.shape[0] for len(x)."
        ) from error
    nodes = {node.name: node for node in program.graph.nodes}
    inputs = [nodes[str(name)] for name in program.graph_signature.user_inputs]
    symbols = {node.meta["val"].shape[0].node.expr for node in inputs}
    weights = _weights(program, network)
    heads = [nodes[str(name)] for name in program.graph_signature.user_outputs]
    stage_of = _assign(heads, lambda node: node.op != "call_function" or _is_size(node)) | dict.fromkeys(inputs, -1)

    stages = []
    for index, head in enumerate(heads):
        own = [node for node in nodes.values() if stage_of.get(node) == index]
        live = [
            node
            for node, stage in stage_of.items()
            if stage <= index and (node in heads[index + 1 :] or any(stage_of.get(u, -1) > index for u in node.users))
        ]
        axes = {node.name: _batch_axis(node, symbols, names[index]) for node in live}
        stages.append(_stage(program, own, head, [node for node in live if node in own], weights, symbols, axes))
    most = min(float(program.range_constraints[symbol].upper) for symbol in symbols)
    return Cut(stages, [node.name for node in inputs], most)


def _weights(program: ExportedProgram, network: nn.Module) -> dict[str, Callable[[], Any]]:
    weights: dict[str, Callable[[], Any]] = {}
    own = {name for find in (network.named_parameters, network.named_buffers) for name, _ in find("", True, False)}
    for spec in program.graph_signature.input_specs:
        if spec.target in own:
            owner, _, name = spec.target.rpartition(".")
            weights[spec.arg.name] = functools.partial(_fetch, network.get_submodule(owner), name)
        elif spec.target is not None:
            weights[spec.arg.name] = functools.partial(program.constants.get, spec.target)
    return weights


def _fetch(owner: nn.Module, name: str) -> Any:
    try:
        return owner.__getattr__(name)  # getattr looks here last, which takes several times as long
    except AttributeError:  # it was pruned or parametrized meanwhile
        return getattr(owner, name)


def _assign(heads: list[fx.Node], is_free: Callable[[fx.Node], bool]) -> dict[fx.Node, int]:
    """Each operation goes to the first head that needs it, and an item of a tuple goes with the tuple."""
    stage_of: dict[fx.Node, int] = {}
    for index, head in enumerate(heads):
        waiting = [head]
        while waiting:
            if (node := waiting.pop()) not in stage_of and not is_free(node):
                stage_of[node] = index
                waiting += node.all_input_nodes
    for node in stage_of:
        if node.target is operator.getitem:
            stage_of[node] = stage_of[node.all_input_nodes[0]]
    return stage_of


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _batch_axis(node: fx.Node, symbols: set[Any], head: str) -> int | None:
    shape = getattr(node.meta["val"], "shape", None)
    varying = [(axis, n.node.expr) for axis, n in enumerate(shape or ()) if isinstance(n, torch.SymInt)]
    varying = [(axis, length) for axis, length in varying if length.free_symbols]
    if shape is None or len(varying) > 1 or any(length not in symbols for _, length in varying):
        place, _ = [*node.meta.get("nn_module_stack", {}).values()][-1:][0] or (node.name, None)
        raise SupervisionError(
            f"EarlyExit can't cut the network at the head {head!r}: later layers need a value of {place!r} that has no "
            f"axis with one row for each sample ({node.meta['val']}). Put the head on a whole block's output."
        )
    return varying[0][0] if varying else None


def _stage(
    program: ExportedProgram,
    own: list[fx.Node],
    head: fx.Node,
    gives: list[fx.Node],
    weights: dict[str, Callable[[], Any]],
    symbols: set[Any],
    axes: dict[str, int | None],
) -> Stage:
    needed = dict.fromkeys([*(source for node in own for source in node.all_input_nodes), head])
    outside = [node for node in needed if node not in set(own)]
    sizes, fetched = [node for node in outside if _is_size(node)], [node for node in outside if node.name in weights]
    subgraphs = [node for node in outside if node.op == "get_attr"]
    takes = [node for node in outside if node not in {*sizes, *fetched, *subgraphs}]
    formulas = [node.meta["val"].node.expr for node in sizes]
    if any(formula.free_symbols - symbols for formula in formulas):
        raise SupervisionError(
            "EarlyExit can't cut a network whose shapes depend on values, as after a boolean index. Mask them instead."
        )

    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in (*takes, *fetched, *sizes)}
    for node in (*subgraphs, *own):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].target = _DIRECT.get(str(node.target), node.target)
    graph.output([copies[node] for node in (head, *gives)])
    return Stage(
        fx.GraphModule(program.graph_module, graph).forward,
        [node.name for node in takes],
        [weights[node.name] for node in fetched],
        functools.cache(lambda count: [int(each.subs(dict.fromkeys(symbols, count))) for each in formulas]),
        [node.name for node in gives],
        axes,
    )
