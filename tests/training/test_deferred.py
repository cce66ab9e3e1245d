"""Deferred and skipped heads under a Trainer, DDP and FSDP."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.text import Perplexity

from deepsup import (
    Anneal,
    DeepSupervisionLoss,
    DeepSupervisionModule,
    Deferred,
    GradientLogger,
    PerSampleBackward,
    SampleGradients,
    SampleRanking,
    SideOutputImages,
    WithSideHeads,
    gather,
)
from deepsup.losses import DiceCE
from deepsup.training import _sharding
from tests.ranks import on_ranks
from tests.toys import LanguageModel, Pyramid, gradient_of, loader, tokens, trainer, weights_of

WAYS = ["linear", "functional", "module", "closure"]


def fitted(way, **options):
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(), class_dim=-1, main=-1, side_share=Anneal(1, 0, until=0.5))
    metrics = {"perplexity": Perplexity(), "accuracy": MulticlassAccuracy(11, average="micro")}
    optimizer, data = partial(torch.optim.SGD, lr=0.1), DataLoader(TensorDataset(*tokens(16)), 2)
    module = DeepSupervisionModule(
        criterion, LanguageModel(way), optimizer=optimizer, metrics=metrics, metric_heads="*"
    )
    run = trainer(**options)
    run.fit(module, data, data)
    return module, {tag: dict(curve) for tag, curve in run.logger.curves.items()}


SETUPS = {
    "plain": lambda: {},
    "logger": lambda: {"callbacks": [GradientLogger(1), SampleRanking()], "accumulate_grad_batches": 2},
    "clipping": lambda: {"callbacks": [PerSampleBackward(max_norm=0.3), GradientLogger(1)]},
    "scaler": lambda: {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))]},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_has_the_weights_and_curves_of_one_with_tensors(setup, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tolerance = {"atol": 2e-3, "rtol": 2e-3} if setup == "scaler" else {"atol": 1e-5, "rtol": 1e-5}
    plain, expected = fitted("tensor", **SETUPS[setup]())
    for way in ("linear", "closure"):
        module, curves = fitted(way, **SETUPS[setup]())
        assert_close(weights_of(module), weights_of(plain), **tolerance)
        assert_close(curves, expected, **tolerance)


def test_perplexity_and_predictions_are_those_of_the_tensor():
    (module, curves), (ids, labels) = fitted("linear"), tokens(16)
    logits = [head() for head in module(ids)]
    for name, head in enumerate(logits):
        expected = F.cross_entropy(head.flatten(0, 1), labels.flatten()).exp().item()
        assert list(curves[f"val/perplexity/{name}"].values()) == pytest.approx([expected], rel=1e-5)
    assert_close(trainer().predict(module, DataLoader(TensorDataset(ids, labels), 16)), logits[-1:])


def test_pictures_show_deferred_heads(tmp_path):
    class Lazy(Pyramid):
        def forward(self, x):
            return [Deferred(torch.tanh, head) for head in super().forward(x)]

    writer = mock.Mock()
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.MSELoss()), Lazy())
    with mock.patch("deepsup.training.callbacks._images.tensorboards", return_value=[writer]):
        trainer(callbacks=[SideOutputImages(samples=2)]).fit(module, loader(4), loader(4))
    assert [call.args[0] for call in writer.add_image.call_args_list] == ["side_outputs/0", "side_outputs/1"]


def trained_on_ranks():
    results = {}
    for way in ["tensor", *WAYS]:
        for name in ("ddp", "fsdp"):
            with mock.patch.object(_sharding, "_SMALLEST_UNIT", 1):  # under "module", the head is a unit of its own
                strategy = ModelParallelStrategy(2, 1) if name == "fsdp" else name
                if (way, name) != ("module", "fsdp"):  # FSDP can't split tied weights between two units
                    module, curves = fitted(way, strategy=strategy)
                    results[way, name] = weights_of(module), curves
    with mock.patch.object(_sharding, "_SMALLEST_UNIT", 1):  # one rank's last batch is padding
        data = DataLoader(TensorDataset(torch.ones(3, 3), torch.arange(3)))
        for way in ("tensor", "linear"):
            module = DeepSupervisionModule(DeepSupervisionLoss(F.cross_entropy), Heads(way))
            results[way] = trainer(strategy=ModelParallelStrategy(2, 1)).validate(module, data, verbose=False)
    assert_close(results.pop("linear"), results.pop("tensor"))
    return results


class Heads(nn.Module):
    """Each head has parameters of its own."""

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.stem = way, nn.Linear(3, 3)
        self.heads = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, x):
        x = self.stem(x).tanh()
        if self.way == "closure":
            return [Deferred(head.forward, x) for head in self.heads]
        return [head(x) if self.way == "tensor" else Deferred(head, x) for head in self.heads]


def own_loop(way, loss, wrap):
    """The side head's weight reaches 0 at the third of four steps. The ranks have two and four samples."""
    model = Heads(way)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.5)
    criterion = DeepSupervisionLoss(loss, class_dim=-1, main=0, side_weight=Anneal(1, 0, until=0.5))
    torch.manual_seed(0)
    x, labels = torch.randn(6, 5, 3), torch.randint(3, (6, 5))
    own = slice(None) if not dist.is_initialized() else slice(2, None) if dist.get_rank() else slice(2)
    for step in range(4):
        criterion.progress = step / 4
        optimizer.zero_grad()
        criterion(wrapped(x[own]), labels[own]).backward()
        optimizer.step()
    return weights_of(model)


