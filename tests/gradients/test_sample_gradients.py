import copy
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from deepsup import DeepSupervisionLoss, SampleGradients, SupervisionError
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, HeatmapMSE
from tests.toys import Pyramid, gradient_of, pixels

slow_is_fine = pytest.mark.filterwarnings("ignore:.*exact but slow")


def grad_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def one_at_a_time(model, criterion, x, y):
    return torch.stack(
        [gradient_of(criterion(model(a[None]), b[None]), model.parameters()) for a, b in zip(x, y, strict=True)]
    )


def clipped(gradients, max_norm):
    return (gradients * (max_norm / gradients.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)


@pytest.fixture
def problem():
    return Pyramid(), DeepSupervisionLoss(nn.MSELoss(), rescale="area", weights="halving"), *pixels(6)


@pytest.mark.parametrize("send", [lambda samples, loss: samples.backward(loss), lambda _, loss: loss.backward()])
@pytest.mark.parametrize("clips", [False, True])
def test_one_block_serves_many_steps_and_any_backward(problem, send, clips):
    model, criterion, x, y = problem
    gradients = one_at_a_time(*problem)
    max_norm = gradients.norm(dim=1).median().item() if clips else None
    with SampleGradients(model, criterion, norms=True, max_norm=max_norm) as samples:
        for part in (slice(0, 4), slice(4, 6)):
            model.zero_grad()
            send(samples, criterion(model(x[part]), y[part]) / 3)
            assert_close(samples.grad_norms, gradients[part].norm(dim=1))
            assert_close(grad_of(model) * 3, clipped(gradients[part], max_norm or torch.inf))
            with torch.no_grad():
                criterion(model(x), y)
    assert samples.losses.shape == (2,)
    assert not any(module._forward_hooks for module in model.modules())
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("max_norm", [None, 1e-7])
def test_under_autocast_with_a_scaler_that_it_never_sees(device, max_norm):
    model, (x, y) = Pyramid().to(device), (tensor.to(device) for tensor in pixels(6))
    criterion = DeepSupervisionLoss(lambda head, target: F.mse_loss(head, target) * 1e-7, rescale="area")
    gradients, scaler = one_at_a_time(model, criterion, x, y), torch.amp.GradScaler(device, init_scale=2.0**30)
    with SampleGradients(model, criterion, norms=True, max_norm=max_norm) as samples:
        with torch.autocast(device, torch.float16):
            loss = criterion(model(x), y)
        samples.backward(loss, lambda loss: scaler.scale(loss).backward())
    assert_close(samples.grad_norms, gradients.norm(dim=1), rtol=1e-2, atol=0)
    expected = clipped(gradients, max_norm or torch.inf)
    assert (grad_of(model) / 2.0**30 - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_activation_checkpointing_and_a_loss_factor_of_0(problem, device):
    model, criterion, x, y = (each.to(device) for each in problem)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        gradients = one_at_a_time(model, criterion, x, y)
        with SampleGradients(model, criterion, max_norm=0.1) as samples:
            for factor in (1, 0):
                samples.backward(factor * criterion(checkpoint(model, x, use_reentrant=False), y))
                assert_close(samples.grad_norms, gradients.norm(dim=1))
                assert_close(grad_of(model), clipped(gradients, 0.1))


def labelled(ignore_index=None):
    labels = torch.randint(2, (6, 8, 8))
    labels[:3, :6] = 0
    if ignore_index is not None:
        labels[0], labels[1, 2:] = ignore_index, ignore_index
    return labels


def masked(target):
    mask = torch.rand(6, 1, 8, 8) < torch.linspace(0, 1, 6).view(6, 1, 1, 1)
    return {"target": target, "mask": mask}


UNEVEN = {
    "class weights": lambda: (nn.CrossEntropyLoss(torch.tensor([1.0, 20])), labelled()),
    "a weight of 0": lambda: (nn.CrossEntropyLoss(torch.tensor([0.0, 2]), label_smoothing=0.1), labelled()),
    "ignore_index": lambda: (partial(F.cross_entropy, ignore_index=255), labelled(255)),
    "padding": lambda: (nn.CrossEntropyLoss(), labelled(-100)),
    "sum": lambda: (nn.L1Loss(reduction="sum"), pixels(6)[1]),
    "dice": lambda: (DiceCE(ignore_index=9, class_weight=[1, 5], ce_weight=2), labelled(9)),
    "dice with a mask": lambda: (DiceBCE(), masked(torch.rand(6, 2, 8, 8))),
    "balanced": lambda: (BalancedBCE(ignore_index=2), labelled(2)[:, None].expand(-1, 2, -1, -1)),
    "heatmaps": lambda: (HeatmapMSE(), masked(pixels(6)[1])),
}


@pytest.mark.parametrize("rescale", ["auto", "output"])
@pytest.mark.parametrize("kind", UNEVEN)
def test_the_default_keeps_the_batchs_gradient_and_mean_over_sample_does_not(kind, rescale):
    loss, target = UNEVEN[kind]()
    options = {"target": "target", "mask": "mask"} if isinstance(target, dict) else {}
    model, x, criterion = Pyramid(), pixels(6)[0], DeepSupervisionLoss(loss, rescale=rescale, **options)
    total = criterion(model(x), target)
    expected = gradient_of(total, model.parameters())

    def step(**options):
        model.zero_grad()
        with SampleGradients(model, criterion, norms=True, **options) as samples:
            samples.backward(criterion(model(x), target))
        return grad_of(model), samples.losses

    gradient, losses = step()
    assert_close(gradient, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())
    assert_close(losses.mean(), total)
    by_sample = step(mean_over="sample")[0]
    assert not torch.allclose(by_sample, expected, rtol=1e-2)


def test_another_loss_is_refused_unless_it_is_a_mean_over_samples():
    def contrastive(head, _):
        flat = head.flatten(1)
        return F.cross_entropy(flat @ flat.T / 100, torch.arange(len(flat)))

    model, (x, y) = Pyramid(), pixels(6)

    def step(loss, mean_over="batch"):
        criterion = DeepSupervisionLoss(loss)
        with SampleGradients(model, criterion, mean_over=mean_over) as samples:
            samples.backward(criterion(model(x), y))

    with pytest.raises(SupervisionError, match="contrastive on each sample"):
        step(contrastive)
    step(contrastive, "sample")
    for plain_mean in (lambda head, target: (head - target).abs().mean(), nn.CrossEntropyLoss(), nn.HuberLoss()):
        step(plain_mean)


@slow_is_fine
def test_a_linear_gradient_hook_counts_and_another_is_refused(problem):
    model, criterion, x, y = problem
    weight = model.stem[0].weight
    handle = weight.register_hook(lambda gradient: gradient * torch.linspace(0, 9, 4).view(4, 1, 1, 1))
    gradients = one_at_a_time(*problem)
    with SampleGradients(model, criterion, max_norm=0.5) as samples:
        samples.backward(criterion(model(x), y))
    assert_close(samples.grad_norms, gradients.norm(dim=1))
    assert_close(grad_of(model), clipped(gradients, 0.5))
    handle.remove()
    weight.register_hook(torch.sign)
    with (
        pytest.raises(RuntimeError, match=r"'stem\.0\.weight'.*not linear"),
        SampleGradients(model, criterion, True) as samples,
    ):
        samples.backward(criterion(model(x), y))


def test_what_would_go_unclipped_is_refused(problem):
    model, criterion, x, y = problem
    early = criterion(model(x), y)
    with pytest.raises(SupervisionError, match="saw no training call"), SampleGradients(model, criterion) as samples:
        samples.backward(early)
    with SampleGradients(model, criterion, max_norm=1):
        late = criterion(model(x), y)
    with pytest.raises(SupervisionError, match="comes after SampleGradients has ended"):
        late.backward()
    with pytest.raises(SupervisionError, match="saw no training step"), SampleGradients(model, criterion, max_norm=1):
        F.mse_loss(model(x)[0], y).backward()
    with (
        pytest.raises(SupervisionError, match="not made from it"),
        SampleGradients(model, criterion, max_norm=1) as samples,
    ):
        samples.backward(sum(criterion.breakdown(model(x), y).losses.values()))
    with (
        pytest.raises(SupervisionError, match="outside the model"),
        SampleGradients(model.stem, criterion, True) as samples,
    ):
        samples.backward(criterion(model(x), y))
    with pytest.raises(AttributeError, match="reads max_norm= once"):
        samples.max_norm = 2
    with pytest.raises(ValueError, match="mean_over must be"):
        SampleGradients(model, criterion, mean_over="pixel")


def test_norms_of_a_loss_that_goes_round_the_total(problem):
    model, criterion, x, y = problem
    gradients = one_at_a_time(*problem)
    with SampleGradients(model, criterion, norms=True) as samples:
        samples.backward(sum(criterion.breakdown(model(x), y).losses.values()))
    assert_close(samples.grad_norms, gradients.norm(dim=1))


class Meddling(Pyramid):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        if self.how == "functional_call":
            return functional_call(self.stem, {"0.weight": 3 * self.stem[0].weight}, x)[:, :2]
        heads = super().forward(x)
        heads[1].register_hook(lambda gradient: 10 * gradient)
        return heads


@slow_is_fine
@pytest.mark.parametrize("how", ["a hook on an output", "functional_call"])
def test_clipping_holds_whatever_the_network_does_around_a_layer(problem, how):
    model, (_, criterion, x, y) = Meddling(how), problem
    gradients = one_at_a_time(model, criterion, x, y)
    with SampleGradients(model, criterion, max_norm=0.1) as samples:
        samples.backward(criterion(model(x), y))
    assert_close(samples.grad_norms, gradients.norm(dim=1))


@slow_is_fine
def test_mixing_by_a_slice_that_starts_empty_is_found(problem):
    _, criterion, x, y = problem
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1))

    def forward(width):
        features = model[:2](x).clone()
        features[..., :width] = features.flip(0)[..., :width]
        return model[2](features)

    for width in (0, 4):
        losses = (forward(width) - y).square().mean((1, 2, 3))
        with SampleGradients(model, criterion, norms=True) as samples:
            samples.backward(criterion(forward(width), y))
        assert_close(samples.grad_norms, torch.stack([gradient_of(each, model.parameters()).norm() for each in losses]))


