"""Every result of a release stays, or is one of the corrections that the manual lists."""

import json
import re
from pathlib import Path

import pytest

from tests.release.grid import SUBJECTS, record

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "59df92a.json").read_text(encoding="utf-8"))
# case: [the correction's title in the manual, the right result]
CORRECTED = json.loads((HERE / "corrected.json").read_text(encoding="utf-8"))


def agree(found, expected):
    if isinstance(found, list) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(agree, found, expected))
    return found == (expected if isinstance(expected, str | list) else pytest.approx(expected, rel=3e-4, abs=2e-5))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_results_are_the_released_or_the_corrected_ones(subject):
    expected = {case: result for case, result in RELEASED.items() if case.startswith(f"{subject}|")}
    expected |= {case: result for case, (_, result) in CORRECTED.items() if case in expected}
    found = record(subject)
    assert found.keys() == expected.keys()
    assert {case: (found[case], expected[case]) for case in found if not agree(found[case], expected[case])} == {}


def test_a_correction_changes_a_result_and_stands_once_in_the_manual():
    for case, (_, result) in CORRECTED.items():
        # Given targets that are not those of the stated main head's end of the list don't fit, and that is said.
        assert result != "refused" or re.search(r"given\|-1\|trained\|front", case), case
        assert not agree(result, RELEASED[case]), case
    for title in {title for title, _ in CORRECTED.values()}:
        page = (HERE.parents[1] / "docs/upgrading.md").read_text(encoding="utf-8")
        assert len(re.findall(rf"^\| {re.escape(title)} \|", page, re.MULTILINE)) == 1, title
