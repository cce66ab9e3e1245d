"""A data module that splits at random in ``setup`` splits alike in training, the test, a resume and an evaluation."""

from typing import Any

from ..training._randomness import random_state, set_random_state


class SameSplit:
    """Takes the place of the data module's ``setup``, and gives every call the random state that the first had.

    Args:
        record: Where that state is kept: what checkpoints carry, or what one has carried.
    """

    def __init__(self, data: Any, record: dict[str, Any]) -> None:
        self._setup, self._record = data.setup, record

    def __call__(self, *arguments: Any, **options: Any) -> None:
        now = random_state()
        if self._record.get("data_random") is None:
            self._record["data_random"] = now
            self._setup(*arguments, **options)
            return
        set_random_state(self._record["data_random"])
        try:
            self._setup(*arguments, **options)
        finally:
            set_random_state(now)
