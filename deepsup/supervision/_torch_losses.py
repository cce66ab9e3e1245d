"""Shape checks for torch's own losses, which broadcast where they should refuse."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ._errors import SupervisionError, describe
from ._term import loss_name


def _family(twins: dict[Any, Any]) -> set[int]:
    return {id(function) for module, twin in twins.items() for function in (module.forward, twin)}


_ELEMENTWISE = _family(
    {
        nn.MSELoss: F.mse_loss,
        nn.L1Loss: F.l1_loss,
        nn.SmoothL1Loss: F.smooth_l1_loss,
        nn.HuberLoss: F.huber_loss,
        nn.BCELoss: F.binary_cross_entropy,
        nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
        nn.KLDivLoss: F.kl_div,
        nn.PoissonNLLLoss: F.poisson_nll_loss,
        nn.SoftMarginLoss: F.soft_margin_loss,
        nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
        nn.MultiLabelSoftMarginLoss: F.multilabel_soft_margin_loss,
    }
)
_CLASSIFYING = _family({nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss})


def _is_one_of(loss: Any, family: set[int]) -> bool:
    """A subclass counts only while it keeps torch's ``forward``: others reshape their targets as they like."""
    function = loss.func if isinstance(loss, partial) else getattr(type(loss), "forward", loss)
    return id(function) in family


def check_shapes(loss: Any, shape: tuple[int, ...], target: Any) -> None:
    """Refuse a target that one of torch's losses would broadcast or misread against a head of this shape."""
    classifying = _is_one_of(loss, _CLASSIFYING)
    if not classifying and not _is_one_of(loss, _ELEMENTWISE):
        return
    if not isinstance(target, Tensor):
        raise SupervisionError(
            f"{loss_name(loss)} needs a tensor as its target, but got {describe(target)}. "
            "Choose one with target=, or set rescale='given' for one target per head."
        )
    expected = shape
    if classifying and len(shape) > 1:
        if shape[1] == 1:
            raise SupervisionError(
                f"it has one channel, {shape}, so {loss_name(loss)} is always 0. "
                "Give it a channel per class, or use BCEWithLogitsLoss."
            )
        if not (target.is_floating_point() and target.ndim == len(shape)):
            expected = (shape[0], *shape[2:])
    if target.shape != expected and not (classifying and len(shape) == 1):
        raise SupervisionError(
            f"it has shape {shape}, so {loss_name(loss)} needs a target of shape {expected}, "
            f"but got {describe(target)}. {_fix(expected, tuple(target.shape))}"
        )


def _fix(expected: tuple[int, ...], found: tuple[int, ...]) -> str:
    if expected[:1] != found[:1]:
        return "The batch sizes differ: check the loader, or set stack_dim if the head stacks several."
    if len(expected) > len(found):
        return "Add the channel axis with target.unsqueeze(1)."
    if len(expected) < len(found):
        return "Remove the channel axis with target.squeeze(1)."
    if expected[1] != found[1]:
        return "The channel counts differ: change the head's output channels, or choose another target=."
    return "The sizes differ: set rescale= to a mode that resizes the target."


def any_label_counts(loss: Any, target: Any) -> Tensor | None:
    """Whether any label counts, where that may not be so: torch's cross-entropy is 0/0 when all are ignored."""
    if not _is_one_of(loss, _CLASSIFYING) or target.is_floating_point():
        return None
    counted: Tensor = (target != ignore_index_of(loss, default=-100)).any()
    return None if counted.is_cpu and counted else counted  # on a GPU, looking would cost more than the guard


def ignore_index_of(loss: Any, default: int | None = None) -> int | None:
    if isinstance(loss, partial):
        return loss.keywords.get("ignore_index", default)
    return getattr(loss, "ignore_index", default)
