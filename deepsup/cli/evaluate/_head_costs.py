"""What ``deepsup-evaluate`` says of each head beside its scores: its cost, and what exits save a classifier."""

import copy
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from ..._random_state import random_state_kept
from ...heads._flops import counting
from ...heads.exits._costs import Cost, CostTracker
from ...heads.exits._thresholds import Answers, choose
from ...supervision._criterion import engine_of
from ...supervision._engine import Step
from ...supervision._errors import first_line
from ...supervision._nested import tensors_in
from ...supervision._ranks import from_every_rank
from ...supervision._tree import Node
from ...supervision.planning._plan import Plan
from ...training._command_options import CommandOptions
from ...training._module import ModuleMixin, set_command_options

MAX_DROPS = (0, 0.0025, 0.005, 0.01, 0.02, 0.05)


class _Seen(Exception):
    """Ends a prediction once its heads are known: under sliding windows, after the first pass."""


@dataclass
class Exits:
    """A classifier's heads, cheapest first; one sample's FLOPs up to and with each; and those of the last alone."""

    heads: list[str]
    flops: list[float]
    plain_flops: float
    answers: dict[str, list[Answers]] = field(default_factory=lambda: {"val": [], "test": []})

    def are_apart(self) -> bool:
        """Whether both splits have answers, and not the same ones."""
        val, test = (
            torch.cat([torch.empty(0), *(part.confidence[-1] for part in parts)]) for parts in self.answers.values()
        )
        return bool(len(val) and len(test)) and not torch.equal(val, test)

    def gather(self) -> None:
        """Every rank calls this."""
        ranks = from_every_rank(self.answers)
        self.answers = {split: [part for rank in ranks for part in rank[split]] for split in self.answers}

    def table(self) -> dict[str, dict[str, float]]:
        """Thresholds from the validation split, and what they give on the test split."""
        val, test = (Answers.joined(self.answers[split]) for split in ("val", "test"))
        plain = {"accuracy": test.right[-1].double().mean().item(), "flops": self.plain_flops, "flops_share": 1.0}
        table = {"no exits": plain}
        for max_drop in MAX_DROPS:
            thresholds = choose(val, self.flops, max_drop)
            exits = test.exits(thresholds)
            flops = torch.tensor(self.flops, dtype=torch.float64)[exits].mean().item()
            row = {"accuracy": test.right_at(exits).double().mean().item(), "flops": flops}
            row["flops_share"] = flops / self.plain_flops
            for index, head in enumerate(self.heads[:-1]):
                row[f"leave/{head}"] = (exits == index).double().mean().item()
            row |= {f"threshold/{head}": value for head, value in zip(self.heads, thresholds.tolist(), strict=False)}
            table[str(max_drop)] = row
        return table


class HeadCosts(pl.Callback):
    """Follows one further pass over the first batch and, for a classifier, keeps every head's answers.

    Attributes:
        costs: By head, with the FLOPs of one sample.
        failure: Why there are none.
    """

    def __init__(self, options: CommandOptions) -> None:
        self.costs: dict[str, Cost] = {}
        self.failure: str | None = None
        self.exits: Exits | None = None
        self._command_options, self._listening = options, ExitStack()

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not (self.costs or self.failure):
            self._follow(pl_module, batch)
        if (exits := self.exits) is not None and dataloader_idx == 0:
            kept = exits.answers["test" if trainer.testing else "val"]
            listening = engine_of(pl_module.criterion).listening(lambda step: kept.extend(_answers(step, exits.heads)))
            self._listening.enter_context(listening)

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._listening.close()

    on_validation_batch_start, on_validation_batch_end = on_test_batch_start, on_test_batch_end

    def _follow(self, module: Any, batch: Any) -> None:
        def note(plan: Plan) -> Node:
            self._note(plan, tracker)
            raise _Seen

        set_command_options(module, self._command_options._replace(pick=note, picks_any=True))
        try:
            own = copy.deepcopy(batch)  # it is scored next, and split_batch or forward may change it
            with random_state_kept(), suppress(_Seen), counting() as counter, CostTracker(module, counter) as tracker:
                ModuleMixin.predict_step(module, own)
        except Exception as error:  # the scores are worth having without the costs
            self.failure = first_line(error)
        finally:
            set_command_options(module, self._command_options)

    def _note(self, plan: Plan, tracker: CostTracker) -> None:
        def cost_of(*nodes: Node) -> Cost:
            parameters, flops = tracker.cost_of((node.value, node.stack and node.stack[1]) for node in nodes)
            return Cost(parameters, round(flops / samples))

        samples = len(tensors_in(plan.selection.heads()[0].value)[0])
        self.costs = {node.label: cost_of(node) for node in plan.selection.nodes}
        main = plan.main
        if main is None or not isinstance(main.value, Tensor) or main.value.ndim != 2 or main.value.shape[1] < 2:
            return
        alike = [n for n in plan.selection.scored().values() if getattr(n.value, "shape", None) == main.value.shape]
        plain = cost_of(main).flops
        heads = [*sorted((n for n in alike if cost_of(n).flops < plain), key=lambda n: cost_of(n).flops), main]
        if len(heads) > 1:
            flops: list[float] = [cost_of(*heads[: index + 1]).flops for index in range(len(heads))]
            self.exits = Exits([node.label for node in heads], flops, plain)


def _answers(step: Step, heads: list[str]) -> list[Answers]:
    """Of the samples that count; none unless every head is scored against the main head's class numbers."""
    main = step.plan.main_entries()[0].prepared()
    labels, void = main.target, main.traits.ignore_index
    scored = {entry.node.label: entry.node for entry in step.plan.entries if entry.prepared().target is labels}
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point() or set(heads) - set(scored):
        return []
    labels = labels.long() if void is None else labels.long().masked_fill(labels.long() == void, -1)
    if isinstance(main.mask, Tensor):
        labels = labels.masked_fill(main.mask.reshape(len(labels), -1).eq(0).all(1), -1)
    return [Answers.of([scored[head].computed().value for head in heads], labels)]


def draw_exits(table: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    points = {name: (row["flops"] / 1e6, 100 * row["accuracy"]) for name, row in table.items()}
    plain, *exits = points.values()
    axes.plot(*zip(*exits, strict=True), "o-", label="exits, by max_drop")
    axes.plot(*plain, "s", label="no exits")
    for name, point in list(points.items())[1:]:
        axes.annotate(name, point, xytext=(5, -10), textcoords="offset points", fontsize=8)
    axes.set(xlabel="mean MFLOPs of a sample", ylabel="test accuracy, %")
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
