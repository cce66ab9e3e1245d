"""Each recipe through ``deepsup-train``: training, validation, pictures, checkpoints and the closing test."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from deepsup import load
from deepsup.cli.train import _train
from deepsup.recipes.detection import GridLoss
from tests.cli.made_up import write_data, write_inputs
from tests.devices.pretend import DEVICE, PretendDevice

RECIPES = {
    "hed_bsds500": "model.backbone=small model.pretrained=false model.stages=null data.size=33 module.thresholds=3",
    "unet2d": "data.patch_size=[8,8] model.widths=[4,4,4] callbacks=[early_stopping,gradients] balance=anneal",
    "unet3d": "data.patch_size=[8,8,8] model.widths=[4,4,4] model.depths=null",
    "hourglass": "data.size=32 model.stacks=2 model.widths=[8,8]",
    "classifier": "data.size=16 model.model.widths=[4,4,4]",
    "smp_unet": "data.patch_size=[32,32] model.model.encoder_weights=null",
    "grid_detector": "data.size=32 model.widths=[4,4,4]",
}
SHORT_RUN = (
    "run_dir=run data.root=data data.batch_size=2 trainer.max_epochs=2 trainer.limit_train_batches=2 "
    "trainer.check_val_every_n_epoch=2 trainer.log_every_n_steps=50 ~trainer.strategy "
    "+trainer.strategy={_target_:tests.devices.pretend.strategy} "
    "+callbacks.syncs._target_=tests.devices.pretend.StepSyncs"
)
VALUE_CHECKS = "losses/_values.py"


def test_every_recipe_is_here():
    assert RECIPES.keys() == {path.stem for path in Path(__file__).parents[2].glob("conf/experiment/*.yaml")}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("mps", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["cuda", "mps"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_waits_only_to_check_its_targets(recipe, mps):
    write_data(recipe, Path("data").absolute())
    line = f"deepsup-train experiment={recipe} {SHORT_RUN} {RECIPES[recipe]}".split()
    with PretendDevice(mps) as device, mock.patch.object(sys, "argv", line):
        with mock.patch.object(GridLoss, "_waits_left", 0):
            _train.main()
        write_inputs(recipe, Path("inputs"))
        module = load("run/checkpoints/last.ckpt").to(DEVICE)
        with torch.no_grad():
            assert module.predict_file(next(Path("inputs").iterdir()), Path("predicted")).exists()
    assert len(device.steps) >= 2
    assert [sync for step in device.steps for sync in step if sync.file != VALUE_CHECKS] == []
    assert "val/loss" in json.loads(Path("run/scores.json").read_text())


def scene(label=1):
    boxes = [[0.1, 0.1, 0.4, 0.4], [0.2, 0.2, 0.3, 0.3], [0.5, 0.0, 1.0, 1.0]]
    return {"boxes": torch.tensor(boxes), "labels": torch.tensor([0, label, 2]), "iscrowd": torch.tensor([0, 0, 1])}


def moved(objects):
    return {key: values.to(DEVICE, non_blocking=True) for key, values in objects.items()}


def test_the_grid_loss_stops_looking_and_then_makes_a_bad_image_nan():
    loss, grid = GridLoss(3), torch.randn(1, 13, 2, 2, requires_grad=True)
    with PretendDevice() as device:
        head = grid.to(DEVICE, non_blocking=True)
        with pytest.raises(ValueError, match="with label 7"):
            loss(head, moved(scene(label=7)))
        device.syncs.clear()
        good = [loss(head, moved(scene()))[0] for _ in range(40)]
        bad = loss(head, moved(scene(label=7)))[0]
        assert device.syncs.total() == 31
        assert bad.isnan()
        assert_close(good[-1].cpu(), loss(grid, scene())[0])
        with pytest.raises(ValueError, match="with label 7"):
            loss(head.detach(), moved(scene(label=7)))
