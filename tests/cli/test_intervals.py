"""The intervals of ``deepsup-evaluate``, and its file of cases."""

import json
import re

import numpy as np
import pytest
import torch
from scipy import stats
from torchmetrics.functional.classification import multiclass_accuracy

from deepsup.cli._scores import bootstrap
from deepsup.recipes._case_metric import terms_by_sample
from deepsup.recipes.classification._metric import Accuracy
from deepsup.recipes.keypoints import KeypointError
from deepsup.recipes.segmentation import ForegroundDice
from tests.cli.commands import ROOT, command, launched, succeed
from tests.cli.test_cases import LAST, SMALL, rows_of
from tests.recipes.segmentation.layouts import save


def test_with_many_groups_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=400)
    assert bootstrap(values, np.ones(400)) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval(), abs=0.006
    )


def test_with_ten_unequal_groups_the_interval_holds_the_truth_about_19_times_in_20():
    random = np.random.default_rng(0)
    counts, means = random.integers(1, 9, (500, 10)), random.normal(size=(500, 10))
    low, high = np.array(list(map(bootstrap, counts * means, counts))).T
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.98


def test_one_group_or_equal_groups_have_no_interval():
    assert (bootstrap(np.ones(1), np.ones(1)), bootstrap(np.arange(1, 5), np.arange(1, 5))) == (None, None)


def test_keypoints_weigh_by_their_number_and_an_empty_case_has_no_dice():
    error, nan = KeypointError(), [torch.nan] * 2
    error.update(torch.zeros(3, 2, 2), torch.tensor([[[3, 4], [0, 1]], [[0, 9], nan], [nan, nan]]), torch.ones(3))
    assert terms_by_sample("KeypointError", error) == ("pixel_error", [[6, 2], [9, 1], [0, 0]])
    dice = ForegroundDice()
    dice.update(torch.tensor([[[1.0, 1, 1]], [[-1, -1, -1]]]), torch.tensor([[1, 0, 0], [0, 0, 0]]))
    assert terms_by_sample("dice", dice) == ("dice", [[0.5, 1], [0, 0]])
    dice.reset()
    assert terms_by_sample("dice", dice) == ("dice", [])


@pytest.mark.parametrize("void", [None, 1])
def test_accuracy_is_torchmetrics(void):
    logits, labels, metric = torch.randn(50, 3), torch.randint(3, (50,)), Accuracy()
    metric.ignore_index = void
    assert metric(logits, labels) == multiclass_accuracy(logits, labels, 3, "micro", ignore_index=void)


@pytest.mark.slow
def test_patients_are_resampled_whole_and_two_ranks_agree_with_one(tmp_path):
    random = np.random.default_rng(0)
    for patient in range(45):
        picture = random.integers(256, size=(8, 8), dtype=np.uint8)
        for shot in range(3):
            picture[0, 0] = shot
            save(tmp_path / f"data/{'ab'[patient % 2]}/p{patient:02}_{shot}.png", picture)
    succeed(tmp_path, "train", *SMALL, r"data.group='p\d+'", "data.batch_size=4", "run_dir=run")
    said = succeed(tmp_path, "evaluate", LAST, "output=one.json", "cases=each.csv")
    cases, main = rows_of(tmp_path / "each.csv"), json.loads((tmp_path / "one.json").read_text())["main"]
    assert len(cases) == 27  # one rank gets a repeat
    assert all(f"/{row['group']}_" in row["name"] for row in cases)
    right = [[float(row["accuracy"]) for row in cases if row["group"] == g] for g in {row["group"] for row in cases}]
    assert main["accuracy"] == pytest.approx(np.mean(right))
    assert f"accuracy of head main: {np.mean(right):.4g}, 95% interval" in said
    assert "over 9 groups" in said
    by_patient = stats.ttest_1samp(np.mean(right, 1), 0).confidence_interval()
    assert (main["accuracy_low"], main["accuracy_high"]) == pytest.approx(np.clip(by_patient, 0, 1), abs=0.1)

    arguments = (LAST, "trainer=ddp_cpu", "output=two.json", "cases=both.csv")
    with launched(tmp_path, ROOT / "tools/evaluate.py", *arguments) as process:
        assert process.wait(240) == 0, process.output()
    assert json.loads((tmp_path / "two.json").read_text())["main"] == pytest.approx(main, rel=1e-5)
    assert rows_of(tmp_path / "both.csv") == cases
    assert "holds a run's splits" in command(tmp_path, "evaluate", LAST, "cases=run/cases.csv").err


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("experiment", "score"), [("unet2d", "dice"), ("hourglass", "pixel_error")])
def test_the_interval_lies_about_the_reported_score(tmp_path, experiment, score):
    small = ("data.batch_size=3", "debug=quick", "test=false", "logger=none", "run_dir=run")
    succeed(tmp_path, "train", f"experiment={experiment}", *small, *["data.size=64"] * (score != "dice"))
    said = succeed(tmp_path, "evaluate", LAST, "trainer.limit_test_batches=2", "output=heads.json")
    head, value = re.search(rf"{score} of head (\S+): (\S+), 95% .* over 6 groups", said).groups()
    row = json.loads((tmp_path / "heads.json").read_text())[head]
    assert value == f"{row[score]:.4g}"
    assert row[f"{score}_low"] < row[score] < row[f"{score}_high"]
