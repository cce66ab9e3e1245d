"""What deepsup adds to a checkpoint, under ``checkpoint["deepsup"]``: plain data that loads weights-only."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..supervision._nested import is_plain

KEY = "deepsup"
FORMAT = 2


def read_record(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's record, empty if deepsup did not write it. A newer format is refused."""
    record: dict[str, Any] = checkpoint.get(KEY, {})
    if record and record["format"] > FORMAT:
        raise ValueError(
            f"This checkpoint has deepsup's format {record['format']}, but this version reads formats up to "
            f"{FORMAT}. Upgrade deepsup."
        )
    return record


def write_record(checkpoint: dict[str, Any], **fields: Any) -> None:
    checkpoint.setdefault(KEY, {"format": FORMAT}).update(fields)


def drop_objects(checkpoint: dict[str, Any]) -> None:
    """Take modules and factories out of the hyperparameters: they would not load, and the config rebuilds them."""
    for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
        checkpoint[key] = {name: value for name, value in dict(checkpoint[key]).items() if is_plain(value)}
        checkpoint.pop(key.replace("hyper_parameters", "hparams_type"), None)


def describe_inputs(arguments: tuple[Any, ...]) -> list[dict[str, Any]] | None:
    """Shapes and dtypes from which an export can make an example, if the inputs are all tensors.

    The tensors of a mapping also have a ``name``.
    """
    if len(arguments) == 1 and isinstance(named := arguments[0], Mapping) and all(type(key) is str for key in named):
        described = describe_inputs(tuple(named.values())) if all(map(torch.is_tensor, named.values())) else None
        return described and [spec | {"name": name} for name, spec in zip(named, described, strict=True)]
    if not all(isinstance(argument, Tensor) for argument in arguments):
        return None
    return [{"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")} for x in arguments]
