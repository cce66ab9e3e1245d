"""What the recipes' data modules share."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deepsup.recipes._data import _format_1
from deepsup.recipes._data._case import HELD_OUT, Case, Listing, without_collecting
from deepsup.recipes._data._digests import digests_of
from deepsup.recipes._data._preview import SAMPLES, CaseStatistics, Drawing, draw_samples, tables_of
from deepsup.recipes._data._split import Folding, split
from deepsup.recipes._data._split_files import SplitFiles
from deepsup.recipes._data._stored import Row, Table, follow
from deepsup.recipes._data.files._folders import examples, read_each, say_left_out, tell
from deepsup.recipes._data.files._images import read_image

_Found = TypeVar("_Found")
_SPLITS = ("train", *HELD_OUT)
_STAGES = {"validate": ["val"], "test": ["test"]}


class CaseData(LightningDataModule, ABC):
    """Lists a data set's cases, splits them once, and keeps the result in checkpoints.

    A task brings its reader, ``_list``, and its preparation, ``_dataset``. Without a root its cases are synthetic.

    Args:
        sources: The settings that choose the files, ``root`` among them. Those for one split start with its name.
    """

    _counted = "cases"  # what the counts of ``_statistics`` are of

    def __init__(
        self, sources: Mapping[str, Any], folding: Folding, *, verify: bool, batch_size: int, num_workers: int
    ) -> None:
        super().__init__()
        self._sources = {key: None if value is None else str(value) for key, value in sources.items()}
        self._folding = folding._replace(group=None if folding.group is None else str(folding.group))
        self.root = self._path("root")
        self.synthetic = not any(self._path(key) for key in sources if key.endswith("root"))
        self._refuse_if_synthetic(self._keys)
        self.batch_size, self.num_workers, self._verifies = batch_size, num_workers, verify
        self._stored: dict[str, Any] = {}
        self._found: dict[str, Any] = {}
        self._datasets: dict[str, Dataset[Any]] = {}
        self._verified: set[str] = set()
        self._is_shared = False

    def setup(self, stage: str | None = None) -> None:
        """A fault in the files shows now, and not at the first validation or after the last epoch."""
        if self.trainer is not None and self.trainer.world_size > 1 and not self._is_shared:
            # One rank reads what the split needs, and all get the same.
            own: Any = (self.state_dict(), self._table.resume_error) if self.trainer.is_global_zero else None
            adopt(self, *self.trainer.strategy.broadcast(own))
            self._is_shared = True
        if stage == "fit":
            self.train_dataloader()
        for each in _STAGES.get(stage or "", HELD_OUT):
            if self.has_split(each):
                self._samples(each)

    def train_dataloader(self) -> DataLoader[Any]:
        if self._table.resume_error is not None:
            raise ValueError(self._table.resume_error)
        return self._loader(self._samples("train"), trains=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self._samples("val"), trains=False)

    def test_dataloader(self) -> DataLoader[Any] | list[Any]:
        """Empty where the data has no test split."""
        return self._loader(self._samples("test"), trains=False) if self.has_split("test") else []

    def unaugmented_dataloader(self) -> DataLoader[Any]:
        """The training cases, as validation would get them."""
        return self._loader(self._dataset("train", self._cases("train"), trains=False), trains=False)

    def has_split(self, split: str) -> bool:
        """Whether there are cases for ``"train"``, ``"val"`` or ``"test"``."""
        return self.synthetic or split in self._splits

    def state_dict(self) -> dict[str, Any]:
        """Each case's name, split, group and digests, and what was found in the files."""
        if self.synthetic:
            return {}
        self._described()
        return {"keys": self._keys, "cases": self._rows_as_text, "found": dict(self._found)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go by the checkpoint's cases, classes and preparation from now on."""
        is_in_force = "_table" in vars(self) and state_dict == self.state_dict()
        is_migrated = bool(self._stored) and "cases" not in state_dict  # it has been loaded with more to go by
        if state_dict and not (self.synthetic or is_in_force or is_migrated or state_dict == self._stored):
            self._stored = state_dict
            self._forget(state_dict["found"])

    @abstractmethod
    def _list(self, key: str) -> Listing:
        """The cases of ``root``, or those that a split's own setting names."""

    @abstractmethod
    def _dataset(self, split: str, cases: list[Case] | None, *, trains: bool) -> Dataset[Any]:
        """The data set of these cases, or of synthetic ones for ``None``."""

    @abstractmethod
    def _statistics(self, case: Case) -> CaseStatistics:
        """What the case holds, for the tables of ``deepsup-check``."""

    @abstractmethod
    def _drawing(self, sample: Any) -> Drawing:
        """A training sample's image and labels, to be drawn."""

    def _verify(self, case: Case) -> None:
        """Read the case's files, and raise if one is broken."""
        self._read_image(case.images[0])

    def _folder(self, key: str) -> Path:
        """Where the files that state the splits of a root lie."""
        return Path(str(self._sources[key])).expanduser()

    def _described(self) -> dict[str, Any]:
        """What scores and prediction need to know, as plain data. It settles all that is found in the files."""
        return {"is_format_1": self._found.get("is_format_1", False)}

    def _say_what_is_unused(self) -> None:
        """Warn of unused files beside the cases, unless the reader has."""

    @property
    def _keys(self) -> dict[str, Any]:
        return self._sources | self._folding._asdict()

    @property
    def _read_image(self) -> Callable[[Path], Tensor]:
        return partial(read_image, as_format_1=self._found.get("is_format_1", False))

    def _refuse_if_synthetic(self, file_settings: Mapping[str, object]) -> None:
        if self.synthetic and (key := next((k for k, value in file_settings.items() if value is not None), None)):
            raise ValueError(f"data.{key} is for files, and these cases are synthetic. Set data.root to your folder.")

    def _path(self, key: str) -> Path | None:
        return None if (value := self._sources[key]) is None else Path(value).expanduser()

    def _remembered(self, key: str, find: Callable[[], _Found]) -> _Found:
        """What the checkpoint's run found in its files, or else what ``find`` does."""
        if key not in self._found:
            self._found[key] = find()
        found: _Found = self._found[key]
        return found

    @cached_property
    @without_collecting()
    def _listings(self) -> dict[str, Listing]:
        keys = [key for key in self._sources if key.partition("_")[0] in ("root", *HELD_OUT)]
        return {key: self._list(key) for key in keys if self._sources[key] is not None}

    @cached_property
    def _listed(self) -> dict[str, Case]:
        return {case.name: case for listing in self._listings.values() for case in listing.cases}

    @cached_property
    @without_collecting()
    def _table(self) -> Table:
        if self.synthetic:
            return Table([])
        now = {name: digests_of(case) for name, case in self._listed.items()}

        def rows(cases: list[Case]) -> list[Row]:
            return [Row(case.name, str(case.split), str(case.group), *now[case.name]) for case in cases]

        def split_anew(splits: Set[str]) -> list[Row]:
            cases = [case for case in self._with_stated_splits() if (case.split or "train") in splits]
            return rows(split(cases, now, self._folding, seen))

        seen = set(self._found.get("seen", "").split())
        if "cases" in self._stored:
            return follow(rows_in(self._stored), self._stored["keys"], self._keys, now, split_anew, seen)
        if not self._stored:
            return Table(split_anew({*_SPLITS}))
        typed, cases = _format_1.typed_splits(self._stored, self._keys), self._with_stated_splits(as_format_1=True)
        if self._stored.get("has_changed"):
            _format_1.require_a_split(cases)
            typed = set()  # only the user can still tell what was held out
        return Table(rows(_format_1.split(cases, now, self._folding, typed)))

    @cached_property
    def _rows_as_text(self) -> str:
        """One string, as ``torch.load`` takes seconds over the many of a large data set."""
        return json.dumps(self._table.rows)

    @cached_property
    @without_collecting()
    def _splits(self) -> dict[str, list[Case]]:
        splits: dict[str, list[Case]] = {}
        self._say_what_is_unused()
        for name, each, group, *_ in self._table.rows:
            if name in self._listed:
                splits.setdefault(each, []).append(self._listed[name]._replace(split=each, group=group))
        sizes = ", ".join(f"{len(splits[each]):,} for {each}" for each in _SPLITS if each in splits)
        tell(f"Found in {self._sources[next(iter(self._listings))]}: {sizes}.")
        return splits

    def _with_stated_splits(self, *, as_format_1: bool = False) -> list[Case]:
        """A split's own setting takes the place of the data set's split, and picks that of a root with several."""
        cases: list[Case] = []
        is_narrowed = any(self._sources.get(key) is not None for key in ("images", "labels"))
        for key, (listed, _) in self._listings.items():
            own = key.partition("_")[0]
            may_fold = own == "root" and not self._is_stated("val")
            if own == "root" and self._folding.is_stated and (not may_fold or any(c.split == "val" for c in listed)):
                raise ValueError(
                    "data.fold and data.folds split the cases of a data.root that has no validation split. Leave them "
                    "out, or choose the training cases alone: by their folder as data.root, or with data.labels."
                )
            if key.endswith("root"):
                folding = self._folding if may_fold else Folding(group=self._folding.group)
                stated = SplitFiles(self._folder(key), folding, is_narrowed=is_narrowed)
                if as_format_1:
                    listed = _format_1.with_stated_splits(listed, stated, folding.fold)
                else:
                    listed = stated.by_all(listed, may_fold=may_fold)
            if own in HELD_OUT:
                replaced = [case.images[0] for case in cases if case.split == own]
                say_left_out(set(replaced) - {case.images[0] for case in listed}, f"data.{key} takes their place.")
                cases, listed = [case for case in cases if case.split != own], _part(listed, own, key)
            cases += listed
        return cases

    def _is_stated(self, split: str) -> bool:
        return any(key.startswith(f"{split}_") for key in self._listings)

    def _forget(self, found: Mapping[str, Any]) -> None:
        """All that follows from the split, which only the listing does not."""
        self._found, self._datasets = dict(found), {}
        for kind in type(self).__mro__:
            for name, member in vars(kind).items():
                if isinstance(member, cached_property) and name not in ("_listings", "_listed"):
                    vars(self).pop(name, None)

    def _cases(self, split: str) -> list[Case] | None:
        if self.synthetic or split in self._splits:
            return None if self.synthetic else self._splits[split]
        if self.root is None and split == "train":
            raise ValueError("data.val_root and data.test_root are only scored. To train, set data.root too.")
        raise ValueError(
            f"No case is left for the {split} split. An image is in one split only, so give each split its own, and "
            "check that their files are there."
        )

    def _samples(self, split: str) -> Dataset[Any]:
        if split not in self._datasets:
            self._described()  # once, and not on each thread
            if (cases := self._cases(split)) and self._verifies:
                rank, ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
                own = [case for case in cases[rank::ranks] if case.name not in self._verified]
                read_each(self._verify, own, "to see that none is broken")
                self._verified.update(case.name for case in own)
            self._datasets[split] = self._dataset(split, cases, trains=split == "train")
        return self._datasets[split]

    def _loader(self, dataset: Any, *, trains: bool, **options: Any) -> DataLoader[Any]:
        """Workers don't persist: a checkpoint would lack their random state.

        A last training batch of one sample is dropped, as BatchNorm after global pooling can't train on it.
        """
        own, size = math.ceil(len(dataset) / (self.trainer.world_size if self.trainer else 1)), self.batch_size
        drop_last = trains and own > size > 1 and own % size == 1
        options = {"batch_size": size, "shuffle": trains, "drop_last": drop_last} | options
        return DataLoader(dataset, num_workers=self.num_workers, pin_memory=torch.cuda.is_available(), **options)


def present_rows(data: CaseData) -> list[Row]:
    """The table's rows of the cases that the data module has now."""
    return [row for row in data._table.rows if row.name in data._listed]


def present_cases(data: CaseData) -> list[Case]:
    return [] if data.synthetic else [case for cases in data._splits.values() for case in cases]


def rows_in(state: Mapping[str, Any]) -> list[Row]:
    return [Row(*row) for row in json.loads(state["cases"])]


def start_after(data: CaseData, state: Mapping[str, Any]) -> None:
    """Hold out nothing that the run with this state was trained on, for a new run from its weights."""
    seen = {row.image for row in rows_in(state) if row.split == "train"} | {*state["found"].get("seen", "").split()}
    data._forget({"seen": " ".join(sorted(seen))})


def adopt(data: CaseData, state: dict[str, Any], resume_error: str | None = None) -> None:
    """Take what another rank has worked out, and read no file for it."""
    if state and not ("_table" in vars(data) and state == data.state_dict()):
        data._stored = state
        data._forget(state["found"])
        data._table = Table(rows_in(state), resume_error)


def preview(data: CaseData, path: Path) -> list[list[list[str]]]:
    """Tables of what the files hold, each with its header first. Some training samples are drawn to ``path``."""
    samples: Any = data._samples("train")
    draw_samples([data._drawing(samples[index * len(samples) // SAMPLES]) for index in range(SAMPLES)], path)
    if data.synthetic:
        return []
    statistics = {split: read_each(data._statistics, cases, "for the tables") for split, cases in data._splits.items()}
    return tables_of(data._splits, statistics, data._described().get("names", ()), data._counted)


def _part(cases: list[Case], split: str, key: str) -> list[Case]:
    """All of the cases, or their split of that name if they have several."""
    splits = {case.split or "train": None for case in cases}
    if len(splits) > 1 and split not in splits:
        raise ValueError(
            f"data.{key} has the splits {examples(splits)}, and none for {split}. Set it to a folder with that split, "
            "or without splits."
        )
    if len(splits) > 1:
        tell(f"data.{key} has several splits, of which {split} alone is taken.")
    return [case._replace(split=split) for case in cases if len(splits) == 1 or case.split == split]
