"""Losses and callbacks under a real Trainer: the CPU's weights, and only the syncs that docs/limits.md lists."""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from deepsup import (
    DeepSupervisionLoss,
    DeepSupervisionModule,
    GradientLogger,
    PerSampleBackward,
    SampleGradients,
    SideOutputImages,
    SupervisionError,
    Term,
    WithSideHeads,
)
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, Distill, ExternalLoss, HeatmapMSE
from tests.devices.pretend import DEVICE, PretendDevice, StepSyncs, strategy
from tests.devices.test_recipes import VALUE_CHECKS
from tests.toys import LanguageModel, Pyramid, gradient_of, regressor, tokens, trainer, weights_of

MIXING, HOOKS = "gradients/per_sample/_mixing.py", "gradients/per_sample/_norms.py"
PROJECTED = "supervision/scoring/_projected.py"


def batches(steps):
    """Of a size that the quarter-size head does not divide."""
    generator, samples = torch.Generator().manual_seed(0), []
    for _ in range(2 * steps):
        noise = torch.rand(5, 10, 10, generator=generator)
        labels = {"real": noise[1:3], "binary": noise[1:3].round(), "labels": noise[3].round().long()}
        samples.append({"image": noise[:1], "mask": noise[4] > 0.3, **labels})
    return DataLoader(samples, batch_size=2)


def fit(module, steps, callbacks=(), **options):
    logger = pl.loggers.TensorBoardLogger(".")
    options = {"log_every_n_steps": 50, "num_sanity_val_steps": 0, "logger": logger, **options}
    trainer(callbacks=[*callbacks], **options).fit(module, batches(steps), batches(1))
    return weights_of(module)


def syncs_of(set_up, steps=3, **options):
    """The files that waited in each step, alike as CUDA and as MPS. ``set_up`` gives a module and its callbacks."""
    module, *callbacks = set_up()
    expected, syncs = fit(module, steps, callbacks, **options), []
    for mps in (False, True):
        module, *callbacks = set_up()
        with PretendDevice(mps) as device:
            found = fit(module, steps, [StepSyncs(), *callbacks], accelerator="auto", strategy=strategy(), **options)
        assert_close(found, expected, rtol=1e-4, atol=1e-5)
        syncs.append([Counter(s.file for s in step.elements() if s.file != VALUE_CHECKS) for step in device.steps])
    assert syncs[0] == syncs[1]
    return syncs[0]


def module(loss=None, target="real", **options):
    return regressor(loss=loss, target=target, **{"rescale": "auto" if loss else "area", **options})


def with_parts(head, target):
    return (head - target).square().mean(), {"n": 3, "on the host": torch.tensor(0.5)}


def scalarizer(name, *arguments):
    return getattr(pytest.importorskip("torchjd.scalarization"), name)(*arguments)


MODULES = {
    "area": lambda: module(module={"metrics": MeanAbsoluteError()}),
    "max": lambda: module(rescale="max"),
    "linear": lambda: module(rescale="linear"),
    "crop": lambda: module(rescale="crop"),
    "cross-entropy": lambda: module(nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]), label_smoothing=0.1), "labels"),
    "enlarged cross-entropy": lambda: module(nn.CrossEntropyLoss(), "labels", rescale="output"),
    "DiceCE": lambda: module(DiceCE(ignore_index=255), "labels", mask="mask"),
    "enlarged DiceCE": lambda: module(DiceCE(), "labels", rescale="output"),
    "masked MSE, aligned": lambda: module(mask="mask", rescale="output", align_corners=True),
    "deferred": lambda: module(model=lambda: WithSideHeads(Pyramid(), "down.0", 2, [1, 1, 10, 10], defer=True)),
    "DiceBCE": lambda: module(DiceBCE(), "binary"),
    "BalancedBCE": lambda: module(BalancedBCE(), "binary", mask="mask"),
    "HeatmapMSE": lambda: module(HeatmapMSE(), mask="mask"),
    "numbers as parts": lambda: module(with_parts),
    "numbers as parts of each sample": lambda: module(with_parts, per_sample=True),
    "weight 0": lambda: module(weights=[1, 0, 0]),
    "uncertainty": lambda: module(combine=scalarizer("UW", 3)),
    "DWA": lambda: module(combine=scalarizer("DWA", 2.0)),
    "side heads": lambda: module(model=lambda: WithSideHeads(Pyramid(), "down.0", 2, [1, 1, 10, 10])),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_criterion_waits_only_to_check_its_targets(name):
    assert syncs_of(lambda: [MODULES[name](), SideOutputImages(samples=1)], steps=2) == [{}, {}]


