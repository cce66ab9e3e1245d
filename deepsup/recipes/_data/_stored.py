"""The cases that a checkpoint lists, and how a resume or an evaluation goes by them."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from deepsup.recipes._data._case import HELD_OUT
from deepsup.recipes._data._digests import Digests
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data.files._folders import examples, warn

_MOST = 0.8
_FINE_TUNE = "To start another run from its weights, give init_from= in place of ckpt_path=."


class Row(NamedTuple):
    name: str
    split: str
    group: str
    image: str
    labels: str


class Table(NamedTuple):
    """A run's cases.

    Attributes:
        rows: Those of a checkpoint stay when their files are gone, so that what was trained on is known for good.
        resume_error: Why the checkpoint's run can't go on with these cases.
    """

    rows: list[Row]
    resume_error: str | None = None


def follow(
    stored: Sequence[Row],
    before: Mapping[str, Any],
    keys: Mapping[str, Any],
    now: Mapping[str, Digests],
    split_anew: Callable[[Set[str]], list[Row]],
    seen_before: Set[str],
) -> Table:
    """The stored rows, but for the splits whose settings have changed. Nothing that was trained on is held out.

    Args:
        before: The settings that chose the stored cases.
        keys: Those of now.
        now: The cases that are there now, by name.
        split_anew: Splits the cases that are stated for these splits.
        seen_before: The digests of the images that the run's first weights were trained on.
    """
    changed = [key for key, value in keys.items() if before.get(key) != value]
    found = [row for row in stored if row.name in now]
    has_its_names = len(found) > _MOST * max(len(stored), len(now))  # as a resized copy has
    if keys["root"] and (has_its_names or any(now[row.name].image == row.image for row in found)):
        changed = [key for key in changed if key != "root"]  # it has moved
    is_other_data = bool({"root", "images", "labels"} & set(changed))
    is_refolded = not is_other_data and bool(set(Folding._fields) & set(changed))
    anew = {key.partition("_")[0] for key in changed} | ({"val"} if is_refolded else set())
    anew = {"train", *HELD_OUT} if is_other_data else anew & set(HELD_OUT)

    kept = [row for row in stored if row.split not in anew]
    resume_error = _say_changes(kept, now)
    if not anew and (new := sorted(now.keys() - {row.name for row in stored})):
        warn(
            f"Leaving out {len(new):,} cases that the checkpoint's run did not have: {examples(new)}. To score them, "
            "name them as the test split."
        )
    made = split_anew(anew | {"train", "test"} if is_refolded else anew) if anew else []
    rows = kept + [row for row in made if row.split in anew]

    settings = ", ".join(f"data.{key}" for key in changed)
    trained = [row for row in stored if row.split == "train"]
    images, names = {row.image for row in trained} | seen_before, {row.name for row in trained if not is_other_data}
    # Only a column or a regular expression gives names that mean the same group in other data.
    groups = {row.group for row in trained if before["group"] == keys["group"] not in (None, "case", "folder")}
    for split in HELD_OUT:
        present = [row for row in rows if row.split == split and row.name in now]
        # In the run's own split, only a change of the files can be at fault.
        suspects = [row for row in present if split in anew or now[row.name].image != row.image]
        seen = {
            row.name: row
            for row in suspects
            if now[row.name].image in images or row.name in names or row.group in groups
        }
        if seen and (len(seen) == len(present) or is_refolded):
            raise ValueError(
                f"The checkpoint was trained on {len(seen):,} of the cases that would be its {split} split "
                f"({examples(seen)}). Leave {settings or 'the files'} as in its run. {_FINE_TUNE}"
            )
        if seen:
            warn(
                f"Leaving {len(seen):,} cases out of {split} ({examples(seen)}): "
                "the checkpoint was trained on them, or on their group."
            )
            rows = [row for row in rows if row.split != split or row.name not in seen]
    if any(_contents(rows, split) != _contents(stored, split) for split in anew - {"test"}):
        resume_error = f"These are other cases than those of the checkpoint's run, by {settings}. {_FINE_TUNE}"
    return Table(rows, resume_error)


def _say_changes(rows: Sequence[Row], now: Mapping[str, Digests]) -> str | None:
    """Name what is missing or edited. Returns why a resume is refused, if a held-out case is."""
    missing = [row for row in rows if row.name not in now]
    edited = [row for row in rows if now.get(row.name, row[3:]) != row[3:]]
    for state, found in {"missing": missing, "edited": edited}.items():
        for split in dict.fromkeys(row.split for row in found):
            names = [row.name for row in found if row.split == split]
            warn(f"Of the checkpoint's {split} split, {len(names):,} cases are {state}: {examples(names)}.")
    if held_out := [row.name for row in missing + edited if row.split in HELD_OUT]:
        return (
            f"Held-out cases are missing or edited ({examples(held_out)}), so the run's scores would no longer "
            f"compare. Restore them. {_FINE_TUNE}"
        )
    return None


def _contents(rows: Sequence[Row], split: str) -> list[tuple[str, str]]:
    return sorted((row.image, row.labels) for row in rows if row.split == split)
