"""What makes a function a command: Hydra, forgiving arguments, and short errors."""

import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.errors import InstantiationException
from omegaconf import DictConfig
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

_TEXT_KEYS = ("name", "run_dir", "ckpt_path", "input", "output", "head", "heads", "data.root")
_EXTRAS = {"torchjd": "balance", "lightning": "lightning", "timm": "recipes", "monai": "recipes"}
# Lightning's and torch's remarks on what the commands do on purpose, or on their own insides.
_NOISE = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*Checkpoint directory .* exists and is not empty",
    ".*The dirpath has changed from",
    ".*could not find the monitored key",
    ".*Using `DistributedSampler` with the dataloaders",
    ".*Consider setting `persistent_workers=True`",
    ".*is smaller than the logging interval",
    ".*You defined a `validation_step` but have no `val_dataloader`",
    ".*Experiment logs directory .* exists and is not empty",
)


def run(task: Callable[[DictConfig], None], config_name: str) -> None:
    """Compose ``conf/<config_name>.yaml`` with the command line, and run ``task`` on it."""
    sys.argv[1:] = _forgiving(sys.argv[1:])
    _reach_users_code()

    def guarded(config: DictConfig) -> None:
        _quieten()
        try:
            task(config)
        except Exception as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            sys.exit(f"{_explain(error)}\n(Set HYDRA_FULL_ERROR=1 for the traceback.)")

    guarded.__module__ = "__main__"  # or Hydra looks for the configs beside this file
    hydra.main("pkg://deepsup.conf", config_name, version_base="1.3")(guarded)()


def quoted(text: object) -> str:
    """A value that Hydra's override grammar reads back as this very text."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), str(text)) + "'"


def _forgiving(arguments: list[str]) -> list[str]:
    """Paths need no quotes for Hydra, and keys that no config file lists need no plus sign."""
    sweeps = not {"-m", "--multirun"}.isdisjoint(arguments)
    resumes = any(re.match(r"ckpt_path=(?!null$)", argument) for argument in arguments)
    result = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        meant_for_hydra = value in ("", "null") or value[0] in "'\"" or "${" in value or (sweeps and "," in value)
        if key.lstrip("+") in _TEXT_KEYS and not meant_for_hydra:
            value = quoted(value)
        # The Trainer checks its own arguments, and a checkpoint's config is not known to Hydra.
        if equals and re.fullmatch(r"trainer\.\w+" if not resumes else r"(?!hydra\.)\w+(\.\w+)+", key):
            key = f"++{key}"
        result.append(key + equals + value)
    return result


def flag_values(*flags: str) -> list[str]:
    """What the command line gives for one of Hydra's flags, in either spelling."""
    pairs = zip(sys.argv[1:], [*sys.argv[2:], ""], strict=False)
    return [flag.partition("=")[2] or value for flag, value in pairs if flag.partition("=")[0] in flags]


def _reach_users_code() -> None:
    """Let ``_target_`` name modules in the working folder, and in or beside ``--config-dir``."""
    config_dirs = [Path(value).resolve() for value in flag_values("--config-dir", "-cd")]
    folders = [Path.cwd(), *(folder.parent for folder in config_dirs), *config_dirs]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]


def _quieten() -> None:
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        for part in ("utilities.rank_zero", "utilities.seed", "utilities.distributed", "accelerators.cuda"):
            logging.getLogger(f"{package}.{part}").setLevel(logging.WARNING)


def _explain(error: BaseException) -> str:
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
