"""What the names of folders and files say about splits."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from deepsup.recipes._files import entries, examples, split_of, tell, warn
from deepsup.recipes._pairing import Pair

_HELD_OUT = {"val", "test", "eval", "evaluation", "holdout", "heldout"}


def split_in(name: str) -> str | None:
    """The one split that is a word of this name, as in ``val2017``, ``testset`` or ``ISIC_Test_Input``."""
    named = set(filter(split_of, _words(name)))
    return named.pop() if len(named) == 1 else None


def by_folder_names(pairs: list[Pair], root: Path) -> dict[str, list[Pair]]:
    """A folder named ``val`` or ``test`` is held out. One with such a word is, beside one named for training."""
    top = _common_folder(pairs)
    folders = {pair.images[0].parent: pair.images[0].parent.relative_to(top).parts for pair in pairs}
    has_train = any(word.startswith("train") for parts in folders.values() for part in parts for word in _words(part))
    rules = (split_of, split_in) if has_train else (split_of,)
    named = {
        folder: next((split for rule in rules for part in reversed(parts) if (split := rule(part))), "train")
        for folder, parts in folders.items()
    }
    if "train" not in named.values():
        return {"train": pairs}
    splits: dict[str, list[Pair]] = {"train": []}
    for pair in pairs:
        splits.setdefault(named[pair.images[0].parent], []).append(pair)
    for split in sorted(splits.keys() - {"train"}):
        held = (os.path.relpath(folder, root) for folder, each in named.items() if each == split)
        tell(f"By their folders' names, these are the {split} split: {examples(held)}.")
    return splits


def list_of_each_split(files: Sequence[Path]) -> dict[str, Path]:
    """``train.txt`` goes before ``train_aug.txt``. Without a list for training, one that is not read is trained on."""
    named: dict[str, list[Path]] = {}
    for file in files:
        if split := split_in(file.stem):
            named.setdefault(split, []).append(file)
    chosen = {}
    for split, found in named.items():
        exact = [file for file in found if split_of(file.stem) and "train" in named]
        if len(exact or found) > 1:
            raise ValueError(
                f"{found[0].parent} has several lists for {split}: {examples(file.name for file in found)}. "
                f"Put the cases that are meant into one {split}.txt, and move the other lists away."
            )
        chosen[split] = (exact or found)[0]
    return chosen


def warn_of_held_out(training: Sequence[Pair], root: Path) -> None:
    """Of signs that some of these cases were not meant for training. A word that they all have is none."""
    if not training:
        return
    top = _common_folder(training)
    names = [str(pair.images[0].relative_to(top)) for pair in training]
    marked = [name for name in names if _HELD_OUT.intersection(_words(name))]
    advice = "To hold cases out, put them in folders named val/ or test/, and the others in train/."
    if 0 < len(marked) < len(names):
        warn(f"{len(marked):,} of the cases for training are named as if held out: {examples(marked)}. {advice}")
    if lists := [
        file.name for file in entries(root) if file.suffix in (".txt", ".csv") and split_in(file.stem) in _HELD_OUT
    ]:
        warn(f"The lists {examples(lists)} in {root} are not read, so their cases may be trained on. {advice}")


def _words(name: str) -> list[str]:
    words = (word.lower().removesuffix("set") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return [split_of(word) or word for word in words]


def _common_folder(pairs: Sequence[Pair]) -> Path:
    return Path(os.path.commonpath({pair.images[0].parent for pair in pairs}))
