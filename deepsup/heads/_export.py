"""One head of a network as a ``torch.export`` program, without what only the others need."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from .._torch_private import metadata_assertion
from ..supervision._nested import tensors_in


class OneHead(nn.Module):
    """The head that ``run`` gets from the network; a container's tensors as a tuple.

    ``run`` takes the inputs as a tuple, or as a dict if they come by name.
    """

    def __init__(self, network: nn.Module, run: Callable[[Any], Any]) -> None:
        super().__init__()
        self.network = network
        self.run = run

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        head = self.run(named or inputs)
        return head if isinstance(head, Tensor) else tuple(tensors_in(head))


class Example(NamedTuple):
    """Inputs by position, or else by name."""

    inputs: tuple[Tensor, ...]
    named: dict[str, Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.named.values()]


class _WithSignature(OneHead):
    """Names each input in ``forward``, as torch 2.9 writes guards that can't find ``*inputs`` or ``**named``."""

    def __init__(self, model: OneHead, example: Example) -> None:
        super().__init__(model.network, model.run)

        def forward(*inputs: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
            return OneHead.forward(self, *inputs, **named)

        names = [*(f"x_{index}" if index else "x" for index in range(len(example.inputs))), *example.named]
        vars(forward)["__signature__"] = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
        vars(self)["forward"] = forward


def export_pruned(model: OneHead, example: Example, *, dynamic: bool) -> ExportedProgram:
    """Export, and drop what the head doesn't need. With ``dynamic``, the batch, spatial and token axes stay open."""
    shapes = ShapesCollection()
    for x in example.tensors:
        shapes[x] = {axis: Dim.AUTO for axis in range(x.ndim) if axis != 1 or not x.is_floating_point()}
    traced = _WithSignature(model, example).eval()
    with torch.no_grad():
        program: ExportedProgram = torch.export.export(traced, *example, dynamic_shapes=shapes if dynamic else None)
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
