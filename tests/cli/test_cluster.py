"""SLURM's tasks, mocked by their variables, and set-ups of ranks that are refused."""

import os
import re
import shlex
import signal
import sys
import sysconfig

import pytest
import torch

from tests.cli.commands import DISCS, ROOT, TRAIN, command, launched, load, setting, succeed, wait_for
from tests.ranks import free_port

ONE_TASK = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
MANUAL = (ROOT / "docs/distributed.md").read_text("utf-8")
MOCKS = {
    "hostname": "echo 127.0.0.1",
    "scontrol": 'echo "$@" >> requeued',
    "srun": 'shift; for n in 0 1; do SLURM_NODEID=$n SLURM_PROCID=$n "$@" & echo $! > task$n; done; wait',
}


@pytest.mark.slow
def test_one_task_with_two_devices_is_refused_and_the_advice_gives_two_ranks(tmp_path):
    options = ("trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_epochs=1", "run_dir=run")
    refused = command(tmp_path, "train", *DISCS, *options, prepare=setting(**ONE_TASK))
    assert refused.code == 1
    assert "srun --nodes=1 --ntasks-per-node=2" in refused.err
    assert not list(tmp_path.rglob("*.ckpt"))
    (advice,) = re.findall(r"add: '(.*)'", refused.err)
    assert advice in MANUAL
    with launched(tmp_path, *TRAIN, *options, advice, **ONE_TASK) as process:
        assert process.wait(200) == 0, process.output()
    assert len(load(tmp_path / "run/checkpoints/last.ckpt")["deepsup"]["random"]) == 2


def test_the_worst_cases_are_refused_under_fsdp(tmp_path):
    succeed(tmp_path, "train", *DISCS, "debug=quick", "run_dir=run")
    options = ("ckpt_path=run/checkpoints/last.ckpt", "trainer=fsdp", "trainer.accelerator=cpu", "trainer.devices=2")
    refused = command(tmp_path, "evaluate", *DISCS[:2], *options, "worst=3")
    assert refused.code == 1
    assert "Use trainer=ddp, or leave those out" in refused.err


@pytest.mark.skipif(sys.platform != "linux", reason="sends POSIX signals")
@pytest.mark.skipif(torch.__version__ < "2.14", reason="the manual asks for the torchrun of 2.14")
@pytest.mark.slow
def test_the_manuals_torchrun_script_saves_and_requeues_when_its_tasks_get_sigusr1(tmp_path):
    """Run by bash, with a rank on the CPU for each node. The ranks are signalled by torchrun alone."""
    (script,) = re.findall(r"```slurm\n(.*?)```", MANUAL, re.DOTALL)
    endless = shlex.join([*DISCS, "trainer.accelerator=cpu", "trainer.max_epochs=100000", "scheduler=none"])
    script = re.sub(r"(nproc-per-node|devices)=4", r"\1=1", script).replace("29500", str(free_port()))
    (tmp_path / "job.sh").write_text(script.replace("experiment=unet3d", endless))
    for name, text in MOCKS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("scripts"), os.environ["PATH"]])
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "CUDA_VISIBLE_DEVICES": ""}
    last = tmp_path / "runs/7/checkpoints/last.ckpt"
    with launched(tmp_path, "-c", "import os; os.execlp('bash', 'bash', 'job.sh')", PATH=path, **job) as process:
        wait_for(lambda: last.exists() or process.poll() is not None)
        assert last.exists(), process.output()
        for task in "01":
            os.kill(int((tmp_path / f"task{task}").read_text()), signal.SIGUSR1)
        process.wait(120)
        assert f"Stopped at step {load(last)['global_step']}." in process.output()
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
