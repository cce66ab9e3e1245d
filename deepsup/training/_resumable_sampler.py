"""A loader whose pass over the data can be taken up in the middle, without loading what is skipped."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sized
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .._random_state import RandomState, random_state, random_state_kept, seed_generators, set_random_state
from .._torch_private import without_workers


class Proxy:
    """Passes public attributes on to the object that it wraps, which a callback may change from epoch to epoch."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(None if name.startswith("_") else self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name.startswith("_") else setattr(self._inner, name, value)


class SamplerProxy(Proxy):
    """A proxy that passes for its sampler in ``isinstance`` too, behind which users call ``set_epoch``."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return self._inner.__class__  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return itemgetter(0), ([self._inner],)

    def __len__(self) -> int:
        return len(self._inner)


class ResumableSampler(SamplerProxy):
    """A sampler that knows the random state from which its present pass was drawn, and can draw that pass again.

    Samplers shuffle at their first draw, from the global generators or from a ``generator`` of their own.
    """

    def __init__(self, inner: Any, loader: DataLoader[Any]) -> None:
        super().__init__(inner)
        self._loader, self._settings = loader, dict(vars(loader))
        self._start: RandomState | None = None
        self._rest: Iterator[Any] | None = None
        self._seed: Callable[[], int] | None = None

    @property
    def resumable(self) -> "ResumableSampler":
        """Itself, also through another proxy."""
        return self

    def __iter__(self) -> Iterator[Any]:
        rest, self._rest = self._rest, None
        if rest is None and self._seed is not None:
            with random_state_kept():
                seed_generators(self._seed())
                rest = self._begun(0)
        yield from self._begun(0) if rest is None else rest

    def update(self, twin: DataLoader[Any]) -> None:
        """Give the copy what has been set on the user's own loader since, such as another ``collate_fn``."""
        before, self._settings = self._settings, dict(vars(self._loader))
        vars(twin).update({k: v for k, v in self._settings.items() if k[0] != "_" and v is not before.get(k)})

    def draw_from(self, seed: Callable[[], int]) -> None:
        """Shuffle by this seed, so that ranks whose generators differ divide the same order between them."""
        self._seed = seed

    def state(self) -> dict[str, Any]:
        return {"start": self._start, **self._own_state()}

    def resume(self, state: dict[str, Any], done: int) -> None:
        """The next pass is the stored one, after ``done`` batches."""
        with random_state_kept():
            if start := state.get("start"):
                set_random_state(start)
                self.set_generators(start)
            self._rest = self._begun(done)

    def set_generators(self, state: dict[str, Any]) -> None:
        for generator, own in zip(self._generators(), state.get("generators", ()), strict=False):
            generator.set_state(own.cpu())
        if isinstance(sampler := self._sampler(), DistributedSampler) and state.get("seed") is not None:
            sampler.seed = state["seed"]

    def _begun(self, skipped: int) -> Iterator[Any]:
        """A pass that has made its first draw."""
        self._start = random_state(gpus=False) | self._own_state()
        batches = iter(self._inner if self._seed is None else list(self._inner))  # all under the shared seed
        return chain(deque(islice(batches, skipped or 1), maxlen=0 if skipped else 1), batches)

    def _own_state(self) -> dict[str, Any]:
        seed = sampler.seed if isinstance(sampler := self._sampler(), DistributedSampler) else None
        return {"generators": [each.get_state() for each in self._generators()], "seed": seed}

    def _sampler(self) -> Any:
        return getattr(self._inner, "sampler", self._inner)

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(each, "generator", None) for each in (self._inner, self._sampler()))
        return [each for each in found if isinstance(each, torch.Generator)]


def with_resumable_sampler(loader: Any) -> Any:
    """A copy of a map-style loader that gives the same batches. A stream, or one with a state of its own, stays."""
    is_plain = isinstance(loader, DataLoader) and not hasattr(loader, "load_state_dict")
    if not is_plain or isinstance(loader.dataset, IterableDataset) or resumable_sampler_of(loader) is not None:
        return loader
    name = _sampler_name(loader)
    if not isinstance(sampler := getattr(loader, name), Sized):
        return loader
    twin = without_workers(copy.copy(loader))
    vars(twin)[name] = ResumableSampler(sampler, loader)  # the loader refuses an assignment
    return twin


def resumable_sampler_of(loader: Any) -> ResumableSampler | None:
    sampler = getattr(loader, _sampler_name(loader)) if isinstance(loader, DataLoader) else None
    return getattr(sampler, "resumable", None) if isinstance(sampler, Proxy) else None


def _sampler_name(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"
