"""Backward image by image, in any training loop."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..._read_only import read_only
from ...supervision._criterion import DeepSupervisionLoss, require_criterion
from ...supervision._errors import SupervisionError, describe
from ._steps import Options, PerSampleSteps


class SampleGradients:
    """Inside it, each sample's loss ``Lᵢ`` goes backward to the heads in turn; one backward then crosses the network.

    The step's gradient is ``mean(∇Lᵢ)``, or with ``max_norm`` C it is ``mean(min(1, C/‖∇Lᵢ‖)·∇Lᵢ)``. This is no claim
    of differential privacy. Put the forward pass, the criterion and the backward inside the block, of one step or of
    many. Under DDP, every rank does so.

    Args:
        model: The network, also inside DDP or Fabric's wrapper.
        criterion: What scores its outputs.
        norms: Also compute each ``‖∇Lᵢ‖``, exactly, over the trained parameters of both.
        max_norm: Clip each sample's gradient to this norm.
        mean_over: ``"batch"``: ``Lᵢ`` keeps the batch's divisor, so that unclipped, the step is the batch's also with
            class weights, ignored pixels and masks. ``"sample"``: ``Lᵢ`` is the criterion on sample i alone.

    Raises:
        SupervisionError: For batch Dice and ``combine``, which have no meaning for one sample. Under
            ``mean_over="batch"``, for a loss of your own that is no mean over samples.

    >>> model, criterion = nn.Linear(3, 1), DeepSupervisionLoss(nn.MSELoss())
    >>> with SampleGradients(model, criterion, max_norm=1.0) as samples:
    ...     samples.backward(criterion(model(torch.ones(4, 3)), torch.zeros(4, 1)))
    >>> samples.losses.shape, samples.grad_norms.shape
    (torch.Size([4]), torch.Size([4]))
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: DeepSupervisionLoss,
        norms: bool = False,
        max_norm: float | None = None,
        mean_over: Literal["batch", "sample"] = "batch",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be the network, an nn.Module, but is {describe(model)}.")
        require_criterion(criterion)
        vars(self).update(model=model, criterion=criterion, norms=norms, max_norm=max_norm, mean_over=mean_over)
        self._options = Options("SampleGradients", norms, max_norm, mean_over)
        self._samples = PerSampleSteps(model, criterion, self._options, any_backward=True)
        self._block: ExitStack | None = None
        self._sent = 0

    @property
    def losses(self) -> Tensor | None:
        """The last batch's ``Lᵢ`` on this rank, shape ``(B,)``."""
        return self._samples.losses

    @property
    def grad_norms(self) -> Tensor | None:
        """After its backward, ``‖∇Lᵢ‖`` before clipping, with ``norms`` or ``max_norm``."""
        return self._samples.grad_norms

    def backward(self, loss: Tensor, backward: Callable[[Tensor], Any] | None = None) -> None:
        """Send ``loss`` backward: the criterion's total, or a scalar made from it, such as ``scaler.scale(total)``.

        Args:
            backward: What to call in place of ``loss.backward()``, such as ``fabric.backward``.
        """
        is_stale = (
            self._options.wants_norms and not self._samples.is_waiting and self._sent == self._samples.batches_scored
        )
        if self._block is None or self.losses is None or is_stale:
            raise SupervisionError(
                "SampleGradients saw no training call of its criterion for this backward. "
                "Put the forward pass, the criterion and one backward inside `with SampleGradients(...)`."
            )
        self._sent = self._samples.batches_scored
        self._samples.expect(loss)
        (backward or torch.autograd.backward)(loss)

    def __enter__(self) -> "SampleGradients":
        block = ExitStack()
        block.enter_context(self._samples.watching())
        self._block, self._samples.losses, self._samples.grad_norms = block, None, None
        self._samples.has_measured = False
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._block is not None
        block, self._block = self._block, None
        block.close()
        if error_type is None and self.losses is None and self._options.max_norm is not None:
            raise SupervisionError(
                "Inside `with SampleGradients(...)`, its criterion saw no training step, so nothing was clipped. "
                "Call samples.backward(criterion(model(x), y)) inside the block."
            )


read_only(SampleGradients, ["model", "criterion", "norms", "max_norm", "mean_over"])
