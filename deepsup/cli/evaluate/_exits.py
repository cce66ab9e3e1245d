"""What early exits would save a classifier, as a table and a plot."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ...heads.exits._thresholds import Predictions, choose
from ...supervision._engine import Step
from ...supervision._ranks import from_every_rank

MAX_DROPS = (0, 0.0025, 0.005, 0.01, 0.02, 0.05)


@dataclass
class Exits:
    """A classifier's heads, cheapest first; one sample's FLOPs up to and with each; and those of the last alone."""

    heads: list[str]
    flops: list[float]
    plain_flops: float
    predictions: dict[str, list[Predictions]] = field(default_factory=lambda: {"val": [], "test": []})

    def are_apart(self) -> bool:
        """Whether both splits have predictions, and not the same ones."""
        val, test = (
            torch.cat([torch.empty(0), *(part.confidence[-1] for part in parts)]) for parts in self.predictions.values()
        )
        return bool(len(val) and len(test)) and not torch.equal(val, test)

    def gather(self) -> None:
        """Every rank calls this."""
        ranks = from_every_rank(self.predictions)
        self.predictions = {split: [part for rank in ranks for part in rank[split]] for split in self.predictions}

    def table(self) -> dict[str, dict[str, float]]:
        """Thresholds from the validation split, and what they give on the test split."""
        val, test = (Predictions.joined(self.predictions[split]) for split in ("val", "test"))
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


def predictions_in(step: Step, heads: list[str]) -> list[Predictions]:
    """The heads' predictions for the samples that count; none unless all are scored on the main head's labels."""
    main = step.plan.main_entries()[0].prepared()
    labels, void = main.target, main.traits.ignore_index
    scored = {entry.node.label: entry.node for entry in step.plan.entries if entry.prepared().target is labels}
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point() or set(heads) - set(scored):
        return []
    labels = labels.long() if void is None else labels.long().masked_fill(labels.long() == void, -1)
    if isinstance(main.mask, Tensor):
        labels = labels.masked_fill(main.mask.reshape(len(labels), -1).eq(0).all(1), -1)
    return [Predictions.of([scored[head].computed().value for head in heads], labels)]


def draw_exits(table: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    points = {name: (row["flops"] / 1e6, 100 * row["accuracy"]) for name, row in table.items()}
    plain, *exits = points.values()
    axes.plot(*zip(*exits, strict=True), "o-", label="exits, by max_drop")
    axes.plot(*plain, "s", label="no exits")
    for index, (name, point) in enumerate(list(points.items())[1:]):
        side, height = (-4, 4) if index % 2 else (5, -10)  # neighbours can be close
        align = "right" if side < 0 else "left"
        axes.annotate(name, point, xytext=(side, height), textcoords="offset points", fontsize=8, ha=align)
    axes.set(xlabel="mean MFLOPs of a sample", ylabel="test accuracy, %")
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
