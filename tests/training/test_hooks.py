"""What people do to the module in their own hooks and steps."""

import pytest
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
from tests.toys import Pyramid, loader, pixels, regressor, trainer, weights_of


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
        (regressor(), "metrics_at"),
        (GradientLogger(), "every_n_steps"),
        (PerSampleBackward(), "max_norm"),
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
