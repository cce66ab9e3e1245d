"""The objects that users pickled with each release open, and compute what they did."""

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger

from tests.cli.commands import launched
from tests.stored.releases import FIXTURES, recorded_scores
from tests.stored.user_module import MultiTask, loader, trainer, validate

pytestmark = pytest.mark.filterwarnings("ignore:Attribute '.*' is an instance of `nn.Module` and is already saved")


@pytest.fixture
def objects(release):
    return torch.load(release / "objects.pt", weights_only=False)


@pytest.fixture
def checkpoint(release):
    return release / "hyperparameters.ckpt"


@pytest.mark.slow
def test_importing_deepsup_is_enough_to_open_every_pickle(tmp_path):
    """In this process, other tests have imported what might be missing."""
    pytest.importorskip("torchjd")
    script = "import sys, torch, deepsup\nfor file in sys.argv[1:]: torch.load(file, weights_only=False)"
    files = [*FIXTURES.rglob("*.pt"), *FIXTURES.glob("*/hyperparameters.ckpt")]
    with launched(tmp_path, "-c", script, *files) as process:
        assert process.wait() == 0, process.output()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_each_criterion_gives_its_loss(objects, mode):
    assert len(objects["criteria"]) >= 8
    for name, stored in objects["criteria"].items():
        outputs, loss = stored[mode]
        with torch.set_grad_enabled(mode == "train"):
            assert stored["criterion"](outputs, stored["targets"]).item() == pytest.approx(loss, rel=1e-5), name


@pytest.mark.parametrize("name", ["conv", "class_token", "own_head", "early_exit"])
def test_a_model_gives_its_outputs(objects, name):
    stored = objects["models"][name]
    torch.testing.assert_close(stored["model"](stored["images"]), stored["outputs"])


@pytest.mark.parametrize("name", ["resnet", "grid_detector", "hed", "hourglass"])
def test_a_recipes_network_gives_its_outputs(release, name):
    stored = torch.load(release / "recipe-networks.pt", weights_only=False)[name]
    torch.testing.assert_close(stored["model"](stored["images"]), stored["outputs"])


def test_an_untrained_module_trains_with_its_callbacks(objects, tmp_path):
    module, callbacks = objects["untrained"]
    fit = trainer(tmp_path, max_epochs=1, callbacks=callbacks, logger=TensorBoardLogger(tmp_path))
    fit.fit(module, loader(), loader())
    assert "head_loss/val/on_map" in fit.callback_metrics
    assert (tmp_path / "lightning_logs/version_0/samples.csv").is_file()


def assert_scores_as_recorded(module, checkpoint, which, folder):
    (scores,) = trainer(folder).validate(module, loader(), verbose=False)
    if checkpoint.parent.name == "f076781":  # it validated the annealed head at its first weight, and not at its last
        scores["val/loss"] += (0.4 - 0.1) * scores["head_loss/val/seg/on_tokens"]
    recorded = recorded_scores(checkpoint)[which]
    assert {tag: scores[tag] for tag in ("val/loss", "val/iou")} == pytest.approx(recorded, rel=1e-5)


def test_a_whole_module_gives_its_scores(objects, checkpoint, tmp_path):
    assert_scores_as_recorded(objects["module"], checkpoint, "stored", tmp_path)


def test_a_module_loads_from_its_hyperparameters(checkpoint, tmp_path):
    module = MultiTask.load_from_checkpoint(checkpoint, weights_only=False)
    assert_scores_as_recorded(module, checkpoint, "stored", tmp_path)


def test_a_module_from_its_hyperparameters_trains_on_and_is_stored_again(checkpoint, tmp_path):
    module = MultiTask.load_from_checkpoint(checkpoint, weights_only=False)
    fit = trainer(tmp_path, max_epochs=4)
    fit.fit(module, loader(), loader(), ckpt_path=checkpoint, weights_only=False)
    assert {int(state["step"]) for state in fit.optimizers[0].state.values()} == {fit.global_step} == {8}
    assert_scores_as_recorded(module, checkpoint, "resumed", tmp_path)

    fit.save_checkpoint(tmp_path / "on.ckpt")
    again = MultiTask.load_from_checkpoint(tmp_path / "on.ckpt", weights_only=False)
    assert validate(again, tmp_path) == validate(module, tmp_path)
