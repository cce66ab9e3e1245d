"""``deepsup-check``."""

import sys

from omegaconf import DictConfig

from ..checking._check import check
from ..heads._list_taps import list_taps
from ..heads._side_heads import WithSideHeads
from . import _command
from ._arguments import CommandLine
from ._build import build_run, first_batch
from ._runs import open_run


def main() -> None:
    _command.run(check_run, "train")


def check_run(composed: DictConfig, line: CommandLine) -> None:
    with open_run(composed, line, leads=False) as run:
        data, module = build_run(run)
    for remark in run.remarks:
        print(remark)
    inputs, targets = first_batch(module, data)
    if run.config.get("taps"):
        network = module if module.model is None else module.model
        print(list_taps(network.strip() if isinstance(network, WithSideHeads) else network, inputs), end="\n\n")
    report = check(module, module.criterion, inputs, targets, surrogate=list(run.config.get("surrogate") or ()))
    print(report)
    if report.problems:
        sys.exit(1)
