"""``tools/train.py`` on several real processes."""

import os
import signal
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.cli.commands import DISCS, TRAIN, launched, load, succeed, wait_for
from tests.ranks import free_port

pytestmark = pytest.mark.slow


def test_a_sweep_on_two_ranks(tmp_path):
    options = ("trainer=ddp_cpu", "trainer.max_epochs=1", "run_dir=sweep", "model.width=4,6", "--multirun")
    with launched(tmp_path, *TRAIN, *options) as process:
        assert process.wait(280) == 0, process.output()
    compared = [f"comparison.{kind}" for kind in ("csv", "md", "png")]
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["0", "1", *compared, "multirun.yaml"]
    for job, width in (("0", 4), ("1", 6)):
        assert OmegaConf.load(tmp_path / "sweep" / job / "config.yaml").model.width == width
        checkpoint = load(tmp_path / "sweep" / job / "checkpoints/last.ckpt")
        assert (len(checkpoint["state_dict"]["model.fine.0.bias"]), checkpoint["global_step"]) == (width, 3)


@pytest.mark.parametrize("trainer", ["ddp_cpu", "fsdp"])
def test_two_torchrun_nodes_score_as_one_process_does(tmp_path, trainer):
    torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    options = (f"trainer={trainer}", "trainer.accelerator=cpu", "trainer.devices=1", "trainer.num_nodes=2")
    with (
        launched(tmp_path, *torchrun, "--node-rank=0", *TRAIN, *options) as first,
        launched(tmp_path, *torchrun, "--node-rank=1", *TRAIN, *options) as second,
    ):
        assert (first.wait(280), second.wait(60)) == (0, 0), first.output() + second.output()
    (folder,) = (tmp_path / "runs/discs").iterdir()
    assert load(folder / "checkpoints/last.ckpt")["global_step"] == 15
    (event,) = EventAccumulator(str(folder)).Reload().Scalars("test/iou")
    assert f" {event.value:.4g} " in succeed(
        tmp_path, "evaluate", *DISCS[:2], f"ckpt_path={folder}/checkpoints/best.ckpt"
    )


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)])
def test_when_one_rank_is_killed_all_end_and_the_checkpoint_loads(tmp_path, victim, number):
    last = tmp_path / "run/checkpoints/last.ckpt"
    with launched(tmp_path, *TRAIN, "trainer=ddp_cpu", "trainer.max_epochs=100000", "run_dir=run") as process:
        wait_for(last.exists)
        ranks = [process.pid, *map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())]
        os.kill(ranks[victim], number)
        assert process.wait(60) != 0
        wait_for(lambda: not any(map(is_running, ranks)), timeout=60)
        assert number != signal.SIGTERM or f"Stopped at step {load(last)['global_step']}" in process.output()
    assert load(last)["global_step"] >= 3


def test_two_nodes_that_lightning_joins_share_a_folder(tmp_path):
    options = ("trainer=ddp_cpu", "trainer.devices=1", "trainer.num_nodes=2", "debug=quick", "run_dir=run")
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        launched(tmp_path, *TRAIN, *options, NODE_RANK="0", **place) as first,
        launched(tmp_path, *TRAIN, *options, NODE_RANK="1", **place) as second,
    ):
        assert (second.wait(200), first.wait(60)) == (0, 0), first.output() + second.output()
    assert (tmp_path / "run/scores.json").exists()
