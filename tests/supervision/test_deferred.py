"""Deferred heads give the losses and gradients of their tensors, and hold less."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepsup import (
    Anneal,
    DeepSupervisionLoss,
    Deferred,
    SampleGradients,
    SupervisionError,
    Term,
    check,
    gather,
    head_gradients,
)
from deepsup.losses import DiceCE, Distill
from deepsup.supervision.scoring import _projected
from tests.toys import LanguageModel, gradient_of, tokens


@pytest.fixture(autouse=True)
def few_rows_at_a_time():
    with mock.patch.multiple(_projected, _FEWEST_ROWS=4, _FEWEST_LOGITS=1):
        yield


class Sizes(TorchDispatchMode):
    """The most tensors of at least this size that were alive at once."""

    def __init__(self, size):
        super().__init__()
        self.size, self.alive, self.most = size, weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and not tensor.is_meta and tensor.untyped_storage().nbytes() >= 4 * self.size:
                self.alive.add(tensor.untyped_storage())
        self.most = max(self.most, len(self.alive))
        return result


def rows(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def assert_same(total, expected, parameters, **tolerance):
    parameters = list(parameters)
    assert_close(total, expected, **tolerance)
    for _ in range(2):  # the second pass has no gradient left from the forward one
        assert_close(gradient_of(3 * total, parameters), gradient_of(3 * expected, parameters), **tolerance)


WEIGHT = torch.linspace(0, 2, 11)
WEIGHTS = [0.5, 0.0, 2.0]
OPTIONS = [{}, {"weight": WEIGHT}, {"label_smoothing": 0.2}, {"weight": WEIGHT, "label_smoothing": 0.2}]


@pytest.mark.parametrize("way", ["linear", "functional", "module", "closure"])
@pytest.mark.parametrize("options", [*OPTIONS, {"reduction": "sum"}], ids=lambda options: "+".join(options))
def test_cross_entropy_is_torchs(way, options):
    model, (ids, labels) = LanguageModel(way), tokens()
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(**options), class_dim=-1, weights=WEIGHTS, main=-1)
    losses = [rows(head(), labels, **options) for head in model(ids)]
    for _ in range(2):  # the second step reuses the plan
        result = criterion.breakdown(model(ids), labels)
        assert_same(result.total, losses[0] * 0.5 + losses[2] * 2, model.parameters())
        assert_same(result.losses["0"], losses[0], model.parameters())


@pytest.mark.parametrize("way", ["linear", "closure"])
@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_a_mask_weighs_the_tokens(way, kind):
    model, (ids, labels) = LanguageModel(way), tokens()
    mask = (torch.arange(labels.numel()).view_as(labels) % 3).to(kind)
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(WEIGHT), class_dim=-1, target="y", mask="m")
    total = criterion(model(ids), {"y": labels.masked_fill(mask == 0, 999), "m": mask})
    count = (mask * WEIGHT[labels.clamp(min=0)] * (labels >= 0)).sum()
    each = [rows(head(), labels, weight=WEIGHT, reduction="none") @ mask.flatten().float() for head in model(ids)]
    assert_same(total, sum(each) / count, model.parameters())


@pytest.mark.parametrize("way", ["linear", "closure"])
def test_a_batch_with_nothing_to_count_has_no_loss(way):
    model, (ids, labels) = LanguageModel(way), tokens()
    total = DeepSupervisionLoss(F.cross_entropy, class_dim=-1)(model(ids), torch.full_like(labels, -100))
    assert total == 0
    assert not gradient_of(total, model.parameters()).any()


@pytest.mark.parametrize("way", ["linear", "closure"])
@pytest.mark.parametrize("teacher", ["deferred", "tensor", "callable"])
def test_distillation_is_kl_div(way, teacher):
    model, (ids, labels) = LanguageModel(way), tokens()
    source = {"exclude": -1, "target": lambda out, _: out[-1]()} if teacher == "callable" else {"teacher": -1}
    terms = [Term(F.cross_entropy, class_dim=-1), Term(Distill(2), class_dim=-1, name="distill", **source)]
    *students, last = model(ids)
    total = DeepSupervisionLoss(terms, main=-1, side_weight=0.5)(
        [*students, last() if teacher == "tensor" else last], labels
    )
    soft = [(head().flatten(0, 1) / 2).log_softmax(1) for head in (*students, last)]
    distilled = sum(4 * F.kl_div(each, soft[-1].detach(), reduction="batchmean", log_target=True) for each in soft[:-1])
    expected = rows(last(), labels) + 0.5 * (sum(rows(head(), labels) for head in students) + distilled)
    assert_same(total, expected, model.parameters())


class Product(nn.Module):
    def forward(self, losses):
        return losses.prod()


@pytest.mark.parametrize("way", ["linear", "closure"])
def test_combine_and_head_gradients(way):
    model, (ids, labels) = LanguageModel(way), tokens()
    criterion = DeepSupervisionLoss(F.cross_entropy, class_dim=-1, combine=Product(), main=-1)
    expected = torch.stack([rows(head(), labels) for head in model(ids)])
    assert_same(criterion(model(ids), labels), expected.prod(), model.parameters())
    criterion.combine = None
    norms, _ = head_gradients(criterion, model(ids), labels, model.parameters())
    assert list(norms.values()) == pytest.approx(
        [gradient_of(each, model.parameters()).norm().item() for each in expected]
    )


@pytest.mark.parametrize("way", ["linear", "closure"])
def test_per_sample_clipping_is_that_of_a_loop(way):
    model, (ids, labels) = LanguageModel(way), tokens()
    criterion = DeepSupervisionLoss(F.cross_entropy, class_dim=-1)
    with SampleGradients(model, criterion, max_norm=0.5, mean_over="sample") as samples:
        samples.backward(criterion(model(ids), labels))
    alone = [sum(rows(head(), y[None]) for head in model(x[None])) for x, y in zip(ids, labels, strict=True)]
    gradients = torch.stack([gradient_of(loss, model.parameters()) for loss in alone])
    norms = gradients.norm(dim=1)
    assert_close(samples.grad_norms, norms)
    clipped = (gradients * (0.5 / norms).clamp(max=1)[:, None]).mean(0)
    assert_close(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), clipped)


@pytest.mark.parametrize("way", ["linear", "closure"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler(way, dtype):
    """The factor is so small that a float16 gradient, taken before the scaler's, would be 0."""
    model, (ids, labels) = LanguageModel(way), tokens()
    with torch.autocast("cpu", dtype):
        heads = model(ids)
    assert heads[0]().dtype == dtype
    total = DeepSupervisionLoss(F.cross_entropy, class_dim=-1, weights=1e-8)(heads, labels)
    expected = 1e-8 * sum(rows(head(), labels) for head in heads)
    assert_close(total, expected, rtol=1e-3, atol=0)
    ours, theirs = (gradient_of(loss * 2.0**30, model.parameters()) for loss in (total, expected))
    assert (ours - theirs).norm() < 2e-2 * theirs.norm()


