"""LightningCLI and MLflow."""

import sys

import pytest
import pytorch_lightning as pl
import torch
import yaml
from torch import nn
from torch.testing import assert_close
from torchmetrics import MeanAbsoluteError

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, GradientLogger
from tests.toys import Pyramid, Recorder, loader, pixels, regressor, trainer, weights_of


class Network(Pyramid):
    def __init__(self, out: int = 2):
        super().__init__(out=out)


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader()


def made(path, **arguments):
    return {"class_path": path, "init_args": arguments}


MSE = made("torch.nn.MSELoss")
CRITERIA = {
    "a preset": ({"loss_or_terms": MSE, "weights": "halving", "rescale": "area"}, [1, 0.5, 0.25]),
    "a list": ({"loss_or_terms": MSE, "weights": [1, 2, 3], "main": -1}, [1, 2, 3]),
    "a dict": ({"loss_or_terms": made("deepsup.losses.HeatmapMSE"), "weights": {"1": 3}}, [1, 3, 1]),
    "a function": ({"loss_or_terms": "torch.nn.functional.l1_loss", "side_weight": 0.5}, [1, 0.5, 0.5]),
    "moving": ({"loss_or_terms": MSE, "side_weight": made("deepsup.Anneal", start=0.5, end=0.5)}, [1, 0.5, 0.5]),
    "terms": (
        {
            "loss_or_terms": [
                made("deepsup.Term", loss=MSE, heads="0"),
                made("deepsup.Term", loss=MSE, heads=["1", "2"], weights="halving"),
            ]
        },
        [1, 1, 0.5],
    ),
}


@pytest.mark.parametrize("kind", CRITERIA)
def test_lightning_cli_trains_and_its_checkpoint_loads(kind, tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from pytorch_lightning.cli import LightningCLI

    arguments, weights = CRITERIA[kind]
    model = {
        "criterion": made("deepsup.DeepSupervisionLoss", **arguments),
        "model": made(f"{__name__}.Network", out=2),
        "optimizer": made("torch.optim.SGD", lr=0.1),
        "scheduler": made("torch.optim.lr_scheduler.StepLR", step_size=1, gamma=0.5),
        "metrics": {"mae": made("torchmetrics.MeanAbsoluteError")},
        "metrics_at": "target",
    }
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"model": model, "trainer": {"max_epochs": 1, "accelerator": "cpu"}})
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train", "fit", "--config", "config.yaml"])
    cli = LightningCLI(DeepSupervisionModule, Data)
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] == 0.05
    assert "val/mae" in cli.trainer.callback_metrics
    loaded = DeepSupervisionModule.load_from_checkpoint(
        cli.trainer.checkpoint_callback.best_model_path, weights_only=True
    )
    assert_close(weights_of(loaded), weights_of(cli.model))
    x, y = pixels(2)
    assert list(loaded.criterion.breakdown(loaded(x), y).weights.values()) == weights


def test_lightning_cli_leaves_a_schedules_length_to_the_run(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from pytorch_lightning.cli import LightningCLI

    model = {
        "criterion": made("deepsup.DeepSupervisionLoss", loss_or_terms=MSE),
        "model": made(f"{__name__}.Network"),
        "scheduler": "torch.optim.lr_scheduler.CosineAnnealingLR",
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train"])
    cli = LightningCLI(DeepSupervisionModule, Data, args={"fit": {"model": model, "trainer": {"max_epochs": 2}}})
    assert cli.trainer.lr_scheduler_configs[0].scheduler.T_max == 8


def test_mlflows_file_store_takes_tags_that_lie_below_others(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def fit(*loggers):
        options = {"metrics": {"mae": MeanAbsoluteError()}, "metric_heads": "1", "metrics_at": "head"}
        module = regressor(loss=lambda h, t: (nn.MSELoss()(h, t), {"part": h.mean()}), module=options)
        run = trainer(logger=[Recorder(), *loggers], callbacks=[GradientLogger(2)])
        run.fit(module, loader(), [loader(4), loader(8)])
        run.test(module, loader(4), verbose=False)
        return run.loggers[0].curves

    mlflow = pl.loggers.MLFlowLogger(save_dir=str(tmp_path))
    curves = fit(mlflow)
    assert curves == {tag: pytest.approx(curve) for tag, curve in fit().items()}
    stored = mlflow.experiment.get_run(mlflow.run_id).data.metrics
    assert len(stored) == len(curves)
    for tag, name in {
        "val/mae": "val/mae",
        "val/mae/1": "val/mae.1",
        "head_loss/train/0/part": "head_loss/train/0.part",
    }.items():
        assert stored[name] == pytest.approx(curves[tag][max(curves[tag])])
    assert torch.tensor(list(stored.values())).isfinite().all()


class Rated(DeepSupervisionModule):
    def __init__(self, network: nn.Module, rate: float = 0.1):
        super().__init__(DeepSupervisionLoss(nn.MSELoss()), network)
        self.rate = rate


def test_a_resume_takes_the_command_line_and_a_reload_takes_objects(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from pytorch_lightning.cli import LightningCLI

    def fit(*arguments):
        common = [f"--model.network={__name__}.Network", "--trainer.accelerator=cpu"]
        monkeypatch.setattr(sys, "argv", ["train", "fit", *common, *arguments])
        return LightningCLI(Rated, Data)

    monkeypatch.chdir(tmp_path)
    path = fit("--trainer.max_epochs=1", "--model.rate=0.2").trainer.checkpoint_callback.best_model_path
    assert Rated.load_from_checkpoint(path).rate == 0.2
    assert Rated.load_from_checkpoint(path, network=(own := Network())).model is own
    assert fit("--trainer.max_epochs=2", "--model.rate=0.5", f"--ckpt_path={path}").model.rate == 0.5