@pytest.mark.parametrize("make", [DiceCE, DiceBCE, BalancedBCE, HeatmapMSE])
def test_on_cuda_a_loss_stops_checking_its_targets(make):
    criterion = DeepSupervisionLoss(make(), target="y", mask="mask")
    with PretendDevice() as device:
        head, target = torch.randn(2, 2, 4, 4, device=DEVICE, requires_grad=True), torch.ones(2, 2, 4, 4, device=DEVICE)
        for _ in range(33):
            device.syncs.clear()
            criterion(head, {"y": target, "mask": target[:, :1]}).backward()
    assert not device.syncs


@pytest.mark.parametrize("mps", [False, True])
def test_a_deferred_linear_layer_waits_only_to_find_its_labels(monkeypatch, mps):
    def gradient(device):
        model, (ids, labels) = LanguageModel().to(device), (each.to(device) for each in tokens())
        monkeypatch.setattr("deepsup.supervision.deferred._call._PLAIN", (type(ids), nn.Parameter))
        terms = [
            Term(nn.CrossEntropyLoss(label_smoothing=0.1), class_dim=-1),
            Term(Distill(), class_dim=-1, teacher=-1),
        ]
        total = DeepSupervisionLoss(terms)(model(ids), labels)
        return torch.stack([gradient_of(total, model.parameters()) for _ in range(2)]).cpu()

    with PretendDevice(mps) as device:
        found = gradient(DEVICE)
    assert [sync.file for sync in device.syncs.elements() if sync.file] == [PROJECTED] * 3
    assert_close(found, gradient("cpu"))


class Indexing(Pyramid):
    def forward(self, x):
        return [head[:, torch.arange(2, device=x.device)] for head in super().forward(x)]


class Hooking(pl.Callback):
    def on_train_start(self, trainer, pl_module):
        for parameter in pl_module.parameters():
            parameter.register_hook(lambda gradient: 2 * gradient)


class ByHand(DeepSupervisionModule):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        with SampleGradients(self.model, self.criterion, max_norm=0.1) as samples:
            samples.backward(self.criterion(self(batch["image"]), batch), self.manual_backward)
        self.optimizers().step()


def by_hand():
    made = module(module_class=ByHand)
    made.automatic_optimization = False
    return made


def clipping(mean_over="sample"):
    return PerSampleBackward(max_norm=0.1, mean_over=mean_over)


