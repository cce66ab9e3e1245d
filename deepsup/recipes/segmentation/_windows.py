"""Inference on an input that is too large to take in one piece."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from deepsup import rescale
from deepsup._extras import require

# On a CPU, torch convolves a batch of one small volume by a much slower route.
_WINDOWS_AT_ONCE = 4


def slide(network: Callable[[Tensor], Any], images: Tensor, window: Sequence[int]) -> Any:
    """What ``network(images)`` returns, every head of it, blended from windows that overlap by half."""
    size = images.shape[2:]
    window = [min(sides) for sides in zip(window, size, strict=True)]
    if window == list(size):
        return network(images)

    structure: Any = None
    head_sizes: list[Sequence[int]] = []

    def enlarged_heads(patch: Tensor) -> tuple[Tensor, ...]:
        # Windows start between a coarse head's pixels, so they line up only at full size.
        nonlocal structure, head_sizes
        heads, structure = tree_flatten(network(patch))
        head_sizes = [head.shape[2:] for head in heads]
        return tuple(rescale(head.float(), window, "linear") for head in heads)

    inferers = require("monai.inferers", "recipes")
    blended = inferers.sliding_window_inference(
        images, window, sw_batch_size=_WINDOWS_AT_ONCE, predictor=enlarged_heads, overlap=0.5, mode="gaussian"
    )
    heads = [
        rescale(head, [math.ceil(n * h / w) for n, h, w in zip(size, sides, window, strict=True)], "linear")
        for head, sides in zip([blended] if isinstance(blended, Tensor) else blended, head_sizes, strict=True)
    ]
    return tree_unflatten(heads, structure)
