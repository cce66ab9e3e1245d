"""The data of a checkpoint of format 1, which lists no cases: its release's split and preparation, rebuilt."""

from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from deepsup.recipes._data._case import HELD_OUT, Case, in_order
from deepsup.recipes._data._digests import Digests
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data._split_files import VOC_LISTS, SplitFiles
from deepsup.recipes._data.files._folders import say_left_out

_KEYS = ("fold", "folds", "val_root", "test_root", "val_labels", "test_labels")


def is_format_1(checkpoint: Mapping[str, Any]) -> bool:
    return bool(checkpoint.get("deepsup", {}).get("format") == 1)


def description_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What a recipe's module knows of its data. Release 0.1 stored none of it."""
    about = {**checkpoint.get("deepsup_segmentation", {}), "is_format_1": True}
    if reading := dict(about.get("reading", {})):
        reading["standardize"] = not reading.pop("keeps_values") and reading["window"] is None
        about["reading"] = reading
    return about


def state_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The state for the data module's ``load_state_dict``."""
    record, about = checkpoint["deepsup"], description_in(checkpoint)
    facts, keys = record.get("from_data", {}), record.get("config", {}).get("data")
    if keys is not None and keys.get("root") is None and keys.get("val_root") is None:
        return {}  # synthetic
    counted = list(range(facts["num_classes"])) if "num_classes" in facts else None
    found = {
        "is_format_1": True,
        "spacing": None,
        "standardize": about.get("reading", {}).get("standardize", True),
        "names": about.get("names") or facts.get("class_names") or facts.get("keypoint_names"),
        "label_values": about.get("label_values", counted),
    }
    return {"found": found, "keys": keys and {key: keys.get(key) for key in _KEYS}}


def with_stated_splits(cases: list[Case], stated: SplitFiles, fold: int | None) -> list[Case]:
    """The splits that the release read: VOC's lists, and nnU-Net's under ``data.fold``; none beside a COCO file."""
    if not isinstance(labels := cases[0].labels, Path | str):
        return [case for case in cases if not case.is_held_out]
    if isinstance(labels, Path) and "segmentationclass" in map(str.lower, labels.parts):
        cases = stated.by_lists(cases, [VOC_LISTS], ("train", "val", "test"))
    return cases if fold is None or any(case.split == "val" for case in cases) else stated.by_nnunet(cases)


def split(cases: list[Case], digests: Mapping[str, Digests], folding: Folding, typed: Set[str]) -> list[Case]:
    """Every fifth case in sorted order, whatever folder it lies in. A copy of a training image is not scored.

    Args:
        typed: Splits that were stated only now, and so took no case out of training.
    """
    pool = {case.name for case in cases if not case.is_held_out}
    known = {case.name: case.images[0] for case in cases if case.split in typed and case.name in pool}
    say_left_out(known.values(), "they are among the cases that the checkpoint's run had for training.")
    if emptied := [each for each in typed if {case.name in known for case in cases if case.split == each} == {True}]:
        raise ValueError(f"The checkpoint's run had all of this {emptied[0]} split for training. State other cases.")
    cases = [case for case in cases if not (case.is_held_out and case.name in known)]
    val, test = ({case.name: case for case in in_order(cases) if case.split == each} for each in HELD_OUT)
    train = {case.name: case for case in in_order(cases) if case.name not in val and case.name not in test}
    if val.keys() == test.keys():
        test = {}
    val = val or {name: train.pop(name) for name in list(train)[folding.every()]}
    trained = {digests[name].image for name in train}
    copies = {name: case.images[0] for name, case in (val | test).items() if digests[name].image in trained}
    say_left_out(copies.values(), "the checkpoint was trained on the same images.")
    return [
        case._replace(split=split, group=name)
        for split, found in {"train": train, "val": val, "test": test}.items()
        for name, case in found.items()
        if name not in copies and (split == "test" or name not in test)
    ]


def typed_splits(state: Mapping[str, Any], keys: Mapping[str, Any]) -> set[str]:
    """The held-out splits whose settings are not those of the checkpoint's run. Another fold is refused."""
    changed = {key for key, value in (state["keys"] or {}).items() if str(keys.get(key)) != str(value)}
    if changed & {"fold", "folds"}:
        raise ValueError(
            "The checkpoint was trained on the cases of any other fold. Leave data.fold and data.folds as in its run."
        )
    return {key.partition("_")[0] for key in changed}


def require_a_split(cases: list[Case]) -> None:
    """Refuse files that have changed since the checkpoint, unless a validation split is stated."""
    if not all(case.is_held_out for case in cases) and all(case.split != "val" for case in cases):
        raise ValueError(
            "These are not the files that the checkpoint was trained on, and its release kept no list of cases, so its "
            "validation split can't be found again. Restore the files, or state cases that it was not trained on: "
            "with data.val_root or data.val_labels."
        )
