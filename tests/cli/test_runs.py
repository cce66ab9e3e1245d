"""The final weights are saved, no run damages another, and the scores are those of what is named beside them."""

import csv
import json
import re
import shutil

import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from pytorch_lightning.trainer.states import TrainerFn
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from torch.testing import assert_close

from deepsup.cli._same_split import SameSplit
from tests.cli.commands import DISCS, ROOT, command, load, scores_of, setting, succeed
from tests.cli.project import write_samples
from tests.toys import loader, regressor, trainer

FILES = (*DISCS, "data._target_=tests.cli.project.Files")
SLURM = setting(SLURM_NTASKS="1", SLURM_JOB_ID="1", SLURM_PROCID="0")


def evaluated(folder, checkpoint, *arguments, **options):
    assert command(folder, "evaluate", *DISCS[:2], f"ckpt_path={checkpoint}", "output=t.json", *arguments, **options).ok
    return json.loads((folder / "t.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "way",
    [
        "callbacks.last.every_n_train_steps=500",
        "callbacks.last.every_n_train_steps=4",
        "callbacks.last=null callbacks=ema",
        "~callbacks",
        "trainer.max_steps=1000",
        "trainer.max_steps=1000 callbacks.last=null",
    ],
)
def test_the_final_weights_are_saved_and_go_on_as_an_unbroken_run(tmp_path, way):
    options = (*DISCS, "monitor=null", "scheduler=none", *way.split())
    assert "Last checkpoint (step 6)" in succeed(tmp_path, "train", *options, "trainer.max_epochs=1", "run_dir=part")
    for name in ("part", "whole"):
        succeed(tmp_path, "train", *options, "trainer.max_epochs=3", f"run_dir={name}", "ckpt_path=last")
    part, whole = (load(tmp_path / name / "checkpoints/last.ckpt") for name in ("part", "whole"))
    assert part["global_step"] == 18
    assert_close(part["state_dict"], whole["state_dict"], rtol=0, atol=0)


def test_a_stray_checkpoint_of_lightnings_is_not_taken_under_slurm(tmp_path):
    succeed(tmp_path, "train", *DISCS, "run_dir=good")
    succeed(tmp_path, "train", *DISCS, "run_dir=poor", "debug=quick")
    (tmp_path / "new").mkdir()
    for folder in (tmp_path, tmp_path / "new"):
        shutil.copy(tmp_path / "poor/checkpoints/last.ckpt", folder / "hpc_ckpt_1.ckpt")
    table = evaluated(tmp_path, "good/checkpoints/best.ckpt", prepare=SLURM)
    assert table["0"]["iou"] == scores_of(tmp_path / "good")["test/iou"] != scores_of(tmp_path / "poor")["test/iou"]
    assert command(tmp_path, "train", *DISCS, "run_dir=new", prepare=SLURM).ok
    assert scores_of(tmp_path / "new") == scores_of(tmp_path / "good")


def test_data_that_has_moved_is_the_same_and_other_data_in_its_place_is_not(tmp_path):
    write_samples(tmp_path / "scratch1")
    options = (*FILES, "run_dir=run", "ckpt_path=last", "+data.scratch=${run_dir}/scratch")
    succeed(tmp_path, "train", *options, "data.root=scratch1", "trainer.max_epochs=1")
    shutil.move(tmp_path / "scratch1", tmp_path / "scratch2")
    succeed(tmp_path, "train", *options, "data.root=scratch2", "trainer.max_epochs=2", "data.batch_size=4")
    assert load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 6
    shutil.rmtree(tmp_path / "scratch2")
    write_samples(tmp_path / "scratch3")
    assert "'data.root' would change" in command(tmp_path, "train", *options, "data.root=scratch3").err


def test_an_older_checkpoint_does_not_overwrite_the_newer_one_of_its_folder(tmp_path):
    succeed(tmp_path, "train", *DISCS, "run_dir=run", "monitor_mode=max", "trainer.max_epochs=3")
    before = contents(tmp_path / "run")
    succeed(tmp_path, "train", *DISCS, "run_dir=run", "ckpt_path=run/checkpoints/best.ckpt", "trainer.max_epochs=2")
    assert command(tmp_path, "train", *DISCS, "run_dir=run", "ckpt_path=last", "optimizer.rate=1").code == 1
    assert contents(tmp_path / "run").items() >= before.items()
    assert load(tmp_path / "run_2/checkpoints/last.ckpt")["global_step"] == 12


def test_evaluate_says_which_data_it_scored_and_paths_hold_from_any_folder(tmp_path):
    for name in ("train", "Zoë, held out", "other"):
        write_samples(tmp_path / name)
    succeed(tmp_path, "train", *FILES, "+data.root=train", "+data.val_root=Zoë, held out", "debug=quick", "run_dir=run")
    elsewhere, options = tmp_path / "other", (*DISCS[:2], "ckpt_path=../run/checkpoints/last.ckpt")
    out = succeed(elsewhere, "evaluate", *options)
    assert f"data.val_root={tmp_path}/Zoë, held out" in out
    assert "Warning" not in out
    assert "data.val_root is still that of training" in succeed(elsewhere, "evaluate", *options, "data.root=.")
    assert "Warning" not in succeed(elsewhere, "evaluate", *options, "data.root=.", "data.val_root=null")


def test_averaged_weights_are_what_every_column_scores(tmp_path):
    choice = "callbacks=[ema,early_stopping,gradients]"
    succeed(tmp_path, "train", *DISCS, choice, "callbacks.ema.decay=0.9", "run_dir=run")
    best, scores = tmp_path / "run/checkpoints/best.ckpt", scores_of(tmp_path / "run")
    for split in ("val", "test"):
        assert evaluated(tmp_path, best, f"split={split}")["0"]["iou"] == scores[f"{split}/iou"]
    raw = load(best)
    torch.save(raw | {"state_dict": raw["current_model_state"]}, tmp_path / "raw.ckpt")
    assert evaluated(tmp_path, "raw.ckpt")["0"]["iou"] != scores["test/iou"]
    assert {"ema", "early_stopping", "gradients", "last"} <= set(OmegaConf.load(tmp_path / "run/config.yaml").callbacks)


def test_early_stopping_takes_a_new_patience_and_new_company_on_a_resume(tmp_path):
    options = (*DISCS, "monitor_mode=max", "trainer.max_epochs=50", "run_dir=run", "ckpt_path=last")
    last = tmp_path / "run/checkpoints/last.ckpt"
    for _ in range(2):
        succeed(tmp_path, "train", *options, "callbacks=early_stopping", "callbacks.early_stopping.patience=1")
    assert load(last)["global_step"] == 2 * 6
    succeed(tmp_path, "train", *options, "callbacks=[early_stopping,ema]", "callbacks.early_stopping.patience=3")
    assert (load(last)["global_step"], "averaging_state" in load(last)) == (4 * 6, True)


def test_twenty_scores_fit_80_columns_and_go_to_files(tmp_path):
    metric = "{_target_:torchmetrics.classification.MulticlassAccuracy,num_classes:2}"
    names = [f"a_rather_long_name_{i}" for i in range(20)]
    narrow, metrics = setting(COLUMNS="80"), [f"+module.metrics.{name}={metric}" for name in names]
    trained = command(tmp_path, "train", *DISCS, *metrics, "debug=quick", "run_dir=run", prepare=narrow).ok
    options = (*DISCS[:2], "ckpt_path=run/checkpoints/best.ckpt", "output=out/é.csv")
    shown = command(tmp_path, "evaluate", *options, prepare=narrow).ok
    for out in (trained, shown):
        assert set(names) <= set(out.split())
        assert max(len(line) for line in out.splitlines() if "long_name" in line) <= 80
    rows = list(csv.DictReader((tmp_path / "out/é.csv").read_text("utf-8-sig").splitlines()))
    rows = [{key: cell.removeprefix("'") if key == "head" else float(cell) for key, cell in r.items()} for r in rows]
    assert [row["head"] for row in rows] == ["0", "1"]
    assert rows[0][names[7]] == scores_of(tmp_path / "run")[f"test/{names[7]}"]
    assert all(f"{value:.4g}" in trained.split() for value in scores_of(tmp_path / "run").values())


def test_each_chart_of_tensorboards_layout_has_its_curves(tmp_path):
    options = ("callbacks=gradients", "callbacks.gradients.every_n_steps=1", "debug=quick", "model.width=5")
    succeed(tmp_path, "train", *DISCS, *options, "run_dir=run")
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    curves = {
        chart.title: {tag for tag in events.Tags()["scalars"] if re.search(chart.multiline.tag[0], tag)}
        for category in layout.category
        for chart in category.chart
    }
    assert all(curves.values())
    assert curves["validation loss"] == {"head_loss/val/0", "head_loss/val/1"}
    assert (curves["gradient norm"], curves["learning rate"]) == ({"grad_head/0", "grad_head/1"}, {"lr-AdamW"})
    settings = parse_session_start_info_plugin_data(
        events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    ).hparams
    assert (settings["model.width"].number_value, settings["criterion.weights"].string_value) == (5, "halving")
    assert "trainer.default_root_dir" not in settings


def test_a_layout_of_the_users_own_comes_later_and_so_counts(tmp_path):
    class Own(pl.Callback):
        def on_fit_start(self, trainer, pl_module):
            trainer.logger.experiment.add_custom_scalars({"Mine": {"loss": ["Multiline", ["train/loss"]]}})

    logger = pl.loggers.TensorBoardLogger(tmp_path, "", "")
    trainer(logger=logger, callbacks=[Own()]).fit(regressor(), loader())
    stored = EventAccumulator(str(tmp_path)).Reload().Tensors("custom_scalars__config__")
    assert [Layout.FromString(e.tensor_proto.string_val[0]).category[0].title for e in stored] == ["Heads", "Mine"]


def test_a_fixed_dirpath_keeps_its_best(tmp_path):
    store = [f"callbacks.{name}.dirpath={tmp_path}/store" for name in ("checkpoint", "last")]
    succeed(tmp_path, "train", *DISCS, *store, "monitor_mode=max", "trainer.max_epochs=2")
    resume = (*DISCS[:2], "ckpt_path=store/last.ckpt", "trainer.max_epochs=3")
    assert "Best checkpoint (step 6)" in succeed(tmp_path, "train", *resume)


def test_a_random_split_is_the_same_in_the_test_a_resume_and_an_evaluation(tmp_path):
    options = (*DISCS, "data._target_=tests.cli.project.Splitting", "seed=7", "run_dir=run", "ckpt_path=last")
    for epochs in (1, 2):
        succeed(tmp_path, "train", *options, f"trainer.max_epochs={epochs}")
    evaluated(tmp_path, "run/checkpoints/last.ckpt")
    older = load(tmp_path / "run/checkpoints/last.ckpt")
    del older["deepsup"]["data_random"]
    torch.save(older, tmp_path / "older.ckpt")
    evaluated(tmp_path, "older.ckpt")
    splits = (tmp_path / "splits").read_text().splitlines()
    assert splits == splits[:1] * 6
    result = command(tmp_path, "evaluate", "ckpt_path=older.ckpt", "output=run/scores.json")
    assert "own record" in result.err


def test_a_resume_says_what_it_leaves_out_and_keeps_the_best_of_an_earlier_monitor(tmp_path):
    shutil.copytree(ROOT / "examples/own_project", tmp_path, dirs_exist_ok=True)
    write_samples(tmp_path / "files")
    options = ("--config-dir=conf", *FILES[2:], "run_dir=run", "ckpt_path=last", "+paths={root:.,data_dir:files}")
    options += ("+data.root=${paths.data_dir}",)
    succeed(tmp_path, "train", *options)
    out = succeed(tmp_path, "train", *options)
    assert ("had ended already" in out, "differ" in out, "have changed" in out) == (True, False, False)
    assert f"data.root={tmp_path}/files" in out

    best, experiment = (tmp_path / "run/checkpoints/best.ckpt").read_bytes(), tmp_path / "conf/experiment/discs.yaml"
    experiment.write_text(experiment.read_text().replace("0.03", "0.05"))
    (tmp_path / "files/more").touch()
    out = succeed(tmp_path, "train", *options, "monitor=val/iou", "monitor_mode=max", "trainer.max_epochs=6")
    assert "differ from the checkpoint in 'optimizer.lr'." in out
    assert "Files under 'data.root' have changed" in out
    assert (tmp_path / "run/checkpoints/best-until-step-10.ckpt").read_bytes() == best


def test_a_setup_that_is_called_again_draws_anew():
    class Drawing(pl.LightningDataModule):
        def setup(self, stage):
            draws.append(torch.rand(()).item())

    draws, data = [], Drawing()
    data.setup = SameSplit(data, {})
    data.setup(stage=TrainerFn.FITTING)
    data.setup("fit")
    data.setup(stage=TrainerFn.TESTING)
    assert draws[0] == draws[2] != draws[1]


def test_a_checkpoint_goes_on_in_an_emptied_folder_and_after_a_requeue(tmp_path):
    succeed(tmp_path, "train", *DISCS, "balance=uncertainty", "run_dir=out", "monitor_mode=max", "trainer.max_epochs=1")
    assert "differ" not in succeed(tmp_path, "train", *DISCS, "balance=uncertainty", "run_dir=out", "ckpt_path=last")
    shutil.move(tmp_path / "out/checkpoints/last.ckpt", tmp_path / "in.ckpt")
    shutil.rmtree(tmp_path / "out")
    resume = (*DISCS[:2], "ckpt_path=in.ckpt", "trainer.max_epochs=2")
    assert "Resuming" in succeed(tmp_path, "train", *resume, "run_dir=out")
    for restarts in "01":
        out = command(tmp_path, "train", *resume, prepare=setting(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=restarts)).ok
    (folder,) = (tmp_path / "runs/discs").iterdir()
    assert f"Resuming {folder}" in out
