"""What commit 59df92a wrote opens, scores the same, and trains on."""

import re

import pytest
import torch

from tests.cli.commands import load, succeed
from tests.stored.releases import FIXTURES

# The release's val/loss on two batches, for a tiny network of each recipe after `debug=quick`.
RELEASED_LOSS = {"edges": 0.2604, "keypoints": 1.016, "segmentation": 3.542, "detection": 20.32}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("recipe", RELEASED_LOSS)
def test_a_recipes_checkpoint_evaluates_and_resumes(recipe, tmp_path):
    stored = FIXTURES / f"format-1-{recipe}.ckpt"
    table = succeed(tmp_path, "evaluate", f"ckpt_path={stored}", "split=val", "+trainer.limit_val_batches=2")
    assert re.search(r"head +loss", table)
    unchanged = succeed(tmp_path, "train", f"ckpt_path={stored}", "run_dir=same", "test=false")
    assert float(re.search(r"loss +([\d.]+)", unchanged)[1]) == pytest.approx(RELEASED_LOSS[recipe], rel=2e-3)

    succeed(tmp_path, "train", f"ckpt_path={stored}", "trainer.max_epochs=2", "run_dir=on", "test=false")
    before, after = load(stored), load(tmp_path / "on/checkpoints/last.ckpt")
    assert after["global_step"] == after["optimizer_states"][0]["state"][0]["step"] == 4
    assert after["state_dict"].keys() == before["state_dict"].keys()


def test_a_criterion_among_the_hyperparameters_opens():
    """``save_hyperparameters()`` pickles the whole object."""
    pytest.importorskip("torchjd")
    stored = torch.load(FIXTURES / "format-1-criterion.pt", weights_only=False)
    criterion, outputs, targets = stored["criterion"], stored["outputs"], stored["targets"]
    with torch.no_grad():
        assert criterion(outputs["seg"][1], targets).item() == pytest.approx(stored["alone"])
    assert criterion(outputs, targets).item() == pytest.approx(stored["total"])


def test_side_heads_among_the_hyperparameters_open():
    stored = torch.load(FIXTURES / "format-1-side-heads.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["outputs"])
