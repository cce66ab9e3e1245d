"""Gradients that stay zero, or are not finite."""

import math
from collections import Counter
from collections.abc import Iterator

_ZEROS_IN_A_ROW = 3
_OVERFLOWS_IN_A_ROW = 20  # a GradScaler overflows now and then, and at the start, by design


class GradientAlerts:
    def __init__(self) -> None:
        self._streaks: Counter[tuple[str, str]] = Counter()
        self._given: set[tuple[str, str]] = set()

    def new(self, norms: dict[str, float], *, scaled: bool) -> Iterator[str]:
        """What has now lasted long enough for a warning, given the norm at each place on a logged step."""
        zero = [place for place, norm in norms.items() if norm == 0]
        broken = [place for place, norm in norms.items() if not math.isfinite(norm)]
        before, self._streaks = self._streaks, Counter()
        for symptom, places, patience in (
            ("has stayed zero", zero, _ZEROS_IN_A_ROW),
            ("is not finite", broken, _OVERFLOWS_IN_A_ROW if scaled else 1),
        ):
            self._streaks.update({(symptom, place): before[symptom, place] + 1 for place in places})
            lasting = {(symptom, place) for place in places if self._streaks[symptom, place] >= patience}
            if new := ", ".join(place for place in places if (symptom, place) in lasting - self._given):
                self._given |= lasting
                yield f"The gradient of {new} {symptom}"
