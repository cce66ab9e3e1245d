import copy
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from deepsup import DeepSupervisionLoss, check
from deepsup.losses import DiceCE
from tests.toys import Pyramid, gradient_of, pixels


class Planted(Pyramid):
    def __init__(self, change):
        super().__init__()
        self.change, self.state = change, 0

    def forward(self, x):
        return self.change(self, *super().forward(x))


def report_on(change, loss=None, target=None, **options):
    x, y = pixels(4)
    return check(
        Planted(change), DeepSupervisionLoss(loss or nn.MSELoss(), **options), x, y if target is None else target
    )


def unchanged(model, *heads):
    return heads


def keeps_state(model, a, b, c):
    model.state = 0.5 * model.state + c.mean()
    return a + model.state, b, c


def overwrites(model, a, b, c):
    return a, b, c.sigmoid().mul_(2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            lambda m, a, b, c: (a, b, c.detach()),
            ["Head '2': it is supervised but has no gradient", "Module 'down.1.0'", "Module 'heads.2'"],
        ),
        (lambda m, a, b, c: (a, c), ["Module 'heads.1': no head reaches 'heads.1.weight', 'heads.1.bias', which DDP"]),
        (lambda m, a, b, c: (a, b / 0, c), ["Head '1': it holds NaN or infinity"]),
        (lambda m, a, b, c: (a, b, c.round()), ["Head '2': its gradient is exactly zero"]),
        (lambda m, a, b, c: (a, b, (c * 0).sqrt()), ["Head '2': its gradient is not finite"]),
        (
            lambda m, a, b, c: (a[:, :1], b[:1], c),
            ["Head '0': it has shape (4, 1, 8, 8)", "Head '1': it has shape (1, 2, 4, 4)"],
        ),
        (lambda m, a, b, c: a + b, ["Forward: it raises RuntimeError"]),
        (lambda m, a, b, c: None, ["Criterion: The network's output has no head"]),
        (keeps_state, ["Attribute 'state': it is kept from one step"]),
        (overwrites, ["Head '2': its backward raises RuntimeError: one of the variables"]),
    ],
)
def test_each_fault_is_named(change, expected):
    found = report_on(change).problems
    assert [str(problem)[: len(start)] for problem, start in zip(found, expected, strict=True)] == expected


def test_a_target_that_does_not_fit_hides_no_other_fault():
    found = report_on(lambda m, a, b, c: (keeps_state(m, a, b, c)[0], c[:, :1])).problems
    assert [problem.place for problem in found] == ["Head '1'", "Module 'heads.1'", "Attribute 'state'"]


def test_lazy_modules_and_expanded_buffers_survive():
    model, x = nn.Sequential(nn.LazyLinear(2)).eval(), torch.randn(4, 2)
    model.register_buffer("grid", torch.arange(4.0).expand(4, 4))
    assert check(model, DeepSupervisionLoss(nn.MSELoss()), x, x).problems == []
    assert (model(x).shape, model[0].training) == (x.shape, False)


def test_faults_of_the_loss():
    assert "its loss is not finite" in report_on(unchanged, lambda head, _: head.log().mean()).problems[0].what
    assert "its loss has no gradient" in report_on(unchanged, lambda head, _: head.detach().mean()).problems[0].what


def test_a_vanishing_foreground_and_blended_labels():
    labels = torch.zeros(4, 8, 8, dtype=torch.long)
    labels[:, 1, 1] = 1
    report = report_on(unchanged, DiceCE(), labels)
    assert [(p.place, "vanishes" in p.what) for p in report.problems] == [("Head '2'", True)]
    assert re.findall(r"\d+%", str(report)) == ["100%", "100%", "0%"]
    assert report_on(unchanged, DiceCE(), labels, rescale="max").problems == []
    blended = [p.place for p in report_on(unchanged, DiceCE(), labels, rescale="area").problems if "blends" in p.what]
    assert blended == ["Head '1'", "Head '2'"]


def test_the_table_shows_what_a_step_would():
    model, (x, y) = Pyramid(), pixels(4)
    report = check(model, DeepSupervisionLoss(nn.MSELoss(), rescale="area", weights=[1, 0.5, 0]), x, y)
    loss = F.mse_loss(model(x)[1], F.avg_pool2d(y, 2))
    norm = gradient_of(0.5 * loss, model.parameters()).norm()
    assert (
        " ".join(str(report).splitlines()[2].split()) == f"1 (4, 2, 4, 4) (4, 2, 4, 4) area {loss:.4g} 0.5 {norm:.4g}"
    )
    assert str(report).endswith("No problems found.")


def test_everything_is_afterwards_as_it_was():
    class Restless(Pyramid):
        def forward(self, x):
            self.history.append(random.random() + np.random.rand())
            self.average += self.stem(x.clone()).mean()
            return super().forward(F.dropout(x.mul_(2)))

    model, (x, y) = Restless(partial(nn.BatchNorm2d)).eval(), pixels(4)
    model.history = []
    model.register_buffer("average", torch.zeros(()))
    model.heads.train()
    model.stem[0].bias.grad = gradient = torch.ones(4)
    state, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[2]
    problems = check(model, DeepSupervisionLoss(lambda head, _: head.mean() + model.average), x, y).problems
    assert problems[-1].place == "Attribute 'average'"
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]
    assert gradient.tolist() == [1] * 4
    assert model.history == []
    assert not model.average.requires_grad
    assert torch.equal(x, pixels(4)[0])
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert (random.getstate(), np.random.get_state()[2]) == generators[1:]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_no_problem(reentrant):
    class Checkpointed(Pyramid):
        def forward(self, x):
            features = checkpoint(self.down[1], self.down[0](self.stem(x)), use_reentrant=reentrant)
            return [head(features) for head in self.heads]

    assert check(Checkpointed(), DeepSupervisionLoss(nn.MSELoss()), *pixels(4)).problems == []


def test_torchvisions_networks_are_sound():
    x, criterion = torch.randn(2, 3, 32, 32), DeepSupervisionLoss(nn.CrossEntropyLoss())
    googlenet = torchvision.models.googlenet(num_classes=3, init_weights=False)
    deeplab = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, aux_loss=True)
    assert check(googlenet, criterion, x, torch.tensor([0, 1])).problems == []
    assert check(deeplab, criterion, x, torch.randint(0, 21, (2, 32, 32))).problems == []


def test_monais_networks_are_sound():
    nets = pytest.importorskip("monai.networks.nets")
    batch = torch.randn(2, 1, 32, 32), torch.randint(0, 3, (2, 1, 32, 32))
    dynunet = nets.DynUNet(2, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [4] * 4, deep_supervision=True, deep_supr_num=2)
    assert check(dynunet, DeepSupervisionLoss(DiceCE(), stack_dim=1), *batch).problems == []
    segresnet = nets.SegResNetDS(2, 4, 1, 3, blocks_down=(1, 1, 1), dsdepth=2)
    assert check(segresnet, DeepSupervisionLoss(DiceCE()), *batch).problems == []
