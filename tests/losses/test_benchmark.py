"""The benchmark's instruments. Its timings are not tested."""

from subprocess import CompletedProcess
from unittest import mock

import pytest
import torch

from benchmarks import main
from benchmarks.counts import count, counts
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
    assert "choose from steps, losses" in capsys.readouterr().err


def test_a_count_leaves_out_views_and_reads_what_is_expanded_once():
    values, row = torch.empty(4, 10, device="meta"), torch.empty(10, dtype=torch.float16, device="meta")
    counted = count(lambda: (values[:2] * row.expand(2, 10)).sum())
    assert (counted.launches, counted.moved) == (2, (80 + 20 + 80) + (80 + 4))


@pytest.mark.parametrize("classes", [3, 14])
def test_dice_launches_and_moves_less_than_nnunets(classes):
    for needed in ("monai", "nnunetv2", "triton"):
        pytest.importorskip(needed)
    peer, plain, fused = counts(classes)[1].values()
    assert 3 * fused.launches <= peer.launches >= plain.launches
    assert 4 * fused.moved <= peer.moved >= plain.moved


def test_a_failed_test_stops_the_report(capsys):
    def pytest_gives(code, output):
        return mock.patch("subprocess.run", return_value=CompletedProcess([], code, output, ""))

    with pytest_gives(0, "..\n2 passed in 1s\n"):
        main(["overhead", "--quick", "--tests"])
    assert "| 2 passed in 1s |" in capsys.readouterr().out
    with pytest_gives(1, "1 failed"), pytest.raises(SystemExit, match="1 failed"):
        main(["overhead", "--quick", "--tests"])
