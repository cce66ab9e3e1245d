import math
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError, MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy

import deepsup
from deepsup import Anneal, DeepSupervisionLoss, DeepSupervisionModule, SupervisionError
from deepsup.training.callbacks import _curves
from tests.toys import Pyramid, loader, pixels, regressor, trainer, weights_of


def by_hand(model, x, y):
    return [F.mse_loss(head, F.adaptive_avg_pool2d(y, head.shape[2:])) for head in model(x)]


def test_training_equals_a_plain_loop_with_one_backward_a_step():
    module, plain, backwards = regressor(), regressor().model, []
    module.model.stem[0].weight.register_hook(backwards.append)
    run = trainer(log_every_n_steps=2)
    run.fit(module, loader(), loader())
    optimizer, seen = torch.optim.SGD(plain.parameters(), lr=0.1), []
    for x, y in loader():
        seen.append(by_hand(plain, x, y))
        optimizer.zero_grad()
        sum(loss / 2**i for i, loss in enumerate(seen[-1])).backward()
        optimizer.step()
    assert_close(weights_of(module), weights_of(plain))
    assert len(backwards) == 4
    curves = run.logger.curves
    assert set(curves) == {"epoch", "train/loss", "val/loss"} | {
        f"{tag}/{head}" for tag in ("head_loss/train", "head_loss/val", "head_weight") for head in range(3)
    }
    assert curves["head_loss/train/2"] == pytest.approx({step: seen[step][2].item() for step in (1, 3)})
    assert curves["head_weight/2"] == {1: 0.25, 3: 0.25}
    assert run.callback_metrics["train/loss"] == pytest.approx(curves["train/loss"][3])
    assert_close(run.callback_metrics["head_loss/val/1"], by_hand(plain, *pixels())[1])


@pytest.mark.parametrize("pack", [lambda x, y: {"image": x, "label": y}, lambda x, y: [x, y]])
def test_the_epochs_mean_is_over_samples(pack):
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.L1Loss()), nn.Identity())
    batches = [pack(torch.zeros(4, 1), torch.ones(4, 1)), pack(torch.zeros(1, 1), torch.full((1, 1), 6.0))]
    (scores,) = trainer().validate(module, DataLoader(batches, batch_size=None), verbose=False)
    assert scores == {"val/loss": 2, "head_loss/val/main": 2}


def test_split_batch():
    plain, named = regressor(), regressor(target="depth")
    assert plain.split_batch([1, 2, 3]) == (1, (2, 3))
    assert plain.split_batch([1]) == plain.split_batch({"image": 1}) == (1, None)
    assert plain.split_batch({"image": 1, "depth": 2}) == (1, 2)
    assert named.split_batch({"image": 1, "depth": 2}) == (1, {"depth": 2})
    assert plain.split_batch([[1, 2], 3]) == ([1, 2], 3)
    with pytest.raises(SupervisionError, match=r"'pixels'.*split_batch"):
        plain.split_batch({"pixels": 1})


def test_metrics_and_predictions():
    metrics = {"mae": MeanAbsoluteError(), "mse": MeanSquaredError()}
    module = regressor(module={"metrics": metrics, "metric_heads": "-1", "metrics_at": "head"})
    run, (x, y) = trainer(), pixels()
    run.fit(module, loader(), loader())
    (scores,) = run.test(module, loader(batch_size=5), verbose=False)
    fine, _, coarse = module(x)
    assert scores["test/mae"] == pytest.approx(F.l1_loss(fine, y).item())
    assert scores["test/mse/2"] == pytest.approx(F.mse_loss(coarse, F.avg_pool2d(y, 4)).item())
    assert "test/mse/1" not in scores
    assert_close(torch.cat(run.predict(module, loader())), fine)
    assert all(key.startswith("model.") for key in module.state_dict())


def test_several_validation_loaders_are_kept_apart():
    module = regressor()
    first, second = trainer().validate(module, [loader(4), loader(8)], verbose=False)
    assert first["val/loss"] == first["val/loss/dataloader_idx_0"]
    assert first["head_loss/val/0/dataloader_idx_0"] == pytest.approx(by_hand(module, *pixels(4))[0].item())
    assert second["head_loss/val/0/dataloader_idx_1"] == pytest.approx(by_hand(module, *pixels(8))[0].item())


class Twins(Pyramid):
    def forward(self, x):
        fine = super().forward(x)[0]
        return [fine, fine * 2]


def test_tied_heads_train_but_need_main_for_an_answer():
    trainer().fit(regressor(Twins), loader(), loader())
    with pytest.raises(SupervisionError, match="main='-1'"):
        trainer().predict(regressor(Twins), loader())
    with pytest.raises(SupervisionError, match="main='-1'"):
        trainer().validate(regressor(Twins, module={"metrics": MeanSquaredError()}), loader())
    module = regressor(Twins, main=-1)
    assert_close(trainer().predict(module, loader(4))[0], module(pixels(4)[0])[1])


def test_hooks_that_forget_super_lose_nothing():
    class Forgetful(DeepSupervisionModule):
        def on_validation_epoch_end(self):
            self.seen = self.trainer.callback_metrics["val/loss"]

        def on_train_batch_start(self, batch, batch_idx):
            pass

    module, run = regressor(module_class=Forgetful, weights=[1, Anneal(1, 0), 1]), trainer()
    run.fit(module, loader(), loader())
    assert module.seen == run.callback_metrics["val/loss"]
    assert run.logger.curves["head_weight/1"] == {0: 1, 1: 0.75, 2: 0.5, 3: 0.25}


