"""``deepsup-check``."""

import sys

from omegaconf import DictConfig

from ..checking._check import check
from . import _command
from ._build import build, first_batch
from ._runs import open_run


def main() -> None:
    _command.run(check_run, "train")


def check_run(composed: DictConfig) -> None:
    run = open_run(composed, leads=False)
    data, module = build(run.config)
    run.load_into(module)
    inputs, targets = first_batch(module, data)
    report = check(module, module.criterion, inputs, targets, surrogate=list(run.config.get("surrogate") or ()))
    print(report)
    if report.problems:
        sys.exit(1)
