"""What the metrics get of a head: its values, its labels, and which pixels count."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from ...supervision._errors import SupervisionError, Warn
from ...supervision._traits import TORCH_IGNORE_INDEX, Traits
from ...supervision._tree import Node
from ...supervision.planning._plan import Plan
from ...supervision.scoring._entry import Entry, as_scored
from ...supervision.scoring._targets import PreparedTarget

MetricsAt = Literal["head", "target"] | None


class Pair(NamedTuple):
    """A head and its labels.

    Attributes:
        losses: The traits of each loss that scores the head against these labels; none for an unscored head.
        ignore_index: The label that one of them, or the loss that the labels belong to, ignores.
    """

    head: Any
    target: Any
    mask: Any
    losses: list[Traits]
    ignore_index: int | None

    def unmasked(self, *, is_flat: bool) -> tuple[Any, Any] | None:
        """The pixels that count: rows ``(N, C)``, or ``(N,)`` if flat, and for labels or a mask by channel."""
        head, target, mask, *_ = self
        if not (isinstance(head, Tensor) and isinstance(target, Tensor) and isinstance(mask, Tensor)):
            return head, target
        counted = (mask if mask.ndim == head.ndim else mask.unsqueeze(1)) != 0
        axes = [i for i in (1, -1)[: 1 + (head.ndim == 3)] if head.ndim > 1 and counted.shape[i] == 1 < head.shape[i]]
        if head.numel() != target.numel():
            head = head.movedim(1, -1)
            counted, target = counted.any(1).expand(head.shape[:-1]), target.reshape(head.shape[:-1])
        elif axes and not is_flat:
            head, target = head.movedim(axes[0], -1), target.reshape_as(head).movedim(axes[0], -1)
            counted = counted.squeeze(axes[0]).expand(head.shape[:-1])
        else:
            counted, target = counted.expand_as(head), target.reshape_as(head)
        return (head[counted], target[counted]) if counted.any() else None


def pair_for(node: Node, plan: Plan, metrics_at: MetricsAt, warn: Warn) -> Pair:
    """The head with its labels: those of its first term that is no teacher, or else those of its teacher."""
    own = [entry for entry in plan.entries if entry.node.name == node.name]
    if own:
        pure = [entry for entry in own if entry.is_teacher() and not entry.targets.reads(entry.spec.target).targets]
        teachers = {id(tensor) for entry in pure for tensor in entry.targets.teachers(entry.spec.target)}
        nearby = own + [entry for entry in plan.entries if id(entry.node.value) in teachers]
    else:  # a container of heads, or an output that no term scores
        nearby = [entry for entry in plan.entries if entry.node.lies_in(node)] + plan.entries
    entry = next((entry for entry in nearby if not entry.is_teacher()), None)
    if entry is None and nearby[0].spec.teacher is not None:  # no term has labels for it, so the batch's are taken
        return Pair(node.value, nearby[0].targets.choose(None), None, [], None)
    if entry is None:
        entry = nearby[0]
        warn(
            f"The target of head {node.label!r} is made from the outputs, so the metrics compare with that, and not "
            "with labels. Override metric_inputs(head, target, batch) to state what they get."
        )
    if entry.spec.prefix and any(e.spec.target != entry.spec.target and not e.is_teacher() for e in own):
        warn(
            f"Several terms score head {node.label!r} against different targets, and the metrics take that of "
            f"{entry.name!r}. List the term with the labels first and give it no name=, or override metric_inputs."
        )
    if entry.targets.teachers(entry.spec.mask):
        warn(
            f"The mask= of head {node.label!r} is made from the outputs, and so also chooses the pixels of its "
            "metrics. Override metric_inputs(head, target, batch), which gets all of them."
        )
    if entry in own:
        node, prepared = entry.node, entry.prepared()
    else:
        prepared = _borrowed(entry, node)
    if metrics_at != "head" and _resizes(entry, node, prepared, shrinks=metrics_at is None):
        if metrics_at is None:
            warn(
                f"The metrics score head {node.label!r} on labels shrunk to its size, which flatters it. State "
                "metrics_at='target' to enlarge the head to the labels, or metrics_at='head'."
            )
        elif callable(prepared.mode):
            raise SupervisionError(
                f"Head {node.label!r}: metrics_at='target' can't undo the callable of rescale=, which may change the "
                "values, as for optical flow. Use metrics_at='head', and enlarge the head in metric_inputs."
            )
        else:
            prepared = entry.targets.fitted(prepared.traits, entry.spec, node, "output")
    alike = [other for other in own if other.spec.target == entry.spec.target]
    losses = [Traits(other.term.loss) for other in alike]
    # A later term may leave out a class, such as the background, which for all that is no void.
    classes = range(max(node.value.shape[1], 2)) if isinstance(node.value, Tensor) and node.value.ndim > 1 else range(2)
    later = [traits.ignore_index for traits in losses if traits.ignore_index not in classes]
    ignored = [index for index in (prepared.traits.ignore_index, *later) if index is not None]
    ignore_index = min(ignored, key=lambda index: index == TORCH_IGNORE_INDEX, default=None)
    return Pair(as_scored(node.value, prepared), prepared.target, prepared.mask, losses, ignore_index)


def _borrowed(entry: Entry, node: Node) -> PreparedTarget:
    """Another head's labels. What no term scores need not be a map of logits, and then gets them as they are."""
    traits = Traits(entry.term.loss)
    try:
        return entry.targets.fitted(traits, entry.spec, node)
    except SupervisionError:
        return PreparedTarget(traits, entry.targets.choose(entry.spec.target), None, "none")


def _resizes(entry: Entry, node: Node, prepared: PreparedTarget, *, shrinks: bool) -> bool:
    """Whether the labels were resampled to the head's size; with ``shrinks``, to a smaller one."""
    if prepared.mode in ("none", "given", "output", "crop") or not isinstance(node.value, Tensor):
        return False
    size = node.value.shape[2:]
    full = entry.targets.choose(entry.spec.target).shape[-len(size) :]
    return any(old > new for old, new in zip(full, size, strict=True)) if shrinks else full != size
