"""A loss bound to its target, and its node in the graph.

The heads of a term are scored together and without a graph, slopes included. Each head's loss then gets a node of
its own, so that a backward from one loss touches no other head.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_private import in_func_transform, is_batched_gradient
from ..supervision._nested import bare
from ..supervision._ranks import sharing_ranks
from ..supervision._rescale import Size, resize
from ..supervision._sample_scores import SampleScores
from ._kernels import _fused, _passes
from ._kernels._pixels import PixelLoss, Prepared
from ._kernels._tiles import Kernel, Sums
from ._reduction import Exchange, Reduction
from ._targets import flat, sum_dtype
from ._values import ValueCheck


class _Pass(NamedTuple):
    """What a head's forward pass gave. Where Triton ran it, the kernel is the ``PixelLoss`` itself."""

    kernel: Kernel | PixelLoss
    size: Size
    sums: Sums
    kept: Tensor | None


class Stage:
    """All of a loss that depends on the target alone. ``head`` has the shape at which heads are scored."""

    def __init__(self, pixels: PixelLoss, head: Tensor, check: ValueCheck, reduction: Reduction | None = None) -> None:
        self.size, self.reduction = tuple(head.shape[2:]), reduction or Reduction()
        self._pixels, self._like, self._by_formula = pixels, head, pixels.needs_formula()
        self._is_fused = not self._by_formula and _fused.serves(pixels, head)
        self._prepared = None if self._is_fused else pixels.prepared(head, check)
        self._check: ValueCheck | None = check  # for a head that Triton leaves to the torch path
        if self._is_fused and check.reads_on_host(head):  # later, the kernel checks by itself
            pixels.cleaned(head, check)
            self._check = None

    def loss(self, head: Tensor) -> Tensor:
        return self.together([(self, head)])[0][0]

    def group(self, head: Tensor) -> Hashable:
        alone = id(head) if self._by_formula else None  # formulas that were stacked would share a graph
        return head.shape[:2], sum_dtype(head), head.device, head.requires_grad, self._pixels.dice, alone

    def together(self, group: Sequence[tuple["Stage", Tensor]]) -> list[tuple[Tensor, Callable[[], SampleScores]]]:
        reduction, (_, first) = self.reduction, group[0]
        exchange = Exchange(1 if reduction.is_sum else sharing_ranks(first))
        if self._by_formula:
            reduced = reduction.apply(sums := _stacked([stage.formula(head) for stage, head in group]), exchange)
            return [(loss.clone(), partial(_by_sample, reduction, sums, i)) for i, loss in enumerate(reduced.losses)]
        keep = first.requires_grad and torch.is_grad_enabled()
        group = [(stage, stage.held(head, keep)) for stage, head in group]
        passes = [stage.forward(bare(head.detach()), keep) for stage, head in group]
        sums = _stacked([each.sums for each in passes])
        reduced = reduction.apply(sums, exchange)
        shared = _Shared(reduction, exchange, sums, reduced.losses.unbind(), reduced.slopes.unsqueeze(3).unbind(1))
        losses = [_Loss.apply(head, passes[index], shared, index) for index, (_, head) in enumerate(group)]
        return [(loss, partial(_by_sample, reduction, sums, index)) for index, loss in enumerate(losses)]

    def held(self, head: Tensor, keep: bool) -> Tensor:
        """A head to be enlarged is copied: torch's own enlarging lets its owner change it before the backward."""
        if head.shape[2:] == self.size:
            return head
        if self._is_fused:  # a warp then reads whole pixels
            return head.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        return head.clone() if keep else head

    def forward(self, head: Tensor, keep: bool) -> _Pass:
        if self._is_fused and (fused := _fused.forward(self._pixels, head, self.size)) is not None:
            return _Pass(self._pixels, self.size, (fused,), None)
        kernel, known = self._for_torch()
        sums, kept = _passes.forward(kernel, head, self.size, keep=keep)
        return _Pass(kernel, self.size, (*sums, *known), kept)

    def formula(self, head: Tensor) -> Sums:
        kernel, known = self._for_torch()
        return *_formula(kernel, bare(head).to(sum_dtype(head)), self.size), *known

    def _for_torch(self) -> Prepared:
        if self._prepared is None:
            self._prepared = self._pixels.prepared(self._like, self._check)
        return self._prepared


