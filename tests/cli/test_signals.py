"""Signals to a whole job, as SLURM, torchrun and a terminal send them.

``DEEPSUP_MOMENTS=20`` sends each signal at that many moments in each set-up, in place of a few.
"""

import itertools
import os
import random
import signal
import sys
import time

import pytest

from tests.cli.commands import DISCS, TRAIN, Running, command, launched, load, setting, succeed, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends POSIX signals")
WITNESSED = ("+callbacks.witness._target_=tests.cli.project.Witness", "trainer.enable_progress_bar=false")
ENDLESS = ("trainer.max_epochs=100000", "scheduler=none", *WITNESSED)
WORKERS = ("data._target_=tests.cli.project.Workers", "data.count=48", "data.batch_size=4")
MOMENTS = int(os.environ.get("DEEPSUP_MOMENTS", "0"))
FEW = [("SIGTERM", 1, "fork"), ("SIGINT", 1, "spawn"), ("SIGUSR1", 2, "fork")]
ALL = list(itertools.product(("SIGTERM", "SIGINT", "SIGUSR1"), (1, 2), ("fork", "spawn")))


def slurm(folder, **more):
    """The variables of a job, with an ``scontrol`` that writes down its arguments."""
    (script := folder / "bin/scontrol").parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\necho "$@" >> {folder}/requeued\n')
    script.chmod(0o755)
    return {"PATH": f"{script.parent}:{os.environ['PATH']}", "SLURM_JOB_ID": "77"} | more


def is_gone(group):
    """Whether nothing but zombies is left of it."""
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        try:
            with open(f"/proc/{pid}/stat") as file:  # noqa: PTH123
                state, _, leader, *_ = file.read().rpartition(")")[2].split()
        except OSError:
            continue
        if int(leader) == group and state != "Z":
            return False
    return True


@pytest.mark.timeout(300 * (MOMENTS or 1))
@pytest.mark.parametrize(("name", "ranks", "start"), ALL if MOMENTS else FEW)
@pytest.mark.slow
def test_a_signal_to_the_whole_group_leaves_the_last_finished_step(tmp_path, name, ranks, start):
    moments, number, steps = random.Random(f"{name}{ranks}{start}"), getattr(signal, name), [0]
    options = (*ENDLESS, *WORKERS, f"+data.start={start}", "run_dir=run", "ckpt_path=last")
    options += ("trainer=ddp_cpu",) * (ranks == 2) + ("trainer.num_sanity_val_steps=0",)
    for _ in range(MOMENTS or 1):
        with launched(tmp_path, *TRAIN, *options, **slurm(tmp_path)) as process:
            wait_for(lambda: process.poll() is not None or len(list(tmp_path.glob("began*"))) == ranks)
            time.sleep(moments.uniform(0, 1.5 if start == "fork" else 12 * ranks))  # an epoch or more, with its starts
            os.killpg(process.pid, number)
            assert process.wait(200) == 128 + number, process.output()
            wait_for(lambda: is_gone(process.pid), timeout=30)
            assert "Traceback" not in process.output()
        steps.append(load(tmp_path / "run/checkpoints/last.ckpt")["global_step"])
        assert [int((tmp_path / f"step{rank}").read_text()) for rank in range(ranks)] == [steps[-1]] * ranks
        for marker in tmp_path.glob("began*"):
            marker.unlink()
    assert steps == sorted(set(steps))
    requeued = (tmp_path / "requeued").read_text() if (tmp_path / "requeued").exists() else ""
    assert requeued == "requeue 77\n" * (len(steps) - 1) * (name == "SIGUSR1")


def stopped(folder, number, *arguments, **options):
    (folder / "step0").unlink(missing_ok=True)
    run = Running(folder, "train", *DISCS, *ENDLESS, *arguments, **options)
    wait_for(lambda: (folder / "step0").exists() or not run.process.is_alive())
    os.kill(run.process.pid, number)
    return run.finish(60)


