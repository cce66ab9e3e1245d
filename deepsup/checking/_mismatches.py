"""Heads that run with their loss and target, and yet are not what those take them for."""

import math
from typing import Any

from torch import Tensor, nn

from .._autograd_nodes import nodes_below
from ..supervision._errors import SupervisionError, describe
from ..supervision._nested import tensors_in
from ..supervision._traits import Traits, loss_name
from ..supervision.planning._plan import Plan
from ..supervision.scoring._entry import Entry
from ._report import Findings

# After these, a probability is still one.
_REARRANGING = ("View", "UnsafeView", "Reshape", "Permute", "Transpose", "Squeeze", "Unsqueeze", "Select", "Slice")
_KEEPING = (*_REARRANGING, "Unbind", "Stack", "Cat", "Clone", "ToCopy", "Alias", "Upsample", "Clamp", "Mean")


def examine(plan: Plan, model: nn.Module, inputs: Any, findings: Findings) -> None:
    scored = [entry for entry in plan.entries if entry.weight and isinstance(entry.node.value, Tensor)]
    for entry in scored:
        _examine_activation(entry, findings)
        try:
            _examine_geometry(entry, model, inputs, findings)
            _examine_channels(entry, [other for other in scored if other.term is entry.term], findings)
        except SupervisionError:
            continue  # its target does not fit at all, which is among the problems already
    _examine_weights(plan, findings)


def examine_eval_mode(plan: Plan, trained: Plan, findings: Findings) -> None:
    def activation(entry: Entry) -> str | None:
        return _last_activation(getattr(entry.node.value, "grad_fn", None))

    in_training = {entry.node.name: activation(entry) for entry in trained.entries}
    for entry in plan.entries:
        applied = activation(entry)
        if applied in ("Sigmoid", "Softmax") and applied != in_training.get(entry.node.name, applied):
            findings.add(
                f"Head {entry.node.name!r}",
                f"it ends in a {applied.lower()} in eval mode only, so its validation loss is wrong.",
                f"Return the same in both modes, and apply the {applied.lower()} to predictions.",
            )


def _examine_activation(entry: Entry, findings: Findings) -> None:
    head, traits, place = entry.node.value, Traits(entry.term.loss), f"Head {entry.name!r}"
    applied, name = _last_activation(head.grad_fn), loss_name(entry.term.loss)
    if traits.activation is not None and applied in ("Sigmoid", "Softmax"):
        what = f"it ends in a {applied.lower()}, but {name} takes logits and applies a {traits.activation} itself."
        findings.add(place, what, f"Remove the {applied.lower()} from the network, and apply it to predictions only.")
    takes_logs = traits.takes_labels and traits.activation is None and head.ndim > 1
    if takes_logs and (head.detach().float().logsumexp(1).abs() > 0.1).any():
        what = f"{name} takes log-probabilities, and these are none."
        findings.add(place, what, "End the network in log_softmax over the classes, or use CrossEntropyLoss.")


def _last_activation(node: Any) -> str | None:
    """The last operation that made the values, if all of them come from the same kind."""
    if node is None:
        return None
    if not node.name().startswith(_KEEPING):
        return str(node.name().partition("Backward")[0])
    found = {_last_activation(child) for child, _ in node.next_functions if child is not None}
    return found.pop() if len(found) == 1 else None


