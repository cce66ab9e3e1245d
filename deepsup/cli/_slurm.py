"""The SLURM job that this process is part of, if any."""

import os
import subprocess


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
