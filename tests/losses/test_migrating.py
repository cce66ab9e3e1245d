"""The one-line changes of docs/migrating.md give the numbers of the wrappers that they replace."""

import pytest
import torch

from deepsup import DeepSupervisionLoss, rescale
from deepsup.losses import DiceCE
from tests.losses.formulas import assert_same


def _problem():
    heads = [torch.randn(2, 3, size, size, requires_grad=True) for size in (32, 16, 11, 4, 2, 1)]
    return heads, torch.randint(3, (2, 1, 32, 32)).float()


def _with_gradients(value, heads):
    return value, *torch.autograd.grad(value, heads, materialize_grads=True)


def test_monai():
    monai = pytest.importorskip("monai.losses")
    heads, labels = _problem()
    theirs = monai.DeepSupervisionLoss(monai.DiceCELoss(to_onehot_y=True, softmax=True))(heads, labels)
    ours = DeepSupervisionLoss(DiceCE(), weights="monai")(heads, labels)
    assert_same(_with_gradients(ours, heads), _with_gradients(theirs, heads))


def test_nnunet():
    nnunet = pytest.importorskip("nnunetv2.training.loss.compound_losses")
    wrapper = pytest.importorskip("nnunetv2.training.loss.deep_supervision").DeepSupervisionWrapper
    heads, labels = _problem()
    targets = [rescale(labels.short(), head.shape[2:]) for head in heads]
    loss = nnunet.DC_and_CE_loss({"batch_dice": True, "do_bg": False, "smooth": 1e-5, "ddp": False}, {})
    theirs = wrapper(loss, [weight / 31 for weight in (16, 8, 4, 2, 1, 0)])(heads, targets)
    ours = DeepSupervisionLoss(DiceCE(False, True), weights="nnunet", rescale="given")(heads, targets)
    assert_same(_with_gradients(ours, heads), _with_gradients(theirs + 1, heads))
