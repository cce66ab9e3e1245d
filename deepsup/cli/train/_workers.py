"""Loaders' workers that outlive a signal to the whole job, so that the step under way can end."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from multiprocessing import resource_tracker
from typing import Any
from unittest import mock

from torch.utils.data import DataLoader


@contextmanager
def sheltered_workers(numbers: Set[int]) -> Iterator[None]:
    """Inside, any DataLoader's workers are born with these signals blocked.

    A handler would not do: torch replaces it in each worker, and a spawned one has none while it imports. Nor can it
    be done for a whole run, since other children, such as a ``Pool``'s, must heed their ``terminate()``.
    """
    if not hasattr(signal, "sigwaitinfo"):  # macOS and Windows: a worker could not tell who sent its SIGTERM
        numbers = numbers - {signal.SIGTERM}

    def start_sheltered(loader: DataLoader[Any], start: Callable[[Any], Any]) -> Any:
        if not getattr(loader, "num_workers", 0) or not hasattr(signal, "pthread_sigmask"):
            return start(loader)
        context = loader.multiprocessing_context or multiprocessing
        if getattr(context, "get_start_method", str)() in ("spawn", "forkserver"):
            with _blocked(numbers):
                resource_tracker.ensure_running()  # first, since starting it unblocks signals
        own = loader.worker_init_fn
        loader.worker_init_fn = partial(_start_worker, numbers, own)
        try:
            with _blocked(numbers):
                return start(loader)
        finally:
            loader.worker_init_fn = own

    with ExitStack() as patches:
        for kind in (DataLoader, *DataLoader.__subclasses__()):  # torchdata's, say, does not call torch's __iter__
            if start := vars(kind).get("__iter__"):
                patches.enter_context(mock.patch.object(kind, "__iter__", partialmethod(start_sheltered, start)))
        yield


@contextmanager
def _blocked(numbers: Set[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(numbers: Set[int], own: Callable[[int], None] | None, worker_id: int) -> None:
    # MONAI's workers may be threads of the main process.
    if threading.current_thread() is threading.main_thread() and (parent := multiprocessing.parent_process()):
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # a fork server passes on its own mask
        if signal.SIGTERM in numbers:
            threading.Thread(target=_heed, args=(parent.pid,), daemon=True).start()
    if own is not None:
        own(worker_id)


def _heed(parent: int) -> None:
    """The parent's SIGTERM still ends the worker: that is how torch and multiprocessing clean up."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