def test_a_call_without_a_backward_leaves_nothing_and_two_in_one_backward_are_refused(problem):
    model, criterion, x, y = problem
    gradients = one_at_a_time(*problem)
    with SampleGradients(model, criterion, max_norm=0.1) as samples:
        skipped = x.clone()
        storage = weakref.ref(skipped.untyped_storage())
        criterion(model(skipped), y)
        del skipped
        outputs = model(x)
        loss = criterion(outputs, y)
        criterion(outputs, y + 1)
        assert storage() is None
        samples.backward(loss)
        assert_close(samples.grad_norms, gradients.norm(dim=1))
        assert_close(samples.losses.mean(), loss)
        assert_close(grad_of(model), clipped(gradients, 0.1))
        with pytest.raises(SupervisionError, match="this backward has several"):
            samples.backward(criterion(model(x), y) + criterion(model(x), y))


def test_a_copy_made_inside_the_block_records_nothing(problem):
    model, criterion, x, y = problem
    with SampleGradients(model, criterion, norms=True) as samples:
        loss = criterion(model(x), y)
        twin = copy.deepcopy(model)
        samples.backward(loss)
    x = x.clone()
    storage = weakref.ref(x.untyped_storage())
    twin(x)
    del x
    assert storage() is None


def test_the_comparison_sees_the_whole_first_batch_once_and_leaves_the_losss_state():
    class Counting(nn.Module):
        calls, weight = 0, None

        def forward(self, head, labels):
            self.calls += 1
            calls.append(len(head))
            return F.cross_entropy(head, labels, self.weight)

    def step(criterion):
        with SampleGradients(model, criterion) as samples:
            samples.backward(criterion(model(torch.randn(8, 2)), torch.tensor([0] * 7 + [1])))

    model, calls, criterion = nn.Linear(2, 2), [], DeepSupervisionLoss(Counting())
    step(criterion)
    step(criterion)
    assert (calls.count(8), criterion.terms[0].loss.calls) == (1, 16)
    criterion.terms[0].loss = weighted = Counting()
    weighted.weight = torch.tensor([1.0, 20])
    with pytest.raises(SupervisionError, match="mean_over='sample'"):
        step(criterion)
    for parameter in model.parameters():  # as a ViT's head starts: every sample costs log 2, whatever its weight
        nn.init.zeros_(parameter)
    with pytest.raises(SupervisionError, match="mean_over='sample'"):
        step(criterion)