def test_a_weight_that_moves_needs_a_length():
    with pytest.raises(ValueError, match="max_steps"):
        trainer(max_epochs=-1).fit(regressor(weights=Anneal(1, 0)), loader())


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (lr_scheduler.CosineAnnealingLR, [0.05 * (1 + math.cos(math.pi * i / 4)) for i in range(4)]),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=2), [0.1, 0.1, 0.05, 0.05]),
        (partial(lr_scheduler.StepLR, step_size=1), [0.1, 0.1, 0.01, 0.01]),
        (partial(lr_scheduler.ReduceLROnPlateau, patience=-1), [0.1, 0.1, 0.01, 0.01]),
        (lambda optimizer: {"scheduler": lr_scheduler.StepLR(optimizer, 3), "interval": "step"}, [0.1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedulers(scheduler, expected):
    run = trainer(max_epochs=2, callbacks=[pl.callbacks.LearningRateMonitor("step")])
    run.fit(regressor(module={"scheduler": scheduler}), loader(8), loader(4))
    assert list(run.logger.curves["lr-SGD"].values()) == pytest.approx(expected)


def test_a_groups_scale_survives_one_cycle():
    class Grouped(DeepSupervisionModule):
        def parameter_groups(self):
            return [
                {"params": self.model.stem.parameters(), "lr_scale": 0.1},
                {"params": self.model.heads.parameters()},
            ]

    for scheduler in (None, partial(lr_scheduler.OneCycleLR, max_lr=1.0)):
        run = trainer()
        run.fit(regressor(module_class=Grouped, module={"scheduler": scheduler}), loader())
        slow, fast = run.optimizers[0].param_groups
        assert slow["lr"] == pytest.approx(0.1 * fast["lr"])


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_a_nan_stops_the_run_and_leaves_the_checkpoint_good(tmp_path, monkeypatch, like_a_gpu):
    class Failing(Pyramid):
        calls = 0

        def forward(self, x):
            self.calls += 1
            fine, middle, coarse = super().forward(x)
            return [fine, middle * (torch.nan if self.calls == 6 else 1), coarse]

    monkeypatch.setattr(_curves, "_reads_for_free", lambda _: not like_a_gpu)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=4)
    with pytest.raises(FloatingPointError, match="head '1' is not finite at step 5"):
        trainer(callbacks=[saver], enable_checkpointing=True, log_every_n_steps=50).fit(regressor(Failing), loader(64))
    (checkpoint,) = (torch.load(path, weights_only=True) for path in tmp_path.glob("*.ckpt"))
    assert checkpoint["global_step"] == 4
    assert all(value.isfinite().all() for value in checkpoint["state_dict"].values())


@pytest.mark.parametrize("weights_only", [False, True])
def test_nan_weights_are_never_saved(tmp_path, weights_only):
    module, saver = regressor(), pl.callbacks.ModelCheckpoint(tmp_path, save_weights_only=weights_only)
    module.model.stem[0].weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="weights hold NaN"):
        trainer(enable_checkpointing=True, callbacks=[saver]).fit(module, loader(4))
    assert not list(tmp_path.rglob("*.ckpt"))


def test_the_other_lightning_package_trains_alike():
    package = pytest.importorskip("lightning.pytorch")
    import deepsup.lightning as twin

    ours, theirs = regressor(), regressor(module_class=twin.DeepSupervisionModule)
    trainer().fit(ours, loader())
    callbacks = [twin.GradientLogger(1), twin.PerSampleBackward(norms=True), twin.SideOutputImages()]
    run = trainer(package, logger=False, callbacks=callbacks)
    run.fit(theirs, loader(), loader())
    assert_close(weights_of(ours), weights_of(theirs))
    assert "val/loss" in run.callback_metrics


@pytest.mark.parametrize("name", ["GradientLogger", "PerSampleBackward", "SideOutputImages"])
def test_mixed_packages_are_told_which_import_to_use(name):
    package = pytest.importorskip("lightning.pytorch")
    import deepsup.lightning as twin

    with pytest.raises(TypeError, match=f"from deepsup.lightning import {name}"):
        trainer(package, logger=False, callbacks=[getattr(deepsup, name)()]).fit(
            regressor(module_class=twin.DeepSupervisionModule), loader()
        )
    with pytest.raises(TypeError, match=f"from deepsup import {name}"):
        trainer(callbacks=[getattr(twin, name)()]).fit(regressor(), loader())


def test_metrics_leave_masked_pixels_out():
    valid, labels = torch.rand(2, 4, 4) > 0.5, torch.randint(3, (2, 4, 4))
    logits = F.one_hot(labels, 3).movedim(-1, 1).float()
    for target, metric, perfect in (
        (logits + ~valid[:, None], MeanAbsoluteError(), 0),
        ((labels + ~valid) % 3, MulticlassAccuracy(3), 1),
    ):
        criterion = DeepSupervisionLoss(lambda head, target, mask: head.mean(), target=0, mask=1)
        module = DeepSupervisionModule(criterion, nn.Identity(), metrics={"score": metric})
        (scores,) = trainer().validate(module, DataLoader([(logits, target, valid)], batch_size=None), verbose=False)
        assert scores["val/score"] == perfect


def test_lightnings_tuner_works(tmp_path):
    module, run = regressor(), trainer(default_root_dir=tmp_path, callbacks=[deepsup.PerSampleBackward(norms=True)])
    finder = pl.tuner.Tuner(run).lr_find(module, loader(64), loader(4), num_training=12, max_lr=0.1, update_attr=False)
    assert len(finder.results["loss"]) > 10
    run.fit(module, loader(64), loader(4))
    assert "val/loss" in run.callback_metrics


def test_a_schedule_by_epoch_needs_their_number():
    module = regressor(module={"scheduler": lr_scheduler.CosineAnnealingLR, "scheduler_interval": "epoch"})
    with pytest.raises(ValueError, match="max_epochs"):
        trainer(max_epochs=-1, max_steps=8).fit(module, loader())