def sharded_by_head(model):
    for head in model.heads:
        fully_shard(head)
    return fully_shard(model)


LOSSES = {"cross-entropy": nn.CrossEntropyLoss(), "Dice": DiceCE(batch_dice=True)}
LOOPS = {
    ("linear", "DDP"): DistributedDataParallel,
    ("closure", "DDP"): DistributedDataParallel,
    ("linear", "unused"): partial(DistributedDataParallel, find_unused_parameters=True),
    ("linear", "static"): partial(DistributedDataParallel, static_graph=True),
    ("linear", "FSDP"): fully_shard,
    ("linear", "FSDP by head"): sharded_by_head,
}


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.out = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 3)
        self.dropped = ()

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = x if index in self.dropped else layer(x).tanh()
        return self.out(x)


def layer_drop(defer, clips=False):
    """Both ranks skip layer 2, and only the first skips layer 0. Gives our gradient, and plain DDP's."""
    torch.manual_seed(0)
    model = WithSideHeads(Dropping(), ["layers.0", "layers.1", "layers.2"], 3, [2, 4], defer=defer)
    rank = dist.get_rank() if dist.is_initialized() else 0
    model.model.dropped, weights = (2,) if rank else (0, 2), [1, 0.1, 0.2, 0.3]
    torch.manual_seed(rank)
    x, labels, twin = torch.randn(4, 4), torch.randint(3, (4,)), copy.deepcopy(model)
    wrap = partial(DistributedDataParallel, find_unused_parameters=True) if dist.is_initialized() else lambda net: net
    criterion, wrapped, plain = DeepSupervisionLoss(nn.CrossEntropyLoss(), weights=weights), wrap(model), wrap(twin)
    if clips:
        with SampleGradients(wrapped, criterion, max_norm=1e6) as samples:
            samples.backward(criterion(wrapped(x), labels))
    else:
        criterion(wrapped(x), labels).backward()
    heads = gather(plain(x))
    by_name = dict(zip(["main", "layers.0", "layers.1", "layers.2"], weights, strict=True))
    sum(by_name[name] * F.cross_entropy(head, labels) for name, head in heads.items()).backward()
    return [[parameter.grad for parameter in net.parameters()] for net in (model, twin)]


def on_two_ranks():
    loops = {(*key, name): own_loop(key[0], loss, wrap) for key, wrap in LOOPS.items() for name, loss in LOSSES.items()}
    return trained_on_ranks(), loops, [layer_drop(*options) for options in [(False,), (True,), (True, True)]]


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, on_two_ranks, timeout=240)


@pytest.mark.slow
def test_a_trainer_on_two_ranks_trains_as_with_tensors(ranks):
    for results, _, _ in ranks:
        for key, result in results.items():
            assert_close(
                result, results["tensor", "ddp"], atol=1e-5, rtol=1e-5, msg=lambda text, key=key: f"{key}: {text}"
            )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("loop", LOOPS, ids=" ".join)
def test_a_loop_on_two_ranks_trains_as_one_process_with_tensors(ranks, loop, loss):
    expected = own_loop("tensor", LOSSES[loss], lambda model: model)
    assert_close([loops[(*loop, loss)] for _, loops, _ in ranks], [expected] * 2)


def test_each_rank_skips_its_own_layers(ranks):
    for ours, theirs in [layer_drop(False), layer_drop(True), *(pair for *_, pairs in ranks for pair in pairs)]:
        assert_close(ours, theirs)


@pytest.mark.parametrize("detach", [False, True])
def test_deferred_side_heads_equal_the_others(detach):
    def gradient(defer):
        torch.manual_seed(0)
        model = WithSideHeads(Dropping(), "layers.1", 3, [2, 4], head, detach=detach, defer=defer)
        outputs = model(torch.ones(8, 4))
        assert isinstance(outputs["layers.1"], Deferred) == defer
        return gradient_of(DeepSupervisionLoss(F.mse_loss)(outputs, torch.ones(8, 3)), model.parameters())

    def head(channels, classes):
        return nn.Sequential(nn.Dropout(), nn.Linear(channels, classes))

    assert_close(gradient(True), gradient(False))


def test_validation_scores_a_head_that_the_last_step_skipped():
    model = WithSideHeads(Dropping(), ["layers.0", "layers.1"], 3, [2, 4], eval_heads=True)
    criterion, x, labels = DeepSupervisionLoss(F.cross_entropy, weights=[1, 2, 3]), torch.ones(2, 4), torch.arange(2)
    model.model.dropped = (0,)
    assert criterion.breakdown(model(x), labels).losses.keys() == {"main", "layers.1"}
    model.model.dropped = ()
    with torch.no_grad():
        assert criterion.breakdown(model.eval()(x), labels).weights == {"main": 1, "layers.0": 2, "layers.1": 3}
