"""What the names of folders and files say about splits."""

import os
import re

from deepsup.recipes._data._case import Case
from deepsup.recipes._data.files._folders import examples, split_of, tell


def split_in(name: str) -> str | None:
    """The one split that is a word of this name, as in ``val2017``, ``testset`` or ``ISIC_Test_Input``."""
    named = set(filter(split_of, _words(name)))
    return named.pop() if len(named) == 1 else None


def by_folder_names(cases: list[Case]) -> list[Case]:
    """A folder named ``val`` or ``test`` is held out. One with such a word is, beside one named for training."""
    folders = {folder: folder.split("/") for case in cases for folder in [case.name.rpartition("/")[0]]}
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071  # lists of parts
    has_train = any(
        w.startswith("train") for parts in folders.values() for part in parts[shared:] for w in _words(part)
    )
    rules = (split_of, split_in) if has_train else (split_of,)
    named = {
        folder: next((split for rule in rules for part in reversed(parts[shared:]) if (split := rule(part))), "train")
        for folder, parts in folders.items()
    }
    if "train" not in named.values() or len(set(named.values())) == 1:
        return cases
    for split in sorted(set(named.values()) - {"train"}):
        held = (folder for folder, each in named.items() if each == split)
        tell(f"By their folders' names, these are the {split} split: {examples(held)}.")
    return [case._replace(split=named[case.name.rpartition("/")[0]]) for case in cases]


def _words(name: str) -> list[str]:
    words = (word.lower().removesuffix("set") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return [split_of(word) or word for word in words]
