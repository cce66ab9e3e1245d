"""One head of a network as a ``torch.export`` program, without what only the others need."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from .._torch_private import metadata_assertion
from ..supervision._nested import tensors_in


class OneHead(nn.Module):
    """The network with the output that ``pick`` takes from its outputs; a container's tensors as a tuple."""

    def __init__(self, network: nn.Module, pick: Callable[[Any], Any]) -> None:
        super().__init__()
        self.network = network
        self.pick = pick

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        head = self.pick(self.network(*inputs))
        return head if isinstance(head, Tensor) else tuple(tensors_in(head))


class _OneInput(OneHead):
    """Torch 2.9 writes guards that can't find ``*inputs``."""

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(x)


def export_pruned(model: OneHead, example: tuple[Tensor, ...], *, dynamic: bool) -> ExportedProgram:
    """With ``dynamic``, the batch and spatial axes stay open wherever the network allows."""
    axes = tuple({axis: Dim.AUTO for axis in range(x.ndim) if axis != 1} for x in example)
    traced, shapes = (_OneInput(model.network, model.pick).eval(), axes) if len(example) == 1 else (model, (axes,))
    with torch.no_grad():
        program: ExportedProgram = torch.export.export(traced, example, dynamic_shapes=shapes if dynamic else None)
    program = program.run_decompositions({})  # with no in-place operation left, unused ones are plainly dead
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=metadata_assertion()):
        graph.erase_node(node)  # these would keep the other heads alive
    graph.eliminate_dead_code()
    unused = {node.name: node for node in graph.find_nodes(op="placeholder") if not node.users}
    specs = program.graph_signature.input_specs
    for spec in [spec for spec in specs if spec.target is not None and spec.arg.name in unused]:
        specs.remove(spec)
        graph.erase_node(unused[spec.arg.name])
    kept = {spec.target for spec in specs}
    for store in (program.state_dict, program.constants):
        for name in store.keys() - kept:
            del store[name]
    program.graph_module.recompile()
    return program
