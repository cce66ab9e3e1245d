"""Real gloo processes against one process on the whole batch. One launch serves many tests."""

import traceback
from functools import cache, partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.nn.functional import all_reduce
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MeanAbsoluteError

from deepsup import GradientLogger, PerSampleBackward, WithSideHeads
from deepsup.losses import DiceCE, ExternalLoss
from deepsup.training.callbacks import _curves
from tests.ranks import on_ranks
from tests.toys import Pyramid, loader, pixels, regressor, trainer, weights_of


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def shares(*tensors, batch=8):
    data = TensorDataset(*(tensors or pixels(32)))
    return DataLoader(data, batch // world(), sampler=DistributedSampler(data, world(), rank(), shuffle=False))


def numpy_mse(head, target):
    return ((head - target) ** 2).mean(), 2 * (head - target) / head.size


def scalarizer(name, *args):
    return getattr(pytest.importorskip("torchjd.scalarization"), name)(*args)


def scaler():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))]


def both(**options):
    return [GradientLogger(1), PerSampleBackward(**options)]


class Shuffled(Pyramid):
    def forward(self, x):
        heads = list(zip("abc", super().forward(x), strict=True))
        return dict(reversed(heads) if rank() else heads)


def sparse_labels():
    labels = torch.randint(0, 2, (32, 8, 8), generator=torch.Generator().manual_seed(0))
    labels[::2, :6] = 255
    return pixels(32)[0], labels


# name: (options of the module, options of the Trainer, data)
SETUPS = {
    "plain": lambda: ({}, {}, ()),
    "logger": lambda: ({}, {"callbacks": [GradientLogger(1)]}, ()),
    "logger at": lambda: ({}, {"callbacks": [GradientLogger(1, at="stem")], "accumulate_grad_batches": 2}, ()),
    "per sample": lambda: ({}, {"callbacks": [PerSampleBackward()]}, ()),
    "both": lambda: ({}, {"callbacks": both(max_norm=1.0)}, ()),
    "accumulated, clipped": lambda: (
        {},
        {"callbacks": both(max_norm=1.0), "accumulate_grad_batches": 2, "gradient_clip_val": 0.05},
        (),
    ),
    "scaler": lambda: (
        {"optimizer": partial(torch.optim.SGD, lr=0.01)},
        {"callbacks": both(max_norm=1.0), "plugins": scaler()},
        (),
    ),
    "bf16": lambda: (
        {"optimizer": partial(torch.optim.SGD, lr=0.001)},
        {"callbacks": both(max_norm=1.0), "precision": "bf16-mixed"},
        (),
    ),
    "heads of weight 0": lambda: ({"weights": [1, 0, 0]}, {"callbacks": both(max_norm=1.0)}, ()),
    "batch Dice": lambda: (
        {"model": Shuffled, "loss": DiceCE(batch_dice=True, ignore_index=255), "rescale": "auto"},
        {"callbacks": [GradientLogger(1)]},
        sparse_labels(),
    ),
    "external": lambda: (
        {"loss": ExternalLoss(numpy_mse)},
        {"callbacks": both(norms=True), "accumulate_grad_batches": 2},
        (),
    ),
    "uncertainty": lambda: ({"combine": scalarizer("UW", 3)}, {"callbacks": [GradientLogger(1)]}, ()),
    "dwa": lambda: ({"combine": scalarizer("DWA", 0.1)}, {"max_epochs": 3}, ()),
    "side heads": lambda: ({"model": lambda: WithSideHeads(Pyramid(), "down.0", 2, [1, 1, 8, 8])}, {}, ()),
    "static graph": lambda: ({}, {"callbacks": both(max_norm=1.0)}, ()),
    "compiled": lambda: ({}, {"callbacks": both(max_norm=1.0)}, ()),
    "fsdp": lambda: ({}, {"callbacks": [GradientLogger(1, at="stem")], "accumulate_grad_batches": 2}, ()),
}


