"""The files of BSDS500: where they lie, how to fetch them, and how to read the annotators' boundaries."""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat
from torch import Tensor

from deepsup.recipes._data.files._folders import IMAGE_SUFFIXES
from deepsup.recipes._data.files._images import image_size
from deepsup.recipes._data.files._masks import read_mask

URL = "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/BSR/BSR_bsds500.tgz"

KINDS = IMAGE_SUFFIXES, (".mat", *IMAGE_SUFFIXES, ".gif")

_LEVELS = (".", "data", "BSDS500/data", "BSR/BSDS500/data", "BSR_bsds500/BSR/BSDS500/data")


def locate(root: Path) -> Path | None:
    """The folder that holds ``images`` and ``groundTruth``, from any level of the archive."""
    candidates = [root / level for level in _LEVELS]
    if root.is_dir():
        inside = [root.resolve(), root.resolve().parent]
        candidates += [folder.parent for folder in inside if folder.name in ("images", "groundTruth")]
    return next((c for c in candidates if (c / "images").is_dir() and (c / "groundTruth").is_dir()), None)


def download(url: str, root: Path) -> None:
    """Unpack the archive's data into ``root/BSR/BSDS500/data``. An interrupted call leaves nothing there."""
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        archive, unpacked = Path(scratch, "archive"), Path(scratch, "unpacked")
        try:
            torch.hub.download_url_to_file(url, str(archive))
            with tarfile.open(archive) as tar:
                tar.extractall(unpacked, filter="data")
        except (OSError, EOFError, tarfile.TarError) as error:
            raise OSError(
                f"Could not get BSDS500 from {url}: {error}. Try again, or unpack the archive in {root}."
            ) from error
        data = locate(unpacked)
        if data is None:
            raise ValueError(f"The archive at {url} has no BSR/BSDS500/data folder. Check data.url.")
        (root / "BSR/BSDS500").mkdir(parents=True, exist_ok=True)
        data.rename(root / "BSR/BSDS500/data")


def read_boundaries(path: Path) -> Tensor:
    """The boundaries that each annotator drew, as ``(annotators, H, W)`` booleans. An image file is one annotator's."""
    if path.suffix.lower() != ".mat":
        mask = read_mask(path)
        edges = mask.values != 0 if mask.white is None else mask.white
        if (mask.white is None and len(mask.values[edges].unique()) > 1) or edges.float().mean() > 0.5:
            raise ValueError(
                f"{path} is no map of edges in one colour on black. Save 0 for ground and 255 for an edge."
            )
        return edges[None]
    try:
        annotators = loadmat(path)["groundTruth"].flat
        return torch.from_numpy(np.stack([annotator["Boundaries"].item() != 0 for annotator in annotators]))
    except Exception as error:  # SciPy has a dozen ways to refuse a damaged file
        raise ValueError(
            f"{path} is not a MATLAB file with groundTruth{{i}}.Boundaries ({error!r}). Restore it from the archive."
        ) from error


def read_labels(image: Path, labels: Path) -> Tensor:
    """The boundaries of ``image``, checked against its size."""
    boundaries = read_boundaries(labels)
    size, found = tuple(image_size(image)), tuple(boundaries.shape[1:])
    if found != size:
        raise ValueError(
            f"{labels} has boundaries of size {found}, but {image} has size {size}. Give both the same size."
        )
    return boundaries
