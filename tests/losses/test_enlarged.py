"""``rescale="output"`` band by band, against ``F.interpolate`` and the loss on what it gives."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.measure import Bench
from deepsup import DeepSupervisionLoss, SampleGradients, SupervisionError
from deepsup.losses import DiceCE
from deepsup.losses._kernels import _bands
from tests.losses.formulas import (
    SIZES,
    any_problem,
    assert_same,
    by_formula,
    channels_last,
    enlarged,
    enlarging,
    every_kind,
    picker,
    problem,
    value_and_gradient,
)


def any_bands(pick):
    return mock.patch.multiple(_bands, _CPU_BAND=pick(2**20, 300, 20), _MANY_CHANNELS=pick(1, 1000))


@every_kind
@settings(max_examples=30)
@given(data=st.data())
def test_our_losses_equal_the_formula_on_the_enlarged_head(kind, data):
    pick = picker(data)
    small, large = pick(*SIZES)
    loss, head, target, mask = any_problem(kind, pick, large)
    head = torch.randn(*head.shape[:2], *small, dtype=torch.float64)
    expected = value_and_gradient(lambda z: by_formula(loss, enlarged(z, large), target, mask), head)
    with any_bands(pick):
        got = value_and_gradient(enlarging(loss, target, mask), pick(head, channels_last(head)))
    assert_same(got, expected, 1e-7)


def any_cross_entropy(pick, classes, size, dtype=torch.float32):
    options = {
        "weight": pick(None, torch.rand(classes, dtype=dtype) + 0.1),
        "ignore_index": pick(-100, 255, 0),
        "label_smoothing": pick(0.0, 0.1, 1.0),
        "reduction": pick("mean", "sum"),
    }
    labels = torch.randint(1, classes, (pick(1, 3), *size))
    labels[..., 0] = options["ignore_index"]
    return pick(nn.CrossEntropyLoss(**options), partial(F.cross_entropy, **options)), labels


@given(data=st.data())
def test_torchs_cross_entropy_keeps_its_values_and_never_sees_the_head(data):
    pick = picker(data)
    (small, large), classes = pick(*SIZES), pick(2, 19)
    loss, labels = any_cross_entropy(pick, classes, large, torch.float64)
    head = torch.randn(len(labels), classes, *small, dtype=torch.float64)
    expected = value_and_gradient(lambda z: loss(enlarged(z, large), labels), head)
    with any_bands(pick), mock.patch.object(F, "interpolate", None):
        assert_same(value_and_gradient(enlarging(loss, labels), head), expected, 1e-7)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(label_smoothing=0.1), DiceCE()], ids=["torch's", "ours"])
def test_the_enlarged_logits_are_never_held(loss, monkeypatch):
    monkeypatch.setattr(_bands, "_CPU_BAND", 2**16)
    head, labels = torch.randn(2, 150, 16, 16), torch.randint(150, (2, 128, 128))
    peak = Bench(torch.device("cpu"), quick=True).peak(lambda: value_and_gradient(enlarging(loss, labels), head))
    assert peak < 4 * 150 * labels.numel() / 5


class Doubled(nn.CrossEntropyLoss):
    def forward(self, head, target):
        return 2 * super().forward(head, target)


def _hooked():
    loss = nn.CrossEntropyLoss()
    loss.register_forward_hook(lambda module, inputs, value: 2 * value)
    return loss


def _patched():
    loss = nn.CrossEntropyLoss()
    loss.forward = lambda head, target: 2 * F.cross_entropy(head, target)
    return loss


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("loss", [Doubled(), _hooked(), _patched(), partial(F.cross_entropy, size_average=False)])
def test_a_cross_entropy_that_may_differ_from_torchs_is_called(loss):
    head, labels = torch.randn(2, 3, 4, 4), torch.randint(3, (2, 8, 8))
    expected = value_and_gradient(lambda z: loss(enlarged(z, (8, 8)), labels), head)
    assert_same(value_and_gradient(enlarging(loss, labels), head), expected)


def test_probabilities_go_to_torchs_cross_entropy():
    head, target = torch.randn(2, 3, 4, 4), torch.rand(2, 3, 8, 8)
    expected = value_and_gradient(lambda z: F.cross_entropy(enlarged(z, (8, 8)), target), head)
    assert_same(value_and_gradient(enlarging(nn.CrossEntropyLoss(), target), head), expected)


@pytest.mark.parametrize(
    ("loss", "label", "message"),
    [
        (nn.CrossEntropyLoss(), 255, "Head '0': The target holds the value 255"),
        (nn.CrossEntropyLoss(torch.ones(2)), 0, "weight tensor should be defined"),
        (nn.CrossEntropyLoss(reduction="none"), 0, "must return a scalar"),
    ],
)
def test_what_torchs_cross_entropy_refuses_stays_refused(loss, label, message):
    with pytest.raises(SupervisionError, match=message):
        enlarging(loss, torch.full((2, 8, 8), label))(torch.randn(2, 3, 4, 4, requires_grad=True))


@pytest.mark.parametrize("weight", [None, torch.tensor([0.0, 1, 1])])
def test_nothing_counted_gives_zero(weight):
    loss, label = nn.CrossEntropyLoss(weight, label_smoothing=0.1), -100 if weight is None else 0
    value, gradient = value_and_gradient(enlarging(loss, torch.full((2, 8, 8), label)), torch.randn(2, 3, 4, 4))
    assert (value, gradient.count_nonzero()) == (0, 0)


@every_kind
def test_second_derivatives_and_a_second_backward(kind):
    loss, head, target = problem(kind, size=(5, 4), dtype=torch.float64)
    function, head = enlarging(loss, target), head[..., :2, :2].detach().requires_grad_()
    assert torch.autograd.gradcheck(function, head, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, head, fast_mode=True)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), DiceCE()], ids=["torch's", "ours"])
def test_a_head_may_be_changed_before_the_backward(loss):
    head, function = torch.randn(2, 3, 4, 4, requires_grad=True), enlarging(loss, torch.randint(3, (2, 8, 8)))
    expected, value = value_and_gradient(function, head), function(head)
    head.detach().sigmoid_()
    assert_same((value, *torch.autograd.grad(value, head)), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchs_cross_entropy_can_still_be_traced_and_differentiated_forward():
    head, other, labels = *torch.randn(2, 2, 3, 4, 4), torch.randint(3, (2, 8, 8))
    function = enlarging(nn.CrossEntropyLoss(reduction="sum"), labels)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(function(forward_ad.make_dual(head, other))).tangent
    assert_same([slope], [(value_and_gradient(function, head)[1] * other).sum()], 1e-4)
    assert_same([torch.jit.trace(function, head)(other), make_fx(function)(head)(other)], [function(other)] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_head_is_enlarged_in_float32(dtype):
    head, loss = torch.randn(2, 5, 6, 6).to(dtype), enlarging(nn.CrossEntropyLoss(), torch.randint(5, (2, 20, 20)))
    with torch.autocast("cpu", dtype):
        value, gradient = value_and_gradient(loss, head)
    expected, expected_gradient = value_and_gradient(loss, head.float())
    assert (value, value.dtype) == (expected, torch.float32)
    assert torch.equal(gradient, expected_gradient.to(dtype))


@pytest.mark.parametrize("mean_over", ["sample", "batch"])
def test_per_sample_norms_equal_a_loop(mean_over):
    check_per_sample_norms(mean_over, "cpu")


def check_per_sample_norms(mean_over, device):
    model, images = nn.Conv2d(2, 4, 3, 3).to(device), torch.randn(3, 2, 9, 9, device=device)
    labels, weight = torch.randint(4, (3, 9, 9), device=device), torch.rand(4, device=device) + 0.1
    labels[0, :6] = 255
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(weight, ignore_index=255), rescale="output")
    with SampleGradients(model, criterion, norms=True, mean_over=mean_over) as samples:
        samples.backward(criterion([model(images)], labels))

    def norm(i):
        total = F.cross_entropy(
            enlarged(model(images[i, None]), (9, 9)), labels[i, None], weight, None, 255, None, "sum"
        )
        counted = labels[i] if mean_over == "sample" else labels
        loss = total / weight[counted[counted != 255]].sum() * (1 if mean_over == "sample" else 3)
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))).norm()

    assert_same([samples.grad_norms], [torch.stack([norm(i) for i in range(3)])], 1e-3)
