"""Measure deepsup beside its peers, and print Markdown tables. One module a subject."""

import argparse
import importlib
import logging
import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from .measure import Bench, table

SUBJECTS = (
    "steps",
    "losses",
    "counts",
    "kernels",
    "windows",
    "growth",
    "overhead",
    "gradients",
    "ranking",
    "cases",
    "deferred",
)
ON_REQUEST = ("compiled",)  # needs a C++ compiler, and minutes of it
PEERS = ("monai", "nnunetv2", "opacus")
NETWORKS = ("transformers", "timm", "dynamic_network_architectures")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "subjects",
        nargs="*",
        metavar="SUBJECT",
        help=f"any of {', '.join(SUBJECTS)} (default: all of these), or {', '.join(ON_REQUEST)}",
    )
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default: 1)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it all runs")
    parser.add_argument("--tests", action="store_true", help="first run the tests that need a GPU")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.subjects if name not in SUBJECTS + ON_REQUEST]:
        parser.error(f"unknown subject {unknown[0]!r}; choose from {', '.join(SUBJECTS + ON_REQUEST)}")
    if options.device not in ("cpu", *(["cuda"] if torch.cuda.is_available() else [])):
        parser.error(f"--device {options.device} is not available; use cpu, or cuda on a machine with a GPU")
    if options.threads < 1:
        parser.error("--threads must be 1 or more")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    torch.set_num_threads(options.threads)
    bench = Bench(torch.device(options.device), options.quick)
    print(_setting(bench), flush=True)
    if options.tests:
        _test()
    for name in options.subjects or SUBJECTS:
        start = time.perf_counter()
        try:
            _run(name, bench)
        except ModuleNotFoundError as error:
            if error.name not in PEERS + NETWORKS:
                raise
            sys.exit(f'The subject {name} needs {error.name}: pip install -e ".[benchmark]"')
        print(f"({name}: {time.perf_counter() - start:.0f} s)", file=sys.stderr)


def _test() -> None:
    """Only the verdict goes with the tables. After a failure, they would mean nothing."""
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--disable-warnings"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(f"\n{table('Tests that need a GPU', ['result'], [done.stdout.splitlines()[-1:]])}", flush=True)


def _run(name: str, bench: Bench) -> None:
    subject = importlib.import_module(f".{name}", __name__)
    for package in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    torch.manual_seed(0)
    for text in subject.tables(bench):
        print(f"\n{text}", flush=True)


def _setting(bench: Bench) -> str:
    threads = torch.get_num_threads()
    hardware = f"{_processor()}, {threads} thread{'s' * (threads > 1)}"
    if bench.device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name()}; {hardware}"
    packages = [f"Python {platform.python_version()}"]
    for name in ("torch", *["triton"] * (bench.device.type == "cuda"), "pytorch-lightning", *PEERS):
        try:
            packages.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    return f"{hardware}; {', '.join(packages)}." + " Quick run: the figures mean nothing." * bench.quick


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
