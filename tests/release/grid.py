"""A wide grid of outputs and arguments, run through the public API alone, so that any version can run it.

To record a release, run this file with that release first on the path:

    PYTHONPATH=path/to/release python tests/release/grid.py tests/release/59df92a.json
"""

import json
import math
import sys
import warnings
from collections import defaultdict, namedtuple
from functools import partial
from itertools import product
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

import deepsup
from deepsup import Anneal, DeepSupervisionLoss, DeepSupervisionModule, SupervisionError, Term, gather
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, HeatmapMSE

Inception = namedtuple("Inception", ["logits", "aux_2", "aux_1"])


def wave(*shape, phase=0):
    """Values that depend on no random generator."""
    return torch.sin(torch.arange(math.prod(shape)) * 0.73 + phase).reshape(shape)


def maps(*sides, channels=2):
    return [wave(2, channels, side, side, phase=i + 1).requires_grad_() for i, side in enumerate(sides)]


def rounded(value):
    return float(f"{float(value):.5g}")


def outcome(criterion, outputs, targets, heads=()):
    """Names and weights, the total, and a projection of each head's gradient."""
    try:
        with torch.set_grad_enabled(bool(heads)):
            result = criterion.breakdown(outputs, targets)
    except SupervisionError:
        return "refused"
    found = torch.autograd.grad(result.total, heads, allow_unused=True, materialize_grads=True) if heads else ()
    weights = [item for name, weight in result.weights.items() for item in (name, rounded(weight))]
    return [*weights, rounded(result.total.detach()), *(rounded((g * wave(*g.shape)).sum()) for g in found)]


def predicted(criterion, outputs):
    """The mean of what the module takes for the answer."""
    module = DeepSupervisionModule(criterion)
    module.infer = lambda _: outputs
    try:
        with torch.no_grad():
            return rounded(sum(head.mean() for head in gather(module.predict_step([wave(2, 1, 8, 8)])).values()))
    except SupervisionError:
        return "refused"


def named(*keys):
    return lambda heads: dict(zip(keys, heads, strict=True))


def flat_evals(heads, pack=list):
    return {
        "first": heads[0],
        "last": heads[-1],
        "[last]": heads[-1:],
        "front": pack(heads[:2]),
        "back": pack(heads[-2:]),
    }


def dict_evals(outputs):
    items = list(outputs.items())
    return {"first": items[0][1], "last": items[-1][1], "back": dict(items[1:]), "reversed": dict(items[::-1])}


def nested_evals(outputs):
    return {"last": outputs[-1][0], "front": outputs[:1], "back": outputs[1:], "finest": [s[:1] for s in outputs]}


# name: (sides of the heads, how they are packed, what eval mode may return, two values of main, weights by pattern)
NETWORKS = {
    "fine first": ((8, 4, 2, 1), list, flat_evals, ("0", "-1"), {"0": 2, "-1": 3}),
    "fine last": ((1, 2, 4, 8), list, flat_evals, ("1", "-1"), {"0": 2, "3": 3}),
    "tied": ((8, 8, 8), list, flat_evals, ("0", "-1"), {"-2": 2, "-1": 3}),
    "named": ((4, 8, 2), named("low", "out", "aux"), dict_evals, ("low", "aux"), {"aux": 0.4, "out": 2}),
    "with main": ((4, 8, 2), named("main", "a", "b"), dict_evals, ("main", "b"), {"main": 2, "b": 3}),
    "nested": ((8, 4, 8, 4), lambda h: [h[:2], h[2:]], nested_evals, ("0/0", "-1/0"), {"-1/*": 2, "*/1": 3}),
    "record": ((8, 8, 8), lambda h: Inception(*h), lambda o: {"first": o[0]}, ("logits", "aux_1"), {"aux_*": 0.3}),
    "wrapped": (
        (8, 4, 4),
        lambda h: {"main": {"out": h[0], "aux": h[1]}, "tap": h[2]},
        lambda o: {"own": o["main"], "first": o["main"]["out"]},
        ("main/out", "tap"),
        {"main/aux": 2, "tap": 3},
    ),
    "stack": (
        (8, 8, 8),
        partial(torch.stack, dim=1),
        lambda o: {"first": o[:, 0], "back": o[:, 1:]},
        ("0", "-1"),
        {"0": 2, "-1": 3},
    ),
}


