"""What makes a function a command: Hydra, and short errors."""

import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException, InstantiationException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from ._arguments import CommandLine, keep_names_as_text, read_command_line
from ._config import is_sweep
from ._report import say

_EXTRAS = {"torchjd": "balance", "lightning": "lightning"} | dict.fromkeys(
    ("timm", "monai", "segmentation_models_pytorch"), "recipes"
)
# Lightning's and torch's remarks on what the commands do on purpose, or on their own insides.
_NOISE = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*Checkpoint directory .* exists and is not empty",
    ".*could not find the monitored key",
    ".*Using `DistributedSampler` with the dataloaders",
    ".*Consider setting `persistent_workers=True`",
    ".*is smaller than the logging interval",
    ".*You defined a `validation_step` but have no `val_dataloader`",
    ".*Experiment logs directory .* exists and is not empty",
)


class JobFailed(CompactHydraException):
    """Hydra goes on with a sweep's other jobs, and at the end prints this without a traceback."""


class _UsersConfigsFirst(SearchPathPlugin):
    """Hydra by itself looks in ``--config-dir`` only for the files that we don't have."""

    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.prepend("command-line", f"file://{folder}", anchor="main")


def run(task: Callable[[DictConfig, CommandLine], object], config_name: str, for_sweeps: Sequence[str] = ()) -> None:
    """Compose ``conf/<config_name>.yaml`` with the command line, and run ``task``. A sweep gets more overrides."""
    try:
        line = read_command_line(sys.argv[1:])
    except ValueError as error:
        sys.exit(explain(error))
    sys.argv[1:] = [*(for_sweeps if line.is_sweep else ()), *line.arguments]  # hydra.main takes them in no other way
    _reach(line.code_folders)
    _UsersConfigsFirst.folders = line.config_dirs
    Plugins.instance().register(_UsersConfigsFirst)

    def job(config: DictConfig) -> object:
        _reach(line.code_folders)  # again, as a launcher may run this in a process of its own
        _quieten()
        try:
            keep_names_as_text(config)
            return task(config, line)
        except Exception as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            message = f"{explain(error)}\n(Set HYDRA_FULL_ERROR=1 for the traceback.)"
        if not is_sweep():
            sys.exit(message)
        message = f"Job {HydraConfig.get().job.num} failed. {message}"
        print(message, file=sys.stderr, flush=True)
        raise JobFailed(message)

    job.__module__ = "__main__"  # or Hydra looks for the configs beside this file
    hydra.main("pkg://deepsup.conf", config_name, version_base="1.3")(job)()


def _reach(folders: list[Path]) -> None:
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]


def _quieten() -> None:
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        for part in ("utilities.rank_zero", "utilities.seed", "utilities.distributed", "accelerators.cuda"):
            logging.getLogger(f"{package}.{part}").setLevel(logging.WARNING)
    readers = logging.getLogger("deepsup.recipes")
    readers.handlers, readers.propagate = [_Plainly()], False
    readers.setLevel(logging.INFO)


class _Plainly(logging.Handler):
    """What the recipes say of the user's files, without a time and a logger's name."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"Warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            say(record.getMessage())


def explain(error: BaseException) -> str:
    """The cause in a line or two, with the config key or the line of the user's code that it came from."""
    places: list[str] = []
    while isinstance(error, InstantiationException) and error.__cause__ is not None:
        places = re.findall(r"target '([^']*)'", str(error))[:1] or places
        error = error.__cause__
    while isinstance(error, InterpolationResolutionError) and (error.__cause__ or error.__context__):
        error = error.__cause__ or error.__context__ or error  # raised by the data module, behind ${from_data:...}
    while isinstance(error, ImportError) and isinstance(error.__cause__, ImportError):
        error = error.__cause__
    message = str(error).partition("\n    full_key")[0] if isinstance(error, OmegaConfBaseException) else str(error)
    if "in DataLoader worker process" in message:  # torch puts the worker's whole traceback into the message
        return message.replace("\\n", "\n").strip("'\" \n").splitlines()[-1]
    if isinstance(error, ModuleNotFoundError) and "pip install" not in message:
        extra = _EXTRAS.get(error.name or "")
        fix = (
            f"In the deepsup checkout, run: pip install '.[{extra}]'"
            if extra
            else "Install it, or run the command in its folder."
        )
        message = f"{message}. {fix}"
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    places += [f"{frame.filename}:{frame.lineno}" for frame in frames[-1:]]
    return f"{type(error).__name__}: {message}" + "".join(f"\n  in {place}" for place in places)
