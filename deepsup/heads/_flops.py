"""FLOPs as torch counts them: those of convolutions, matrix products and attention, at 2 for each multiply-add."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

if TYPE_CHECKING:
    from torch.utils.flop_counter import FlopCounterMode


@contextmanager
def counting() -> Iterator["FlopCounterMode"]:
    """Torch has no count for its fused attention on a CPU, so inside, attention is plain matrix products."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton

    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            counter.mod_tracker.__exit__()  # without gradients, its hooks fail on a view of a parameter
            yield counter
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
