"""A data module that splits at random in ``setup`` splits alike in training, the test, a resume and an evaluation."""

from typing import Any

from .._random_state import random_state, set_random_state


class SameSplit:
    """Stands in for the data module's ``setup``. Each stage's first call gets the random state of the run's first.

    Args:
        record: Where that state is kept: what checkpoints carry, or what one has carried.
    """

    def __init__(self, data: Any, record: dict[str, Any]) -> None:
        self._setup, self._record = data.setup, record
        self._stages: list[Any] = []

    def __call__(self, *arguments: Any, **options: Any) -> None:
        stage, now = next(iter([*arguments, *options.values()]), None), random_state(gpus=False)
        is_repeated = stage in self._stages  # as to draw other samples for each epoch
        self._stages.append(stage)
        if is_repeated or self._record.get("data_random") is None:
            self._record["data_random"] = self._record.get("data_random") or now
            self._setup(*arguments, **options)
            return
        set_random_state(self._record["data_random"])
        try:
            self._setup(*arguments, **options)
        finally:
            set_random_state(now)
