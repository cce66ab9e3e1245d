"""NIfTI files. Whatever order a file keeps its axes in, tensors run to the right, front and top (RAS)."""

import itertools
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepsup._extras import require

_MAX_VOXELS = 1_000_000_000
_SLACK = 0.25  # in voxels: far more than the rounding in headers, and too little to move a label


def volume_shape(path: Path) -> tuple[int, ...]:
    """The shape that ``read_volume`` gives, from the file's header."""
    with _opened(path) as volume:
        axes = _orientation(volume)[:, 0].argsort()
        return (int(np.prod(volume.shape[3:])), *(volume.shape[axis] for axis in axes))


def ras_affine(path: Path) -> np.ndarray:
    """From the indices of what ``read_volume`` gives to the scanner's millimetres."""
    with _opened(path) as volume:
        turn = require("nibabel", "recipes").orientations.inv_ornt_aff(_orientation(volume), volume.shape)
    return np.asarray(volume.affine @ turn)


def spacing_of(path: Path) -> np.ndarray:
    """A voxel's sides, in RAS order."""
    return np.asarray(np.linalg.norm(ras_affine(path)[:3, :3], axis=0))


def check_same_grid(scan: Path, labels: Path) -> None:
    """Refuse two volumes of one size whose voxels, once turned to RAS order, lie at different places."""
    if not np.linalg.norm(_corners(scan) - _corners(labels), axis=1).max() <= _SLACK * spacing_of(scan).min():
        raise ValueError(
            f"{labels} and {scan} have different affines, so one doesn't lie over the other. If their arrays "
            "match voxel for voxel, save the first with the scan's: nibabel.Nifti1Image(array, scan.affine). "
            "Otherwise resample it to the scan's grid."
        )


def read_volume(path: Path) -> Tensor:
    """``(C, X, Y, Z)`` floats, as they are stored."""
    with _opened(path) as volume:
        voxels = volume.get_fdata(dtype=np.float32).reshape(*volume.shape[:3], -1)
        voxels = require("nibabel", "recipes").apply_orientation(voxels, _orientation(volume))
    return torch.from_numpy(np.moveaxis(voxels, -1, 0).copy())


def standardised(voxels: Tensor) -> Tensor:
    """Each channel brought to mean 0 and deviation 1, in place."""
    # Registration tools mark what lies outside the scan with NaN.
    known = voxels.isfinite()
    for channel, mask in zip(voxels, known, strict=True):
        # NumPy selects by a mask directly, where torch would first list 24 bytes of indices for each voxel.
        deviation, mean = torch.std_mean(torch.from_numpy(channel.numpy()[mask.numpy()]), correction=0)
        channel.sub_(mean).div_(deviation if deviation > 0 else 1)
    return voxels.masked_fill_(~known, 0)


def read_label_volume(path: Path) -> Tensor:
    """``(X, Y, Z)`` int64."""
    voxels = read_volume(path)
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


def write_volume(values: Tensor, path: Path, like: Path) -> None:
    """Save labels ``(X, Y, Z)`` or floats ``(C, X, Y, Z)`` on the grid of the scan ``like``, to lie over it."""
    nibabel = require("nibabel", "recipes")
    turns = nibabel.orientations
    with _opened(like) as scan:
        back = turns.ornt_transform(turns.axcodes2ornt("RAS"), _orientation(scan))
    if values.is_floating_point():
        voxels = turns.apply_orientation(values.movedim(0, -1).numpy(), back)
    else:
        dtype = np.min_scalar_type(int(values.max())) if values.min() >= 0 else np.int32
        voxels = turns.apply_orientation(values.numpy(), back).astype(dtype)
    volume = type(scan)(voxels, scan.affine, scan.header, dtype=voxels.dtype)
    volume.header["cal_min"] = volume.header["cal_max"] = 0  # the scan's display range would hide labels
    volume.to_filename(path)


def _corners(path: Path) -> np.ndarray:
    """Where the volume's eight corners lie, ``(8, 3)``."""
    ends = [(-0.5, side - 0.5) for side in volume_shape(path)[1:]]
    return np.asarray(np.array(list(itertools.product(*ends, [1]))) @ ras_affine(path)[:3].T)


def _orientation(volume: Any) -> Any:
    return require("nibabel", "recipes").io_orientation(volume.affine)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _naming_faults(path):
        volume = require("nibabel", "recipes").load(path)
        if volume.ndim < 3:
            raise ValueError(f"its shape is {volume.shape}")
    if math.prod(map(int, volume.shape)) > _MAX_VOXELS:
        raise ValueError(f"{path} has more than {_MAX_VOXELS:,} voxels: {volume.shape}. Crop it, or resample it.")
    with _naming_faults(path):
        yield volume


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    nibabel = require("nibabel", "recipes")
    faults = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError)
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no volume {path}. Check the path.") from None
    except (*faults, OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} can't be read as a NIfTI volume ({error}). Replace it or remove it.") from error
