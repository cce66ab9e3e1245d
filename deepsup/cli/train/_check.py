"""``deepsup-check``."""

import sys

from omegaconf import DictConfig

from ...checking._check import check
from ...heads.side_heads._list_taps import list_taps
from ...heads.side_heads._side_heads import WithSideHeads
from ...recipes._data._base import CaseData, preview
from .. import _command
from .._arguments import CommandLine
from .._build import build_data, first_batch
from .._config import instantiate
from .._report import say, show_table
from ._runs import open_run
from ._start import build_run


def main() -> None:
    _command.run(check_run, "train")


def check_run(composed: DictConfig, line: CommandLine) -> None:
    with open_run(composed, line, leads=False) as run:
        if is_wrapped := run.config.get("list_taps") and _wraps_a_network(run.config.get("model")):
            build_data(run.config)  # before the wrapper, whose taps may be the very thing that is sought
            parts = instantiate(run.config.model, _target_="builtins.dict", _convert_="all")
            print(list_taps(parts["model"], parts["example_input"]), end="\n\n")
        data, module = build_run(run)
    for remark in run.remarks:
        print(remark)
    inputs, targets = first_batch(module, data)
    if isinstance(data, CaseData):
        for header, *rows in preview(data, path := run.folder / "samples.png"):
            show_table(header, rows)
        say(f"Training samples as the network gets them, with their labels: {path}\n")
    if run.config.get("list_taps") and not is_wrapped:
        network = module if module.model is None else module.model
        print(list_taps(network.strip() if isinstance(network, WithSideHeads) else network, inputs), end="\n\n")
    report = check(module, module.criterion, inputs, targets, surrogate=list(run.config.get("surrogate") or ()))
    print(report)
    if report.problems:
        sys.exit(1)


def _wraps_a_network(node: DictConfig | None) -> bool:
    return (
        node is not None and node.get("_target_") == "deepsup.WithSideHeads" and {"model", "example_input"} <= {*node}
    )
