"""What the metrics get of a head: its values, its labels, and which pixels count."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...supervision._errors import SupervisionError
from ...supervision._nested import bare, map_tensors
from ...supervision._rescale import can_hold
from ...supervision._traits import TORCH_IGNORE_INDEX, Form, Traits
from ...supervision._tree import Node
from ...supervision.planning._plan import Plan
from ...supervision.scoring._entry import Entry, as_scored
from ...supervision.scoring._targets import PreparedTarget

MetricsAt = Literal["head", "target"] | None


class MetricInputs(NamedTuple):
    """A head and its labels.

    Attributes:
        form: What the losses on these labels take the head for.
        ignore_index: The label that they ignore.
        hidden_ignore_index: One that only a part of a loss ignores.
        is_stated: Head and labels come from the module's own ``metric_inputs``.
        is_changed: That has changed the head, which is then no longer in the losses' form.
    """

    head: Any
    target: Any
    mask: Any = None
    form: Form = None
    ignore_index: int | None = None
    hidden_ignore_index: int | None = None
    is_stated: bool = False
    is_changed: bool = False

    def stated(self, head: Tensor, target: Tensor) -> "MetricInputs":
        """The inputs that ``metric_inputs`` returned. Unless it dropped or renumbered labels, void ones stay void."""
        stated = MetricInputs(head, target, None, self.form, is_stated=True, is_changed=head is not self.head)
        before, now = self.labelled(self.ignore_index), stated.labelled(self.ignore_index)
        is_kept = before is not None and now is not None and torch.equal(before.flatten().to(now.device), now.flatten())
        return stated._replace(ignore_index=self.ignore_index) if is_kept else stated

    def plain(self) -> "MetricInputs":
        """The inputs without MONAI's metadata on each sample, which can't follow a mask."""
        head, target, mask = map_tensors(bare, self[:3])
        return self._replace(head=head, target=target, mask=mask)

    def labelled(self, void: int | None) -> Tensor | None:
        """Where the labels are not ``void``; ``None`` if that is everywhere."""
        if void is None or not isinstance(self.target, Tensor) or not can_hold(self.target.dtype, void):
            return None
        return None if (labelled := bare(self.target) != void).all() else labelled

    def masked(self, counted: Tensor) -> "MetricInputs":
        """The inputs with a mask that counts only these of the pixels that count now."""
        return self._replace(mask=self._replace(mask=counted).counted() & self.counted())

    def counted(self) -> Tensor:
        """The mask as booleans of the head's size, with all its channels or with one."""
        head, _, mask, *_ = self.plain()
        if not isinstance(mask, Tensor):
            mask = head.new_ones([1] * head.ndim)
        counted: Tensor = (mask if mask.ndim == head.ndim else mask.unsqueeze(1)) != 0
        return counted.expand(len(head), *counted.shape[1:2], *head.shape[2:]) if head.ndim > 3 else counted

    def counted_pixels(self, *, flat: bool) -> "MetricInputs | None":
        """Rows ``(N, C)`` of the pixels that count; or ``(N,)`` if ``flat``, for labels, and for a mask by channel."""
        if not isinstance(self.mask, Tensor):
            return self
        head, target, counted = bare(self.head), bare(self.target), self.counted()
        axes = [i for i in (1, -1)[: 1 + (head.ndim == 3)] if head.ndim > 1 and counted.shape[i] == 1 < head.shape[i]]
        if head.numel() != target.numel():
            head = head.movedim(1, -1)
            counted, target = counted.any(1).expand(head.shape[:-1]), target.reshape(head.shape[:-1])
        elif axes and not flat:
            head, target = head.movedim(axes[0], -1), target.reshape_as(head).movedim(axes[0], -1)
            counted = counted.squeeze(axes[0]).expand(head.shape[:-1])
        else:
            counted, target = counted.expand_as(head), target.reshape_as(head)
        return self._replace(head=head[counted], target=target[counted], mask=None) if counted.any() else None


