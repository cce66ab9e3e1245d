import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from deepsup import DeepSupervisionLoss, SampleGradients, SupervisionError, SupervisionWarning, head_gradients
from tests.toys import Pyramid, gradient_of, pixels


def by_hand(model, x, y, weights, parameters=None):
    losses = [
        w * F.mse_loss(head, F.adaptive_avg_pool2d(y, head.shape[2:]))
        for w, head in zip(weights, model(x), strict=True)
    ]
    vectors = {
        str(i): gradient_of(loss, parameters or model.parameters()) for i, loss in enumerate(losses) if weights[i]
    }
    norms = {name: vector.norm().item() for name, vector in vectors.items()}
    return norms, {name: F.cosine_similarity(vector, vectors["0"], 0, 0).item() for name, vector in vectors.items()}


def assert_same(found, expected, **tolerance):
    assert list(found) == [pytest.approx(values, **tolerance or {"rel": 1e-4}) for values in expected]


@pytest.mark.parametrize("part", ["", "stem"])
def test_equals_a_backward_for_each_head_and_leaves_the_step_as_it_was(part):
    model, (x, y), weights = Pyramid(), pixels(4), [1, 0.5, 0]
    criterion, outputs = DeepSupervisionLoss(nn.MSELoss(), rescale="area", weights=weights), model(x)
    found = head_gradients(criterion, outputs, y, model.get_submodule(part).parameters())
    assert_same(found, by_hand(model, x, y, weights, list(model.get_submodule(part).parameters())))
    assert all(parameter.grad is None for parameter in model.parameters())
    criterion(outputs, y).backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [1e-7, 1e3])
def test_float16_neither_underflows_nor_overflows(size, device):
    model, (x, y) = Pyramid().to(device), (tensor.to(device) for tensor in pixels(4))
    with torch.autocast(device, torch.float16):
        outputs = [head.float() for head in model(x)]
    criterion = DeepSupervisionLoss(nn.MSELoss(), rescale="area", weights=size)
    norms, cosines = head_gradients(criterion, outputs, y, model.parameters())
    expected = by_hand(model, x, y, [size] * 3)
    assert norms == pytest.approx(expected[0], rel=2e-2, abs=0)
    assert cosines == pytest.approx(expected[1], abs=2e-2)


def test_no_state_moves():
    scalarization = pytest.importorskip("torchjd.scalarization")
    model, (x, y) = Pyramid(partial(nn.BatchNorm2d)), pixels(4)
    criterion = DeepSupervisionLoss(nn.MSELoss(), combine=scalarization.DWA(0.1))
    outputs = checkpoint(model, x, use_reentrant=False)
    before = copy.deepcopy((model.state_dict(), vars(criterion.combine), criterion.state_dict()))
    head_gradients(criterion, outputs, y, model.parameters())
    assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert (vars(criterion.combine), criterion.state_dict()) == before[1:]


def test_inside_sample_gradients_it_is_no_second_batch():
    model, (x, y), criterion = Pyramid(), pixels(4), DeepSupervisionLoss(nn.MSELoss(), rescale="area")
    expected = by_hand(model, x, y, [1, 1, 1])
    with SampleGradients(model, criterion, max_norm=1e-3) as samples:
        outputs = model(x)
        loss = criterion(outputs, y)
        assert_same(head_gradients(criterion, outputs, y, model.parameters()), expected)
        samples.backward(loss)
    assert torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm() <= 1e-3


def test_mistakes_are_refused_and_a_tie_is_said():
    model, (x, y), criterion = Pyramid(), pixels(4), DeepSupervisionLoss(nn.MSELoss())
    for parameters, error, message in [
        (model, TypeError, r"\.parameters\(\)"),
        (model.named_parameters(), TypeError, "holds a tuple"),
        (iter(()), SupervisionError, "empty after one use"),
        (Pyramid().parameters(), SupervisionError, "No head depends"),
    ]:
        with pytest.raises(error, match=message):
            head_gradients(criterion, model(x), y, parameters)
    with torch.no_grad():
        outputs = model(x)
    with pytest.raises(SupervisionError, match="outside no_grad"):
        head_gradients(criterion, outputs, y, model.parameters())
    with pytest.warns(SupervisionWarning, match="no cosines"):
        assert head_gradients(criterion, [model(x)[0]] * 2, y, model.parameters())[1] == {}


def test_inside_sample_gradients_it_measures_that_blocks_loss():
    model, x, labels = nn.Linear(2, 2), torch.randn(4, 2), torch.tensor([0, 0, 0, 1])
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(torch.tensor([1.0, 20])))
    with SampleGradients(model, criterion, mean_over="sample") as samples:
        norms, _ = head_gradients(criterion, model(x), labels, model.parameters())
        samples.backward(criterion(model(x), labels))
    assert norms["main"] == pytest.approx(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
