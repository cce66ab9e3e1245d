"""Which samples of a data set each batch holds, with no change to the batches."""

import copy
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ..._random_state import random_state_kept
from ..._torch_private import without_workers
from ...supervision._errors import SupervisionError
from ...supervision._nested import is_listed, items_of, tensors_in
from .._packages import is_a
from .._resumable_sampler import Proxy, SamplerProxy, with_resumable_sampler

_TRIALS = 8  # batches on which a collate function is tried
_Place = tuple[Any, ...]  # the keys that lead to a part of a batch


class Indexed(DataLoader[Any]):
    """Mixed into a copy of the user's loader.

    Attributes:
        indices: Those of the batch that it gave last.
    """

    indices: list[int]

    def __iter__(self) -> Any:
        batches, drawn = super().__iter__(), vars(self)["batch_sampler"].drawn

        def noted() -> Iterator[Any]:
            for batch in batches:
                self.indices = drawn.popleft()
                yield batch

        return noted()

    def rows_of_each(self, rows: int) -> int:
        """How many rows each sample has in a batch of ``rows``. Only MONAI is known to give several."""
        count = len(self.indices)
        if rows != count and not (isinstance(self.collate_fn, _EqualCrops) and rows % count == 0):
            raise SupervisionError(
                f"SampleRanking can't tell whose losses these are: the loader took {count} samples, and the heads have "
                f"{rows} rows. Give each sample one row, on the first axis."
            )
        return rows // count


def indexed(loader: Any) -> Indexed:
    """A loader that gives what ``loader`` would, from the same random numbers."""
    if fault := _fault_of(loader):
        raise SupervisionError(
            f"SampleRanking can't tell which samples a batch holds, as {fault}. Train on one torch DataLoader, with "
            "batches of a map-style data set."
        )
    if isinstance(loader, Indexed):  # that of an earlier fit
        return loader
    twin: Indexed = without_workers(copy.copy(loader := with_resumable_sampler(loader)))
    twin.__class__ = type(type(loader).__name__, (Indexed, type(loader)), {})
    vars(twin)["batch_sampler"] = _Noting(loader.batch_sampler)  # the loader refuses an assignment
    if loader.collate_fn is not default_collate:
        twin.collate_fn = (_EqualCrops if _is_monais(loader.collate_fn) else _InOrder)(loader.collate_fn)
    return twin


def _fault_of(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"the loader is a {type(loader).__name__}"
    if any(
        "__iter__" in vars(kind)
        for kind in type(loader).__mro__
        if issubclass(kind, DataLoader) and kind not in (DataLoader, Indexed)
    ):
        return f"{type(loader).__name__} iterates in a way of its own"
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return "the data set is a stream"
    if is_a(loader.dataset, "SmartCacheDataset"):
        return "a SmartCacheDataset puts other samples under its indices"
    if not isinstance(loader.batch_sampler, Sized):
        return "the loader has batch_size=None, or a batch sampler without a length"
    return None if loader.in_order else "the loader has in_order=False"


def _is_monais(collate: object) -> bool:
    return str(getattr(getattr(collate, "func", collate), "__module__", "")).startswith("monai.")


class _Noting(SamplerProxy):
    """A batch sampler that keeps what it has drawn. It runs in the main process, ahead of the workers."""

    def __iter__(self) -> Iterator[Any]:
        drawn = self._drawn = deque[list[Any]]()

        def note(batch: Any) -> Any:
            drawn.append(list(batch))
            return batch

        return map(note, self._inner)

    @property
    def drawn(self) -> deque[list[Any]]:
        return self._drawn


class _EqualCrops(Proxy):
    """A collate function of MONAI's, which joins each sample's list of crops."""

    def __call__(self, samples: Any) -> Any:
        if len(counts := {len(sample) if isinstance(sample, list) else 1 for sample in samples}) > 1:
            raise SupervisionError(
                f"SampleRanking can't tell which row of a batch is which sample: they give {sorted(counts)} crops. "
                "Take equally many of each, or use batch_size=1."
            )
        return self._inner(samples)


class _InOrder(Proxy):
    """A collate function, tried on its first batches and their reverses: many sort the samples, and some mix them."""

    _tried, _is_proven = 0, False

    def __call__(self, samples: Any) -> Any:
        if self._tried < _TRIALS and isinstance(samples, list) and len(samples) > 1:
            self._tried += 1
            if not self._keeps_order(samples):
                raise SupervisionError(
                    "SampleRanking can't tell which row of a batch is which sample: the collate_fn sorts, mixes or "
                    "drops them, or returns no tensors. Keep the samples in their order, with a row for each."
                )
        return self._inner(samples)

    def _keeps_order(self, samples: list[Any]) -> bool:
        """Whether the batch has the samples in their order.

        From one random state, a column follows the samples, stays as it was, or does both if its rows are equal.
        """
        with random_state_kept():
            forwards, drawn_anew = self._trial(samples), self._trial(samples)
        with random_state_kept():
            backwards = self._trial(samples[::-1])
        with random_state_kept():
            last_replaced = self._trial([*samples[:-1], samples[0]])
        found: dict[_Place, tuple[bool, bool]] = {}
        for place, rows in forwards.items():
            is_in_a_sample = any(follows and place[: len(outer)] == outer for outer, (follows, _) in found.items())
            if is_in_a_sample or place not in backwards:
                continue
            follows, stays = _equal(rows, backwards[place][::-1]), _equal(rows, backwards[place])
            after = last_replaced.get(place, rows)
            if follows and _has_other_values(rows[0], after[0]):
                # Mixing with the reversed batch follows a reversal too. It changes the last sample's partner alone,
                # whereas a statistic of the batch changes every row, and merely proves nothing.
                if len(rows) > 2 and _equal(rows[1:-1], after[1:-1]):
                    return False
                follows = False
            is_fixed = stays and not follows and _equal(rows, drawn_anew.get(place, []))  # so it is no noise
            if is_fixed and any(row.numel() > 1 for row in tensors_in(rows)):
                return False  # sorted, and no mere count of the rows
            found[place] = follows, stays
        kinds = set(found.values())
        self._is_proven |= (True, False) in kinds
        may_show_later = self._is_proven or self._tried < _TRIALS or kinds == {(True, True)}
        return any(follows for follows, _ in kinds) and may_show_later

    def _trial(self, samples: list[Any]) -> dict[_Place, list[Any]]:
        return dict(_columns(self._inner(copy.deepcopy(samples)), len(samples)))


def _columns(batch: Any, count: int, place: _Place = ()) -> Iterator[tuple[_Place, list[Any]]]:
    """Each tensor and list in a batch that has an item for each sample, the outer ones first."""
    if isinstance(batch, Tensor):
        if batch.shape[:1] == (count,):
            yield place, list(batch)
        return
    if is_listed(batch) and len(batch) == count and tensors_in(batch):
        yield place, list(batch)
    for key, item in items_of(batch) or ():
        yield from _columns(item, count, (*place, key))


def _has_other_values(ours: Any, theirs: Any) -> bool:
    """Rows that were padded to other lengths tell nothing."""
    shapes = [[each.shape for each in tensors_in(row)] for row in (ours, theirs)]
    return shapes[0] == shapes[1] and not _equal([ours], [theirs])


def _equal(ours: list[Any], theirs: list[Any]) -> bool:
    a, b = tensors_in(ours), tensors_in(theirs)
    return len(a) == len(b) and all(
        x.shape == y.shape and torch.equal(x.nan_to_num(), y.nan_to_num()) for x, y in zip(a, b, strict=True)
    )
