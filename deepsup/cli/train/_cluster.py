"""This process's place in a job of several, and its SLURM job, before a Trainer can tell."""

import os
import subprocess

from lightning_fabric.plugins.environments.mpi import MPIEnvironment
from pytorch_lightning.utilities import rank_zero_only


def leads() -> bool:
    """Whether this is rank 0 of node 0."""
    if MPIEnvironment.detect():
        return MPIEnvironment().global_rank() == 0
    is_further_node = (
        "MASTER_ADDR" in os.environ and os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK", "0")) != "0"
    )
    return getattr(rank_zero_only, "rank", 0) == 0 and not is_further_node


def job_id() -> str | None:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return job_id() is not None and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def requeue() -> str:
    """Ask for the job to be run again, and say how that went."""
    command = ["scontrol", "requeue", str(job_id())]
    try:
        subprocess.run(command, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        return f"The job could not be requeued ({error}). Submit it again, with ckpt_path=last."
    return f"Job {job_id()} is requeued."