def test_a_target_that_learns_gets_its_gradient(problem):
    model, criterion, x, y = problem
    expected = gradient_of(criterion(model(x), y.requires_grad_()), [y])
    with SampleGradients(model, criterion) as samples:
        samples.backward(criterion(model(x), y))
    assert_close(y.grad.flatten(), expected)


def test_a_total_that_is_changed_in_place_and_a_later_step_that_goes_round_it(problem):
    model, criterion, x, y = problem
    norms = one_at_a_time(*problem).norm(dim=1)
    with SampleGradients(model, criterion, norms=True) as samples:
        outputs = model(x)
        loss = criterion(outputs, y)
        loss += outputs[0].square().sum()
        samples.backward(loss)
        assert_close(samples.grad_norms, norms)
        first, _ = criterion.breakdown(model(x), y), criterion(model(x), y + 9)
        with pytest.raises(SupervisionError, match="not made from it"):
            samples.backward(sum(first.losses.values()))
    with pytest.raises(SupervisionError, match="did not clip"), SampleGradients(model, criterion, max_norm=1):  # noqa: PT012
        criterion(model(x), y).backward()
        sum(criterion.breakdown(model(x), y).losses.values()).backward()


def test_only_a_backward_that_fills_gradients_counts_as_going_round_the_total():
    model, criterion, x, y = (
        nn.Linear(3, 1),
        DeepSupervisionLoss(nn.MSELoss()),
        torch.ones(4, 3),
        torch.full((4, 1), 99.0),
    )
    with SampleGradients(model, criterion, max_norm=1) as samples:
        torch.autograd.grad(criterion.breakdown(model(x.requires_grad_()), y).losses["main"], x)
        samples.backward(criterion(model(x), y))
        assert model.bias.grad.item() == pytest.approx(-0.5)
        earlier, _ = criterion.breakdown(model(x), y), criterion(model(x), y)
        with pytest.raises(SupervisionError, match="did not clip"):
            earlier.losses["main"].backward()


