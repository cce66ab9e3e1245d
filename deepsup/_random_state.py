"""The state of Python's, NumPy's and torch's random generators, as plain data that loads weights-only."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def random_state(*, gpus: bool = True) -> RandomState:
    """Leave the GPUs out of a state that another machine may read."""
    name, keys, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (name, np.asarray(keys).tolist(), *rest)}
    on_gpus = {"gpus": torch.cuda.get_rng_state_all()} if gpus and torch.cuda.is_initialized() else {}
    return {**state, "torch": torch.get_rng_state(), **on_gpus}


def set_random_state(state: RandomState) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    torch.cuda.set_rng_state_all(state.get("gpus", ()))


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Whatever is drawn inside is drawn again afterwards."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
