"""The runs that each release stored keep their split, their preparation and their scores, and train on."""

import pytest

from tests.cli.commands import load, succeed
from tests.stored.folders import digest_of
from tests.stored.releases import recorded_scores
from tests.stored.runs import EPOCHS, RUNS, evaluated, rescored


@pytest.fixture(params=RUNS)
def checkpoint(request, release, tmp_path):
    """With its data in ``tmp_path/data``."""
    write, _ = RUNS[request.param]
    write(tmp_path / "data")
    path = release / f"{request.param}.ckpt"
    assert digest_of(tmp_path / "data") == recorded_scores(path)["data"], "not the files that the run was trained on"
    return path


def assert_has_scores(found, stored):
    """A later release may add scores."""
    assert {tag: found.get(tag) for tag in stored} == pytest.approx(stored, rel=1e-5, abs=1e-7)


def test_each_head_evaluates_to_its_scores(checkpoint, tmp_path):
    assert_has_scores(evaluated(checkpoint, tmp_path), recorded_scores(checkpoint)["heads"])


@pytest.mark.slow_after_first
def test_a_finished_run_ends_with_its_scores_again(checkpoint, tmp_path):
    assert_has_scores(rescored(checkpoint, tmp_path), recorded_scores(checkpoint)["run"])


@pytest.mark.slow_after_first
def test_a_run_trains_on(checkpoint, tmp_path):
    longer = f"trainer.max_epochs={EPOCHS + 1}"
    succeed(tmp_path, "train", f"ckpt_path={checkpoint}", "data.root=data", longer, "run_dir=on")
    before, after = load(checkpoint), load(tmp_path / "on/checkpoints/last.ckpt")

    # An epoch of another length would mean other training cases.
    steps = before["global_step"] // EPOCHS
    assert after["global_step"] == before["global_step"] + steps
    assert after["state_dict"].keys() == before["state_dict"].keys()
    assert any(not weight.equal(after["state_dict"][key]) for key, weight in before["state_dict"].items())

    old, new = (each["optimizer_states"][0]["state"] for each in (before, after))
    assert new.keys() == old.keys()
    for index in old:
        assert new[index]["step"] == after["global_step"]
        # Adam's second moment loses a thousandth in a step at most, unless it starts afresh.
        assert (new[index]["exp_avg_sq"] >= 0.998**steps * old[index]["exp_avg_sq"]).all()
