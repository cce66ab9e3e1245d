import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, PerSampleBackward, SupervisionError, Term
from deepsup.losses import ExternalLoss
from tests.toys import loader, regressor, trainer, weights_of


def mse(head, target):
    return ((head - target) ** 2).mean(), 2 * (head - target) / head.size


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"accumulate_grad_batches": 2},
        lambda: {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))]},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"callbacks": [PerSampleBackward(max_norm=0.5)]},
    ],
)
def test_it_trains_like_the_torch_loss(options):
    ours, theirs = regressor(loss=ExternalLoss(mse)), regressor()
    for module in (ours, theirs):
        trainer(**options()).fit(module, loader(), loader())
    assert_close(weights_of(ours), weights_of(theirs))


def test_all_heads_at_once_beside_an_ordinary_term():
    def product(heads, _):
        a, (b, index) = heads["a"], heads["rest"]
        assert index.dtype == np.int64
        return (a * b).sum(), {"a": b, "rest": [a, None]}

    a, b = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    terms = [Term(ExternalLoss(product), heads=".", weights=0.5), Term(F.l1_loss, heads="a")]
    total = DeepSupervisionLoss(terms)({"a": a, "rest": (b, torch.arange(2))}, torch.zeros(2, 3))
    expected = 0.5 * (a * b).sum() + a.abs().mean()
    assert_close(total, expected)
    assert_close(torch.autograd.grad(total, (a, b)), torch.autograd.grad(expected, (a, b)))


def test_the_function_cannot_damage_the_live_tensors():
    buffer = np.zeros(2, np.float32)

    def vandal(head, target, mask):
        buffer[:] = head
        head[:] = target[:] = mask[:] = 9
        return 0.0, buffer

    heads = [torch.full((2,), value, requires_grad=True) for value in (1.0, 2.0)]
    target, mask = torch.zeros(2), torch.ones(2)
    DeepSupervisionLoss(ExternalLoss(vandal), target=0, mask=1)(heads, (target, mask)).backward()
    assert [x.tolist() for x in (*heads, target, mask)] == [[1, 1], [2, 2], [0, 0], [1, 1]]
    assert [head.grad.tolist() for head in heads] == [[1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((1.0, {"a": np.ones(3), "b": np.ones((2, 3))}), r"for 'a' must be an array of shape \(2, 3\), but is \(3,\)"),
        ((1.0, {"a": np.ones((2, 3))}), "container with 'a', 'b'"),
        ((1.0, np.ones((2, 3))), "container with 'a', 'b'"),
        ((1.0, {"a": np.ones((2, 3)), "b": np.full((2, 3), np.nan)}), "for 'b' is not finite"),
        (1.0, "container with 'a', 'b'"),
        ((np.ones(2), None), "one number"),
    ],
)
def test_a_wrong_gradient_names_the_head(result, message):
    outputs = {"pair": {key: torch.ones(2, 3, requires_grad=True) for key in "ab"}}
    with pytest.raises(SupervisionError, match=f"Head 'pair': .*{message}"):
        DeepSupervisionLoss(ExternalLoss(lambda *_: result), heads="pair")(outputs)


@pytest.mark.parametrize("result", [2.5, (2.5, None)])
def test_validation_needs_no_gradient(result):
    assert ExternalLoss(lambda *_: result)(torch.ones(2)) == 2.5


def test_a_second_derivative_is_refused():
    head = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ExternalLoss(mse)(head, torch.zeros(2)), head, create_graph=True)
