"""What tells one image from another, and labels from edited ones. Checkpoints keep these, so they must not change."""

import hashlib
import json
import os
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from deepsup.recipes._data._case import Case

_PIECES, _PIECE = 16, 4096  # a larger image is known by its length and by so many pieces, spread over it


class Digests(NamedTuple):
    image: str
    labels: str


def digests_of(case: Case) -> Digests:
    if isinstance(case.labels, Path):
        labels = case.labels.read_bytes()
    else:
        labels = json.dumps(case.labels, default=astuple).encode()
    return Digests(_hash(b"".join(map(_sample, case.images))), _hash(labels))


def _sample(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        if (length := os.fstat(file.fileno()).st_size) <= _PIECES * _PIECE:
            return file.read()
        pieces = [b"%d" % length]
        for piece in range(_PIECES):
            file.seek(piece * (length - _PIECE) // (_PIECES - 1))
            pieces.append(file.read(_PIECE))
    return b"".join(pieces)


def whole_digest(case: Case) -> str:
    """A hash of every byte of the case's images."""
    return _hash(b"".join(image.read_bytes() for image in case.images))


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
