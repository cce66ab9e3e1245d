"""Each head's gradient norm, and its cosine with the main head's, in any training loop."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..._autograd_nodes import leaves_of, nodes_below
from ..._preserve import preserved
from ..._torch_private import allow_second_backward, takes_float16
from ...supervision._criterion import DeepSupervisionLoss, engine_of, require_criterion
from ...supervision._errors import SupervisionError, describe
from ...supervision._tree import walk
from .._graph import refuse_hidden, refuse_reentrant
from .._probing import probing
from ._accumulator import HeadGradients, main_names, probe

_WHO = "head_gradients"
_FLOAT16_SCALES = [2.0**exponent for exponent in range(28, -5, -4)]


def head_gradients(
    criterion: DeepSupervisionLoss, outputs: Any, targets: Any, parameters: Iterable[Tensor]
) -> tuple[dict[str, float], dict[str, float]]:
    """The norm of each weighted head's own gradient, and its cosine with the main head's.

    It costs a backward pass for each head, and changes nothing: no ``.grad``, no state of the criterion, and the
    graph stays usable, so call it between the forward pass and the backward. In float16 it scales the loss by itself.
    Inside ``SampleGradients`` it measures the losses of that block, before clipping.
    Under DDP every rank calls it, and gets the values of the gradients as averaged over the ranks.

    Args:
        criterion: What scores ``outputs`` against ``targets``.
        parameters: Those to take the gradients over, such as ``model.parameters()`` or the shared encoder's.

    Returns:
        Two dicts by head. A head of weight 0 is in neither, and one whose gradient is 0 has no cosine.

    >>> shared = torch.ones(1, 2, requires_grad=True)
    >>> criterion = DeepSupervisionLoss(lambda head, _: head.sum(), main="out")
    >>> head_gradients(criterion, {"out": shared[:, :1] * 3, "aux": shared[:, :1] * -4}, None, [shared])
    ({'out': 3.0, 'aux': 4.0}, {'out': 1.0, 'aux': -1.0})
    """
    require_criterion(criterion)
    trained = _trained(parameters)
    if not torch.is_grad_enabled() or not any(node.value.requires_grad for node in walk(outputs) if node.is_leaf):
        raise SupervisionError(f"{_WHO} needs outputs with a graph. Run the network, and it, outside no_grad.")
    allow_second_backward()
    engine = engine_of(criterion)
    with preserved(criterion, weights=False), engine.trial() as steps:
        criterion(outputs, targets)
        plan, _, breakdown = steps[-1]
        nodes = nodes_below(breakdown.total.grad_fn)
        refuse_reentrant(nodes, _WHO)
        if set(leaves_of(nodes)).isdisjoint(trained):
            raise SupervisionError(
                f"No head depends on any of the parameters that {_WHO} got. Give those of the network that made the "
                "outputs. Under FSDP the graph does not show them: use GradientLogger(at=...)."
            )
        weighted = {name: loss * breakdown.weights[name] for name, loss in breakdown.losses.items()}
        gradients, names = HeadGradients(shared=True), {p: f"parameter {i}" for i, p in enumerate(trained)}
        with probing(None, breakdown.total.device, nodes), refuse_hidden(names, nodes, _WHO):
            scales = _FLOAT16_SCALES if any(map(takes_float16, nodes)) else [1.0]
            gradients.add(probe(weighted, trained, scales), main_names(plan, _WHO, engine.warn))
    norms, cosines = gradients.results(breakdown.total.device)
    return {name: norms[name] for name in weighted}, {name: cosines[name] for name in weighted if name in cosines}


def _trained(parameters: Any) -> list[Tensor]:
    if isinstance(parameters, nn.Module):
        raise TypeError(f"parameters is {describe(parameters)}. Give its .parameters().")
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if wrong := [item for item in given if not (isinstance(item, Tensor) and item.is_leaf)]:
        found = "an activation" if isinstance(wrong[0], Tensor) else describe(wrong[0])
        raise TypeError(f"parameters must hold parameters, as model.parameters() does, but holds {found}.")
    if any(hasattr(parameter, "placements") for parameter in given):
        raise SupervisionError(f"{_WHO} can't take gradients over sharded parameters. Use GradientLogger(at=...).")
    if trained := [parameter for parameter in dict.fromkeys(given) if parameter.requires_grad]:
        return trained
    raise SupervisionError(
        f"{_WHO} got no parameter that is trained. An iterator such as model.parameters() is empty after one use."
    )