def arguments(count, by_pattern):
    listed = [0.5 + i for i in range(count)]
    return {
        **{preset: {"weights": preset} for preset in ("equal", "halving", "monai", "nnunet")},
        "list": {"weights": listed},
        "dict": {"weights": by_pattern},
        "callable": {"weights": lambda heads: [0.8**i for i in range(len(heads))]},
        "moving": {"weights": [Anneal(weight, 0) for weight in listed]},
        "side": {"side_weight": 0.25},
        "exclude": {"exclude": next(iter(by_pattern))},
        "given": {"weights": listed, "rescale": "given"},
    }


def structures():
    for network, (sides, pack, evals, mains, by_pattern) in NETWORKS.items():
        for (label, options), main in product(arguments(len(sides), by_pattern).items(), (None, *mains)):
            heads = maps(*sides)
            outputs = pack(heads)
            targets = pack([wave(*head.shape, phase=9 + i) for i, head in enumerate(heads)])
            targets = targets if label == "given" else wave(2, 2, 8, 8, phase=9)
            stacking = {"stack_dim": 1} if network == "stack" else {}
            criterion = DeepSupervisionLoss(nn.MSELoss(), main=main, **{"rescale": "area"} | options | stacking)
            criterion.progress = 0.5
            for state in ("untrained", "trained"):
                if state == "trained":
                    yield f"{network}|{label}|{main}|training", outcome(criterion, outputs, targets, heads)
                for form, returned in {"all": outputs, **evals(outputs)}.items():
                    yield f"{network}|{label}|{main}|{state}|{form}", outcome(criterion, returned, targets)
                    if label == "equal":
                        yield f"{network}|predict|{main}|{state}|{form}", predicted(criterion, returned)


def targets_and_masks():
    labels = (wave(2, 12, 12) * 1.49 + 1.5).long()
    soft, holes = wave(2, 3, 12, 12).abs(), wave(2, 12, 12, phase=2) > 0.6
    losses = {
        "ce": (nn.CrossEntropyLoss(), labels),
        "ce ignoring": (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), ignore_index=9), labels.masked_fill(holes, 9)),
        "bce": (F.binary_cross_entropy_with_logits, soft),
        "dice": (DiceCE(ignore_index=9, class_weight=[1, 2, 3]), labels.masked_fill(holes, 9)[:, None]),
        "batch dice": (DiceCE(batch_dice=True, include_background=False), labels),
        "dice bce": (DiceBCE(), soft),
        "balanced": (BalancedBCE(ignore_index=2), (soft > 0.8).float().masked_fill(holes[:, None], 2)),
        "heatmap": (HeatmapMSE(), soft),
    }
    masks = {"none": None, "boolean": ~holes, "weights": (~holes)[:, None] * soft[:, :1], "channels": soft[..., :1, :1]}
    modes = ("auto", "nearest", "area", "max", "linear", "output")
    for (name, (loss, target)), mode, (masking, mask) in product(losses.items(), modes, masks.items()):
        if mask is not None and name in ("ce", "ce ignoring", "bce"):
            continue
        for per_sample in (False, True):
            options = {"target": 0, "mask": None if mask is None else 1, "per_sample": per_sample}
            criterion, heads = DeepSupervisionLoss(loss, rescale=mode, **options), maps(12, 6, 5, 3, channels=3)
            yield f"{name}|{mode}|{masking}|{per_sample}", outcome(criterion, heads, (target, mask), heads)


