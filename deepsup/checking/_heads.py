"""What can be wrong with one head, its target and its loss."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..losses import ExternalLoss
from ..supervision._errors import SupervisionError, describe
from ..supervision._head import Head, Scored
from ..supervision._nested import map_tensors, tensors_in
from ..supervision._rescale import resize
from ..supervision._targets import Fit
from ..supervision._term import loss_name
from ..supervision._torch_losses import ignore_index_of
from ._differences import Incomparable, disagreement
from ._report import Report, Row
from ._state import RandomState


def examine(head: Head, surrogates: set[str], report: Report) -> tuple[Row, Scored | None]:
    """The head's row of the table, and its loss if it has a usable one."""
    row, place = Row(head.name, describe(head.node.value), weight=f"{head.weight:.4g}"), f"Head {head.name!r}"
    if not head.weight:
        return row, None
    finite = all(tensor.isfinite().all() for tensor in tensors_in(head.node.value))
    if not finite:
        report._add(place, "it holds NaN or infinity.", "Check the input, then look for a division by 0 or a log of 0.")
    if not head.has_gradient():
        fix = "Remove the detach(), no_grad or NumPy step on its way, unfreeze its layers, or exclude it."
        report._add(place, "it is supervised but has no gradient.", fix)
    try:
        _examine_target(head, row, report)
        loss, parts = head.score()
    except SupervisionError as error:
        report._add_error(place, error)
        return row, None
    row.loss = f"{loss.item():.4g}"
    if finite and not loss.isfinite():
        report._add(place, "its loss is not finite.", "Check the target for NaN, and the loss for a log of 0.")
    if head.has_gradient() and not loss.requires_grad:
        fix = "Keep the loss in torch, or wrap a NumPy loss in ExternalLoss."
        report._add(place, "its loss has no gradient, though the head has.", fix)
    externals = [loss_name(part.fn) for part in head.term.modules() if isinstance(part, ExternalLoss)]
    if externals and loss.isfinite() and surrogates.isdisjoint(externals):
        _compare_external(head, " or ".join(externals), report)
    return row, (loss, parts)


def _examine_target(head: Head, row: Row, report: Report) -> None:
    value, full, place = head.node.value, None, f"Head {head.name!r}"
    with suppress(SupervisionError):
        full = head.targets.choose(head.term._target)
    dense = isinstance(value, Tensor) and isinstance(full, Tensor) and 3 <= value.ndim <= min(full.ndim + 1, 5)
    ignore_index = ignore_index_of(head.term.loss)
    if dense and full is not None and full.shape[2 - value.ndim :] != value.shape[2:]:
        mode = head.term._mode(value.ndim)
        if mode in ("area", "linear") and _is_label_map(full, value, ignore_index):
            what = f"rescale={mode!r} blends its label map: between classes 1 and 3 it invents 2."
            report._add(place, what, "Use rescale='nearest' or 'max', or give one-hot targets.")

    fit = head.fit()
    row.target = "" if fit.target is None else describe(fit.target)
    row.rescale = fit.mode if isinstance(fit.mode, str) else loss_name(fit.mode)
    if not dense or full is None or fit.mode in ("given", "none", "output") or fit.target.shape[:-1] == ():
        return
    before, after = (_foreground(target, ignore_index) for target in (full, fit.target))
    spatial = tuple(full.shape[2 - value.ndim :])
    if before.any() and not before.all() and before.shape[: -len(spatial)] == after.shape[: -len(spatial)]:
        row.foreground_kept = f"{(resize(after, spatial, 'nearest', None) & before).sum() / before.sum():.0%}"
        if not after.any() and fit.mask is None:
            what = f"the foreground vanishes when the target shrinks to {tuple(value.shape[2:])}."
            report._add(place, what, "Use rescale='max' or 'output', or exclude this head.")


def _foreground(target: Tensor, ignore_index: int | None) -> Tensor:
    values = target.double().nan_to_num()
    return (values != 0) & (values != (ignore_index or 0))


def _is_label_map(target: Tensor, head: Tensor, ignore_index: int | None) -> bool:
    """Class numbers, as against a binary mask, which blends into soft labels, or a field of measurements."""
    values = target.double()[_foreground(target, ignore_index)]
    if (target.ndim == head.ndim and target.shape[1] != 1) or not torch.equal(values, values.round()):
        return False
    return head.shape[1] > 1 or (not target.is_floating_point() and 1 < len(values.unique()) < 256)


def _compare_external(head: Head, name: str, report: Report) -> None:
    value: Any = head.node.value
    fit: Fit = head.fit()
    if head.term._per_sample:
        value, fit = head.samples()[0]
    value, state = map_tensors(lambda t: t.double() if t.is_floating_point() else t, value), RandomState.now()
    for tensor in (tensor for tensor in tensors_in(value) if tensor.requires_grad):

        def function(x: Tensor, replaced: Tensor = tensor) -> list[Tensor]:
            state.restore()
            return [head.score_on(map_tensors(lambda t: x if t is replaced else t, value), fit)[0]]

        try:
            found = disagreement(function, tensor.detach())
        except (Incomparable, SupervisionError) as reason:
            report._skip(f"ExternalLoss {name}", reason)
            return
        if found:
            fix = "Correct it (a mean divides the gradient too), or if it differs on purpose, name it in surrogate."
            report._add(f"Head {head.name!r}", f"the gradient of ExternalLoss {name} is wrong: {found}.", fix)
            return
