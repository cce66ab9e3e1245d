"""Which checkpoint a run keeps, and what a resume goes on with."""

import csv
import os
import random
import shlex
import signal
import sys
import time
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, WeightedRandomSampler, random_split

from deepsup.cli import _saving
from tests.cli.commands import DISCS, ROOT, command, launched, load, succeed
from tests.cli.test_cases import SMALL, pets
from tests.ranks import free_port

LAST = "run/checkpoints/last.ckpt"
NOISY = f"""
data: {{_target_: {__name__}.Points, augmented_root: a}}
model: {{_target_: {__name__}.Dropping}}
criterion: {{_target_: deepsup.DeepSupervisionLoss, loss_or_terms: {{_target_: torch.nn.MSELoss}}}}
"""


class Points(pl.LightningDataModule):
    def __init__(self, augmented_root):
        super().__init__()

    def setup(self, stage):
        values = torch.arange(20.0)[:, None] / 20
        self.train, self.val = random_split([(x, x.sin()) for x in values], [16, 4])

    def train_dataloader(self):
        sampler = WeightedRandomSampler(range(1, 17), 16, replacement=False)
        return DataLoader(self.train, 2, sampler=sampler)

    def val_dataloader(self):
        return DataLoader(self.val, 2)


class Dropping(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 16), nn.Dropout(), nn.Linear(16, 1))


