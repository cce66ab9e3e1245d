import weakref
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, PerSampleBackward, SupervisionError, Term
from deepsup.losses import DiceCE
from tests.toys import Pyramid, gradient_of, loader, pixels, regressor, trainer, weights_of


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor([0.7, 1.3]))

    def forward(self, head, target):
        return F.mse_loss(head * self.temperature[:, None, None], target)


def one_at_a_time(module, x, y):
    losses = [module.criterion(module(x[i : i + 1]), y[i : i + 1]) for i in range(len(x))]
    return torch.stack(losses), torch.stack([gradient_of(loss, module.parameters()) for loss in losses])


@pytest.mark.parametrize("options", [{}, {"weights": [1, 0, 2]}, {"rescale": "output"}])
@pytest.mark.parametrize("clip", [False, True])
def test_a_step_equals_one_sample_at_a_time(options, clip):
    module = regressor(loss=Tempered(), **options)
    losses, gradients = one_at_a_time(module, *pixels(8))
    norms = gradients.norm(dim=1)
    max_norm = norms.sort().values[3:5].mean().item() if clip else None
    callback = PerSampleBackward(True, max_norm)
    factors = (max_norm / norms).clamp(max=1) if max_norm else torch.ones(8)
    expected = weights_of(module) - 0.1 * (factors[:, None] * gradients).mean(0)
    run = trainer(callbacks=[callback])
    run.fit(module, loader(8, 8))
    assert_close(callback.losses, losses)
    assert_close(callback.grad_norms, norms)
    assert_close(weights_of(module), expected)
    assert run.logger.curves["train/loss"][0] == pytest.approx(losses.mean().item())
    assert run.logger.curves["grad_sample/max"][0] == pytest.approx(norms.max().item())
    assert run.logger.curves["grad_sample/clipped"] == ({0: 0.5} if max_norm else {})


def test_a_loss_may_use_the_networks_own_parameters():
    def build():
        module = regressor(
            loss=lambda head, target: F.mse_loss(head, target) + module.model.stem[0].weight.square().sum()
        )
        return module

    callback = PerSampleBackward(norms=True)
    _, gradients = one_at_a_time(build(), *pixels(4))
    module = build()
    expected = weights_of(module) - 0.1 * gradients.mean(0)
    with pytest.warns(UserWarning, match="model.stem.0.weight"):
        trainer(callbacks=[callback]).fit(module, loader(4))
    assert_close(callback.grad_norms, gradients.norm(dim=1))
    assert_close(weights_of(module), expected)


