"""The objects that users pickled with commit f076781 open, and compute what they did."""

import json

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger

from tests.cli.commands import ROOT, launched
from tests.stored.user_module import MultiTask, loader, trainer, validate

FIXTURES = ROOT / "tests/fixtures/f076781"
CHECKPOINT = FIXTURES / "hyperparameters.ckpt"
SCORES = json.loads((FIXTURES / "scores.json").read_text())["hyperparameters"]

pytestmark = pytest.mark.filterwarnings("ignore:Attribute '.*' is an instance of `nn.Module` and is already saved")


@pytest.fixture
def objects():
    return torch.load(FIXTURES / "objects.pt", weights_only=False)


@pytest.mark.slow
def test_importing_deepsup_is_enough_to_open_every_pickle(tmp_path):
    """In this process, other tests have imported what might be missing."""
    pytest.importorskip("torchjd")
    script = "import sys, torch, deepsup\nfor file in sys.argv[1:]: torch.load(file, weights_only=False)"
    files = [
        *sorted(FIXTURES.parent.glob("*.pt")),
        FIXTURES / "objects.pt",
        FIXTURES / "recipe-networks.pt",
        CHECKPOINT,
    ]
    with launched(tmp_path, "-c", script, *files) as process:
        assert process.wait() == 0, process.output()


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(
    "name", ["listed", "annealed", "taught", "excluding", "stacked", "external", "per_sample", "precomputed"]
)
def test_a_criterion_gives_its_loss(objects, name, mode):
    stored = objects["criteria"][name]
    outputs, loss = stored[mode]
    with torch.set_grad_enabled(mode == "train"):
        assert stored["criterion"](outputs, stored["targets"]).item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", ["conv", "class_token", "own_head", "early_exit"])
def test_a_model_gives_its_outputs(objects, name):
    stored = objects["models"][name]
    torch.testing.assert_close(stored["model"](stored["images"]), stored["outputs"])


@pytest.mark.parametrize("name", ["resnet", "grid_detector", "hed", "hourglass"])
def test_a_recipes_network_gives_its_outputs(name):
    stored = torch.load(FIXTURES / "recipe-networks.pt", weights_only=False)[name]
    torch.testing.assert_close(stored["model"](stored["images"]), stored["outputs"])


def test_an_untrained_module_trains_with_its_callbacks(objects, tmp_path):
    module, callbacks = objects["untrained"]
    fit = trainer(tmp_path, max_epochs=1, callbacks=callbacks, logger=TensorBoardLogger(tmp_path))
    fit.fit(module, loader(), loader())
    assert "head_loss/val/on_map" in fit.callback_metrics
    assert (tmp_path / "lightning_logs/version_0/samples.csv").is_file()


def as_recorded(module, folder):
    """The scores with the annealed head at its first weight, 0.4, as they were recorded. It now weighs its last."""
    (scores,) = trainer(folder).validate(module, loader(), verbose=False)
    loss = scores["val/loss"] + (0.4 - 0.1) * scores["head_loss/val/seg/on_tokens"]
    return {"val/loss": loss, "val/iou": scores["val/iou"]}


def test_a_whole_module_gives_its_scores(objects, tmp_path):
    assert as_recorded(objects["module"], tmp_path) == pytest.approx(SCORES["stored"], rel=1e-5)


def test_a_module_loads_from_its_hyperparameters(tmp_path):
    module = MultiTask.load_from_checkpoint(CHECKPOINT, weights_only=False)
    assert as_recorded(module, tmp_path) == pytest.approx(SCORES["stored"], rel=1e-5)


def test_a_module_from_its_hyperparameters_trains_on_and_is_stored_again(tmp_path):
    module = MultiTask.load_from_checkpoint(CHECKPOINT, weights_only=False)
    fit = trainer(tmp_path, max_epochs=4)
    fit.fit(module, loader(), loader(), ckpt_path=CHECKPOINT, weights_only=False)
    assert {int(state["step"]) for state in fit.optimizers[0].state.values()} == {fit.global_step} == {8}
    assert as_recorded(module, tmp_path) == pytest.approx(SCORES["resumed"], rel=1e-5)

    fit.save_checkpoint(tmp_path / "on.ckpt")
    again = MultiTask.load_from_checkpoint(tmp_path / "on.ckpt", weights_only=False)
    assert validate(again, tmp_path) == validate(module, tmp_path)
