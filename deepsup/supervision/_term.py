"""One loss, and which heads, target and weights it goes with."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._read_only import read_only
from ._derived import Derived
from ._errors import SupervisionError, describe
from ._patterns import EVERYTHING, Patterns, as_patterns
from ._rescale import Mode, checked_mode
from ._traits import Traits, loss_name, takes_mask
from ._weights import Weights, WeightSpec

Choice = str | int | Callable[[Any, Any], Any] | None


@dataclass(frozen=True, eq=False)
class Teacher:
    """A target that is one of the output's own heads. Each step's plan finds it."""

    pattern: str


Source = str | int | Derived | Teacher | None


@dataclass(frozen=True, eq=False)
class TermSpec:
    """A term's arguments, checked. The loss stays on the :class:`Term`, where torch moves and saves it."""

    heads: tuple[str, ...]
    exclude: tuple[str, ...]
    target: Source
    mask: Source
    weights: Weights
    rescale: Mode
    stack_dim: int | None
    per_sample: bool
    prefix: str
    takes_losses: bool = False
    class_dim: int = 1
    align_corners: bool = False

    @property
    def takes_all(self) -> bool:
        return not self.exclude and self.teacher is None and not EVERYTHING.isdisjoint(self.heads)

    @property
    def teacher(self) -> str | None:
        return self.target.pattern if isinstance(self.target, Teacher) else None


class Term(nn.Module):
    """A loss on some of the heads.

    Args:
        loss: Any callable ``(head, target) -> scalar``. It may return ``(scalar, {name: scalar})``; the parts
            are only logged. Its attributes ``rescale`` and ``ignore_index`` are honoured.
        heads: A pattern or a list of them. One that stops at a container hands it to the loss whole.
        exclude: Patterns of heads to leave out.
        target: A key or index into the targets, or a callable ``(outputs, targets)``, whose result is detached.
            A callable that reads ``outputs`` is a teacher: ``side_weight`` applies to it, and metrics don't use it.
        mask: Like ``target``. It reaches the loss as ``mask=``. One of torch's then is the mean over what it counts.
        weights: A number; ``"equal"``, ``"halving"``, ``"monai"`` or ``"nnunet"``; a list, flat or nested; a dict
            ``{pattern: weight}``; or a callable with a parameter ``heads`` that returns a list. A single
            weight may be a callable of training progress.
        rescale: A mode of :func:`rescale`; ``"auto"``, ``"output"``, ``"given"``, ``"none"``; or a callable
            ``(target, size)``, which also gets the term's mask if it has a parameter ``mask``.
        stack_dim: The axis on which each chosen tensor stacks several heads.
        per_sample: Call the loss on one sample at a time, and take the mean.
        name: A prefix for this term's entries in a breakdown, so that two terms can share a head.
        teacher: In place of ``target``, a pattern of one head. That head is detached, pooled to each student's size,
            and left out of this term's heads. In eval mode the term is passed over where teacher or student is
            absent. ``name`` is then ``"distill"`` by default.
        class_dim: ``-1`` for heads with their classes last, as ``(B, T, V)``. The loss and the metrics get them on
            axis 1, and so a target or a mask that has as many axes.
        align_corners: As in ``F.interpolate``, for ``rescale="output"`` and ``"linear"``, and for the metrics.

    >>> term = Term(nn.L1Loss(), heads="depth/*", target="depth", rescale="area", weights="halving")
    """

    def __init__(
        self,
        loss: nn.Module | Callable[..., Any],
        *,
        heads: Patterns = "**",
        exclude: Patterns = (),
        target: Choice = None,
        mask: Choice = None,
        weights: WeightSpec = "equal",
        rescale: Mode = "auto",
        stack_dim: int | None = None,
        per_sample: bool = False,
        name: str | None = None,
        teacher: str | int | None = None,
        class_dim: int = 1,
        align_corners: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(loss, type):
            raise SupervisionError(f"The loss is the class {loss.__name__}. Call it: {loss.__name__}().")
        if not callable(loss):
            raise SupervisionError(f"A loss must be a callable (head, target), but got {describe(loss)}.")
        if mask is not None and not (takes_mask(loss) or Traits(loss).scores_elements):
            raise SupervisionError(
                f"The term has a mask, but {loss_name(loss)} takes no mask= argument. "
                "Use an element-wise loss of torch's, one from deepsup.losses, or a function (head, target, mask)."
            )
        if stack_dim is not None and type(stack_dim) is not int:
            raise SupervisionError(f"stack_dim must be an axis such as 0 or 1, but got {stack_dim!r}.")
        if class_dim not in (1, -1):
            raise SupervisionError(
                f"class_dim must be 1, or -1 for heads with their classes last, but is {class_dim!r}."
            )
        if teacher is not None and name is None:
            name = "distill"  # its students have a term with labels too
        self.loss = loss
        vars(self).update(heads=heads, exclude=exclude, target=target, mask=mask, weights=weights, rescale=rescale)
        vars(self).update(stack_dim=stack_dim, per_sample=per_sample, name=name, teacher=teacher)
        vars(self).update(class_dim=class_dim, align_corners=align_corners)
        self._spec = TermSpec(
            heads=as_patterns(heads, "heads"),
            exclude=as_patterns(exclude, "exclude"),
            target=_as_source(target) if teacher is None else _as_teacher(teacher, loss, target, rescale),
            mask=_as_source(mask),
            weights=Weights(weights),
            rescale=checked_mode(rescale),
            stack_dim=stack_dim,
            per_sample=per_sample,
            prefix="" if name is None else f"{name}/",
            takes_losses=Traits(loss).takes_losses,
            class_dim=class_dim,
            align_corners=bool(align_corners),
        )

    def extra_repr(self) -> str:
        return f"heads={list(self._spec.heads)}"


OPTIONS = {name: p.default for name, p in inspect.signature(Term).parameters.items() if name != "loss"}
read_only(Term, OPTIONS)


def spec_of(term: Term) -> TermSpec:
    return term._spec  # noqa: SLF001


def _as_teacher(pattern: str | int, loss: Any, target: Choice, rescale: Mode) -> Teacher:
    if not isinstance(pattern, str | int):
        raise SupervisionError(f"teacher must be one pattern, such as 'main' or '-1', but got {pattern!r}.")
    if target is not None or rescale == "given":
        raise SupervisionError("teacher= is the term's target, so it can't go beside target= or rescale='given'.")
    traits = Traits(loss)
    if traits.takes_labels or (traits.activation is not None and (traits.is_torchs or traits.is_ours)):
        raise SupervisionError(
            f"{loss_name(loss)} would take the teacher's logits for labels or probabilities. Use losses.Distill()."
        )
    return Teacher(as_patterns(pattern, "teacher")[0])


def _as_source(choice: Choice) -> Source:
    return Derived(choice) if callable(choice) else choice