def inputs_for(node: Node, plan: Plan, metrics_at: MetricsAt, *, is_overridden: bool) -> MetricInputs:
    """The head with its labels: those of its first term that is no teacher, or else those of its teacher.

    Args:
        is_overridden: The module has its own ``metric_inputs``, and so can state what is in doubt.
    """
    own = [entry for entry in plan.entries if entry.node.name == node.name]
    if own:
        pure = [entry for entry in own if entry.is_teacher() and not entry.targets.reads(entry.spec.target).targets]
        teachers = {id(tensor) for entry in pure for tensor in entry.targets.teachers(entry.spec.target)}
        names = {each.name for each in plan.selection.nodes if id(each.value) in teachers}
        nearby = own + [entry for entry in plan.entries if entry.node.name in names]
    else:  # a container of heads, or an output that no term scores
        nearby = [entry for entry in plan.entries if entry.node.lies_in(node)] + plan.entries
    labelled = [entry for entry in nearby if not entry.is_teacher()]
    if not labelled and nearby[0].spec.teacher is not None:  # no term has labels for it, so the batch's are taken
        head = node.read_with(nearby[0].spec.class_dim).computed().value
        return MetricInputs(head, nearby[0].targets.choose(None), form=Traits(nearby[0].term.loss).form)
    entry = next((each for each in labelled if each in own and not each.spec.prefix), (labelled or nearby)[0])
    if not is_overridden and (doubt := _doubt(entry, own)):
        raise SupervisionError(
            f"Head {node.label!r}: {doubt}. Override metric_inputs(head, target, batch) to state what the metrics get."
        )
    if entry in own:
        entry = entry.computed()
        node, prepared = entry.node, entry.prepared()
    else:
        node = node.read_with(entry.spec.class_dim).computed()
        prepared = _borrowed(entry, node)
    if metrics_at != "head" and _is_resized(entry, node, prepared):
        if callable(prepared.mode):
            raise SupervisionError(
                f"Head {node.label!r} is not of its labels' size, and the metrics can't undo the callable of rescale=, "
                "which may change the values, as for optical flow. State metrics_at='head', and enlarge the head in "
                "metric_inputs."
            )
        prepared = entry.targets.fitted(prepared.traits, entry.spec, node, "output")
    losses = [Traits(other.term.loss) for other in own if other.spec.target == entry.spec.target] or [prepared.traits]
    # A later term may leave out a class, such as the background, which for all that is no void.
    classes = range(max(node.value.shape[1], 2)) if isinstance(node.value, Tensor) and node.value.ndim > 1 else range(2)
    later = [traits.ignore_index for traits in losses if traits.ignore_index not in classes]
    ignored = [index for index in (prepared.traits.ignore_index, *later) if index is not None]
    ignore_index = min(ignored, key=lambda index: index == TORCH_IGNORE_INDEX, default=None)
    forms = [traits.form for traits in losses if traits.form is not None]
    return MetricInputs(
        as_scored(node.value, prepared),
        prepared.target,
        prepared.mask,
        min(forms, key=lambda form: form == "values", default=None),
        ignore_index,
        next((traits.hidden_ignore_index for traits in losses if traits.hidden_ignore_index != ignore_index), None),
    )


def _doubt(entry: Entry, own: list[Entry]) -> str | None:
    """Why this entry's target and mask may not be the head's labels."""
    if entry.is_teacher():
        return "its target= is made from the outputs, and so is no label"
    if entry.spec.prefix and any(other.spec.target != entry.spec.target and not other.is_teacher() for other in own):
        return "several terms score it against different targets, and each has a name=. Leave that off the labels' term"
    if entry.targets.teachers(entry.spec.mask):
        return "its mask= is made from the outputs, which would so choose the pixels of their own metrics"
    return None


def _borrowed(entry: Entry, node: Node) -> PreparedTarget:
    """Another head's labels. What no term scores need not be a map of logits, and then gets them as they are."""
    traits = Traits(entry.term.loss)
    try:
        return entry.targets.fitted(traits, entry.spec, node)
    except SupervisionError:
        return PreparedTarget(traits, entry.targets.choose(entry.spec.target), None, "none")


def _is_resized(entry: Entry, node: Node, prepared: PreparedTarget) -> bool:
    """Whether the labels were resampled to the head's size."""
    if prepared.mode in ("none", "given", "output", "crop") or not isinstance(node.value, Tensor):
        return False
    labels = entry.targets.as_the_head(entry.targets.choose(entry.spec.target), entry.spec, node)
    size = node.value.shape[2:]
    return bool(labels.shape[-len(size) :] != size)
