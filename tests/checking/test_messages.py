"""The troubleshooting page quotes torch and ``check`` as they word it."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from deepsup import DeepSupervisionLoss, check

PAGE = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text(encoding="utf-8")
ENTRIES = re.findall(r"### `(.*?)`\n.*?```text\n(.*?)\n```", PAGE, re.DOTALL)


def function(name, compute, derive):
    def backward(ctx, grad):
        return derive(grad)

    methods = {"forward": staticmethod(lambda ctx, *inputs: compute(*inputs)), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


class Planted(nn.Linear):
    state = 0

    def forward(self, x):
        return self.change(self, super().forward(x))


def keep(model, x):
    model.state = model.state + x.square().mean()
    return x + model.state


def numpy_loss(head, target):
    return torch.tensor(head.numpy().sum())


SAMPLE = function("Sample", lambda x: (x * 1, x.argmax(1)), torch.clone)
SIZED = function("Maxout", lambda x, pieces: x * 1, torch.clone)
UNROUTED = function("Maxout", torch.clone, lambda grad: grad[:, :2])
FAULTS = [
    lambda _, x: SAMPLE.apply(x)[0],
    lambda _, x: SIZED.apply(x, 2),
    lambda _, x: UNROUTED.apply(x),
    keep,
    lambda _, x: x.sigmoid().mul_(2),
    lambda _, x: x.detach(),
    None,
]


@pytest.mark.parametrize(("entry", "change"), list(zip(ENTRIES, FAULTS, strict=True)))
def test_each_entry(entry, change):
    (message, printed), model, x = entry, Planted(4, 4), torch.randn(4, 4)
    model.change = change or (lambda _, x: x)
    loss = nn.MSELoss() if change else numpy_loss
    detached = loss if change else lambda head, target: loss(head.detach(), target)
    problem = check(model, DeepSupervisionLoss(detached), x, x).problems[0]
    assert re.match(".*".join(map(re.escape, printed.split("(...)"))), str(problem))
    with pytest.raises((RuntimeError, TypeError), match=re.escape(message)):  # noqa: PT012
        for _ in range(2):
            loss(model(x), x).backward()
