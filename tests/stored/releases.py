"""Where the recorded releases lie."""

import json

import pytest

from tests.cli.commands import ROOT

FIXTURES = ROOT / "tests/fixtures"
RELEASES = ["f076781", pytest.param("0.3.0", marks=pytest.mark.slow)]


def recorded_scores(checkpoint):
    return json.loads((checkpoint.parent / "scores.json").read_text())[checkpoint.stem]