@pytest.mark.parametrize("way", ["linear", "module"])
def test_a_compiled_network_returns_them(way):
    model, (ids, labels) = LanguageModel(way), tokens()
    criterion = DeepSupervisionLoss(F.cross_entropy, class_dim=-1)
    total = criterion(torch.compile(model, backend="aot_eager", fullgraph=True)(ids), labels)
    expected = sum(rows(head(), labels) for head in model(ids))
    assert_close(gradient_of(total, model.parameters()), gradient_of(expected, model.parameters()))


@pytest.mark.parametrize("distills", [False, True])
def test_no_logits_of_a_linear_layer_are_held_whole(distills):
    model, (ids, labels) = LanguageModel("linear", words=100), tokens(length=32)
    terms = [Term(F.cross_entropy, class_dim=-1), *[Term(Distill(), class_dim=-1, teacher=-1)] * distills]
    with Sizes(labels.numel() * 100 // 2) as sizes:
        DeepSupervisionLoss(terms)(model(ids), labels).backward()
    assert sizes.most == 0


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), DiceCE(), lambda head, _: head.square().mean()])
def test_the_peak_is_that_of_one_head(loss):
    def peak(count, make=Deferred):
        x, labels = torch.randn(2, 8, 4, 4, requires_grad=True), torch.randint(8, (2, 32, 32))
        with Sizes(labels.numel() * 8) as sizes:
            DeepSupervisionLoss(loss, main=0)([make(F.interpolate, x, 32) for _ in range(count)], labels).backward()
        return sizes.most

    assert peak(6) == peak(1) < peak(6, lambda function, *inputs: function(*inputs))


@pytest.mark.parametrize("way", ["linear", "closure"])
def test_a_loss_that_is_kept_holds_no_output_after_its_backward(way):
    model, (ids, labels) = LanguageModel(way), tokens()
    *students, last = model(ids)
    teacher = last()
    terms = [Term(F.cross_entropy, class_dim=-1), Term(Distill(), class_dim=-1, teacher=-1)]
    total, memory = DeepSupervisionLoss(terms)([*students, teacher], labels), weakref.ref(teacher.untyped_storage())
    del students, last, teacher
    total.backward()
    gc.collect()
    assert memory() is None


