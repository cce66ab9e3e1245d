"""The test for mixed samples: which rows of a gradient are reached by the loss of which sample."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._autograd_nodes import GraphNode
from ..._torch_private import saved_by
from .._graph import REARRANGING, Gradients, Graph, kind_of
from ._layout import Layout
from ._rules import RULES

# Which samples these operations join can depend on the data.
_SHUFFLING = {"Index", "Gather", "Scatter", "Take", "Put", "Sort", "Topk", "Sparse", "MaskedSelect", "Embedding"}
_SHUFFLING |= {"Segment", "Unique"}
_WITHOUT_GATE = REARRANGING | {"Stack"}
_PICKING = ("Max", "Min", "Median", "Nanmedian", "Mode", "Kthvalue", "AdaptiveMax", "FractionalMax")

Layouts = dict[GraphNode, dict[int, list[Layout]]]


def find_layouts(graph: Graph, losses: Tensor, nodes: Collection[GraphNode], filled: Collection[GraphNode]) -> Layouts:
    """For each of ``nodes`` that keeps the samples apart, the layouts that fit each of its outputs.

    It sends NaN back from some samples, which must turn up in their rows and in no others. This finds BatchNorm and
    attention across the batch, whatever code they are written in, and also behind a weight of 0 or a closed gate. Any
    two samples differ in a bit of their index, so two passes for each bit try every pair in both directions.

    Args:
        filled: Those of ``nodes`` at which NaN in a sample's row is spread over the row, as another step may do.
    """
    batch = len(losses)
    marks = _marks(batch, losses.device)
    reached: dict[tuple[GraphNode, int], dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def look(node: GraphNode, gradients: Gradients) -> Gradients | None:
        for output, gradient in enumerate(gradients):
            if gradient is not None:
                by_axis = reached[node, output]
                for axis, length in enumerate(gradient.shape if _is_plain(gradient) else ()):
                    if length % batch == 0:
                        by_axis[axis].append(_along(axis, gradient).isnan())
        return tuple(_filled(gradient, batch) for gradient in gradients) if node in filled else None

    with torch.autograd.set_detect_anomaly(False), ExitStack() as hooks:
        for node in graph.above(nodes):
            if _may_be_a_gate(node):
                hooks.enter_context(node.register_hook(partial(_open_gate, node)))
        for marked in marks:
            graph.visit(losses, torch.zeros_like(losses).masked_fill(marked, torch.nan), nodes, look)

    rows = [row.to(marks.device) for by_axis in reached.values() for passes in by_axis.values() for row in passes]
    on_host = iter(torch.cat(rows).cpu().split([len(row) for row in rows]) if rows else ())  # one wait for a GPU
    expected = _marks(batch, torch.device("cpu")).numpy()
    layouts: Layouts = defaultdict(dict)
    for (node, output), by_axis in reached.items():
        found = {axis: np.stack([next(on_host).numpy() for _ in passes]) for axis, passes in by_axis.items()}
        layouts[node][output] = [layout for axis in found for layout in _fitting(axis, found[axis], expected)]
    return {node: by_output for node, by_output in layouts.items() if all(by_output.values())}


@cache
def shuffles(name: str) -> bool:
    """Whether a node of this name is tested anew at each step."""
    return any(word in name for word in _SHUFFLING)


def _may_be_a_gate(node: GraphNode) -> bool:
    kind, name = kind_of(node), node.name()
    return kind == "Where" or not (kind in _WITHOUT_GATE or name in RULES or shuffles(name))


def _marks(batch: int, device: torch.device) -> Tensor:
    """For each pass, the samples that send NaN."""
    index, bits = torch.arange(batch, device=device), max(1, (batch - 1).bit_length())
    return torch.stack([(index >> bit) & 1 == value for bit in range(bits) for value in (0, 1)])


def _fitting(axis: int, reached: np.ndarray, marks: np.ndarray) -> list[Layout]:
    """The layouts under which the positions that each pass ``reached`` belong to just the samples that it marked."""
    passes, batch = marks.shape
    if len(reached) != passes or (reached[0] & reached[1]).any():
        return []
    rows = reached.shape[1] // batch
    layouts = [Layout(axis, outer, batch, rows // outer) for outer in range(1, rows + 1) if rows % outer == 0]
    return [each for each in layouts if (reached.reshape(passes, *each[1:]).any((1, 3)) == marks).all()]


def _is_plain(gradient: Tensor) -> bool:
    return gradient.layout == torch.strided and not gradient.is_nested and gradient.is_floating_point()


def _along(axis: int, gradient: Tensor) -> Tensor:
    return gradient[..., None].sum([other for other in range(gradient.ndim + 1) if other != axis])


def _filled(gradient: Tensor | None, batch: int) -> Tensor | None:
    if gradient is None or not _is_plain(gradient) or gradient.shape[:1] != (batch,):
        return gradient
    return gradient + _along(0, gradient).view(-1, *[1] * (gradient.ndim - 1))


def _open_gate(node: GraphNode, sent: Gradients, received: Gradients) -> Any:
    """Let NaN through a ReLU, ``where`` or maximum that is closed today. Too much of it only makes a layer slow."""
    picks = kind_of(node).startswith(_PICKING) and kind_of(node) not in ("Maximum", "Minimum")

    def opened(gradient: Tensor | None) -> Tensor | None:
        source = received[0]
        if gradient is None or source is None or not _is_plain(gradient):
            return gradient
        shape = list(gradient.shape)
        if picks and source.ndim:  # it may pick any position of the axes that it shrinks
            source = source if source.ndim == gradient.ndim else source.unsqueeze(saved_by(node, "dim"))
            shape = [new if new == old else 1 for new, old in zip(source.shape, shape, strict=True)]
        with suppress(RuntimeError):  # not element-wise
            return gradient + source.sum_to_size(shape).real.to(gradient)
        return gradient

    return tuple(map(opened, sent))
