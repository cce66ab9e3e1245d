"""What backward passes have shown of a graph, kept for later steps whose graph is alike."""

from collections.abc import Collection, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ..._autograd_nodes import GraphNode, leaves_of
from ..._torch_private import outputs_of, saved_by, version_of
from .._graph import Graph, kind_of
from ._layout import Layout
from ._mixing import Layouts, find_layouts, shuffles

# Which samples these operations join depends on arguments, which can change while the graph keeps its form.
_MOVING = {"Roll": ("shifts", "dims"), "Flip": ("dims",), "Transpose": ("dim0", "dim1"), "Permute": ("dims",)}
_CUTTING = {"Slice": ("start", "end", "step"), "SplitWithSizes": ("split_sizes",), "Select": ("index",)}
_BATCH_NORMS = ("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm")
_EXAMINATIONS_KEPT = 64


class GraphFacts(NamedTuple):
    """What a graph's nodes don't tell by themselves.

    Attributes:
        layouts: For each node that keeps the samples apart, the layout of each output that gets a gradient.
        hooked: The nodes whose gradient a hook changes.
    """

    layouts: dict[GraphNode, dict[int, Layout]]
    hooked: set[GraphNode]


class _Record(NamedTuple):
    """``GraphFacts`` that hold no node, but its position in the graph."""

    layouts: dict[int, dict[int, Layout]]
    hooked: list[int]


# A loop may make a new SampleGradients at every step, so this is kept by model.
_records: WeakKeyDictionary[nn.Module, dict[Hashable, _Record]] = WeakKeyDictionary()


def examine(
    model: nn.Module, graph: Graph, losses: Tensor, watched: Collection[GraphNode], derived: Collection[GraphNode]
) -> GraphFacts:
    """The layouts at ``watched``, and the hooks at ``derived``. Only a graph of a new form costs backward passes."""
    batch, above = len(losses), graph.above(watched)
    shuffled = _shuffled(above, {*above, *watched}) if batch > 1 else set()
    form, details = _describe(model, graph, batch, watched, above)
    records = _records.setdefault(model, {})
    record = records.get((form, details)) or records.get(form)
    # If what is shuffled still comes to each sample's own row, all below it is as it was.
    known = None if record is None else _restored(record, graph)
    if known is not None and _has_rows(shuffled, find_layouts(graph, losses, shuffled, shuffled) if shuffled else {}):
        return known

    layouts = find_layouts(graph, losses, {*watched, *shuffled}, shuffled)
    chosen = {node: {output: fits[0] for output, fits in layouts[node].items()} for node in watched if node in layouts}
    hooked = {node for node in derived if kind_of(node) and _is_hooked(node)}
    if _has_rows(shuffled, layouts):
        # Layouts that all fit, as where the loss reads one token, are equally right. With other sizes they may not be.
        is_clear = batch == 1 or all(len(fits) == 1 for node in chosen for fits in layouts[node].values())
        if len(records) >= _EXAMINATIONS_KEPT:
            records.clear()
        positions = {node: i for i, node in enumerate(graph.nodes)}
        record = _Record({positions[node]: chosen[node] for node in chosen}, [positions[node] for node in hooked])
        records[form if is_clear else (form, details)] = record
    return GraphFacts(chosen, hooked)


def _restored(record: _Record, graph: Graph) -> GraphFacts | None:
    """``None`` if a layout can't be carried over to this step's sizes."""
    layouts: dict[GraphNode, dict[int, Layout]] = {}
    for position, by_output in record.layouts.items():
        node = graph.nodes[position]
        for output, layout in by_output.items():
            if (resized := layout.resized(outputs_of(node)[output].shape)) is None:
                return None
            layouts.setdefault(node, {})[output] = resized
    return GraphFacts(layouts, {graph.nodes[position] for position in record.hooked})


def _shuffled(nodes: set[GraphNode], relevant: set[GraphNode]) -> set[GraphNode]:
    """The ``relevant`` inputs of those ``nodes`` that may take other elements from them at each step."""
    found: set[GraphNode] = set()
    for node in nodes:
        if shuffles(name := node.name()) or name.endswith("CopySlices"):
            inputs = [(child, output) for child, output in node.next_functions if child in relevant]
            # CopySlices is an in-place operation on a view, and does not tell where that lies. Most cover everything.
            sizes = {outputs_of(each)[output].shape.numel() for each, output in [(node, 0), *inputs]}
            found.update(child for child, _ in inputs if shuffles(name) or len(sizes) > 1)
    return found


def _has_rows(nodes: set[GraphNode], layouts: Layouts) -> bool:
    """Whether these nodes' outputs have one row for each sample."""
    return all(
        node in layouts and all(any(fit.is_rows for fit in fits) for fits in layouts[node].values()) for node in nodes
    )


def _describe(
    model: nn.Module, graph: Graph, batch: int, watched: Collection[GraphNode], above: set[GraphNode]
) -> tuple[Hashable, Hashable]:
    """The graph's form, which inputs of other sizes give too, and the sizes and cuts that it leaves out."""
    form: list[Any] = [batch, *(module.training for module in model.modules()), *map(id, leaves_of(graph.nodes))]
    details: list[Any] = []
    positions = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        form.append(kind := kind_of(node) or node.name())
        form += [(positions.get(child), output) for child, output in node.next_functions]
        if kind in _BATCH_NORMS:
            form.append(saved_by(node, "training"))
        if node in watched or (node in above and "View" in kind):
            details += (shapes := [output.shape for output in outputs_of(node)])
            # An axis of 1 hides its place in a flattened one, and uneven windows may hold parts of two samples.
            form += [(*(min(length, 2) for length in shape), shape[0] % batch == 0) for shape in shapes if shape]
        if node in above and kind in _MOVING:
            form += [saved_by(node, name) for name in _MOVING[kind]]
        if node in above and kind in _CUTTING:
            axis = saved_by(node, "dim")
            may_hold_samples = saved_by(node, "self_sym_sizes")[axis] % batch == 0
            (form if may_hold_samples else details).append((axis, *(saved_by(node, name) for name in _CUTTING[kind])))
    return tuple(form), tuple(details)


def _is_hooked(node: GraphNode) -> bool:
    """Hooks on a node's outputs can't be listed. Without any, a gradient that is sent there comes back as it is."""
    edges = [GradientEdge(node, output) for output in range(len(outputs_of(node)))]
    sent = [torch.zeros(each.shape, dtype=each.dtype, device=each.device) for each in outputs_of(node)]
    found = torch.autograd.grad(edges, edges, sent, retain_graph=True)
    return any(one is not other or version_of(one) for one, other in zip(sent, found, strict=True))
