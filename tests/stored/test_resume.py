"""What a resume from a checkpoint of format 1 does about results that are computed differently now."""

from contextlib import nullcontext
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex

from deepsup import Anneal, DeepSupervisionLoss, DeepSupervisionModule
from deepsup.losses import DiceCE
from deepsup.migration._layouts import layout_of_format_1
from deepsup.migration._resume import has_new_meaning
from deepsup.supervision._criterion import engine_of
from tests.toys import loader, pixels, trainer
from tests.training.test_hooks import with_a_tied_layer


def as_format_1(path, side, **fields):
    """With one head of this side on labels of 8×8."""
    checkpoint, head = torch.load(path), (("main", -1, False),)
    layout = {"main": head, "names": [["main"]], "ndims": [4]}
    record = {"format": 1, "layout": layout, "heads": [(head, (4, 2, side, side))], "target_shape": (8, 8)}
    checkpoint["deepsup"] |= record | {"by_pixels": True} | fields
    return checkpoint


@pytest.mark.parametrize(
    ("monitor", "loss", "stride", "fields", "is_dropped"),
    [
        ("val/loss", DiceCE(), 1, {}, False),
        ("val/loss", DiceCE(), 1, {"by_pixels": False}, True),
        ("val/loss", DiceCE(ignore_index=9), 1, {}, True),
        ("val/iou", DiceCE(ignore_index=9), 1, {}, False),
        ("val/iou", DiceCE(), 2, {}, True),
    ],
)
def test_a_best_score_of_another_meaning_is_dropped_and_its_file_kept(
    tmp_path, monitor, loss, stride, fields, is_dropped
):
    mode, unbeatable = ("min", -1.0) if monitor == "val/loss" else ("max", 2.0)
    data = DataLoader(TensorDataset(pixels(8)[0], torch.randint(2, (8, 8, 8))), 4)

    def fit(epochs, resume=None):
        plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=9)
        options = {"metrics": {"iou": MulticlassJaccardIndex(2)}, "scheduler": plateau}
        module = DeepSupervisionModule(DeepSupervisionLoss(loss), nn.Conv2d(1, 2, 1, stride), **options)
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "best", monitor, mode=mode, enable_version_counter=False)
        stopper = pl.callbacks.EarlyStopping(monitor, patience=9, mode=mode)
        run = trainer(max_epochs=epochs, callbacks=[saver, stopper], enable_checkpointing=True)
        run.fit(module, data, data, ckpt_path=resume)
        return run, saver, stopper

    run, saver, stopper = fit(1)
    old, best = as_format_1(saver.best_model_path, 8 // stride, **fields), torch.tensor(unbeatable)
    old["callbacks"][saver.state_key] |= {"best_model_score": best, "kth_value": best}
    old["callbacks"][saver.state_key]["best_k_models"] = {saver.best_model_path: best}
    old["callbacks"][stopper.state_key]["best_score"] = best
    old["lr_schedulers"][0]["best"] = -1.0
    torch.save(old, tmp_path / "old.ckpt")

    with pytest.warns(UserWarning, match="starts afresh") if is_dropped else nullcontext():
        run, saver, stopper = fit(2, tmp_path / "old.ckpt")
    expected = run.callback_metrics[monitor] if is_dropped else best
    assert saver.best_model_score == stopper.best_score == expected
    assert monitor != "val/loss" or (run.lr_scheduler_configs[0].scheduler.best > 0) == is_dropped
    steps = {path.name: torch.load(path)["global_step"] for path in tmp_path.glob("best*.ckpt")}
    assert steps == ({"best.ckpt": 4, "best-before-upgrade.ckpt": 2} if is_dropped else {"best.ckpt": 2})


@pytest.mark.parametrize(("side_weight", "is_new"), [(0.5, False), (Anneal(1, 0), True)])
def test_weights_that_move_give_the_total_a_new_meaning_but_no_head(side_weight, is_new):
    criterion, record = DeepSupervisionLoss(DiceCE(), side_weight=side_weight), {"by_pixels": True}
    assert has_new_meaning(record, criterion, None, "val/loss") == is_new
    assert not has_new_meaning(record, criterion, None, "head_loss/val/0")


def test_a_criterion_with_a_tied_layer_and_a_parameter_of_its_own_resumes(tmp_path):
    class AsItWas(DeepSupervisionModule):
        def parameter_groups(self):
            return [*super().parameter_groups(), {"params": self.criterion.parameters(), "weight_decay": 0.0}]

    steps = partial(torch.optim.lr_scheduler.StepLR, step_size=1)
    before, run = with_a_tied_layer(scheduler=steps), trainer()
    before.__class__ = AsItWas
    run.fit(before, loader())
    run.save_checkpoint(tmp_path / "a.ckpt")
    old = torch.load(tmp_path / "a.ckpt")
    old["deepsup"] = {"format": 1}
    torch.save(old, tmp_path / "a.ckpt")

    after, resumed = with_a_tied_layer(scheduler=steps), trainer()
    resumed.fit(after, loader(), ckpt_path=tmp_path / "a.ckpt")
    for was, now in zip(before.parameters(), after.parameters(), strict=True):
        torch.testing.assert_close(resumed.optimizers[0].state[now], run.optimizers[0].state[was])
    longer = trainer(max_epochs=2)
    longer.fit(with_a_tied_layer(scheduler=steps), loader(), ckpt_path=tmp_path / "a.ckpt")
    assert [group["lr"] for group in longer.optimizers[0].param_groups] == pytest.approx([1e-5] * 3)


def test_the_names_that_release_0_1_stored_are_enough_to_replay():
    criterion = DeepSupervisionLoss(lambda head, _: head.mean(), weights=[1, 2, 3, 4, 5])
    names = [["seg/0", "seg/1", "seg/2", "tap/7", "tap/low"]]
    record = {"layout": {"main": (("seg", -2, False), ("2", -1, True)), "names": names, "ndims": [4]}}
    engine_of(criterion).layout = layout_of_format_1(record, criterion)
    coarse, fine = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 4, 4)
    assert criterion.breakdown(fine).weights == {"main": 3}
    outputs = {"seg": [coarse, fine], "tap": {"low": coarse}}
    assert criterion.breakdown(outputs).weights == {"seg/0": 2, "seg/1": 3, "tap/low": 5}
