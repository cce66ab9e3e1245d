"""One head of a network as a ``torch.export`` program, without what only the others need."""

from collections.abc import Callable, Iterable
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


class _OneInput(OneHead):
    """Torch 2.9 writes guards that can't find ``*inputs``."""

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(x)


class _ByName(OneHead):
    """Shows each input's name in ``forward``, as torch 2.9's guards can't find ``**named`` either."""

    def __init__(self, model: OneHead, names: Iterable[str]) -> None:
        super().__init__(model.network, model.run)

        def forward(**named: Tensor) -> Tensor | tuple[Tensor, ...]:
            return OneHead.forward(self, **named)

        vars(forward)["__signature__"] = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
        vars(self)["forward"] = forward


class Example(NamedTuple):
    """Inputs by position, or else by name."""

    inputs: tuple[Tensor, ...]
    named: dict[str, Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.named.values()]


def export_pruned(model: OneHead, example: Example, *, dynamic: bool) -> ExportedProgram:
    """Export, and drop what the head doesn't need. With ``dynamic``, the batch, spatial and token axes stay open."""
    shapes = ShapesCollection()
    for x in example.tensors:
        shapes[x] = {axis: Dim.AUTO for axis in range(x.ndim) if axis != 1 or not x.is_floating_point()}
    traced = _OneInput(model.network, model.run).eval() if len(example.inputs) == 1 else model
    traced = _ByName(model, example.named).eval() if example.named else traced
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