def train(name):
    module_options, options, data = SETUPS[name]()
    module, syncs = regressor(**module_options), []

    def counting(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        syncs.append(bucket.is_last())
        return allreduce_hook(None, bucket)

    class Counter(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            trainer.strategy.model.register_comm_hook(None, counting)

    if world() > 1 and name == "fsdp":
        options["strategy"] = ModelParallelStrategy(data_parallel_size=world(), tensor_parallel_size=1)
    elif world() > 1:
        options["strategy"] = DDPStrategy(static_graph=name == "static graph")
        options["callbacks"] = [*options.get("callbacks", []), Counter()]
        if name == "compiled":
            module.model.compile(backend="aot_eager")
    run = trainer(**options)
    run.fit(module, shares(*data), shares(*data))
    return {
        "weights": weights_of(module),
        "curves": dict(run.logger.curves),
        "syncs": sum(syncs),
        "steps": run.global_step,
    }


def unequal_batches():
    """Three samples and one, of which the last has nothing to learn from."""
    x, y = pixels(4)
    y[3] = 0
    part = [slice(0, 3), slice(3, 4)][rank()] if world() > 1 else slice(None)
    module = regressor(loss=lambda head, y: (head - y).square().mean() if y.any() else head.new_zeros(()))
    run = trainer(callbacks=both(max_norm=1.0, mean_over="sample"), use_distributed_sampler=False)
    run.fit(module, DataLoader([(x[part], y[part])], batch_size=None))
    return weights_of(module), {tag: curve[0] for tag, curve in run.logger.curves.items()}


def has_no_boxes():
    module = regressor(loss=lambda head, y: head.new_zeros(()) if rank() and head.shape[-1] == 2 else head.mean())
    run = trainer(callbacks=[GradientLogger(1)])
    run.fit(module, shares())
    return run.global_step


def joins_the_ranks():
    module = regressor()
    module.model.stem.register_forward_hook(lambda _, __, y: y - all_reduce(y.mean(0)))
    return failure(module, callbacks=[PerSampleBackward(norms=True)])


def uneven_scores(count):
    module = regressor(module={"metrics": MeanAbsoluteError(), "metric_heads": "2", "metrics_at": "head"})
    return trainer().test(module, loader(count, 2), verbose=False)[0]


def lacks_a_head():
    class Lacking(Pyramid):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)[: 2 if (rank(), self.calls) == (1, 2) else 3]

    return failure(regressor(Lacking))


def meets_a_nan(like_a_gpu):
    class Failing(Pyramid):
        calls = 0

        def forward(self, x):
            self.calls += 1
            fine, middle, coarse = super().forward(x)
            return [fine, middle, coarse * (torch.nan if (rank(), self.calls) == (1, 6) else 1)]

    folder = Path(f"nan-{like_a_gpu}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_curves, "_reads_for_free", lambda _: not like_a_gpu)
        saver = pl.callbacks.ModelCheckpoint(folder)
        message = failure(
            regressor(Failing), max_epochs=3, log_every_n_steps=50, callbacks=[saver], enable_checkpointing=True
        )
    return message, [torch.load(path, weights_only=True) for path in folder.glob("*.ckpt")]


def refused_under_fsdp(callback):
    strategy = ModelParallelStrategy(data_parallel_size=world(), tensor_parallel_size=1)
    return failure(regressor(), strategy=strategy, callbacks=[callback()])


def failure(module, **options):
    with pytest.raises((ValueError, FloatingPointError, RuntimeError)) as caught:
        trainer(**options).fit(module, shares())
    return str(caught.value)


JOBS = {
    **{name: partial(train, name) for name in SETUPS},
    **{f"uneven {count}": partial(uneven_scores, count) for count in (1, 5, 7)},
    "lacks a head": lacks_a_head,
    **{job.__name__: job for job in (unequal_batches, has_no_boxes, joins_the_ranks)},
    **{f"nan {like_a_gpu}": partial(meets_a_nan, like_a_gpu) for like_a_gpu in (False, True)},
    **{callback.__name__: partial(refused_under_fsdp, callback) for callback in (GradientLogger, PerSampleBackward)},
}
ON_FOUR = ["plain", "logger", "per sample", "both", "accumulated, clipped", "scaler", "bf16", "batch Dice", "uneven 5"]


def run_jobs(names):
    results = {}
    for name in names:
        try:
            results[name] = JOBS[name]()
        except BaseException:
            results[name] = RuntimeError(traceback.format_exc())
    return results


@cache
def launch(ranks):
    return on_ranks(ranks, run_jobs, list(JOBS) if ranks == 2 else ON_FOUR, timeout=280)


def results(name, ranks=2):
    found = [each[name] for each in launch(ranks)]
    for result in found:
        if isinstance(result, Exception):
            raise result
    return found


@pytest.mark.parametrize(
    ("name", "ranks"), [*((name, 2) for name in SETUPS), *((name, 4) for name in ON_FOUR if name in SETUPS)]
)
@pytest.mark.filterwarnings("ignore:The gradient of module 'model.down' has stayed zero")
def test_ranks_equal_one_process(name, ranks):
    alone, together = train(name), results(name, ranks)
    for result in together:
        assert_close(result["weights"], alone["weights"], atol=1e-5, rtol=0)
        assert name == "fsdp" or result["syncs"] == alone["steps"]
    curves = together[0]["curves"]
    assert curves.keys() == alone["curves"].keys()
    for tag, curve in alone["curves"].items():
        if not (name == "batch Dice" and "val" in tag):  # in validation, batch Dice spans a rank's own batch
            assert curves[tag] == pytest.approx(curve, abs=2e-2 if name in ("scaler", "bf16") else 1e-5), tag


def test_probes_change_nothing():
    assert torch.equal(results("logger")[0]["weights"], results("plain")[0]["weights"])


@pytest.mark.parametrize(("count", "ranks"), [(1, 2), (5, 2), (7, 2), (5, 4)])
def test_scores_ignore_the_samplers_padding(count, ranks):
    assert results(f"uneven {count}", ranks) == [pytest.approx(uneven_scores(count))] * ranks


def test_per_sample_backward_weighs_unequal_batches_by_their_size():
    (weights, curves), _ = results("unequal_batches")
    assert_close(weights, unequal_batches()[0])
    assert curves == pytest.approx(unequal_batches()[1], abs=1e-5)


def test_a_head_without_a_gradient_on_one_rank_hangs_no_probe():
    assert results("has_no_boxes") == [4, 4]


def test_norms_refuse_a_layer_that_joins_the_ranks():
    assert all("SyncBatchNorm" in message for message in results("joins_the_ranks"))


def test_a_missing_head_raises_on_every_rank():
    for message in results("lacks a head"):
        assert "rank 0: '0', '1', '2'\n  rank 1: '0', '1'" in message


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_a_nan_stops_every_rank(like_a_gpu):
    for message, (checkpoint,) in results(f"nan {like_a_gpu}"):
        assert "head '2' on rank 1 is not finite at step 5" in message
        assert checkpoint["global_step"] == 4
        assert all(value.isfinite().all() for value in checkpoint["state_dict"].values())


def test_what_fsdp_would_get_wrong_is_refused():
    assert all("at=" in message for message in results("GradientLogger"))
    assert all("trainer=ddp" in message for message in results("PerSampleBackward"))
