"""CUDA graphs, whose capture a read of the device would abort."""

import torch
from torch import Tensor


def is_captured(values: Tensor) -> bool:
    """Whether this runs in a capture. Only a CUDA tensor asks: without a GPU, the question itself raises."""
    return not torch.compiler.is_compiling() and values.is_cuda and torch.cuda.is_current_stream_capturing()