def _examine_geometry(entry: Entry, model: nn.Module, inputs: Any, findings: Findings) -> None:
    """Resizing takes head and target to cover the same field, which the sizes may belie."""
    head, place, mode = entry.node.value, f"Head {entry.name!r}", entry.prepared().mode
    if callable(mode) or mode in ("none", "given"):
        return
    target, size = entry.targets.choose(entry.spec.target), tuple(head.shape[2:])
    full = tuple(target.shape[-len(size) :])
    shapes = f"it is {describe(head)} and its target {describe(target)}"
    images = [tuple(x.shape[2:]) for x in tensors_in(inputs) if x.ndim == head.ndim]
    swapped = any(sorted(image) == sorted(full) for image in images) or _one_stride(size, full[::-1])
    if swapped and full not in images and not _one_stride(size, full):
        findings.add(place, f"{shapes}, whose spatial axes seem to be in another order.", "Transpose the target.")
    elif mode != "crop" and (odd := [(n, m) for n, m in zip(size, full, strict=True) if not _strides(n, m)]):
        what = f"{shapes}, which no stride explains. If valid convolutions cut its border, resizing shifts the labels."
        fix = "Use rescale='crop', or pad the convolutions. If it covers the whole target, give rescale= a callable."
        if any(length < whole < 2 * length for length, whole in odd) and not _is_resampled(head, model):
            findings.add(place, what, fix)
        else:
            findings.note(f"{place}: {what}")


def _is_resampled(head: Tensor, model: nn.Module) -> bool:
    """Whether the network resamples on its way to the head, and has no layer that would cut the border."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    cuts = any(c.kernel_size > c.stride and (c.padding == "valid" or not any(c.padding)) for c in layers)
    return not cuts and any(node.name().startswith(("Adaptive", "Upsample")) for node in nodes_below(head.grad_fn))


def _strides(length: int, whole: int) -> set[float]:
    """The whole ratios that explain a head's length, give or take the rounding of a strided layer."""
    if length >= whole:
        return {whole / length} if length % whole == 0 else set()
    near = {max(math.floor(whole / length) + i, 2) for i in (-1, 0, 1, 2)}
    return {stride for stride in near if whole // stride - 1 <= length <= -(-whole // stride)}


def _one_stride(size: tuple[int, ...], full: tuple[int, ...]) -> bool:
    return bool(set.intersection(*(_strides(length, whole) for length, whole in zip(size, full, strict=True))))


def _examine_channels(entry: Entry, siblings: list[Entry], findings: Findings) -> None:
    """A loss on class numbers accepts any head with enough channels, so also a feature map that the network returns."""
    head, prepared = entry.node.value, entry.prepared()
    target = prepared.target
    if not isinstance(target, Tensor) or head.ndim < 2 or prepared.mode == "given":
        return
    is_label_map = target.ndim == head.ndim - 1 or (target.ndim == head.ndim and target.shape[1] == 1)
    if not is_label_map or (target.is_floating_point() and prepared.traits.activation != "softmax"):
        return
    if not (prepared.traits.takes_labels or prepared.traits.activation) and head.ndim == 3:
        return  # an unknown loss may have the classes last
    fewest = min((other for other in siblings if other.node.value.ndim > 1), key=lambda e: e.node.value.shape[1])
    if head.shape[1] > (classes := fewest.node.value.shape[1]):
        what = f"it has {head.shape[1]} channels, but head {fewest.name!r} has {classes} for the same labels."
        findings.add(f"Head {entry.name!r}", what, f"If it holds features, leave it out: exclude={entry.node.name!r}.")


def _examine_weights(plan: Plan, findings: Findings) -> None:
    for term in dict.fromkeys(entry.term for entry in plan.entries):
        entries = [entry for entry in plan.entries if entry.term is term]
        weights = entries[0].spec.weights
        if weights.preset in (None, "equal") or len(entries) < 2:
            continue
        values = weights.of([entry.node for entry in entries], 0.0, strict=False)
        main = [value for value, e in zip(values, entries, strict=True) if plan.main and e.node.name == plan.main.name]
        if len(set(values)) == 1:
            findings.note(
                f"weights={weights.preset!r} goes by size, and these heads have one size, so all weigh 1. "
                "Give a list, or 'monai', which goes by position."
            )
        elif main and main[0] < max(values):
            findings.note(
                f"under weights={weights.preset!r} the main head weighs {main[0]:.4g}, and a side head "
                f"{max(values):.4g}. Give a list, if the main head should weigh most."
            )
