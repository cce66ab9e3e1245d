"""Hydra's conventions: folders, groups, sweeps and launchers."""

import pytest
from omegaconf import OmegaConf

from deepsup.cli._arguments import read_command_line
from tests.cli.commands import DISCS, TRAIN, command, launched, load, scores_of, setting, succeed

IOU = "{_target_:torchmetrics.classification.MulticlassJaccardIndex,num_classes:5}"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a=1 --multirun seed=0,1 -cd conf b=2", "a=1 seed=0,1 b=2 --multirun -cd conf"),
        ("data.val_root=é,b model.weights_file=a,b", "data.val_root='é,b' model.weights_file='a,b'"),
        ("data.labels=a(1).csv +note=é", "data.labels='a(1).csv' +note='é'"),
        ("-m data.val_root=é,null,b", "data.val_root='é',null,b -m"),
        ("data.val_root=007 model.width=007", "data.val_root='007' model.width=007"),
        ("seed=0,1 model.widths=[1,2 data.labels=[a,b]", "seed=0,1 model.widths=[1,2 data.labels=[a,b]"),
        ("-m optimizer.lr=interval(0,1) run_dir=a,b", "optimizer.lr=interval(0,1) run_dir=a,b -m"),
    ],
)
def test_text_is_quoted_and_hydras_grammar_is_left_alone(tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "007").mkdir()
    assert read_command_line(typed.split()).arguments == meant.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run_dir=q ckpt_path=last optimiser.lr=1e-5", "no key 'optimiser.lr'"),
        ("run_dir=q ckpt_path=last optimizer.lrr=1e-5", "lrr"),
        ("run_dir=q ckpt_path=last callbacks.lats.every_n_train_steps=5", "callbacks.lats has no _target_"),
        ("run_dir=memory://bucket/a", "is the URL"),
        ("run_dir=s3://bucket/a --multirun", "is the URL"),
        ("hydra.run.dir=gs://bucket/a", "is the URL"),
        ("run_dir=${oc.env:NO_SUCH,'memory://a'}", "is the URL"),
        ("callbacks.last.dirpath=memory://bucket/a", "is the URL"),
        ("init_from=memory://bucket/a.pt", "is the URL"),
        ("init_from=a.pt ckpt_path=b.ckpt", "Give one of them"),
        ("callbacks=early_stopping monitor=null", "monitor=val/loss"),
        ("callbacks=ema trainer=fsdp trainer.devices=1", "sharded"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, arguments, message):
    result = command(tmp_path, "train", *DISCS, *arguments.split())
    assert (result.code, message in result.err, "Traceback" in result.err) == (1, True, False), result.err
    assert [path for path in tmp_path.rglob("*") if ":" in path.name or path.suffix == ".ckpt"] == []


def test_hydras_folder_is_the_runs(tmp_path):
    options = (*DISCS, "debug=quick", "hydra.run.dir=x é", "ckpt_path=last", "hydra.job.chdir=true")
    succeed(tmp_path, "train", *options, "+callbacks.witness._target_=tests.cli.project.Witness")
    assert "Resuming" in succeed(tmp_path, "train", *options, "trainer.max_epochs=2")
    assert [path.name for path in tmp_path.iterdir()] == ["x é"]
    assert (tmp_path / "x é/step0").read_text() == "4"
    assert "holds a run already" in command(tmp_path, "train", *DISCS, "hydra.run.dir=x é").err
    succeed(tmp_path, "train", *DISCS, "debug=quick", "run_dir=y", "callbacks.last.dirpath=${hydra:runtime.output_dir}")
    assert (tmp_path / "y/last.ckpt").exists()


def test_a_sweep_goes_on_past_a_failed_job(tmp_path):
    result = command(tmp_path, "train", *DISCS, "--multirun", "optimizer.lr=-1,0.1", "debug=quick", "run_dir=sweep")
    assert (result.code, "Job 0 failed" in result.err, "Traceback" in result.err) == (1, True, False), result.err
    assert [path.parent.name for path in tmp_path.glob("sweep/*/scores.json")] == ["1"]


def test_optuna_gets_the_monitored_score(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    options = (*DISCS, "-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optimizer.lr=interval(0.001,0.1)")
    options += ("trainer.max_epochs=2", "monitor=val/iou", "monitor_mode=max", "run_dir=sweep")
    assert "hydra.sweeper.direction=maximize" in command(tmp_path, "train", *options).err
    succeed(tmp_path, "train", *options, "hydra.sweeper.direction=maximize")
    scores = [scores_of(tmp_path / "sweep" / job)["val/iou"] for job in "012"]
    assert OmegaConf.load(tmp_path / "sweep/optimization_results.yaml").best_value == max(scores)


@pytest.mark.slow
def test_submitit_finds_the_users_module(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    with launched(tmp_path, *TRAIN, "-m", "hydra/launcher=submitit_local", "debug=quick", "run_dir=sweep") as process:
        assert process.wait(200) == 0, process.output()
    assert "test/iou" in scores_of(tmp_path / "sweep/0")


def test_a_recipe_keeps_its_score_beside_the_users_and_takes_another_network(tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text(
        "{_target_: tests.cli.project.one_layer, in_channels: 3, classes: 5}"
    )
    options = ("--config-dir=conf", "experiment=unet2d", "debug=quick", f"+module.metrics.iou={IOU}")
    succeed(tmp_path, "train", *options, "run_dir=own")
    out = succeed(tmp_path, "train", *options, "model=mine", "criterion.main=null", "scheduler=step", "run_dir=mine")
    assert "'model.widths' would not fit" in out
    for name in ("own", "mine"):
        assert {"val/dice", "val/iou"} <= scores_of(tmp_path / name).keys()


def test_an_experiments_settings_for_its_own_scheduler_go_with_it_also_on_a_resume(tmp_path):
    options = ("experiment=grid_detector", "debug=quick", "test=false", "run_dir=run", "ckpt_path=last")
    succeed(tmp_path, "train", *options)
    succeed(tmp_path, "train", *options, "scheduler=cosine", "optimizer=sgd", "trainer.max_epochs=2")
    config = load(tmp_path / "run/checkpoints/last.ckpt")["deepsup"]["config"]
    assert ("milestones" in config["scheduler"], config["optimizer"]["weight_decay"]) == (False, 0.05)


def test_a_sweep_goes_on_with_its_own_jobs_only(tmp_path):
    options = (*DISCS, "-m", "debug=quick", "run_dir=sweep", "ckpt_path=last")
    succeed(tmp_path, "train", *options, "seed=0,1")
    assert succeed(tmp_path, "train", *options, "seed=0,1", "trainer.max_epochs=2").count("Resuming") == 2
    assert "holds the job with seed=1, not 2" in command(tmp_path, "train", *options, "seed=0,2").err


def test_a_requeued_sweep_finds_its_jobs_again(tmp_path):
    for restarts in "01":
        job = setting(SLURM_JOB_ID="5", SLURM_RESTART_COUNT=restarts)
        out = command(tmp_path, "train", *DISCS, "-m", "debug=quick", "seed=0,1", prepare=job).ok
    assert (out.count("Resuming"), len(list(tmp_path.rglob("last.ckpt")))) == (2, 2)


def test_a_module_need_not_take_keys_that_are_null(tmp_path):
    options = ("module=default", "module._target_=tests.cli.project.FixedArguments", "debug=quick", "test=false")
    options += ("experiment=unet2d", "monitor=val/loss", "monitor_mode=min")
    assert command(tmp_path, "train", *options).ok
    assert "eval_heads" in command(tmp_path, "train", *options, "module.eval_heads=true").err
