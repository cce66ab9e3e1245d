"""Manual optimization: a GAN whose discriminator judges at several scales."""

from collections import defaultdict
from contextlib import nullcontext

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close

from deepsup import (
    Anneal,
    DeepSupervisionLoss,
    DeepSupervisionModule,
    GradientLogger,
    PerSampleBackward,
    SampleGradients,
    SupervisionWarning,
)
from tests.toys import Pyramid, gradient_of, loader, regressor, trainer, weights_of


def critic_loss(head, _):
    return F.softplus(head).mean()


class Gan(pl.LightningModule):
    """Works out beside each step what the logger should find."""

    def __init__(self, toggles=False, critic_steps=1, backward=None, raw=False):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator, self.critic = nn.Conv2d(1, 1, 3, padding=1), Pyramid(out=1)
        self.criterion = DeepSupervisionLoss(critic_loss, weights="halving")
        self.toggles, self.critic_steps, self.send, self.raw = toggles, critic_steps, backward, raw
        self.expected = defaultdict(dict)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.generator, self.critic)]

    def training_step(self, batch, batch_idx):
        real, noise = batch[0], batch[1][:, :1]
        self.update(0, self.generator, lambda: [(-1, self.generator(noise))])
        for _ in range(self.critic_steps):
            self.update(1, self.critic, lambda: [(0.5, self.generator(noise).detach()), (-0.5, real)])

    def update(self, index, part, inputs):
        optimizer = self.optimizers(use_pl_optimizer=not self.raw)[index]
        if self.toggles:
            self.toggle_optimizer(optimizer)
        calls = [(factor, self.critic(x)) for factor, x in inputs()]
        heads = [sum(f * critic_loss(out[i], None) / 2**i for f, out in calls) for i in range(3)]
        vectors = [gradient_of(head * 256, part.parameters()) / 256 for head in heads]
        values = {"grad/norm": sum(vectors).norm()}
        for i, vector in enumerate(vectors):
            values |= {f"grad_head/{i}": vector.norm(), f"grad_cosine/{i}": F.cosine_similarity(vector, vectors[0], 0)}
        for tag, value in values.items():
            self.expected[f"{tag}/optimizer_idx_{index}"][self.global_step] = value.item()
        optimizer.zero_grad(set_to_none=bool(index))
        (self.send or self.manual_backward)(sum(factor * self.criterion(out) for factor, out in calls))
        optimizer.step()
        if self.toggles:
            self.untoggle_optimizer(optimizer)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("options", [{}, {"toggles": True}, {"critic_steps": 3}], ids=str)
def test_each_optimizer_gets_its_own_curves(options, scaled):
    def fit(*callbacks):
        scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
        run, gan = trainer(callbacks=list(callbacks), plugins=[scaler] * scaled), Gan(**options)
        run.fit(gan, loader())
        return gan, run.logger.curves

    gan, curves = fit(GradientLogger(2))
    for tag, curve in gan.expected.items():
        assert curves[tag] == pytest.approx(dict(list(curve.items())[1::2]), abs=5e-2 if scaled else 1e-5), tag
    assert curves["grad/norm"] == curves["grad/norm/optimizer_idx_0"]
    assert curves["grad_module/generator"] == pytest.approx(curves["grad/norm"])
    assert curves["grad_module/critic.stem"].keys() == curves["grad/norm/optimizer_idx_1"].keys()
    assert torch.equal(weights_of(gan), weights_of(fit()[0]))


@pytest.mark.parametrize(
    ("options", "callback", "message"),
    [
        ({"backward": torch.Tensor.backward}, GradientLogger(1), "manual_backward"),
        ({"raw": True}, GradientLogger(), "self.optimizers"),
        ({}, GradientLogger(at="critic.stem"), "Drop at="),
        ({}, PerSampleBackward(), "SampleGradients"),
    ],
)
def test_what_cannot_work_is_refused(options, callback, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        trainer(callbacks=[callback]).fit(Gan(**options), loader())


class ByHand(DeepSupervisionModule):
    """Accumulates two batches, with per-sample clipping if it has a ``max_norm``."""

    max_norm, zeroes = None, True

    def setup(self, stage):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        with SampleGradients(self, self.criterion, max_norm=self.max_norm) as samples:
            samples.backward(self.criterion(self(batch[0]), batch[1]) / 2, self.manual_backward)
        if batch_idx % 2:
            self.optimizers().step()
            if self.zeroes:
                self.zero_grad()


def by_hand(**options):
    module = regressor(module_class=ByHand, **options)
    module.automatic_optimization = False
    return module


@pytest.mark.parametrize("at", [None, "stem"])
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_one_optimizer_by_hand_equals_automatic_optimization(max_norm, at):
    weights = [1, Anneal(1, 1), 0.25]
    module, automatic = by_hand(weights=weights), regressor(weights=weights)
    module.max_norm = max_norm
    run = trainer(callbacks=[GradientLogger(1, at=at)])
    expected = trainer(
        callbacks=[GradientLogger(1, at=at), PerSampleBackward(max_norm=max_norm)], accumulate_grad_batches=2
    )
    run.fit(module, loader())
    expected.fit(automatic, loader())
    assert_close(weights_of(module), weights_of(automatic))
    for tag, curve in expected.logger.curves.items():
        assert "sample" in tag or run.logger.curves[tag] == pytest.approx(curve, abs=1e-5), tag


def test_gradients_left_from_the_last_step_are_said():
    module = by_hand()
    module.zeroes = False
    with pytest.warns(SupervisionWarning, match="zero_grad"):
        trainer(callbacks=[GradientLogger(1)]).fit(module, loader())


@pytest.mark.parametrize(("limits", "expected"), [({}, [0, 0.25, 0.5, 0.75]), ({"max_steps": 4}, [0, 0.5])])
def test_progress_spans_the_run_when_a_batch_takes_two_steps(limits, expected):
    class Twice(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            seen.append(self.criterion.progress)
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.optimizers().step()

    module, seen = regressor(module_class=Twice), []
    module.automatic_optimization = False
    trainer(**limits).fit(module, loader())
    assert seen == expected


@pytest.mark.parametrize("how", ["inputs", "gradient", "vector", "two stages", "assigned"])
def test_the_arguments_of_a_backward_count_and_what_cannot_be_traced_is_said(how):
    class Sharing(Gan):
        def training_step(self, batch, batch_idx):
            fake, own = self.generator(batch[0]), list(self.generator.parameters())
            cut = fake.detach().requires_grad_() if how == "two stages" else fake
            heads = self.critic(cut)
            loss, first = self.criterion(heads), self.optimizers()[0]
            self.norm = gradient_of(3 * critic_loss(self.critic(fake)[0], None), own).norm().item()
            first.zero_grad()
            if how == "inputs":
                self.manual_backward(3 * loss, inputs=own, retain_graph=True)
                self.manual_backward(-3 * loss, inputs=list(self.critic.parameters()))
            elif how == "assigned":
                own[0].grad, own[1].grad = torch.autograd.grad(loss, own)
            else:
                self.manual_backward(*(loss.expand(3), torch.ones(3)) if how == "vector" else (loss, torch.tensor(3.0)))
            if how == "two stages":
                self.manual_backward(fake, cut.grad)
            first.step()

    gan, run, is_traced = Sharing(), trainer(callbacks=[GradientLogger(1)]), how not in ("two stages", "assigned")
    with nullcontext() if is_traced else pytest.warns(SupervisionWarning, match="can't trace"):
        run.fit(gan, loader(4))
    assert run.logger.curves["grad_head/0"] == ({0: pytest.approx(gan.norm)} if is_traced else {})
