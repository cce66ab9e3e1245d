"""The user's own transforms: torchvision's v2, MONAI's dictionary transforms, or functions of such a dictionary."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from deepsup._extras import require

Steps = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class Transforms:
    """Steps that each take and return ``{"image": (C, *S), "label": (1, *S)}``.

    Args:
        key: The setting that they came from.
    """

    def __init__(self, steps: Steps, key: str) -> None:
        self.steps = [] if steps is None else list(steps) if isinstance(steps, Sequence) else [steps]
        self.key = key
        if not all(map(callable, self.steps)):
            raise TypeError(f"{key} takes a transform or a list of them, each with a _target_ in a config: {steps!r}.")

    def __bool__(self) -> bool:
        return bool(self.steps)

    def of_both(self, image: Tensor, labels: Tensor, affine: np.ndarray | None) -> tuple[Tensor, Tensor]:
        """An image ``(C, *S)`` and its labels ``(*S,)``."""
        if not self:
            return image, labels
        image, moved = self._run(image, labels, affine)
        if moved.is_floating_point() and not torch.equal(moved, moved.round()):
            raise ValueError(f"{self.key} blends the labels. Give it the mode 'nearest' for the key 'label'.")
        return image, moved.long()

    def of_image(self, image: Tensor, affine: np.ndarray | None) -> Tensor:
        """The image, once a ramp in the labels' place shows that the result can be laid over it by resizing alone."""
        if not self:
            return image
        before = image.shape[1:]
        image, ramp = self._run(image, _ramp(before, before).long(), affine)
        # Libraries place a resampled grid differently, by up to one of its pixels.
        steps = [(old != new) * (max(old / new, 1) + 0.5) for old, new in zip(before, ramp.shape, strict=True)]
        if (ramp - _ramp(ramp.shape, before)).abs().max() > sum(i * step for i, step in enumerate(steps, 1)) + 1e-2:
            raise ValueError(
                f"{self.key} crops, pads, mirrors, turns or renumbers the labels, so a prediction could not be laid "
                "over its case. It may resize, and change the image's values. Put other steps into data.augment, "
                "which only training uses, and renumber with data.label_values."
            )
        return image

    def _run(self, image: Tensor, labels: Tensor, affine: np.ndarray | None) -> tuple[Tensor, Tensor]:
        case: Any = {"image": image.clone(), "label": labels[None].clone()}  # a step may work in place
        for step in self.steps:
            try:
                case = step(_for_monai(step, case, affine) if _is_monais(step) else _for_torchvision(case))
            except Exception as error:
                cause = error
                while isinstance(cause.__cause__, Exception):  # MONAI's own message only names the transform
                    cause = cause.__cause__
                raise ValueError(
                    f"{self.key}: {type(step).__name__} failed ({cause}). It gets a dictionary with the keys 'image' "
                    "and 'label', as torchvision.transforms.v2 and MONAI's transforms that end in 'd' take."
                ) from error
            case = case[0] if isinstance(case, list) and len(case) == 1 else case  # MONAI's crops
            if not isinstance(case, Mapping) or not {"image", "label"} <= case.keys():
                raise ValueError(
                    f"{self.key}: {type(step).__name__} must return one dictionary with 'image' and 'label', but gave "
                    f"a {type(case).__name__}. For a crop of MONAI's, set num_samples=1."
                )
        result, moved = (torch.as_tensor(case[key]).as_subclass(Tensor) for key in ("image", "label"))
        if moved.shape != (1, *result.shape[1:]) or result.ndim != image.ndim:
            raise ValueError(
                f"{self.key} made an image {tuple(result.shape)} with labels {tuple(moved.shape)}, where (C, *S) and "
                "(1, *S) are needed. Both come with a channel axis, and each step that moves pixels must move both."
            )
        if not result.is_floating_point():
            raise ValueError(f"{self.key} made an image of {result.dtype}. It gets floats, and must return floats.")
        return result.float(), moved[0]


def _ramp(size: Sequence[int], original: Sequence[int]) -> Tensor:
    """At each pixel, x + 2y + 3z of the place in ``original`` that a plain resize takes it from."""
    ramp = torch.zeros(())
    for axis, (new, old) in enumerate(zip(size, original, strict=True), 1):
        ramp = ramp[..., None] + axis * ((torch.arange(new) + 0.5) * (old / new) - 0.5)
    return ramp


def _is_monais(step: object) -> bool:
    return any(kind.__module__.startswith("monai.") for kind in type(step).__mro__)


def _for_monai(step: Any, case: Mapping[str, Any], affine: np.ndarray | None) -> dict[str, Any]:
    meta = require("monai.data", "recipes").MetaTensor
    if hasattr(step, "set_random_state"):  # its own generator would repeat in each worker, and after a resume
        step.set_random_state(seed=int(torch.randint(2**31, ())))
    placed = {
        key: meta(torch.as_tensor(case[key]).as_subclass(Tensor), None if affine is None else torch.tensor(affine))
        for key in ("image", "label")
        if not isinstance(case[key], meta)
    }
    return {**case, **placed}


def _for_torchvision(case: Mapping[str, Any]) -> dict[str, Any]:
    image, labels = (torch.as_tensor(case[key]).as_subclass(Tensor) for key in ("image", "label"))
    return {**case, "image": tv_tensors.Image(image), "label": tv_tensors.Mask(labels)}
