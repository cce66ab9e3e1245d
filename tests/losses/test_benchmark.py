"""The benchmark's instruments. Its timings are not tested."""

import pytest
import torch

from benchmarks import main
from benchmarks.measure import Bench, check_equal, versus


def test_peak_is_the_most_held_at_once():
    def run():
        first = torch.empty(1000)
        torch.empty(500)
        del first
        return torch.empty(1200)

    assert Bench(torch.device("cpu"), quick=True).peak(run) == 4 * 1500


@pytest.mark.parametrize("other", [1.1e-9, torch.nan])
def test_peers_that_disagree_are_not_timed(other):
    with pytest.raises(SystemExit, match="theirs differs from ours"):
        check_equal({"ours": [torch.tensor([1e-9])], "theirs": [torch.tensor([other])]})


def test_ratios_are_against_the_best_peer():
    row = versus("work", {"deepsup": 1, "a": 8, "b": 4}, {"deepsup": 1, "a": 2, "b": 10})
    assert (row[3], row[6]) == ("4.0×", "0.50×")


def test_a_subject_prints_its_table(capsys):
    main(["overhead", "--quick"])
    assert "\n| 200 | " in capsys.readouterr().out


def test_an_unknown_subject_lists_the_known(capsys):
    with pytest.raises(SystemExit):
        main(["loss"])
    assert "choose from losses, growth" in capsys.readouterr().err