def several_terms():
    terms = {
        "seg": Term(nn.MSELoss(), heads="seg/*", target="seg", weights=[2, 3]),
        "depth": Term(nn.L1Loss(), heads="depth/*", target="depth", rescale="area"),
        "log depth": Term(nn.L1Loss(), heads="depth/*", target=lambda _, t: t["depth"].abs().log1p(), rescale="area"),
        "distil": Term(nn.L1Loss(), heads="seg/1", target=lambda out, _: out["seg"][0], name="distil"),
        "whole": Term(lambda pair, _: pair[0].mean() * pair[1].mean(), heads="depth", name="whole"),
    }
    targets = {"seg": wave(2, 2, 8, 8, phase=9), "depth": wave(2, 2, 8, 8, phase=10)}
    for other, main, side_weight in product(list(terms)[1:], (None, "seg/0"), (1, 0.5, 0)):
        criterion = DeepSupervisionLoss([terms["seg"], terms[other]], main=main, side_weight=side_weight)
        heads = maps(8, 4, 4, 2)
        outputs, case = {"seg": heads[:2], "depth": heads[2:]}, f"{other}|{main}|{side_weight}"
        yield f"{case}|training", outcome(criterion, outputs, targets, heads)
        for form, returned in {"all": outputs, "first": heads[0], "seg": {"seg": heads[:2]}}.items():
            yield f"{case}|trained|{form}", outcome(criterion, returned, targets)


class Network(nn.Module):
    def __init__(self, in_eval):
        super().__init__()
        self.in_eval, self.stem = in_eval, nn.Conv2d(1, 3, 3, padding=1)
        self.heads = nn.ModuleList(nn.Conv2d(3, 2, 1, 2**i) for i in range(3))
        for i, parameter in enumerate(self.parameters()):
            parameter.data = wave(*parameter.shape, phase=i) / 3

    def forward(self, x):
        heads = [head(self.stem(x).tanh()) for head in self.heads]
        return heads if self.training else self.in_eval(heads)


class Tags(pl.loggers.Logger):
    name, version = "tags", 0

    def __init__(self):
        super().__init__()
        self.curves = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            self.curves[tag] += [step, rounded(value)]

    def log_hyperparams(self, *_):
        pass


def runs():
    """Each tag's steps and values over a short run."""
    callbacks = {
        "plain": list,
        "logger": lambda: [deepsup.GradientLogger(2)],
        "logger at": lambda: [deepsup.GradientLogger(1, at="stem")],
        "clipping": lambda: [deepsup.GradientLogger(1), deepsup.PerSampleBackward(max_norm=1.5)],
    }
    evals = {"all": list, "first": lambda heads: heads[0]}
    data = DataLoader(list(zip(wave(7, 1, 8, 8), wave(7, 2, 8, 8, phase=3), strict=True)), 2)
    for (name, make), (form, in_eval), main in product(callbacks.items(), evals.items(), (None, "0")):
        criterion = DeepSupervisionLoss(
            lambda head, target: (F.mse_loss(head, target), {"mean": head.mean()}),
            weights=[1, Anneal(0.5, 0), 0.25],
            rescale="area",
            main=main,
        )
        options = {"metrics": {"mae": MeanAbsoluteError()}, "metric_heads": "*"}
        module = DeepSupervisionModule(
            criterion, Network(in_eval), optimizer=partial(torch.optim.SGD, lr=0.1), **options
        )
        quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            accumulate_grad_batches=2,
            log_every_n_steps=1,
            logger=Tags(),
            callbacks=make(),
            **quiet,
        )
        trainer.fit(module, data, [data, data] if name == "plain" else data)
        trainer.test(module, data, verbose=False)
        yield (
            f"{name}|{form}|{main}",
            [item for tag, curve in sorted(trainer.logger.curves.items()) for item in (tag, *curve)],
        )


SUBJECTS = {subject.__name__: subject for subject in (structures, targets_and_masks, several_terms, runs)}


def record(subject):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {f"{subject}|{case}": result for case, result in SUBJECTS[subject]()}


def write(path, results):
    """A case on each line."""
    lines = (f"{json.dumps(case)}:{json.dumps(result, separators=(',', ':'))}" for case, result in results.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    print("Recording", Path(deepsup.__file__).parent)
    write(sys.argv[1], {case: result for subject in SUBJECTS for case, result in record(subject).items()})
