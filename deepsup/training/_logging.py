"""From tags to the Trainer's loggers."""

from typing import Any
from urllib.parse import urlparse
from weakref import WeakKeyDictionary

from .._lightning_private import tracking_uri
from ._packages import Trainer, is_a

_file_names: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


def log_scalars(trainer: Trainer, scalars: dict[str, float], step: int) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(_as_files(logger, scalars) if keeps_tags_as_files(logger) else scalars, step=step)


def tensorboards(trainer: Trainer) -> list[Any]:
    """The TensorBoard writers of this rank: only rank 0 has any."""
    loggers: list[Any] = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if is_a(logger, "TensorBoardLogger")]


def keeps_tags_as_files(logger: object) -> bool:
    """Whether this is MLflow's file store, where ``val/mae`` can't be both a file and the folder of ``val/mae/1``."""
    return is_a(logger, "MLFlowLogger") and (
        len(scheme := urlparse(tracking_uri(logger)).scheme) < 2 or scheme == "file"
    )


def _as_files(logger: object, scalars: dict[str, float]) -> dict[str, float]:
    """The scalars with a dot for each slash that follows another tag: ``val/mae.1``."""
    names = _file_names.setdefault(logger, {})
    for tag in sorted(scalars.keys() - names.keys(), key=len):
        name, *levels = tag.split("/")
        for level in levels:
            name += ("." if name in names.values() else "/") + level
        names[tag] = f"{name}.all" if any(other.startswith(f"{name}/") for other in names.values()) else name
    return {names[tag]: value for tag, value in scalars.items()}