class Watching(pl.Callback):
    """Notes each batch's samples and a random number. Rank 0 signals itself in the step ``STOP_AT``."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        with open(f"rank{trainer.global_rank}.txt", "a") as file:  # noqa: PTH123
            print(*(20 * batch[0]).round().int().flatten().tolist(), random.random(), file=file)
        if trainer.is_global_zero and str(trainer.global_step) == os.environ.get("STOP_AT"):
            signal_and_wait(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid())


def signal_and_wait(pid):
    """Sends SIGTERM, and returns once this process has handled one, however early or late torchrun passes it on."""
    handler, arrived = signal.getsignal(signal.SIGTERM), []
    signal.signal(signal.SIGTERM, lambda *arguments: arrived.append(handler(*arguments)))
    os.kill(pid, signal.SIGTERM)
    while not arrived:
        time.sleep(0.01)


def noisy(folder, *more):
    for group, _, node in (line.partition(": ") for line in NOISY.strip().splitlines()):
        (folder / "conf" / group).mkdir(parents=True, exist_ok=True)
        (folder / "conf" / group / "own.yaml").write_text(node)
    own = ("--config-dir=conf", "data=own", "model=own", "criterion=own", "module=default", "callbacks.images=null")
    watching = f"+callbacks.watching._target_={__name__}.Watching"
    return *own, watching, "trainer.accelerator=cpu", "trainer.max_epochs=3", "run_dir=run", "ckpt_path=last", *more


def stop_at(step):
    os.environ["STOP_AT"] = str(step)


def test_a_run_that_signals_stop_has_the_weights_and_the_curves_of_the_unbroken_one(tmp_path):
    options = ("scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=0.9", "callbacks=ema", "logger=csv")
    options += ("trainer.log_every_n_steps=1",)
    for name, stops in {"unbroken": [], "stopped": [2, 7, 15]}.items():
        arguments = noisy(tmp_path / name, *options)
        for step in stops:
            assert command(tmp_path / name, "train", *arguments, prepare=partial(stop_at, step)).code == 143
        succeed(tmp_path / name, "train", *arguments)
    ours, theirs = (load(tmp_path / name / LAST) for name in ("stopped", "unbroken"))
    assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    assert ours["lr_schedulers"] == theirs["lr_schedulers"]

    def curves(name):
        rows = csv.DictReader((tmp_path / name / "run/metrics.csv").read_text().splitlines())
        return {(row["step"], tag): row[tag] for row in rows for tag in ("train/loss", "val/loss") if row[tag]}

    assert curves("stopped") == curves("unbroken")
    assert len(curves("stopped")) == 24 + 3


@pytest.mark.skipif(sys.platform != "linux", reason="sends POSIX signals")
@pytest.mark.slow
def test_two_ranks_under_torchrun_share_the_samples_and_resume_exactly(tmp_path):
    def run(name, **variables):
        torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
        arguments = noisy(tmp_path / name, "trainer=ddp_cpu", "logger=none")
        with launched(tmp_path / name, *torchrun, ROOT / "tools/train.py", *arguments, **variables) as process:
            process.wait(200)
            return process.output()

    run("unbroken")
    assert "Stopped at step 6" in run("stopped", STOP_AT="5")
    run("stopped")
    ours, theirs = (load(tmp_path / name / LAST) for name in ("stopped", "unbroken"))
    assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    ranks = [[line.split() for line in (tmp_path / f"stopped/rank{r}.txt").read_text().splitlines()] for r in "01"]
    epochs = [[x for rank in ranks for line in rank[start : start + 4] for x in line[:2]] for start in (0, 4, 8)]
    assert [len(set(epoch)) for epoch in epochs] == [16] * 3
    assert len(set().union(*epochs)) == 16
    assert all(first[2] != second[2] for first, second in zip(*ranks, strict=True))


@pytest.mark.parametrize("change", ["data.augmented_root=b", "+criterion.side_weight=0.5"])
def test_a_resume_that_is_another_run_is_refused_with_the_line_that_starts_one(tmp_path, change):
    succeed(tmp_path, "train", *noisy(tmp_path))
    before = (tmp_path / LAST).read_bytes()
    refused = command(tmp_path, "train", *noisy(tmp_path, change, "trainer.max_epochs=4"))
    (line,) = (each for each in refused.err.splitlines() if each.startswith("  deepsup-train"))
    assert "Starting from 4 of" in succeed(tmp_path, "train", *shlex.split(line)[1:])
    assert (tmp_path / LAST).read_bytes() == before


@pytest.mark.parametrize(
    ("options", "mode"),
    [([], "max"), (["monitor=val/loss"], "min"), (["monitor=val/loss", "monitor_mode=max"], "max")],
)
def test_the_mode_follows_the_score_unless_it_is_typed(tmp_path, options, mode):
    succeed(pets(tmp_path), "train", *SMALL, *options, "run_dir=run")
    assert any(f"'mode': '{mode}'" in key and "val/" in key for key in load(tmp_path / LAST)["callbacks"])
    succeed(tmp_path, "train", f"ckpt_path={LAST}", "monitor=val/accuracy/layer1", "trainer.max_epochs=2")
    assert load(tmp_path / LAST)["deepsup"]["config"]["monitor_mode"] == "max"


class Killing(pl.Callback):
    """As torchrun does, when the second validation outlasts its patience."""

    def on_validation_batch_start(self, trainer, *_):
        if trainer.current_epoch == 1 and os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGKILL)


def with_long_validations():
    _saving._LONG_VALIDATION = 0
    stop_at(-1)


def test_a_kill_in_a_long_validation_loses_no_step(tmp_path):
    arguments = noisy(tmp_path, f"+callbacks.killing._target_={__name__}.Killing")
    assert command(tmp_path, "train", *arguments, prepare=with_long_validations).code == -signal.SIGKILL
    assert load(tmp_path / LAST)["global_step"] == 16
    succeed(tmp_path, "train", *arguments)
    assert len((tmp_path / "rank0.txt").read_text().splitlines()) == 24


def test_a_short_runs_average_is_near_its_last_weights(tmp_path):
    succeed(tmp_path, "train", *noisy(tmp_path, "callbacks=ema", "scheduler=none", "optimizer.lr=0.01"))
    checkpoint = load(tmp_path / LAST)
    torch.manual_seed(0)
    first, last, average = (
        each["model.0.weight"]
        for each in (
            {"model.0.weight": Dropping()[0].weight},
            checkpoint["current_model_state"],
            checkpoint["state_dict"],
        )
    )
    assert (average - last).norm() < 0.5 * (first - last).norm()


def test_a_damaged_checkpoint_is_refused(tmp_path):
    succeed(tmp_path, "train", *DISCS, "debug=quick", "run_dir=run")
    weights = max(load(tmp_path / LAST)["state_dict"].values(), key=torch.numel).numpy().tobytes()
    (tmp_path / LAST).write_bytes((tmp_path / LAST).read_bytes().replace(weights[:256], bytes(256)))
    for name, key in [("evaluate", "ckpt_path"), ("train", "init_from")]:
        assert "fails its checksum" in command(tmp_path, name, *DISCS[: 2 + (name == "train")], f"{key}={LAST}").err
