"""What can be wrong with one head, its target and its loss."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._random_state import random_state, set_random_state
from ..losses import ExternalLoss
from ..supervision._errors import SupervisionError, describe
from ..supervision._nested import map_tensors, tensors_in
from ..supervision._rescale import resize
from ..supervision._traits import Traits, loss_name
from ..supervision.scoring._entry import Entry, HeadLoss
from ..supervision.scoring._targets import mode_for
from ._differences import Incomparable, disagreement, in_float64
from ._report import Findings, Row


def examine(entry: Entry, surrogates: set[str], findings: Findings) -> tuple[Row, HeadLoss | None]:
    """The head's row of the table, and its loss if it has a usable one."""
    row, place = Row(entry.name, describe(entry.node.value), weight=f"{entry.weight:.4g}"), f"Head {entry.name!r}"
    if not entry.weight:
        return row, None
    finite = all(tensor.isfinite().all() for tensor in tensors_in(entry.node.value))
    if not finite:
        findings.add(
            place, "it holds NaN or infinity.", "Check the input, then look for a division by 0 or a log of 0."
        )
    if not entry.has_gradient():
        fix = "Remove the detach(), no_grad or NumPy step on its way, unfreeze its layers, or exclude it."
        findings.add(place, "it is supervised but has no gradient.", fix)
    try:
        _examine_target(entry, row, findings)
        score = entry.score()
    except SupervisionError as error:
        findings.add_error(place, error)
        return row, None
    loss = score.loss
    row.loss = f"{loss.item():.4g}"
    if finite and not loss.isfinite():
        findings.add(place, "its loss is not finite.", "Check the target for NaN, and the loss for a log of 0.")
    if entry.has_gradient() and not loss.requires_grad:
        fix = "Keep the loss in torch, or wrap a NumPy loss in ExternalLoss."
        findings.add(place, "its loss has no gradient, though the head has.", fix)
    externals = [loss_name(part.fn) for part in entry.term.modules() if isinstance(part, ExternalLoss)]
    if externals and loss.isfinite() and surrogates.isdisjoint(externals):
        _compare_external(entry, " or ".join(externals), findings)
    return row, score


def _examine_target(entry: Entry, row: Row, findings: Findings) -> None:
    value, full, place = entry.node.value, None, f"Head {entry.name!r}"
    with suppress(SupervisionError):
        full = entry.targets.choose(entry.spec.target)
    dense = isinstance(value, Tensor) and isinstance(full, Tensor) and 3 <= value.ndim <= min(full.ndim + 1, 5)
    traits = Traits(entry.term.loss)
    ignore_index = traits.ignore_index
    if dense and full is not None and full.shape[2 - value.ndim :] != value.shape[2:]:
        mode = mode_for(entry.spec, traits, value.ndim)
        if mode in ("area", "linear") and _is_label_map(full, value, ignore_index):
            what = f"rescale={mode!r} blends its label map: between classes 1 and 3 it invents 2."
            findings.add(place, what, "Use rescale='nearest' or 'max', or give one-hot targets.")

    prepared = entry.prepared()
    row.target = "" if prepared.target is None else describe(prepared.target)
    row.rescale = prepared.mode if isinstance(prepared.mode, str) else loss_name(prepared.mode)
    if (
        not dense
        or full is None
        or prepared.mode in ("given", "none", "output", "crop")
        or prepared.target.shape[:-1] == ()
    ):
        return
    before, after = (_foreground(target, ignore_index) for target in (full, prepared.target))
    spatial = tuple(full.shape[2 - value.ndim :])
    if before.any() and not before.all() and before.shape[: -len(spatial)] == after.shape[: -len(spatial)]:
        row.foreground_kept = f"{(resize(after, spatial, 'nearest', None) & before).sum() / before.sum():.0%}"
        if not after.any() and prepared.mask is None:
            what = f"the foreground vanishes when the target shrinks to {tuple(value.shape[2:])}."
            findings.add(place, what, "Use rescale='max' or 'output', or exclude this head.")


def _foreground(target: Tensor, ignore_index: int | None) -> Tensor:
    values = in_float64(target).nan_to_num()
    return (values != 0) & (values != (ignore_index or 0))


def _is_label_map(target: Tensor, head: Tensor, ignore_index: int | None) -> bool:
    """Class numbers, as against a binary mask, which blends into soft labels, or a field of measurements."""
    values = in_float64(target)[_foreground(target, ignore_index)]
    if (target.ndim == head.ndim and target.shape[1] != 1) or not torch.equal(values, values.round()):
        return False
    return head.shape[1] > 1 or (not target.is_floating_point() and 1 < len(values.unique()) < 256)


def _widest(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_mps else torch.float64) if tensor.is_floating_point() else tensor


def _compare_external(entry: Entry, name: str, findings: Findings) -> None:
    value: Any = entry.node.value
    prepared = entry.prepared()
    if entry.spec.per_sample:
        value, prepared = entry.samples()[0]
    value, state = map_tensors(_widest, value), random_state()
    for tensor in (tensor for tensor in tensors_in(value) if tensor.requires_grad):

        def function(x: Tensor, replaced: Tensor = tensor) -> list[Tensor]:
            set_random_state(state)
            return [entry.score_on(map_tensors(lambda t: x if t is replaced else t, value), prepared).loss]

        try:
            found = disagreement(function, tensor.detach())
        except (Incomparable, SupervisionError) as reason:
            findings.skip(f"ExternalLoss {name}", reason)
            return
        if found:
            fix = "Correct it (a mean divides the gradient too), or if it differs on purpose, name it in surrogate."
            findings.add(f"Head {entry.name!r}", f"the gradient of ExternalLoss {name} is wrong: {found}.", fix)
            return
