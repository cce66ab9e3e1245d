"""What people do to the module in their own hooks and steps."""

import pickle
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from deepsup import (
    Anneal,
    DeepSupervisionLoss,
    DeepSupervisionModule,
    GradientLogger,
    PerSampleBackward,
    SupervisionError,
)
from tests.toys import Pyramid, gradient_of, loader, pixels, regressor, trainer, weights_of


def fit(module):
    run = trainer(callbacks=[GradientLogger(1), PerSampleBackward(max_norm=0.1)])
    run.fit(module, loader(), loader())
    return weights_of(module), dict(run.logger.curves)


def assert_same_run(found, expected):
    assert_close(found[0], expected[0])
    assert found[1] == {tag: pytest.approx(curve) for tag, curve in expected[1].items()}


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_epoch_start", "on_train_batch_start"])
def test_the_callbacks_follow_a_criterion_that_is_replaced(hook):
    weights = [1, Anneal(1, 0), 2]

    def replace(self, *_, **__):
        self.criterion = DeepSupervisionLoss(nn.L1Loss(), rescale="area", weights=weights)

    replacing = type("Replacing", (DeepSupervisionModule,), {hook: replace})
    assert_same_run(fit(regressor(module_class=replacing)), fit(regressor(loss=nn.L1Loss(), weights=weights)))


def test_further_calls_without_a_gradient_change_nothing():
    class Curious(DeepSupervisionModule):
        @torch.no_grad()
        def peek(self, batch):
            self.criterion(self(batch[0])[0], batch[1] + 9)

        def on_train_batch_start(self, batch, batch_idx):
            self.peek(batch)

        def training_step(self, batch, batch_idx):
            total = super().training_step(batch, batch_idx)
            self.peek(batch)
            return total

    assert_same_run(fit(regressor(module_class=Curious)), fit(regressor()))


def test_a_loss_that_learns_on_a_frozen_network_has_curves():
    class Scaled(nn.Linear):
        def forward(self, head, target):
            return (head * self.weight - target).square().mean()

    run = trainer()
    run.fit(regressor(lambda: Pyramid().requires_grad_(False), loss=Scaled(1, 1, False)), loader())
    assert len(run.logger.curves["train/loss"]) == 4


def test_an_argument_set_afterwards_is_refused():
    for owner, name in [
        (GradientLogger(), "every_n_steps"),
        (PerSampleBackward(), "max_norm"),
        (regressor(), "metrics_at"),
    ]:
        with pytest.raises(AttributeError, match=f"reads {name}= once"):
            setattr(owner, name, 1)


def test_a_flat_batch_of_several_inputs_is_told_how_to_nest():
    class Flow(nn.Conv2d):
        def forward(self, first, second):
            return super().forward(first - second)

    x, y = pixels(2)
    with pytest.raises(SupervisionError, match=r"'first', 'second'.*\(\(a, b\), target\).*split_batch"):
        trainer().fit(regressor(lambda: Flow(1, 2, 1)), DataLoader([(x, x, y, y > 0)], batch_size=None))


def test_a_failed_backward_points_to_check():
    class Overwriting(Pyramid):
        def forward(self, x):
            return super().forward(x)[0].sigmoid().mul_(2)

    with pytest.raises(RuntimeError, match=r"(?s)inplace operation.*deepsup\.check"):
        trainer().fit(regressor(Overwriting), loader())


def test_subclasses_keep_their_own_attributes_and_hooks():
    class Own(DeepSupervisionModule):
        def setup(self, stage):
            self._outputs, self._network, self._hints, self.metrics = [], None, None, {}

    class Forgetful(GradientLogger):
        def on_fit_start(self, *_):
            pass

        on_train_start = on_after_backward = on_train_batch_end = on_fit_start

    runs = [trainer(callbacks=[kind(1, at="stem")]) for kind in (Forgetful, GradientLogger)]
    runs[0].fit(regressor(module_class=Own), loader(), loader())
    runs[1].fit(regressor(), loader(), loader())
    assert runs[0].logger.curves == runs[1].logger.curves


def test_the_network_can_be_copied_in_the_middle_of_a_step():
    class Copying(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            copies.append(pickle.loads(pickle.dumps(module.model)))

    copies, module = [], regressor()
    trainer(callbacks=[Copying(), GradientLogger(1, at="stem"), PerSampleBackward(norms=True)]).fit(module, loader())
    assert_close(copies[-1](pixels()[0]), module(pixels()[0]))


def test_a_criterion_built_anew_keeps_what_training_showed():
    class Named(Pyramid):
        def forward(self, x):
            fine, middle, _ = super().forward(x)
            return {"side": middle, "fuse": fine} if self.training else fine

    class Rebuilding(DeepSupervisionModule):
        def setup(self, stage):
            self.criterion = DeepSupervisionLoss(nn.MSELoss(), weights=[1, 3], main="fuse")

    module, run = regressor(Named, module_class=Rebuilding), trainer()
    run.fit(module, loader())
    (scores,) = run.test(module, loader(), verbose=False)
    assert scores["test/loss"] == pytest.approx(3 * scores["head_loss/test/fuse"])


def test_mixup_gives_each_head_its_true_gradient():
    class Mixing(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            outputs, y = self(batch[0]), batch[1]
            mixed = 0.7 * nn.MSELoss()(outputs[0], y) + 0.3 * nn.MSELoss()(outputs[0], y.flip(0))
            self.norm = gradient_of(mixed, self.parameters()).norm().item()
            return 0.7 * self.criterion(outputs, y) + 0.3 * self.criterion(outputs, y.flip(0))

    module, run = regressor(module_class=Mixing), trainer(callbacks=[GradientLogger(1)])
    run.fit(module, loader(4))
    assert run.logger.curves["grad_head/0"] == {0: pytest.approx(module.norm)}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("scale", [None, 2.0**10])
def test_the_training_loss_is_what_was_sent_backward(accumulate, scale):
    class Mixing(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            outputs, y = self(batch[0]), batch[1]
            loss = 0.95 * self.criterion(outputs, y) + 0.05 * self.criterion(outputs, y + 3) + 0.25
            sent.append(loss.item())
            return loss

    scaler = scale and pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
    sent, run = [], trainer(accumulate_grad_batches=accumulate, plugins=scaler)
    run.fit(regressor(module_class=Mixing), loader())
    expected = torch.tensor(sent).view(-1, accumulate).mean(1).tolist()
    assert list(run.logger.curves["train/loss"].values()) == pytest.approx(expected)
    assert run.callback_metrics["train/loss"].item() == pytest.approx(expected[-1])


class Tied(nn.Module):
    """It scores features through a layer of the network, and has a parameter of its own."""

    def __init__(self, layer):
        super().__init__()
        self.scale, self.layer = nn.Parameter(torch.ones(())), layer

    def forward(self, head, target):
        return (self.scale * head * self.layer.bias.sum() - target).square().mean()


def with_a_tied_layer(**options):
    model, optimizer = Pyramid(), partial(torch.optim.AdamW, weight_decay=0.1)
    return DeepSupervisionModule(DeepSupervisionLoss(Tied(model.heads[0])), model, optimizer=optimizer, **options)


def test_a_layer_that_a_loss_holds_keeps_its_weight_decay():
    module = with_a_tied_layer()
    decay = {p: group["weight_decay"] for group in module.configure_optimizers().param_groups for p in group["params"]}
    assert [decay[p] for p in module.model.parameters()] == [0.1] * len(list(module.model.parameters()))
    assert decay[module.criterion.terms[0].loss.scale] == 0
