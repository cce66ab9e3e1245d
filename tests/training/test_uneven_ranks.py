"""Ranks that get different amounts to do."""

from datetime import timedelta
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import MeanAbsoluteError, Metric, PearsonCorrCoef
from torchmetrics.classification import MulticlassAUROC

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, GradientLogger
from deepsup.supervision import _ranks
from tests.ranks import on_ranks
from tests.toys import loader, pixels, regressor, trainer
from tests.training.test_ranks import rank, shares
from tests.training.test_scores import half_ignored


class FirstRankOnly(IterableDataset):
    def __iter__(self):
        return iter(() if rank() else zip(*pixels(3), strict=True))


def a_rank_without_batches():
    module, run = regressor(module={"metrics": {"mae": MeanAbsoluteError()}}), trainer()
    run.fit(module, shares(), DataLoader(FirstRankOnly(), 2))
    return {tag: value.item() for tag, value in run.callback_metrics.items() if "val" in tag}


class Images(Metric):
    """Keeps a tensor for each image, as MeanAveragePrecision does."""

    def __init__(self):
        super().__init__()
        self.add_state("images", [], dist_reduce_fx=None)

    def update(self, logits, labels):
        self.images.extend(logits)

    def compute(self):
        return torch.stack(self.images).sum()


class Correlation(PearsonCorrCoef):
    def update(self, logits, labels):
        super().update(logits[:, 0], labels.float())


def metrics_with_lists(count):
    torch.manual_seed(0)
    metrics = {"auroc": MulticlassAUROC(3), "images": Images()} | ({"r": Correlation()} if count > 1 else {})
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.CrossEntropyLoss()), nn.Linear(2, 3), metrics=metrics)
    data = DataLoader(TensorDataset(torch.randn(count, 2), torch.arange(count) % 3), 4)
    return trainer().validate(module, data, verbose=False)[0]


def ignored_on_one_rank():
    module = regressor(loss=nn.CrossEntropyLoss(ignore_index=9), rescale="auto")
    return trainer().validate(module, DataLoader(TensorDataset(pixels(8)[0], half_ignored()), 2), verbose=False)[0]


def batches_made_beforehand():
    batches = [(x[None], y[None]) for x, y in zip(*pixels(3), strict=True)]
    return trainer().validate(regressor(), DataLoader(batches, batch_size=None), verbose=False)[0]


def the_ranks_use_different_calls():
    class Choosing(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            outputs = self(batch[0])
            first, second = self.criterion(outputs, batch[1]), self.criterion(outputs, batch[1])
            return 0.7 * first + 0.3 * second if rank() else first

    run = trainer(callbacks=[GradientLogger(1)])
    run.fit(regressor(module_class=Choosing), shares())
    curves = _ranks.from_every_rank(dict(run.logger.curves))[0]
    return {tag: curve[0] for tag, curve in curves.items() if tag.startswith("grad")}


def the_first_rank_peeks():
    class Peeking(DeepSupervisionModule):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 0:
                with torch.no_grad():
                    self.criterion(self(batch[0]), batch[1] + 9)

    run = trainer()
    run.fit(regressor(module_class=Peeking), shares(), loader())
    return {"train/loss": run.callback_metrics["train/loss"].item()}


JOBS = {
    **{
        job.__name__: job
        for job in (
            a_rank_without_batches,
            ignored_on_one_rank,
            batches_made_beforehand,
            the_ranks_use_different_calls,
            the_first_rank_peeks,
        )
    },
    **{f"{count} samples": lambda count=count: metrics_with_lists(count) for count in (1, 5)},
}


def run_jobs():
    return {name: job() for name, job in JOBS.items()}


@cache
def launch():
    return on_ranks(2, run_jobs)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.filterwarnings("ignore:No (positive|negative) samples in targets")
def test_two_ranks_finish_with_the_scores_of_one(name):
    assert [results[name] for results in launch()] == [pytest.approx(JOBS[name](), abs=1e-5)] * 2


def timeout_between_hosts():
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(hours=3))
    with mock.patch.object(dist, "get_backend", return_value="nccl"):
        group = _ranks._host_group()
    return group is not dist.group.WORLD and group._get_backend(torch.device("cpu")).options._timeout


def test_the_exchange_between_hosts_waits_as_long_as_the_users_group():
    assert on_ranks(1, timeout_between_hosts) == [timedelta(hours=3)]


@pytest.mark.gpu
def test_it_does_so_beside_nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(hours=3))
    try:
        assert _ranks._host_group()._get_backend(torch.device("cpu")).options._timeout == timedelta(hours=3)
    finally:
        dist.destroy_process_group()
