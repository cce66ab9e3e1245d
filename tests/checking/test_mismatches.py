"""Set-ups that train without an error, and learn the wrong thing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from deepsup import DeepSupervisionLoss, check
from deepsup.losses import BalancedBCE, DiceCE


class Ending(nn.Conv2d):
    def __init__(self, end, out=3, kernel=1):
        super().__init__(1, out, kernel)
        self.end = end

    def forward(self, x):
        return self.end(super().forward(x))


def report(model, loss, target=None, size=(16, 16), **options):
    target = torch.randint(3, (2, *size)) if target is None else target
    return check(model, DeepSupervisionLoss(loss, **options), torch.randn(2, 1, *size), target)


def found(*arguments, **options):
    return " ".join(map(str, report(*arguments, **options).problems))


def test_an_activation_before_a_loss_on_logits():
    edges = (torch.rand(2, 3, 16, 16) > 0.5).float()
    enlarged = lambda y: F.interpolate(y[..., ::2, ::2].sigmoid(), 16, mode="bilinear")  # noqa: E731
    for loss in (nn.BCEWithLogitsLoss(), BalancedBCE()):
        assert "ends in a sigmoid" in found(Ending(torch.sigmoid), loss, edges)
        assert "ends in a sigmoid" in found(Ending(enlarged), loss, edges)
        assert not found(Ending(lambda y: y * y.sigmoid()), loss, edges)
    assert not found(Ending(torch.sigmoid), nn.BCELoss(), edges)
    for loss in (nn.CrossEntropyLoss(), DiceCE()):
        assert "ends in a softmax" in found(Ending(nn.Softmax(1)), loss)
        assert not found(Ending(nn.LogSoftmax(1)), loss)
    assert "log-probabilities" in found(Ending(nn.Softmax(1)), nn.NLLLoss())
    assert not found(Ending(nn.LogSoftmax(1)), nn.NLLLoss())


def test_monais_losses_say_what_they_take():
    dice = pytest.importorskip("monai.losses").DiceLoss
    edges = (torch.rand(2, 3, 16, 16) > 0.5).float()
    assert "ends in a sigmoid" in found(Ending(torch.sigmoid), dice(sigmoid=True), edges)
    assert not found(Ending(torch.sigmoid), dice(), edges)


def test_a_valid_convolution_is_told_to_crop():
    assert "rescale='crop'" in found(Ending(nn.Identity(), kernel=5), DiceCE())
    assert not found(Ending(nn.Identity(), kernel=5), DiceCE(), rescale="crop")
    assert not found(Ending(nn.AdaptiveAvgPool2d(12)), DiceCE())


@pytest.mark.parametrize("size", [(16, 16), (33, 47), (161, 97)])
def test_strides_and_their_rounding_are_no_problem(size):
    pooled = Ending(
        lambda y: [y, F.max_pool2d(y, 2), F.max_pool2d(y, 4, ceil_mode=True), F.max_pool2d(y, 3, 2), y[..., ::2]]
    )
    assert str(report(pooled, DiceCE(), size=size, rescale="output")).splitlines()[6:] == ["", "No problems found."]


def test_features_beside_logits():
    model = Ending(lambda y: {"logits": y[:, :3], "features": y}, out=64)
    assert "exclude='features'" in found(model, nn.CrossEntropyLoss())
    assert not found(model, nn.CrossEntropyLoss(), exclude="features")


def test_a_transposed_target():
    for end in (nn.Identity(), nn.MaxPool2d(2)):
        assert "Transpose the target" in found(Ending(end), DiceCE(), torch.randint(3, (2, 24, 16)), size=(16, 24))


def test_presets_that_defeat_their_purpose_get_a_note():
    model = Ending(lambda y: [y, y * 2, y * 3])
    least, equal = report(model, DiceCE(), weights="monai", main="-1"), report(model, DiceCE(), weights="halving")
    assert "the main head weighs 0.25, and a side head 1" in str(least)
    assert "all weigh 1" in str(equal)
    assert least.problems == equal.problems == []
    assert "Note" not in str(report(model, DiceCE(), weights="monai", main="0"))


@pytest.mark.parametrize("activation", [torch.sigmoid, lambda y: y.softmax(1)])
def test_an_activation_in_eval_mode_only_is_a_problem(activation):
    model = Ending(lambda y: [y, y[..., ::2, ::2]] if model.training else activation(y))
    (problem,) = report(model, DiceCE()).problems
    assert (problem.place, "in eval mode only" in problem.what) == ("Head '0'", True)
    assert model.training


def test_an_eval_mode_output_that_validation_would_refuse_is_a_note():
    model = Ending(lambda y: y if model.training else (y, y.softmax(1)))
    found = report(model, DiceCE())
    assert (found.problems, "which training did not" in str(found)) == ([], True)


@pytest.mark.parametrize("mistake", ["unmarked", "not returned", "none"])
def test_mark_dirty(mistake):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if mistake != "unmarked":
                ctx.mark_dirty(x)
            return x.mul_(2) if mistake == "none" else x.mul_(2).clone()

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    assert ("mark_dirty" in found(Ending(Doubling.apply), DiceCE())) == (mistake != "none")


def test_a_report_shows_its_table_in_a_notebook():
    result = report(Ending(lambda y: {"<b>": y}), DiceCE())
    assert "&lt;b&gt;" in result._repr_html_()
    assert "grad norm" in result._repr_html_()
