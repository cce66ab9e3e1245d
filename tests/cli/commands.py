"""Run the commands as processes of their own."""

import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from deepsup import SupervisionWarning
from tests.ranks import context

ROOT = Path(__file__).parents[2]
DISCS = ("--config-dir", str(ROOT / "examples/own_project/conf"), "experiment=discs")
TRAIN = (ROOT / "tools/train.py", *DISCS)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def ok(self):
        assert self.code == 0, self.out + self.err
        return self.out


class Running:
    """A command forked from the server that has the libraries loaded."""

    def __init__(self, folder, name, *arguments, prepare=None):
        self._logs = tempfile.TemporaryDirectory()
        self.process = context.Process(target=_main, args=(folder, self._logs.name, name, arguments, prepare))
        self.process.start()

    def finish(self, timeout=240):
        self.process.join(timeout)
        self.process.kill()
        with self._logs as logs:
            return Result(self.process.exitcode, *(Path(logs, name).read_text() for name in ("1", "2")))


def command(folder, name, *arguments, **options):
    return Running(folder, name, *arguments, **options).finish()


def succeed(folder, name, *arguments):
    """What the command printed."""
    return command(folder, name, *arguments).ok


def _main(folder, logs, name, arguments, prepare):
    os.chdir(folder)
    os.environ.pop("HYDRA_FULL_ERROR", None)
    os.environ["COLUMNS"] = "200"
    for descriptor in (1, 2):
        os.dup2(os.open(Path(logs, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # as in a process of its own
    warnings.simplefilter("error", SupervisionWarning)
    if prepare:
        prepare()
    sys.argv = [f"deepsup-{name}", *map(str, arguments)]
    importlib.import_module(module_of(name)).main()


def module_of(name):
    folder = {"check": ".train", "predict": ""}.get(name, f".{name}")
    return f"deepsup.cli{folder}._{name}"


@contextlib.contextmanager
def launched(folder, *arguments, **variables):
    """A fresh interpreter, for runs that start further ranks. Whatever is left of them is killed."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", "COLUMNS": "200"} | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        process.output = lambda: (log.seek(0), log.read())[1]
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def setting(**variables):
    """For ``prepare=``."""
    return partial(_set, variables)


def _set(variables):
    os.environ.update(variables)


def scores_of(folder):
    return json.loads((folder / "scores.json").read_text())


def load(path):
    return torch.load(path, weights_only=True)
