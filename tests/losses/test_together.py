"""Heads that are scored together keep the values, and the graphs, that they have alone."""

from functools import partial

import pytest
import torch

from deepsup import DeepSupervisionLoss, rescale
from deepsup.losses import DiceCE
from tests.losses.formulas import assert_same, by_formula, every_kind, problem


@every_kind
def test_heads_of_several_sizes_and_dtypes_equal_the_formula(kind):
    loss, head, target = problem(kind, size=(8, 8))
    heads = [head, head[..., :4, :4].detach().requires_grad_(), head[..., :2, :2].detach().double().requires_grad_()]
    total = DeepSupervisionLoss(loss, weights=[1, 0.5, 2], rescale="nearest")(heads, target)
    each = [by_formula(loss, z, rescale(target, z.shape[2:])) for z in heads]
    expected = each[0] + 0.5 * each[1] + 2 * each[2]
    assert_same([total, *torch.autograd.grad(total, heads)], [expected, *torch.autograd.grad(expected, heads)])


def test_one_heads_loss_reaches_no_other_head():
    heads, labels = [torch.randn(2, 3, 4, 4, requires_grad=True) for _ in range(2)], torch.randint(3, (2, 4, 4))
    heads[1].detach()[0] = torch.nan
    first, second = DeepSupervisionLoss(DiceCE()).breakdown(heads, labels).losses.values()
    first.mul_(2).backward()
    assert heads[1].grad is None
    assert_same([heads[0].grad], torch.autograd.grad(2 * by_formula(DiceCE(), heads[0], labels), heads[0]))
    second.backward()
    assert heads[1].grad.isnan().any()


@pytest.mark.parametrize("kind", ["few classes", "many classes", "heatmaps"])
def test_a_target_from_inference_mode_is_taken(kind):
    loss, head, target = problem(kind)
    with torch.inference_mode():
        taught = target.clone()
    assert_same(
        *(torch.autograd.grad(f(head), head) for f in (partial(loss, target=taught), partial(loss, target=target)))
    )


def test_monais_tensors_give_the_same():
    data = pytest.importorskip("monai.data")
    loss, head, labels = problem("many classes")
    noted = [data.list_data_collate([data.MetaTensor(row) for row in tensor.detach()]) for tensor in (head, labels)]
    noted[0].requires_grad_()
    assert_same(torch.autograd.grad(loss(*noted), noted[0]), torch.autograd.grad(loss(head, labels), head))