def test_norms_leave_out_what_a_training_step_adds_to_the_criterion():
    class Penalised(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            outputs = self(batch[0])
            return self.criterion(outputs, batch[1]) + outputs[0].square().sum()

    callback = PerSampleBackward(norms=True)
    trainer(callbacks=[callback]).fit(regressor(module_class=Penalised), loader(4))
    assert_close(callback.grad_norms, one_at_a_time(regressor(), *pixels(4))[1].norm(dim=1))


def test_clipping_refuses_a_step_that_goes_round_the_total():
    class Summing(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            return sum(self.criterion.breakdown(self(batch[0]), batch[1]).losses.values())

    with pytest.raises(SupervisionError, match="not made from it"):
        trainer(callbacks=[PerSampleBackward(max_norm=1)]).fit(regressor(module_class=Summing), loader(4))


def test_ragged_targets_and_one_loss_graph_at_a_time():
    alive, most = weakref.WeakSet(), []

    def loss(head, points):
        distances = torch.cdist(head, points)
        most.append(len(alive))
        alive.add(distances)
        return distances.square().sum() if len(points) else torch.zeros(())

    batch = (torch.randn(3, 4), [torch.randn(n, 2) for n in (2, 0, 5)])
    modules = []
    for callbacks in ([], [PerSampleBackward()]):
        torch.manual_seed(0)
        most.clear()
        modules.append(DeepSupervisionModule(DeepSupervisionLoss(loss, per_sample=True), nn.Linear(4, 2)))
        trainer(callbacks=callbacks).fit(modules[-1], DataLoader([batch], batch_size=None, collate_fn=lambda b: b))
    assert most == [0, 0, 0]
    assert_close(*map(weights_of, modules))


def test_containers_and_stacks():
    class Mixed(Pyramid):
        def forward(self, x):
            fine, middle, coarse = super().forward(x)
            return {"stack": torch.stack([fine, fine.tanh()]), "pair": {"a": middle, "b": coarse, "n": 3}}

    def build():
        torch.manual_seed(0)
        terms = [
            Term(nn.MSELoss(), heads="stack", stack_dim=0),
            Term(
                lambda pair, y: (pair["a"].mean((1, 2, 3)) * y.mean((1, 2, 3))).mean() + pair["b"].square().mean(),
                heads="pair",
            ),
        ]
        return DeepSupervisionModule(DeepSupervisionLoss(terms), Mixed(), optimizer=partial(torch.optim.SGD, lr=0.1))

    plain, sampled = build(), build()
    trainer().fit(plain, loader())
    trainer(callbacks=[PerSampleBackward(norms=True)]).fit(sampled, loader())
    assert_close(weights_of(plain), weights_of(sampled))


def test_batch_norm():
    plain, sampled = (regressor(partial(Pyramid, nn.BatchNorm2d)) for _ in range(2))
    trainer().fit(plain, loader(8))
    with pytest.warns(UserWarning, match="exact but slow.*stem.0.weight") as caught:
        trainer(callbacks=[PerSampleBackward(norms=True)]).fit(sampled, loader(8))
    assert sum("exact but slow" in str(warning.message) for warning in caught) == 1
    assert_close(plain.state_dict(), sampled.state_dict())
    assert sampled.model.stem[1].num_batches_tracked == 2


def test_accumulation():
    whole, pieces = regressor(), regressor()
    trainer(callbacks=[PerSampleBackward(max_norm=0.5)], gradient_clip_val=0.1).fit(whole, loader(8, 4))
    trainer(callbacks=[PerSampleBackward(max_norm=0.5)], gradient_clip_val=0.1, accumulate_grad_batches=4).fit(
        pieces, loader(8, 1)
    )
    assert_close(weights_of(whole), weights_of(pieces))


def scaled(init_scale):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=init_scale))]


def test_tiny_gradients_into_half_heads_do_not_underflow():
    def tiny(head, target):
        return F.mse_loss(head, target) * 1e-7

    callback = PerSampleBackward(norms=True)
    _, gradients = one_at_a_time(regressor(loss=tiny), *pixels(4))
    trainer(callbacks=[callback], plugins=scaled(2.0**30)).fit(regressor(loss=tiny), loader(4))
    assert_close(callback.grad_norms, gradients.norm(dim=1), rtol=1e-2, atol=0)


def test_clipping_does_not_hide_an_overflow_from_the_scaler():
    module = regressor()
    before, run = weights_of(module), trainer(callbacks=[PerSampleBackward(max_norm=1e-6)], plugins=scaled(2.0**30))
    run.fit(module, loader(4))
    assert torch.equal(weights_of(module), before)
    assert run.precision_plugin.scaler.get_scale() == 2.0**29


def test_the_histogram_reaches_tensorboard(tmp_path):
    logger = pl.loggers.TensorBoardLogger(tmp_path, name="", version="")
    trainer(logger=logger, callbacks=[PerSampleBackward(norms=True)], accumulate_grad_batches=2).fit(
        regressor(), loader()
    )
    histograms = (
        EventAccumulator(str(tmp_path), size_guidance={"histograms": 0}).Reload().Histograms("grad_sample/norms")
    )
    assert [(event.step, event.histogram_value.num) for event in histograms] == [(0, 8), (1, 8)]


@pytest.mark.parametrize("options", [{"loss": DiceCE(batch_dice=True)}, {"combine": nn.Linear(3, 1)}])
def test_what_has_no_per_sample_meaning_is_refused(options):
    with pytest.raises(SupervisionError, match="no meaning for one sample"):
        trainer(callbacks=[PerSampleBackward()]).fit(regressor(**options), loader())
