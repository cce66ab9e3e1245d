"""``deepsup-predict``."""

import inspect
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from rich.progress import track
from torch import Tensor

from ..recipes._data._pairing import by_case
from ..recipes._data.files._folders import IMAGE_SUFFIXES, find_files, of_kind, say_left_out, stem_of
from ..recipes._data.files._images import read_image
from ..supervision._errors import SupervisionError, listing
from ..supervision._rescale import resize
from ..supervision._tree import Node, gather
from ..supervision.planning._plan import Plan
from ..training._command_options import CommandOptions
from ..training._module import heads_of, inferred, set_command_options, trained_inputs
from . import _command
from ._arguments import CommandLine
from ._config import key_of, typed_overrides
from ._paths import local
from ._report import say
from ._restore import pick_head, restore


def main() -> None:
    _command.run(predict, "predict")


def predict(composed: DictConfig, line: CommandLine) -> None:
    if composed.input is None:
        raise ValueError("Name a file or a folder to predict on: input=<path>")
    module, _, config, _ = restore(composed)
    _say_what_is_unread(config)
    module.to(composed.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    source, output = (local(key, composed[key]) for key in ("input", "output"))
    predict_file = getattr(module, "predict_file", None)
    options = {"probabilities": True} if composed.get("probabilities") else {}
    if options and (predict_file is None or "probabilities" not in inspect.signature(predict_file).parameters):
        raise ValueError(f"{type(module).__name__} has no predict_file that takes probabilities=. Leave that out.")
    destinations = _destinations(module, source, output)
    if not composed.overwrite:
        _refuse_to_replace(destinations, output)
    pick = _Pick(composed.get("head"))
    set_command_options(module, CommandOptions(pick=pick, picks_any=pick.pattern is not None))
    if predict_file is None:
        predict_file = partial(_predict_array, module, pick)
        say("Images go in as floats from 0 to 1, arrays as they are. For other preprocessing, write predict_file.")

    failures = 0
    for file, destination in track(destinations.items(), "Predicting", transient=True):
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            with torch.no_grad():
                path = predict_file(file, destination, **options)
        except Exception as error:  # one bad file need not cost the others
            if error is pick.error:
                raise
            failures += 1
            print(error if file.name in str(error) else f"{file}: {error}", file=sys.stderr)
            continue
        if pick.pattern is not None and not pick.was_asked:
            raise ValueError(
                f"{type(module).__name__}.predict_file does not go through DeepSupervisionModule.predict_step, so "
                f"head= can't reach it, and {path} is its usual result. Call self.predict_step there."
            )
    say(f"Wrote results for {len(destinations) - failures} of {len(destinations)} files to {output}")
    if failures:
        sys.exit(1)


def _say_what_is_unread(config: DictConfig) -> None:
    """Warn of typed ``data.`` keys that no other config refers to: prediction builds no data module."""
    others = OmegaConf.to_yaml(OmegaConf.masked_copy(config, ["model", "module"]))
    keys = [key for key in map(key_of, typed_overrides()) if key.startswith("data.")]
    if unread := [key for key in keys if not re.search(rf"data\.{re.escape(key.split('.')[1])}\b", others)]:
        say(f"Warning: prediction does not read {listing(unread)}. It prepares its inputs as the checkpoint's run did.")


def _destinations(module: Any, source: Path, output: Path) -> dict[Path, Path]:
    """For each input, its result's path without an extension. Sub-folders are kept."""
    suffixes = tuple(suffix.lower() for suffix in getattr(module, "input_suffixes", (*IMAGE_SUFFIXES, ".npy")))
    if not source.exists() and "*" not in str(source):
        raise FileNotFoundError(f"There is no file or folder at {source}. Check input=.")
    folder, found = (source.parent, [source]) if source.is_file() else find_files(source)
    fix = "Check input=. For other kinds of file, give the module input_suffixes and predict_file."
    files = found if source.is_file() else of_kind(found, suffixes, source, fix)
    say_left_out(set(found) - set(files), "they are of another kind.")
    if source == folder and (top := [file for file in files if file.parent == folder]):
        below = (file for file in files if file.parent != folder and not file.is_relative_to(output))
        say_left_out(below, f"the top level has files of its own. To take sub-folders too, set input='{source}/**'.")
        files = top
    if any(output.resolve() == place.resolve() for place in {folder, *(file.parent for file in files)}):
        raise ValueError(f"Results in {output} could overwrite the inputs. Choose another folder with output=.")
    names = {file: file.with_name(stem_of(file, suffixes)) for file in files}
    if getattr(module, "_numbers_its_channels", bool)() and (cases := by_case(files)):
        names = {channels[0]: case for case, channels in cases.items()}
    taken = Counter(str(name).casefold() for name in names.values())
    return {
        file: output / (name if taken[str(name).casefold()] == 1 else file).relative_to(folder)
        for file, name in names.items()
    }


def _refuse_to_replace(destinations: dict[Path, Path], output: Path) -> None:
    names = {str(destination).casefold() for destination in destinations.values()}
    for old in (old for folder in {each.parent for each in destinations.values()} for old in folder.glob("*")):
        starts = (str(old)[:end] for end, character in enumerate(str(old)) if character == ".")
        if any(start.casefold() in names for start in starts):
            raise FileExistsError(
                f"{output} already has files named like the inputs, such as {old.relative_to(output)}. "
                "Choose another folder with output=, or add overwrite=true."
            )


class _Pick:
    """The head to predict with."""

    def __init__(self, pattern: object) -> None:
        self.pattern = None if pattern is None else str(pattern)
        self.was_asked = False
        self.error: SupervisionError | None = None

    def __call__(self, plan: Plan) -> Node:
        self.was_asked = True
        try:
            return pick_head(plan, self.pattern)
        except SupervisionError as error:
            self.error = error
            raise


def _predict_array(module: Any, pick: _Pick, source: Path, destination: Path) -> Path:
    """The head as it is, enlarged to the input's size if it is a map, in a NumPy file."""
    is_array = source.suffix.lower() == ".npy"
    x = torch.from_numpy(np.load(source)) if is_array else read_image(source)
    if trained := trained_inputs(module):
        (_, channels, *axes), dtype = trained[0]["shape"], trained[0]["dtype"]
        if not is_array and channels == 1:
            x = x.mean(0, keepdim=True)
        if len(trained) > 1 or x.ndim != 1 + len(axes) or (axes and len(x) != channels):
            shapes = " and ".join(str(tuple(each["shape"][1:])) for each in trained)
            raise ValueError(f"it has shape {tuple(x.shape)}, but the network was trained on samples like {shapes}.")
        x = x.to(getattr(torch, dtype))
    x = x[None].to(module.device)
    inputs = {trained[0]["name"]: x} if trained and "name" in trained[0] else x
    head = pick(heads_of(module, inferred(module, (inputs,), all_heads=pick.pattern is not None), x)).value
    if not isinstance(head, Tensor):
        path = destination.with_name(f"{destination.name}.npz")
        arrays: dict[str, Any] = {name: part[0].float().cpu().numpy() for name, part in gather(head).items()}
        np.savez(path, **arrays)
        return path
    if head.ndim == x.ndim >= 4:
        head = resize(head, tuple(x.shape[2:]), "linear", None)
    path = destination.with_name(f"{destination.name}.npy")
    np.save(path, head[0].float().cpu().numpy())
    return path
