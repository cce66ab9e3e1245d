"""NIfTI files. Whatever order a file keeps its axes in, tensors run to the right, front and top (RAS)."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepsup._extras import require

VOLUME_SUFFIXES = (".nii.gz", ".nii")


def volume_shape(path: Path) -> tuple[int, ...]:
    """The shape that ``read_volume`` gives, from the file's header."""
    with _opened(path) as volume:
        axes = _orientation(volume)[:, 0].argsort()
        return (int(np.prod(volume.shape[3:])), *(volume.shape[axis] for axis in axes))


def read_volume(path: Path) -> Tensor:
    """``(C, X, Y, Z)`` floats, each channel standardised to mean 0 and deviation 1."""
    voxels = _voxels(path)
    # Registration tools mark what lies outside the scan with NaN.
    known = voxels.isfinite()
    for channel, mask in zip(voxels, known, strict=True):
        deviation, mean = torch.std_mean(channel[mask], correction=0)
        channel.sub_(mean).div_(deviation if deviation > 0 else 1)
    return voxels.masked_fill_(~known, 0)


def read_label_volume(path: Path) -> Tensor:
    """``(X, Y, Z)`` int64."""
    voxels = _voxels(path)
    if len(voxels) != 1:
        raise ValueError(f"{path} has {len(voxels)} channels. Save labels as one volume of class numbers.")
    # A header's scale factor can leave whole numbers slightly off.
    labels = voxels[0].round()
    if not torch.allclose(voxels[0], labels, atol=0.01):
        raise ValueError(
            f"{path} holds values that are not whole numbers. Labels are class numbers: if they were "
            "resampled, do it again with nearest-neighbour interpolation."
        )
    return labels.long()


def write_label_volume(labels: Tensor, path: Path, like: Path) -> None:
    """Save ``(X, Y, Z)`` labels on the grid of the scan ``like``, so that a viewer lays them over it."""
    nibabel = require("nibabel", "recipes")
    turns = nibabel.orientations
    with _opened(like) as scan:
        back = turns.ornt_transform(turns.axcodes2ornt("RAS"), _orientation(scan))
    voxels = turns.apply_orientation(labels.numpy(), back).astype(np.min_scalar_type(int(labels.max())))
    volume = type(scan)(voxels, scan.affine, scan.header, dtype=voxels.dtype)
    volume.header["cal_min"] = volume.header["cal_max"] = 0  # the scan's display range would hide labels
    volume.to_filename(path)


def _voxels(path: Path) -> Tensor:
    with _opened(path) as volume:
        voxels = volume.get_fdata(dtype=np.float32).reshape(*volume.shape[:3], -1)
        voxels = require("nibabel", "recipes").apply_orientation(voxels, _orientation(volume))
    return torch.from_numpy(np.moveaxis(voxels, -1, 0).copy())


def _orientation(volume: Any) -> Any:
    return require("nibabel", "recipes").io_orientation(volume.affine)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    nibabel = require("nibabel", "recipes")
    faults = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError)
    try:
        volume = nibabel.load(path)
        if volume.ndim < 3:
            raise ValueError(f"its shape is {volume.shape}")
        yield volume
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no volume {path}. Check the path.") from None
    except (*faults, OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} can't be read as a NIfTI volume ({error}). Replace it or remove it.") from error
