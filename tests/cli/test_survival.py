"""Signals, kills and a full disk."""

import os
import random
import resource
import signal
import time

import pytest

from tests.cli.commands import DISCS, Running, command, load, succeed, wait_for

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
ENDLESS = (*DISCS, "run_dir=run", "trainer.max_epochs=100000", "scheduler=none", "ckpt_path=last")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_in_the_middle_of_an_epoch(tmp_path, number):
    options = ("data.count=20000", "data.batch_size=1", "trainer.log_every_n_steps=1", "logger=csv")
    run = Running(tmp_path, "train", *ENDLESS, *options, "+logger.csv.flush_logs_every_n_steps=1")
    wait_for((tmp_path / "run/metrics.csv").exists)
    os.kill(run.process.pid, number)
    result = run.finish()
    step = load(tmp_path / "run/checkpoints/last.ckpt")["global_step"]
    assert (result.code, f"Stopped at step {step}" in result.err) == (128 + number, True)
    succeed(tmp_path, "train", *ENDLESS, f"trainer.max_steps={step + 3}")
    assert load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == step + 3


@pytest.mark.slow
def test_20_kills_at_random_moments_lose_no_checkpoint(tmp_path):
    """A wide network saved at every step spends most of its time writing."""
    last, steps, moments = tmp_path / "run/checkpoints/last.ckpt", [0], random.Random(0)
    options = ("model.width=200", "data.batch_size=1", "callbacks.last.every_n_train_steps=1", "logger=none")

    def written():
        return last.exists() and last.stat().st_mtime_ns

    for _ in range(20):
        before, run = written(), Running(tmp_path, "train", *ENDLESS, *options, "trainer.num_sanity_val_steps=0")
        wait_for(lambda before=before, run=run: written() != before or not run.process.is_alive())
        time.sleep(moments.random() * 0.1)
        run.process.kill()
        result = run.finish()
        assert result.code == -signal.SIGKILL, result.err
        steps.append(load(last)["global_step"])
    assert steps == sorted(set(steps))


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_failed_write_keeps_the_last_checkpoint(tmp_path):
    succeed(tmp_path, "train", *ENDLESS, "trainer.max_steps=6", "logger=none")
    result = command(tmp_path, "train", *ENDLESS, "trainer.max_steps=12", prepare=fill_the_disk)
    assert (result.code, "Earlier checkpoints are whole" in result.err) == (1, True), result.err
    steps = {path.name: load(path)["global_step"] for path in (tmp_path / "run/checkpoints").iterdir()}
    assert steps == {"best.ckpt": 6, "last.ckpt": 6}
