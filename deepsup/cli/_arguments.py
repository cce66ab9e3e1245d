"""The command line as users type it, put into Hydra's grammar."""

import re
from pathlib import Path
from typing import NamedTuple

from hydra._internal.utils import get_args_parser  # the one that hydra.main reads sys.argv with
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError

from ._config import as_text, key_of, typed_overrides
from ._paths import exists, leaves, names_a_path, refuse_url

_FOLDER_KEYS = ("run_dir", "hydra.run.dir", "hydra.sweep.dir")
_TEXT_KEYS = (*_FOLDER_KEYS, "name", "ckpt_path", "init_from", "input", "output", "cases", "plot", "head", "heads")
_LABEL_KEYS = ("data.labels", "data.val_labels", "data.test_labels")  # paths from data.root


class CommandLine(NamedTuple):
    """What a job needs to know of it, also in a launcher's process.

    Attributes:
        arguments: For Hydra.
        config_dirs: That of ``--config-dir``, if there is one.
        config_flags: Those among them that say where the configs are.
        code_folders: Where ``_target_`` may name modules: the working folder, and in or beside ``--config-dir``.
        unchecked: Keys that were let in without a plus sign, since they may be a checkpoint's.
        swept: Keys that take several values.
    """

    arguments: list[str]
    config_dirs: list[Path]
    config_flags: list[str]
    code_folders: list[Path]
    unchecked: list[str]
    swept: list[str]
    is_sweep: bool


def read_command_line(arguments: list[str]) -> CommandLine:
    """Flags may stand anywhere, paths need no quotes, and keys that no config file lists need no plus sign."""
    parsed = get_args_parser().parse_intermixed_args(arguments)
    flags = [argument for argument in arguments if argument not in parsed.overrides]
    sweeps = parsed.multirun or any(re.fullmatch(r"\+*hydra\.mode=MULTIRUN", each) for each in parsed.overrides)
    resumes = any(re.match(r"ckpt_path=(?!null$)", override) for override in parsed.overrides)
    overrides, unchecked = [], []
    for override in parsed.overrides:
        key, equals, value = override.partition("=")
        if key_of(key) in _FOLDER_KEYS:
            refuse_url(key, value)  # before Hydra makes it
        if key_of(key) == "name" and ".." in re.split(r"""[/\\,'"]""", value):
            raise ValueError(f"name={value} would lead out of runs/. To put the run elsewhere, set run_dir=.")
        value = _as_meant(key_of(key), value, sweeps=sweeps)
        if equals and re.fullmatch(r"trainer\.\w+", key):  # the Trainer checks its own arguments
            key = f"++{key}"
        elif equals and resumes and re.fullmatch(r"(?!hydra\.)\w+(\.\w+)+", key):
            unchecked.append(key)
            key = f"++{key}"
        overrides.append(key + equals + value)

    places = {"dir": parsed.config_dir, "path": parsed.config_path, "name": parsed.config_name}
    config_dirs = [Path(parsed.config_dir).resolve()] if parsed.config_dir else []
    return CommandLine(
        [*overrides, *flags],
        config_dirs,
        [f"--config-{flag}={value}" for flag, value in places.items() if value],
        [Path.cwd(), *(folder.parent for folder in config_dirs), *config_dirs],
        unchecked,
        [key_of(override) for override in overrides if (each := _parsed(override)) and each.is_sweep_override()],
        sweeps,
    )


def quoted(text: object) -> str:
    """A value that Hydra's override grammar reads back as this very text."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), str(text)) + "'"


def keep_names_as_text(config: DictConfig) -> None:
    """Escape ``${word}`` in a typed name or path, if the config has no such key."""

    def escape(match: re.Match[str]) -> str:
        return match[0] if match[1] in list(config) or match[1] == "hydra" else as_text(match[0])

    raw = dict(leaves(OmegaConf.to_container(config)))
    for key in {*_TEXT_KEYS, *_LABEL_KEYS} & set(map(key_of, typed_overrides())):
        if isinstance(value := raw.get(key), str):
            OmegaConf.update(config, key, re.sub(r"(?<!\\)\$\{(\w+)[^:{}]*\}", escape, value))


def _is_literal(key: str, text: str) -> bool:
    """Whether each ``${`` lies in the name of a file or folder that exists, or is no interpolation by its form."""
    before, mark, after = text.rpartition("${")
    if exists(before + mark + after.partition("/")[0]):
        return True
    try:
        OmegaConf.create([text])
    except GrammarParseError:
        return key in (*_TEXT_KEYS, *_LABEL_KEYS) or names_a_path(key)
    return False


def _parsed(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None


def _as_meant(key: str, value: str, *, sweeps: bool) -> str:
    override = _parsed(f"key={value}")
    is_quoted = override is not None and value[:1] in ("'", '"') and not override.is_sweep_override()
    text = str(override.value()) if override is not None and is_quoted else value
    if "${" in text and _is_literal(key, text):
        return quoted(as_text(text))
    if value in ("", "null") or (override is not None and (value[0] in "'\"" or "${" in value)):
        return value
    is_text = key in (*_TEXT_KEYS, "data.root") or (names_a_path(key) and exists(value))
    if sweeps and "," in value and not (is_text and exists(value)):
        if override is None and not re.search(r"""[][(){}'"]""", value):
            return ",".join(_as_meant(key, choice, sweeps=False) for choice in value.split(","))
        return value
    if override is None:  # text, unless it is a list or the like with a mistake in it
        is_text = is_text or value[0] not in "[{'\""
    elif override.is_sweep_override():
        is_text = is_text or names_a_path(key) or key in _LABEL_KEYS or exists(value)
    return quoted(value) if is_text else value
