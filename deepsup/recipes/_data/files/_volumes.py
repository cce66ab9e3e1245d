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
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from deepsup._extras import require

MAX_VOXELS = 1_000_000_000
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and in a micrometre, by the code in a header
_SLACK = 0.25  # in voxels: far more than the rounding in headers, and too little to move a label


def volume_shape(path: Path) -> tuple[int, ...]:
    """The shape that ``read_volume`` gives, from the file's header."""
    with _opened(path) as volume:
        axes = _orientation(volume)[:, 0].argsort()
        channels = int(np.prod(volume.shape[3:])) * len(volume.get_data_dtype().names or [None])
        return (channels, *(volume.shape[axis] for axis in axes))


def ras_affine(path: Path, *, in_millimetres: bool = True) -> np.ndarray:
    """The affine from the indices of what ``read_volume`` gives to the scanner's coordinates."""
    with _opened(path) as volume:
        turn = require("nibabel", "recipes").orientations.inv_ornt_aff(_orientation(volume), volume.shape)
    unit = _MILLIMETRES.get(int(volume.header["xyzt_units"]) % 8, 1.0) if in_millimetres else 1.0
    return np.asarray(np.diag([unit, unit, unit, 1.0]) @ volume.affine @ turn)


def spacing_of(affine: np.ndarray) -> np.ndarray:
    """A voxel's sides."""
    return np.asarray(np.linalg.norm(affine[:3, :3], axis=0))


def check_same_grid(scan: Path, labels: Path) -> None:
    """Refuse two volumes of one size whose voxels, once turned to RAS order, lie at different places."""
    # Labels that were saved with the scan's affine alone have lost its unit.
    ours, theirs = (ras_affine(path, in_millimetres=False) for path in (scan, labels))
    corners = np.array(list(itertools.product(*[(-0.5, side - 0.5) for side in volume_shape(scan)[1:]], [1])))
    if not np.linalg.norm(corners @ (ours - theirs)[:3].T, axis=1).max() <= _SLACK * spacing_of(ours).min():
        raise ValueError(
            f"{labels} and {scan} have different affines, so one doesn't lie over the other. If their arrays "
            "match voxel for voxel, save the first with the scan's: nibabel.Nifti1Image(array, scan.affine). "
            "Otherwise resample it to the scan's grid."
        )


def read_volume(path: Path) -> Tensor:
    """``(C, X, Y, Z)`` floats, as they are stored."""
    with _opened(path) as volume:
        if volume.get_data_dtype().names:  # RGB24
            voxels = structured_to_unstructured(np.asarray(volume.dataobj), np.float32)
        else:
            voxels = volume.get_fdata(dtype=np.float32)
        voxels = voxels.reshape(*volume.shape[:3], -1)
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


def _orientation(volume: Any) -> Any:
    return require("nibabel", "recipes").io_orientation(volume.affine)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _naming_faults(path):
        volume = require("nibabel", "recipes").load(path)
        if volume.ndim < 3:
            raise ValueError(f"its shape is {volume.shape}")
    if math.prod(map(int, volume.shape)) > MAX_VOXELS:
        raise ValueError(f"{path} has more than {MAX_VOXELS:,} voxels: {volume.shape}. Crop it, or resample it.")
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
