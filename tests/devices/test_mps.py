"""What has a way of its own on MPS, which lacks float64 and some kinds of pooling."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, check, rescale
from deepsup.losses import DiceCE, ExternalLoss
from tests.checking.test_functions import FAULTS, SOUND, Apply
from tests.devices.pretend import DEVICE, PretendDevice
from tests.toys import Pyramid

on_both = pytest.mark.parametrize("mps", [False, True], ids=["cuda", "mps"])


@pytest.mark.parametrize("ignore_index", [None, 2])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((7,), (3,)),
        ((9, 8), (4, 4)),
        ((5, 3), (7, 2)),
        ((4, 4), (8, 8)),
        ((4, 6, 8), (2, 3, 4)),
        ((5, 7, 6), (3, 2, 6)),
    ],
)
def test_area_is_the_cpus(old, new, ignore_index):
    target = torch.randint(3, (2, 3, *old)).float()
    target.view(-1)[[old[-1] - 1, -2]] = torch.tensor([torch.inf, torch.nan])
    with PretendDevice(mps=True) as device:
        found = rescale(target.to(DEVICE, non_blocking=True), new, "area", ignore_index)
        assert not device.syncs
        assert_close(found.cpu(), rescale(target, new, "area", ignore_index), equal_nan=True)


def checked(model, criterion, inputs, targets, mps):
    with PretendDevice(mps):
        return check(model.to(DEVICE), criterion.to(DEVICE), inputs.to(DEVICE), targets.to(DEVICE))


@on_both
@pytest.mark.parametrize("mode", ["nearest", "area"])
def test_check_reports_on_targets_as_on_the_cpu(mode, mps):
    loss = DiceCE() if mode == "nearest" else lambda head, target: (head - target[:, None]).square().mean()
    labels = torch.zeros(2, 10, 10, dtype=torch.long)
    labels[:, 0, 0], labels[:, 4:6, 4:6] = 1, 2
    run = Pyramid(out=3), DeepSupervisionLoss(loss, rescale=mode), torch.randn(2, 1, 10, 10), labels
    expected = str(check(*run))
    assert "%" in expected
    assert ("blends its label map" in expected) == (mode == "area")
    assert str(checked(*run, mps)) == expected


@on_both
@pytest.mark.parametrize("name", ["half the slope", "two percent off", "relu", "abs", "float32 inside", "torch noise"])
def test_check_compares_a_function_with_finite_differences(name, mps):
    function = FAULTS[name][0] if name in FAULTS else SOUND[name]
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Apply(function.apply), nn.Linear(8, 1))
    report = checked(model, DeepSupervisionLoss(nn.MSELoss()), torch.randn(16, 8), torch.randn(16, 1), mps)
    assert ["finite differences" in problem.what for problem in report.problems] == [True] * (name in FAULTS)


@on_both
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("factor", [1, 2])
def test_check_compares_an_external_loss_with_finite_differences(factor, power, mps):
    def distance(head, target):
        error = head - target
        return (abs(error) ** power).mean(), factor * power * np.sign(error) * abs(error) ** (power - 1) / error.size

    criterion = DeepSupervisionLoss(ExternalLoss(distance))
    report = checked(nn.Conv2d(1, 1, 1), criterion, *torch.randn(2, 2, 1, 32, 32), mps)
    assert ["is wrong" in problem.what for problem in report.problems] == [True] * (factor != 1)
