"""On a GPU, losses are read late. Whatever monitors ``train/loss`` meanwhile must see what it would on a CPU."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing import assert_close

from deepsup.training.callbacks import _curves
from tests.ranks import on_ranks
from tests.toys import regressor, trainer, weights_of
from tests.training.test_ranks import shares

BATCHES_A_STEP = (1, 3)


class Monitoring(pl.Callback):
    def __init__(self):
        self.losses, self.rates = [], []

    def on_train_batch_end(self, trainer, *_):
        self.losses.append(trainer.callback_metrics["train/loss"].item())
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])


def follow_the_plateau(batches, late):
    schedule = {"scheduler": partial(ReduceLROnPlateau, factor=0.5, patience=0), "scheduler_interval": "step"}
    module, seen = regressor(module=schedule), Monitoring()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_curves, "_reads_for_free", lambda _: not late)
        patch.setattr(_curves, "_MOST_UNREAD", 5)  # so also in the middle of a step
        run = trainer(callbacks=[seen], max_epochs=2, log_every_n_steps=50, accumulate_grad_batches=batches)
        run.fit(module, shares(batch=4))
    return {"losses": torch.tensor(seen.losses), "rates": torch.tensor(seen.rates), "weights": weights_of(module)}


def read_late():
    return {batches: follow_the_plateau(batches, late=True) for batches in BATCHES_A_STEP}


@pytest.fixture(scope="module")
def expected():
    runs = {batches: follow_the_plateau(batches, late=False) for batches in BATCHES_A_STEP}
    assert all(len(run["rates"].unique()) > 1 for run in runs.values())
    return runs


def test_one_process_monitors_the_mean_over_a_steps_batches(expected):
    assert_close(read_late(), expected)


def test_two_ranks_monitor_one_loss_and_stay_equal(expected):
    first, second = on_ranks(2, read_late)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, expected)
