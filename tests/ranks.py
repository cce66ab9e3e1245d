"""Run a function on real gloo processes."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.preloaded"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(world, function, *args, timeout=120):
    """Each rank's result of ``function(*args)``, a module-level function, inside a process group.

    The environment is torchrun's, so ``Trainer(devices=world, strategy="ddp")`` joins the group.
    """
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        children = [
            context.Process(target=_rank, args=(rank, world, port, folder, function, args)) for rank in range(world)
        ]
        for child in children:
            child.start()
        deadline = time.monotonic() + timeout
        for child in children:
            child.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, child in enumerate(children) if child.is_alive()]
        for child in children:
            child.kill()
        failures = "\n".join(path.read_text() for path in sorted(Path(folder).glob("*.error")))
        assert not failures, failures
        assert not hung, f"ranks {hung} still ran after {timeout} s"
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(world)]


def _rank(rank, world, port, folder, function, args):
    os.chdir(folder)
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(world),
        LOCAL_WORLD_SIZE=str(world),
        TORCHELASTIC_RUN_ID="test",
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=world)
        torch.save(function(*args), Path(folder, f"{rank}.pt"))
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"rank {rank}:\n{traceback.format_exc()}")