class _Shared(NamedTuple):
    """The small tensors of the heads that were scored together."""

    reduction: Reduction
    exchange: Exchange
    sums: Tensor
    losses: Sequence[Tensor]
    slopes: Sequence[Tensor]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Tensor, done: _Pass, shared: _Shared, index: int) -> Tensor:
        ctx.size, ctx.shared, ctx.index, ctx.is_spent = done.size, shared, index, False
        # Autograd gets the kernel's tensors, so that it frees them after the backward.
        ctx.kind, ctx.rest = type(done.kernel), [None if isinstance(part, Tensor) else part for part in done.kernel]
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(head, done.kept, *map(_savable, done.kernel))
        return shared.losses[index].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head, kept, *tensors = ctx.saved_tensors
        kernel = ctx.kind(*(rest if tensor is None else tensor for tensor, rest in zip(tensors, ctx.rest, strict=True)))
        # The first backward overwrites the buffer: through .data, or autograd would refuse a second.
        kept, ctx.is_spent, gradient = None if ctx.is_spent or kept is None else kept.data, True, None
        # Under vmap and is_grads_batched, one buffer can't serve.
        if torch.is_grad_enabled() or in_func_transform() or is_batched_gradient(grad):
            gradient = _gradient_by_formula(_as_torch(kernel, head), head, ctx.size, ctx.shared, ctx.index, grad)
        else:
            head, slopes = bare(head), ctx.shared.slopes[ctx.index] * bare(grad)
            if isinstance(kernel, PixelLoss):
                gradient = _fused.backward(kernel, head, ctx.size, slopes)
            if gradient is None:
                gradient = _passes.backward(_as_torch(kernel, head), head, ctx.size, slopes, kept)
        return gradient, None, None, None


def _by_sample(reduction: Reduction, sums: Tensor, index: int) -> SampleScores:
    return reduction.by_sample(sums.detach()[:, index])


def _gradient_by_formula(kernel: Kernel, head: Tensor, size: Size, shared: _Shared, index: int, grad: Tensor) -> Tensor:
    again, totals = torch.is_grad_enabled(), shared.exchange.totals
    exchange = Exchange(shared.exchange.ranks, None if totals is None else totals[index, None])
    with torch.enable_grad():
        head = head.to(sum_dtype(head))
        own = _stacked([_formula(kernel, bare(head), size)])
        sums = torch.cat([own, shared.sums[:, index, None, own.shape[2] :]], 2)
        loss = shared.reduction.apply(sums, exchange).losses[0]
    return torch.autograd.grad(loss, head, grad, create_graph=again)[0]


def _formula(kernel: Kernel, head: Tensor, size: Size) -> Sums:
    return kernel.formula(flat(head if head.shape[2:] == size else resize(head, size, "linear", None)))


def _stacked(heads: list[Sums]) -> Tensor:
    """``(B, H, any)``, in one operation."""
    joined = torch.cat([part for sums in heads for part in sums], 1)
    return joined.view(len(joined), len(heads), joined.shape[1] // len(heads))


def _as_torch(kernel: Kernel | PixelLoss, head: Tensor) -> Kernel:
    return kernel.prepared(head).kernel if isinstance(kernel, PixelLoss) else kernel


def _savable(part: Any) -> Tensor | None:
    """Autograd refuses what was made in inference mode, as a teacher's labels may be."""
    if not isinstance(part, Tensor):
        return None
    return part.clone() if part.is_inference() else part