# name: (the module and the callbacks, the syncs of the first step, those of each later one)
CALLBACKS = {
    "per sample": (lambda: [module(), PerSampleBackward()], {}, {}),
    "numbers as parts": (lambda: [module(with_parts), PerSampleBackward(mean_over="sample")], {}, {}),
    "norms": (lambda: [module(), PerSampleBackward(norms=True)], {MIXING: 1}, {}),
    "clipping": (lambda: [MODULES["cross-entropy"](), clipping("batch")], {MIXING: 1}, {}),
    "clipping by hand": (lambda: [by_hand(), GradientLogger()], {MIXING: 1}, {}),
    "a network that indexes": (lambda: [module(model=Indexing), clipping()], {MIXING: 1}, {MIXING: 1}),
    "gradient hooks": (lambda: [module(), Hooking(), clipping()], {MIXING: 1, HOOKS: 1}, {HOOKS: 1}),
    "gradient logger": (lambda: [module(), GradientLogger()], {}, {}),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_waits_as_listed(name):
    set_up, first, later = CALLBACKS[name]
    assert syncs_of(set_up) == [first, later, later]


@pytest.mark.parametrize("at", [None, "stem"])
def test_only_a_logged_step_waits_for_what_it_logs(at):
    def set_up():
        return [module(), GradientLogger(3, at=at), clipping()]

    steps = syncs_of(set_up, steps=8, log_every_n_steps=3, accumulate_grad_batches=2, gradient_clip_val=0.05)
    assert [bool(step) for step in steps] == [True, False, False, False, False, True, False, False]


def test_per_sample_backward_never_waits():
    steps = syncs_of(lambda: [module(nn.CrossEntropyLoss(), "labels"), PerSampleBackward()], steps=3)
    assert steps == [{}, {}, {}]


def test_an_idle_head_under_combine_is_tried_once():
    steps = syncs_of(lambda: [module(combine=scalarizer("UW", 3), weights=[1, 1, 0])])
    assert [set(step) for step in steps] == [{"supervision/_combine.py"}, set(), set()]


def test_an_external_loss_waits_at_every_step():
    def mse(head, target):
        return ((head - target) ** 2).mean(), 2 * (head - target) / head.size

    assert [set(step) for step in syncs_of(lambda: [module(ExternalLoss(mse))])] == [{"losses/_external.py"}] * 3


def test_a_plateau_scheduler_at_each_step_waits_once_for_the_loss():
    schedule = {"scheduler": partial(ReduceLROnPlateau, patience=0), "scheduler_interval": "step"}
    steps = syncs_of(lambda: [module(module=schedule)], steps=6, limit_val_batches=0)
    assert steps[:-1] == [{"": 1}] * 5


def test_torchs_moving_average_waits_at_each_step():
    steps = syncs_of(lambda: [module(), pl.callbacks.EMAWeightAveraging()])
    assert steps[:-1] == [{"": 2}] * 2


@pytest.mark.parametrize("sample_by_sample", [False, True])
@pytest.mark.parametrize("objects", [(0, 2), (2, 0)])
def test_a_zero_on_the_host_stands_for_an_empty_image(objects, sample_by_sample):
    def loss(head, target):
        return ((head.sum() - target).square().sum() if len(target) else torch.tensor(0.0)), {"n": len(target)}

    def step(device):
        torch.manual_seed(0)
        model, criterion = nn.Linear(3, 1).to(device), DeepSupervisionLoss(loss, per_sample=True)
        inputs, targets = torch.randn(2, 3, device=device), [torch.ones(count, device=device) for count in objects]
        with SampleGradients(model, criterion) if sample_by_sample else nullcontext():
            breakdown = criterion.breakdown(model(inputs), targets)
            breakdown.total.backward()
        return torch.stack([breakdown.total.detach(), *breakdown.parts.values(), model.bias.grad[0]])

    with PretendDevice():
        assert_close(step(DEVICE).cpu(), step("cpu"))


def test_deterministic_mode_names_the_true_cause():
    with PretendDevice():
        head, labels = torch.randn(2, 3, 4, 4, device=DEVICE), torch.zeros(2, 4, 4, device=DEVICE).long()
        criterion = DeepSupervisionLoss(nn.CrossEntropyLoss())
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(SupervisionError, match="no deterministic") as refusal:
                criterion(head.requires_grad_(), labels)
            assert DeepSupervisionLoss(DiceCE())(head, labels).isfinite()
            torch.use_deterministic_algorithms(True, warn_only=True)
            assert criterion(head, labels).isfinite()
        finally:
            torch.use_deterministic_algorithms(False)
    assert "shape" not in str(refusal.value)
