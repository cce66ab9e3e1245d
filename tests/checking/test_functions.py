"""Faults planted in custom Functions, and sound Functions that must raise no alarm."""

import numpy as np
import pytest
import torch
from torch import nn

from deepsup import DeepSupervisionLoss, check
from deepsup.losses import ExternalLoss


def function(forward, backward, name="Planted"):
    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )


def saving(compute):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return compute(x)

    return forward


def elementwise(compute, slope):
    return function(saving(compute), lambda ctx, grad: grad * slope(*ctx.saved_tensors))


class Apply(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.call = apply

    def forward(self, x):
        result = self.call(x)
        return result[0] if isinstance(result, tuple) else result


def problems(*applies, **options):
    """The ReLU gives the Function zeros that tie and sit on kinks."""
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), *map(Apply, applies), nn.LazyLinear(1))
    x = torch.randn(16, 8)
    model(x)
    return check(model, DeepSupervisionLoss(nn.MSELoss()), x, torch.randn(16, 1), **options).problems


def maxout(share):
    def backward(ctx, grad):
        groups = ctx.saved_tensors[0].unflatten(1, (-1, 4))
        winners = groups == groups.amax(2, keepdim=True)
        return (grad[..., None] * winners / (winners.sum(2, keepdim=True) if share else 1)).flatten(1)

    return function(saving(lambda x: x.unflatten(1, (-1, 4)).amax(2)), backward)


def fails(ctx, grad):
    raise KeyError("oops")