@pytest.mark.parametrize(
    "edits",
    [
        {"padding": (0, 0)},
        {"padding": 2, "dilation": 2, "stride": 2},
        {"padding": "same", "dilation": (1, 2)},
        {"weight": nn.Parameter(torch.ones(2, 1, 5, 5))},
        {"padding": (0, 0), "padding_mode": "reflect"},
    ],
)
def test_norms_follow_a_convolution_that_was_edited(edits):
    model, criterion = nn.Conv2d(1, 2, 3, padding=1), DeepSupervisionLoss(nn.MSELoss())
    for name, value in edits.items():
        setattr(model, name, value)
    x = torch.randn(3, 1, 8, 8)
    y = torch.randn_like(model(x))
    expected = [gradient_of(criterion(model(x[[i]]), y[[i]]), model.parameters()).norm() for i in range(3)]
    with SampleGradients(model, criterion, norms=True) as samples:
        samples.backward(criterion(model(x), y))
    assert_close(samples.grad_norms, torch.stack(expected))


def test_an_array_as_target_is_cut_by_sample_and_an_object_is_refused():
    model, x, y = nn.Linear(2, 3), torch.randn(4, 2), torch.randn(4, 3)
    criterion = DeepSupervisionLoss(
        lambda head, target: (head - torch.as_tensor(getattr(target, "y", target))).abs().mean()
    )
    with SampleGradients(model, criterion, mean_over="sample") as samples:
        samples.backward(criterion(model(x), y.numpy()))
        assert_close(samples.losses, (model(x) - y).abs().mean(1))
        with pytest.raises(SupervisionError, match="can't be cut by sample"):
            criterion(model(x), SimpleNamespace(y=y))
