"""What a run prints: its heads at the start, its scores at the end."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import rich
from omegaconf import DictConfig
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import nn

from ..supervision._criterion import engine_of
from ..supervision._engine import Step
from ..supervision._traits import loss_name
from ..supervision.deferred._head import UNKNOWN_SHAPE
from ._data_identity import describe


def say(line: str) -> None:
    """Print text as it is, above a running progress bar, and unbroken so that paths can be copied."""
    rich.get_console().print(Text(line), soft_wrap=True)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """One that is too wide for the terminal goes on below, with its first column again. A pipe has no width."""
    console, lines = rich.get_console(), [columns, *rows]
    if not (console.is_terminal or "COLUMNS" in os.environ):
        console = Console(width=10_000)
    widths = [max(cell_len(line[i]) for line in lines) + 3 for i in range(len(columns))]  # with padding and rule
    widths[0] = min(widths[0], console.width // 2)  # long names are folded
    parts = [[0]]
    for i in range(1, len(columns)):
        if len(parts[-1]) > 1 and sum(widths[j] for j in (*parts[-1], i)) >= console.width:
            parts.append([0])
        parts[-1].append(i)
    for part in parts:
        headers = (Column(Text(columns[i]), overflow="fold", max_width=widths[i] - 3) for i in part)
        table = Table(*headers, box=box.SIMPLE_HEAD)
        for line in lines[1:]:
            table.add_row(*(Text(line[i]) for i in part))
        console.print(table)


def show_scores(scores: Mapping[str, float]) -> None:
    """Print the scores by split. Where a tag ends in the name of a head or of a class, a column says which."""
    splits = [split for split in ("val", "test") if any(tag.startswith(f"{split}/") for tag in scores)]
    names = dict.fromkeys(tag.partition("/")[2] for tag in scores if tag.partition("/")[0] in splits)
    heads = {name.partition("/")[2] for name in names if not is_of_a_class(name) and name.partition("/")[0] in names}

    def owner(name: str) -> str | None:
        """A head's tag continues the main head's. A side head's scores by class are left to TensorBoard."""
        ends = [name[at + 1 :] for at, character in enumerate(name) if character == "/" and name[:at] in names]
        if is_of_a_class(name):
            is_of_a_head = any(name.endswith(f"/{head}") and name.count("/") > head.count("/") + 1 for head in heads)
            return None if ends or is_of_a_head else f"class {name.partition('/')[2]}"
        return f"head {ends[0]}" if ends else "all heads" if name == "loss" else "the main head"

    owners = {name: of for name in names if (of := owner(name)) is not None}
    order = sorted(owners, key=lambda name: ["all", "the", "class", "head"].index(owners[name].split()[0]))
    rows = [[name, *(number(scores.get(f"{split}/{name}")) for split in splits), owners[name]] for name in order]
    width = len(splits) + 1 + (len(set(owners.values()) - {"all heads"}) > 1)
    if rows:
        show_table(["score", *splits, "of"][:width], (row[:width] for row in rows))


def is_of_a_class(score: str) -> bool:
    return score.startswith("class_") and "/" in score


def say_what_was_scored(trainer: Any, data: Any, config: DictConfig, splits: Sequence[str]) -> None:
    say(f"These scores are on {describe(data, config)}.")
    if getattr(data, "tests_on_val", False):
        say("This data has no test split of its own: its test split is the validation split.")
    for split in splits:
        limit = getattr(trainer, f"limit_{split}_batches")
        if isinstance(limit, int) or limit < 1:
            say(f"trainer.limit_{split}_batches={limit} may leave out a part of the {split} split.")


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def as_json(node: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a score that is not finite is null."""
    return json.dumps(json.loads(json.dumps(node), parse_constant=lambda _: None), indent=2, ensure_ascii=False) + "\n"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


class RunReport(pl.Callback):
    """Prints the table of heads at the first batch, and keeps the scores of each validation by step."""

    def __init__(self) -> None:
        self.logged: dict[int, dict[str, float]] = {}
        self._listening = ExitStack()
        self._has_shown_heads = False

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, *_: Any) -> None:
        if trainer.is_global_zero and not self._has_shown_heads:
            self._listening.enter_context(engine_of(pl_module.criterion).listening(self._show_heads))

    def on_train_batch_end(self, *_: Any) -> None:
        self._listening.close()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.logged[trainer.global_step] = scores_in(trainer)

    def _show_heads(self, step: Step) -> None:
        if self._has_shown_heads or not step.learns:
            return
        self._has_shown_heads, main, rows = True, step.plan.main, []
        for entry in step.plan.entries:
            node, mode = entry.node, entry.prepared().mode if entry.weight else ""
            is_known = node.is_leaf and node.known_shape != UNKNOWN_SHAPE
            rows.append(
                [
                    entry.name + (" (main)" if main is not None and main.name == entry.node.name != "main" else ""),
                    str(tuple(node.shape)) if is_known else type(node.value).__name__,
                    loss_name(entry.term.loss),
                    mode if isinstance(mode, str) else loss_name(mode),
                    number(float(step.breakdown.weights[entry.name])),
                ]
            )
        show_table(["head", "shape", "loss", "rescale", "weight"], rows)


def scores_in(trainer: pl.Trainer) -> dict[str, float]:
    return {tag: float(value) for tag, value in trainer.callback_metrics.items() if value.numel() == 1}