def test_a_requeued_job_goes_on_with_its_own_run_unasked(tmp_path):
    job = slurm(tmp_path, SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_ARRAY_JOB_ID="70", SLURM_ARRAY_TASK_ID="7")
    assert "Job 70_7 is requeued" in stopped(tmp_path, signal.SIGUSR1, prepare=setting(**job)).err
    (folder,) = (tmp_path / "runs/discs").iterdir()
    succeed(tmp_path, "train", *DISCS, "debug=quick")  # someone else's, and newer
    first = load(folder / "checkpoints/last.ckpt")["global_step"]
    again = stopped(tmp_path, signal.SIGTERM, prepare=setting(**job, SLURM_RESTART_COUNT="1"))
    assert f"Resuming {folder}" in again.out
    assert load(folder / "checkpoints/last.ckpt")["global_step"] > first
    assert (tmp_path / "requeued").read_text() == "requeue 70_7\n"


def test_the_plugins_requeue_signal_is_honoured_and_a_failed_requeue_is_said(tmp_path):
    plugin = "trainer.plugins=[{_target_:pytorch_lightning.plugins.environments.SLURMEnvironment,requeue_signal:1}]"
    job = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "PATH": str(tmp_path)}
    result = stopped(tmp_path, signal.SIGHUP, plugin, "run_dir=run", prepare=setting(**job))
    assert (result.code, "could not be requeued" in result.err) == (129, True), result.err
    assert (tmp_path / "run/checkpoints/last.ckpt").exists()


def test_a_run_of_one_batch_an_epoch_that_saves_by_steps_stops_too(tmp_path):
    options = ("trainer.limit_train_batches=1", "callbacks.last.every_n_train_steps=1000000", "run_dir=run")
    assert stopped(tmp_path, signal.SIGTERM, *options).code == 143
    assert load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == int((tmp_path / "step0").read_text())


@pytest.mark.slow
def test_workers_and_other_children_can_still_be_terminated(tmp_path):
    options = (*WORKERS, "+data.persistent=true", "+callbacks.pool._target_=tests.cli.project.Pooling")
    with launched(tmp_path, *TRAIN, *options, "trainer.max_epochs=1") as process:
        assert process.wait(100) == 0, process.output()
        wait_for(lambda: is_gone(process.pid), timeout=10)


@pytest.mark.parametrize("way", ["trainer.strategy=ddp_spawn", "--multirun"])
@pytest.mark.slow
def test_a_signal_reaches_ranks_through_a_parent_that_is_none(tmp_path, way):
    with launched(tmp_path, *TRAIN, *ENDLESS, "trainer=ddp_cpu", "run_dir=run", way) as process:
        wait_for(lambda: process.poll() is not None or (tmp_path / "step1").exists())
        process.terminate()
        assert process.wait(60) == 143, process.output()
    (last,) = tmp_path.glob("run/**/last.ckpt")
    assert load(last)["global_step"] == int((tmp_path / "step0").read_text())


@pytest.mark.slow
def test_a_second_run_in_a_folder_is_refused_until_the_first_is_killed(tmp_path):
    options = (*DISCS, *WORKERS, "+data.persistent=true", *ENDLESS, "run_dir=run", "ckpt_path=last")
    with launched(tmp_path, TRAIN[0], *options) as first:
        wait_for(lambda: first.poll() is not None or (tmp_path / "step0").exists())
        assert "Another process is training" in command(tmp_path, "train", *options).err
        first.kill()  # its workers live on for some seconds
        first.wait()
        succeed(tmp_path, "train", *options, "trainer.max_steps=1")


@pytest.mark.slow
def test_submitits_signal_saves_before_it_requeues(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    options = ("-m", "hydra/launcher=submitit_local", *ENDLESS, *WORKERS, "run_dir=sweep", "ckpt_path=last")
    with launched(tmp_path, *TRAIN, *options) as process:
        wait_for(lambda: process.poll() is not None or (tmp_path / "step0").exists())
        os.kill(int((tmp_path / "began0").read_text()), signal.SIGUSR2)

        def logs():
            return "".join(path.read_text() for path in tmp_path.glob("sweep/.submitit/*/*log*"))

        wait_for(lambda: process.poll() is not None or "Resuming" in logs())
        assert (f"Resuming {tmp_path}/sweep/0" in logs(), "Stopped at step" in logs()) == (True, True), logs()


def test_a_stopped_sweep_says_how_all_its_jobs_go_on(tmp_path):
    result = stopped(tmp_path, signal.SIGTERM, "-m", "seed=0,1", "run_dir=sweep")
    assert f"Resume with run_dir={tmp_path / 'sweep'} ckpt_path=last" in result.err