def test_a_head_runs_twice_and_at_weight_0_never():
    calls = []

    def enlarged(x, name):
        calls.append(name)
        return F.interpolate(x, 8)

    x, target = torch.randn(2, 1, 4, 4, requires_grad=True), torch.randn(2, 1, 8, 8)
    criterion = DeepSupervisionLoss(F.l1_loss, side_weight=Anneal(1, 0, until=0.5), weights={"never": 0})
    for criterion.progress, expected in [(0.25, ["main", "main", "side", "side"]), (0.5, ["main", "main"])]:
        calls.clear()
        criterion({name: Deferred(enlarged, x, name) for name in ("main", "side", "never")}, target).backward()
        assert sorted(calls) == expected


def test_sizes_that_the_weights_need_are_learned_once():
    function = mock.Mock(side_effect=F.interpolate)
    x, target = torch.randn(2, 1, 4, 4, requires_grad=True), torch.randn(2, 1, 8, 8)
    criterion = DeepSupervisionLoss(F.l1_loss, weights="halving", side_weight=Anneal(1, 1))
    for calls in (4, 6):
        result = criterion.breakdown([Deferred(function, x, 2), Deferred(function, x, 8)], target)
        assert (result.weights, function.call_count) == ({"0": 0.5, "1": 1}, calls)


def test_dropout_and_batch_norm_run_as_once():
    torch.manual_seed(0)
    head = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout())
    twin, x, target = copy.deepcopy(head), torch.randn(8, 4), torch.randn(8, 4)

    def noisy(head, target):
        return (head * torch.rand_like(target)).mean()

    criterion, totals = DeepSupervisionLoss([Term(F.mse_loss), Term(noisy, name="noisy")]), []
    for make in (partial(Deferred, head), twin):
        torch.manual_seed(1)
        totals.append(criterion(make(x), target))
    assert_close(*totals)
    assert_close(gradient_of(totals[0], head.parameters()), gradient_of(totals[1], twin.parameters()))
    assert_close(head.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "options",
    [{"heads": "."}, {"stack_dim": 1}, {"per_sample": True}, {"rescale": "output"}, {"weights": "halving"}],
    ids=lambda options: next(iter(options)),
)
def test_other_options_read_it_as_its_tensor(options):
    x, target = torch.randn(2, 3, 4, 4, requires_grad=True), torch.randn(2, 3, 8, 8)
    loss = (lambda heads, _: heads[0].sum() * heads[1].mean()) if "heads" in options else F.mse_loss
    function = (lambda x, size: torch.stack([x, x * size], 1)) if "stack_dim" in options else F.interpolate
    heads = [Deferred(function, x, size) for size in (2, 6)]
    ours, theirs = (DeepSupervisionLoss(loss, **options)(each, target) for each in (heads, [head() for head in heads]))
    assert_same(ours, theirs, [x])


def test_gather_and_check_compute_them():
    model, (ids, labels) = LanguageModel("linear"), tokens()
    assert_close(gather(model(ids))["1"], model(ids)[1]())
    assert check(model, DeepSupervisionLoss(F.cross_entropy, class_dim=-1, main=-1), ids, labels).problems == []


def test_what_could_not_be_computed_again_is_refused():
    x, target = torch.randn(4, 3, requires_grad=True) * 1, torch.tensor([0, 1, 2, 0])
    criterion, factors = DeepSupervisionLoss(F.cross_entropy), iter([1, 9])
    for function in (nn.Linear(3, 3), torch.tanh):
        head = Deferred(function, changed := x.clone())
        changed.relu_()
        with pytest.raises(SupervisionError, match=r"changed in place.*x\.clone\(\)"):
            criterion(head, target)
    with pytest.raises(SupervisionError, match="keeps state"):
        criterion(Deferred(lambda x: x * next(factors), x), target).backward()
    with pytest.raises(SupervisionError, match="no second derivative"):
        torch.autograd.grad(criterion(Deferred(nn.Linear(3, 3), x), target), x, create_graph=True)
    with pytest.raises(SupervisionError, match="one floating-point tensor, but gave a tuple"):
        criterion(Deferred(torch.unbind, x), target)
    with pytest.raises(SupervisionError, match=r"Head 'main'.*out of bounds"):
        criterion(Deferred(nn.Linear(3, 2), x), target)
    with pytest.raises(SupervisionError, match="class_dim=-1"):
        criterion(Deferred(nn.Linear(3, 7), x[None]), target[None])
    with pytest.raises(TypeError, match=r"Deferred\(head, x\)"):
        Deferred(x)