FAULTS = {
    "takes too few": (function(lambda ctx, x: (x * 2, x.argmax(1)), lambda ctx, g: g * 2), "takes the wrong number"),
    "takes too many": (function(lambda ctx, x: x * 2, lambda ctx, g, h: g * 2), "takes the wrong number"),
    "returns too many": (function(lambda ctx, x: x * 2, lambda ctx, g: (g * 2, g)), "returns the wrong number"),
    "saved tensor": (
        function(saving(torch.square), lambda ctx, g: ctx.saved_tensors[0].mul_(2) * g),
        "changes a saved",
    ),
    "incoming gradient": (function(lambda ctx, x: x * 2, lambda ctx, g: g.mul_(2)), "changes the incoming"),
    "raises": (function(lambda ctx, x: x * 2, fails), "raises KeyError: 'oops'"),
    "wrong shape": (function(lambda ctx, x: x * 2, lambda ctx, g: g[:, :3]), "invalid gradient"),
    "half the slope": (elementwise(torch.square, lambda x: x), "finite differences"),
    "two percent off": (elementwise(torch.sin, lambda x: 1.02 * x.cos()), "finite differences"),
    "no gradient": (function(lambda ctx, x: x * 2, lambda ctx, g: None), "finite differences"),
    "wrong in float32": (elementwise(lambda x: x.float().sin(), torch.sin), "finite differences"),
    "wrong and random": (function(lambda ctx, x: x + torch.randn_like(x), lambda ctx, g: -g), "finite differences"),
    "straight through": (function(lambda ctx, x: x.round(), lambda ctx, g: g), "finite differences"),
    "not finite": (elementwise(torch.sqrt, lambda x: 0.5 / x.sqrt()), "not finite"),
    "ties count twice": (maxout(share=False), "where input values tie"),
    "unmarked index": (
        function(lambda ctx, x: (x * 2, x.argmax(1).float()), lambda ctx, g, _: g * 2),
        "mark_non_differentiable",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named(name):
    planted, message = FAULTS[name]
    (problem,) = (problem for problem in problems(planted.apply) if problem.place.startswith("Function"))
    assert problem.place == "Function Planted in module '2'"
    assert message in str(problem)


def test_too_few_returned_gradients():
    planted = function(lambda ctx, x, factor: x * factor, lambda ctx, grad: grad * 2)
    (problem,) = problems(lambda x: planted.apply(x, 2))
    assert "returns the wrong number of gradients: forward has 2 inputs" in problem.what


class Modern(torch.autograd.Function):
    @staticmethod
    def forward(x, power=2):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.x, ctx.power = inputs

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.power * ctx.x ** (ctx.power - 1), None


def median_backward(ctx, grad):
    (x,) = ctx.saved_tensors
    return torch.zeros_like(x).scatter(1, x[:, :3].median(1, keepdim=True).indices, grad)


SOUND = {
    "relu": elementwise(torch.relu, lambda x: x > 0),
    "relu, other subgradient": elementwise(torch.relu, lambda x: x >= 0),
    "abs": elementwise(torch.abs, torch.sign),
    "clamp": elementwise(lambda x: x.clamp(0, 0.5), lambda x: (x > 0) & (x < 0.5)),
    "maxout with shared ties": maxout(share=True),
    "median": function(saving(lambda x: x[:, :3].median(1, keepdim=True).values), median_backward),
    "torch noise": function(lambda ctx, x: x + torch.randn_like(x), lambda ctx, g: g),
    "numpy noise": function(lambda ctx, x: x + np.random.rand(), lambda ctx, g: g),
    "own generator": function(lambda ctx, x: x + np.random.default_rng().normal(), lambda ctx, g: g),
    "float32 inside": elementwise(lambda x: x.float().relu().exp(), lambda x: x.exp() * (x > 0)),
    "half inside": elementwise(lambda x: x.half().tanh().to(x.dtype), lambda x: 1 - x.tanh() ** 2),
    "float32 only": function(lambda ctx, x: x @ torch.eye(8), lambda ctx, g: g),
    "setup_context": Modern,
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("seed", range(3))
def test_no_false_alarm(name, seed):
    torch.manual_seed(seed)
    assert problems(SOUND[name].apply) == []


def test_infinite_outputs_hide_no_wrong_gradient():
    masking = function(lambda ctx, x: (3 * x).index_fill(1, torch.tensor([0]), -torch.inf), lambda ctx, g: -g)
    (problem,) = problems(masking.apply, lambda x: x.softmax(1))
    assert "finite differences" in problem.what


def test_a_wrong_slope_hides_no_other_fault():
    found = problems(FAULTS["half the slope"][0].apply, lambda x: x.sigmoid().mul_(2))
    assert [problem.place for problem in found] == ["Function Planted in module '2'", "Head 'main'"]


def test_a_surrogate_skips_only_the_comparison():
    assert problems(FAULTS["straight through"][0].apply, surrogate=["Planted"]) == []
    planted = function(lambda ctx, x: x.round(), lambda ctx, g: g.mul_(2))
    (problem,) = problems(planted.apply, surrogate=[planted])
    assert "incoming" in problem.what


def test_all_faults_at_once_and_the_functions_are_left_alone():
    faulty = [FAULTS[name][0] for name in ("incoming gradient", "half the slope", "raises")]
    forwards = [vars(planted)["forward"] for planted in faulty]
    assert [problem.place[-2] for problem in problems(*(planted.apply for planted in faulty))] == ["2", "3", "4"]
    assert [vars(planted)["forward"] for planted in faulty] == forwards


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("power", [1, 2])
def test_external_losses(dtype, power):
    def distance(head, target):
        error = (head - target).astype(dtype)
        return (abs(error) ** power).mean(), power * np.sign(error) * abs(error) ** (power - 1) / error.size

    def forgets_the_mean(head, target):
        value, gradient = distance(head, target)
        return value, gradient * head.size

    def found(fn, **options):
        batch = torch.randn(2, 1, 32, 32), torch.randn(2, 1, 32, 32)
        return check(nn.Conv2d(1, 1, 1), DeepSupervisionLoss(ExternalLoss(fn)), *batch, **options).problems

    assert found(distance) == found(forgets_the_mean, surrogate=[forgets_the_mean]) == []
    assert "Head 'main': the gradient of ExternalLoss forgets_the_mean is wrong" in str(found(forgets_the_mean)[0])
    assert "must be an array of shape" in found(lambda head, _: (0.0, head[0]))[0].what
