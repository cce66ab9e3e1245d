"""Floating-point operations as torch counts them: those of convolutions, matrix products and attention, 2 for each
multiply-add."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


@contextmanager
def counting() -> Iterator[FlopCounterMode]:
    """Torch has no count for its fused attention on a CPU, so inside, attention is plain matrix products."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            yield counter
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


def flops_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    with torch.no_grad(), counting() as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()
