import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

from deepsup import Anneal
from tests.ranks import on_ranks
from tests.toys import Pyramid, loader, pixels, regressor, trainer, weights_of


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        x, y = pixels(8)
        return x[index] + torch.randn(()) + np.random.rand() + random.random(), y[index]


class Dropping(Pyramid):
    def forward(self, x):
        return super().forward(torch.nn.functional.dropout(x, 0.2, self.training))


def broken_and_unbroken(folder, combine=None, workers=0, **options):
    """The final weights and the weight curves of four epochs in one go, and of two after a resume."""

    def run(name, seed, resume=None):
        scalarizers = pytest.importorskip("torchjd.scalarization") if combine else None
        module = regressor(
            Dropping,
            weights=[1, Anneal(1, 0), 1],
            combine=combine and getattr(scalarizers, combine[0])(combine[1]),
            optimizer=partial(torch.optim.Adam, lr=0.01),
            module={"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR},
        )
        pl.seed_everything(seed, workers=True, verbose=False)
        saver = pl.callbacks.ModelCheckpoint(Path(folder, name), filename="{epoch}", save_top_k=-1)
        fit = trainer(max_epochs=4, callbacks=[saver], enable_checkpointing=True, **options)
        fit.fit(
            module,
            DataLoader(Augmented(), 2, shuffle=True, num_workers=workers),
            loader(4),
            ckpt_path=resume,
            weights_only=True,
        )
        return weights_of(module), fit.logger.curves["head_weight/1"]

    return run("unbroken", 0), run("resumed", 0, Path(folder, "unbroken", "epoch=1.ckpt"))


def assert_same(unbroken, resumed):
    assert_close(resumed[0], unbroken[0], rtol=0, atol=0)
    assert resumed[1].items() <= unbroken[1].items()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 1},
        {"combine": ("UW", 3)},
        {"combine": ("DWA", 0.1)},
        {"combine": ("DWA", 0.1), "check_val_every_n_epoch": 2},
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, options):
    assert_same(*broken_and_unbroken(tmp_path, **options))


def on_each_rank():
    return [broken_and_unbroken(name, (name, argument)) for name, argument in (("UW", 3), ("DWA", 0.1))]


def test_on_two_ranks_too():
    pytest.importorskip("torchjd")
    for results in on_ranks(2, on_each_rank):
        for runs in results:
            assert_same(*runs)


def test_a_schedule_stretches_over_a_run_that_is_made_longer(tmp_path):
    def run(epochs, resume=None):
        fit = trainer(max_epochs=epochs, callbacks=[pl.callbacks.LearningRateMonitor("step")])
        scheduler = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1)
        fit.fit(regressor(module={"scheduler": scheduler}), loader(), ckpt_path=resume)
        return fit

    run(1).save_checkpoint(tmp_path / "short.ckpt")
    longer, whole = run(3, tmp_path / "short.ckpt").logger.curves["lr-SGD"], run(3).logger.curves["lr-SGD"]
    assert longer == pytest.approx({step: rate for step, rate in whole.items() if step >= 4})


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("kind", ["OneCycleLR", "CosineAnnealingLR"])
@pytest.mark.parametrize("limit", [{}, {"max_steps": 1000}])
def test_with_another_batch_size_the_schedule_and_progress_run_to_the_new_end(tmp_path, batch_size, kind, limit):
    def run(batch_size, resume=None, callbacks=()):
        fit = trainer(max_epochs=4, callbacks=[pl.callbacks.LearningRateMonitor("step"), *callbacks], **limit)
        scheduler = partial(getattr(torch.optim.lr_scheduler, kind), **{"max_lr": 0.1} if kind == "OneCycleLR" else {})
        module = regressor(module={"scheduler": scheduler}, side_weight=Anneal(1.0, 0.0))
        fit.fit(module, loader(batch_size=batch_size), ckpt_path=resume)
        return [list(fit.logger.curves[tag].values()) for tag in ("lr-SGD", "head_weight/1")]

    run(4, callbacks=[pl.callbacks.LambdaCallback(on_train_epoch_end=partial(save_after_two, tmp_path / "half.ckpt"))])
    for resumed, whole in zip(run(batch_size, tmp_path / "half.ckpt"), run(batch_size), strict=True):
        # With max_steps, Lightning first goes on with the checkpoint's epoch, by the count of its batches.
        assert resumed[-len(whole) // 2 if limit else 0 :] == pytest.approx(whole[len(whole) // 2 :])


def save_after_two(path, fit, module):
    if fit.current_epoch == 1:
        fit.save_checkpoint(path)


def test_progress_spans_a_run_whose_epochs_differ_in_steps():
    fit = trainer(max_epochs=4, callbacks=[pl.callbacks.GradientAccumulationScheduler({1: 4})])
    module = regressor()
    fit.fit(module, loader(count=32))
    assert (fit.global_step, module.criterion.progress) == (8 + 3 * 2, 7 / 8)


def rates_of(fit, scheduler, resume=None):
    rates = []
    record = lambda trainer, *_: rates.append(trainer.optimizers[0].param_groups[0]["lr"])  # noqa: E731
    fit.callbacks.append(pl.callbacks.LambdaCallback(on_before_optimizer_step=record))
    fit.fit(regressor(module={"scheduler": scheduler}), loader(), ckpt_path=resume)
    return rates


def test_a_schedule_that_does_not_show_its_length_stretches_too(tmp_path):
    def warm_cosine(optimizer, total_steps):
        schedulers = torch.optim.lr_scheduler
        parts = [
            schedulers.LinearLR(optimizer, 0.1, total_iters=2),
            schedulers.CosineAnnealingLR(optimizer, total_steps - 2),
        ]
        return schedulers.SequentialLR(optimizer, parts, [2])

    rates_of(short := trainer(max_epochs=2), warm_cosine)
    short.save_checkpoint(tmp_path / "short.ckpt")
    longer = rates_of(trainer(max_epochs=4), warm_cosine, tmp_path / "short.ckpt")
    assert longer == pytest.approx(rates_of(trainer(max_epochs=4), warm_cosine)[8:])


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
def test_a_schedule_that_swa_has_replaced_is_left_alone():
    swa = pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
    rates = rates_of(trainer(max_epochs=6, callbacks=[swa]), torch.optim.lr_scheduler.CosineAnnealingLR)
    assert rates[-12:] == pytest.approx([0.05] * 12)


def test_a_schedule_that_does_not_show_its_position_resumes_as_it_is(tmp_path):
    def chained(optimizer, T_max):
        return torch.optim.lr_scheduler.ChainedScheduler([torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max)])

    saving = pl.callbacks.LambdaCallback(on_train_epoch_end=partial(save_after_two, tmp_path / "half.ckpt"))
    whole = rates_of(trainer(max_epochs=4, callbacks=[saving]), chained)
    assert rates_of(trainer(max_epochs=4), chained, tmp_path / "half.ckpt") == pytest.approx(whole[8:])
