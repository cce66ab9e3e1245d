"""Store what a release writes, and what it computes from that.

Check the release out, install it with its ``dev`` extra, and copy this folder to its ``tests/stored``.
Then, from the root of that checkout:

    python -m tests.stored.record path/to/tests/fixtures/VERSION

A release is recorded once, joins ``RELEASES`` in ``releases.py``, and its files stay. The runs lie in a temporary
folder, so the absolute paths in their checkpoints lead nowhere, as after a move to another machine.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from deepsup import (
    Anneal,
    DeepSupervisionLoss,
    DeepSupervisionModule,
    EarlyExit,
    GradientLogger,
    PerSampleBackward,
    SampleRanking,
    SideOutputImages,
    Term,
    WithSideHeads,
    losses,
)
from deepsup.recipes.classification import ResNet
from deepsup.recipes.detection import GridDetector, GridLoss
from deepsup.recipes.edges import HED
from deepsup.recipes.keypoints import StackedHourglass
from tests.cli.commands import succeed
from tests.stored import networks
from tests.stored.folders import digest_of
from tests.stored.runs import EPOCHS, RUNS, evaluated, rescored
from tests.stored.user_module import MultiTask, loader, trainer, validate

EXAMPLE = [1, 3, 32, 32]
TAPS = ["on_map", "on_tokens"]
SHORT = f"trainer.max_epochs={EPOCHS} trainer.accelerator=cpu trainer.check_val_every_n_epoch=1 data.batch_size=2"


def record_run(name, fixtures, folder):
    write, settings = RUNS[name]
    write(folder / "data")
    succeed(folder, "train", *settings.split(), *SHORT.split(), "data.root=data", "run_dir=run", "test=false")
    stored = shutil.copy(folder / "run/checkpoints/last.ckpt", fixtures / f"{name}.ckpt")
    return {"data": digest_of(folder / "data"), "run": rescored(stored, folder), "heads": evaluated(stored, folder)}


def record_pickles(fixtures, folder):
    torch.manual_seed(0)
    module = multi_task()
    fit = trainer(folder, max_epochs=3)
    fit.fit(module, loader(), loader())
    fit.save_checkpoint(fixtures / "hyperparameters.ckpt")
    # What needs Lightning comes last, so that the rest is unpickled before that is imported.
    objects = {"criteria": criteria(), "models": models(), "untrained": untrained(), "module": module}
    torch.save(objects, fixtures / "objects.pt")
    torch.save(recipe_networks(), fixtures / "recipe-networks.pt")

    resumed = multi_task()
    longer = trainer(folder, max_epochs=4)
    longer.fit(resumed, loader(), loader(), ckpt_path=fixtures / "hyperparameters.ckpt", weights_only=False)
    return {"stored": validate(module, folder), "resumed": validate(resumed, folder)}


def multi_task():
    dice = losses.DiceCE(ignore_index=255, class_weight=[1.0, 2.0, 3.0])
    on_foreground = {"heads": "foreground", "target": "foreground", "mask": networks.not_void}
    terms = [
        Term(dice, heads="seg/*", target="labels", weights=[1, 0.5, Anneal(0.4, 0.1)]),
        Term(nn.CrossEntropyLoss(), heads="kind/*", target=networks.larger_box, weights={"kind/on_*": 0.3}),
        Term(losses.Distill(2.0), heads="kind/*", teacher="kind/main", weights=0.7),
        Term(losses.DiceBCE(batch_dice=True), **on_foreground),
        Term(losses.BalancedBCE(), name="balanced", **on_foreground),
        Term(losses.HeatmapMSE(), name="squared", **on_foreground),
    ]
    return MultiTask(
        DeepSupervisionLoss(terms, main="seg/main", combine=networks.Uncertainty(11)),
        WithSideHeads(networks.PatchNet(dense=True), TAPS, 3, EXAMPLE, eval_heads=True),
        WithSideHeads(networks.PatchNet(dense=False), TAPS, 3, EXAMPLE, eval_heads=True),
    )


def criteria():
    """Each has run a training step. Where eval mode has fewer heads, only that step says what they stand for."""
    maps = [torch.randn(2, 3, side, side, requires_grad=True) for side in (2, 4, 8)]
    stack = torch.randn(2, 3, 3, 4, 4, requires_grad=True)
    grids = {name: torch.randn(1, 12, 2, 2, requires_grad=True) for name in ("main", "aux")}
    scalars = {name: torch.rand((), requires_grad=True) for name in ("class", "box")}
    labels, field = torch.randint(3, (2, 8, 8)), torch.rand(2, 3, 8, 8)
    boxes = [{"boxes": torch.tensor([[0.1, 0.2, 0.5, 0.6]]), "labels": torch.tensor([1])}]
    external = losses.ExternalLoss(networks.squared_error)
    taught = [Term(losses.DiceCE()), Term(nn.MSELoss(), exclude="-1", target=networks.finest_head, name="taught")]
    annealed = DeepSupervisionLoss(losses.DiceCE(), weights="halving", side_weight=Anneal(1.0, 0.0), rescale="output")
    shared = DeepSupervisionLoss(
        losses.DiceCE(), side_share=Anneal(1, 0, until=0.5), rescale="output", align_corners=True
    )
    annealed.progress = shared.progress = 0.25
    return {
        "listed": _stepped(DeepSupervisionLoss(nn.CrossEntropyLoss(), weights=[0.2, 0.5, 0.9]), maps, maps[1:], labels),
        "annealed": _stepped(annealed, maps, maps[-1], labels),
        "taught": _stepped(DeepSupervisionLoss(taught, side_weight=0.5), maps, maps, labels),
        "excluding": _stepped(DeepSupervisionLoss(losses.DiceCE(), exclude="0", weights=0.6), maps, maps[-1], labels),
        "stacked": _stepped(
            DeepSupervisionLoss(losses.DiceCE(), stack_dim=1, main="0", weights=[0.9, 0.5, 0.2]),
            stack,
            stack[:, 0],
            labels,
        ),
        "external": _stepped(
            DeepSupervisionLoss(external, weights=networks.later_is_heavier, rescale=networks.averaged),
            maps,
            maps,
            field,
        ),
        "shared": _stepped(shared, maps, maps[1:], labels),
        "per_sample": _stepped(
            DeepSupervisionLoss(GridLoss(2), per_sample=True, weights={"aux": 0.4}), grids, grids["main"], boxes
        ),
        "precomputed": _stepped(DeepSupervisionLoss(losses.Precomputed(), weights={"box": 2}), scalars, scalars, None),
    }


def _stepped(criterion, outputs, in_eval_mode, targets):
    training = outputs, criterion(outputs, targets).item()
    with torch.no_grad():
        evaluation = in_eval_mode, criterion(in_eval_mode, targets).item()
    return {"criterion": criterion, "targets": targets, "train": training, "eval": evaluation}


def models():
    def side_heads(taps, dense=False, **options):
        return WithSideHeads(networks.PatchNet(dense), taps, 3, EXAMPLE, eval_heads=True, **options)

    images = torch.rand(2, 3, 16, 16) + torch.randn(2, 3, 1, 1)
    pooled = side_heads("embed").eval()
    between = pooled(images)["embed"].softmax(1).amax(1).mean().item()  # one image leaves early, and one stays
    made = {
        "conv": side_heads("on_map", head="conv"),
        "class_token": side_heads("on_tokens", pool="first"),
        "own_head": side_heads("embed", dense=True, head=networks.pointwise, detach=True),
        "early_exit": EarlyExit(pooled, ["embed", "main"], images, thresholds=[between]),
    }
    return _with_outputs(made, images)


def recipe_networks():
    """Without the U-Net, which f076781 could not pickle."""
    made = {
        "resnet": ResNet(3, widths=(2, 2), blocks=1),
        "grid_detector": GridDetector(2, widths=(2, 2, 2)),
        "hed": HED("small", stages=2, top_down=2),
        "hourglass": StackedHourglass(2, stacks=1, widths=(4,)),
    }
    return _with_outputs(made, torch.rand(1, 3, 16, 16))


@torch.no_grad()
def _with_outputs(made, images):
    return {name: {"model": net.eval(), "images": images, "outputs": net(images)} for name, net in made.items()}


def untrained():
    """What a run is made of. Once it has run, a callback would bring the whole Trainer along."""
    criterion = DeepSupervisionLoss(losses.DiceCE(ignore_index=255), target="labels", weights={"on_*": 0.4})
    model = WithSideHeads(networks.PatchNet(dense=True), "on_map", 3, EXAMPLE)
    per_sample = PerSampleBackward(norms=True, mean_over="batch")
    callbacks = [GradientLogger(1), per_sample, SampleRanking(), SideOutputImages()]
    return DeepSupervisionModule(criterion, model, eval_heads=True), callbacks


def main(fixtures):
    fixtures.mkdir(parents=True)
    scores = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            scores[name] = record_run(name, fixtures, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        scores["hyperparameters"] = record_pickles(fixtures, folder)
    (fixtures / "scores.json").write_text(json.dumps(scores, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
