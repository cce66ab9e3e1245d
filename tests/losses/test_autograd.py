"""The hand-derived backward, under all that autograd and the compiler may ask of it."""

import weakref
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from tests.losses.formulas import assert_same, by_formula, every_kind, problem, value_and_gradient


@every_kind
def test_gradcheck_of_first_and_second_derivatives(kind):
    loss, head, target = problem(kind, size=(3,), dtype=torch.float64)
    function = partial(loss, target=target, mask=torch.rand(2, 3))
    assert function(head).dtype == torch.float64
    assert torch.autograd.gradcheck(function, head, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, head, fast_mode=True)


@every_kind
def test_each_backward_through_a_retained_graph_has_its_own_right_gradient(kind):
    loss, head, target = problem(kind)
    expected = value_and_gradient(partial(by_formula, loss), head, target)[1]
    value, factors = loss(head, target), torch.tensor([3.0, 0.0, -65536.0])
    gradients = [torch.autograd.grad(value, head, factor, retain_graph=True)[0] for factor in factors]
    assert_same(gradients, [factor * expected for factor in factors])
    batched = torch.vmap(lambda factor: torch.autograd.grad(value, head, factor)[0])(factors)
    assert_same(batched, gradients)


@every_kind
def test_heads_share_what_is_prepared_and_change_no_input(kind):
    loss, head, target = problem(kind)
    heads, mask = [head, torch.randn_like(head).requires_grad_()], torch.rand(2, 5, 4)
    inputs = [*heads, target, mask]
    before = [tensor.clone() for tensor in inputs]
    prepared = loss._stages(head, target, mask)
    for each in heads:
        expected = value_and_gradient(partial(by_formula, loss), each, target, mask)
        assert_same(value_and_gradient(lambda head, stages: stages.loss(head), each, prepared), expected)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("kind", ["soft classes", "regions", "edges", "heatmaps"])
def test_a_target_and_a_mask_that_need_gradients_get_them(kind):
    loss, head, target = problem(kind, dtype=torch.float64)
    inputs = head, target.double().requires_grad_(), torch.rand(2, 5, 4).double().requires_grad_()
    assert_same(*(torch.autograd.grad(f(*inputs), inputs) for f in (loss, partial(by_formula, loss))))


@every_kind
def test_per_sample_gradients_by_vmap(kind):
    loss, head, target = problem(kind)
    got = torch.vmap(torch.func.grad(loss))(head[:, None], target[:, None])
    assert_same(got, [value_and_gradient(loss, z[None], t[None])[1] for z, t in zip(head, target, strict=True)])


def test_forward_mode_is_refused():
    loss, head, target = problem("heatmaps")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        loss(forward_ad.make_dual(head, torch.ones_like(head)), target)


def test_a_loss_kept_after_backward_holds_no_target():
    loss, head, target = problem("heatmaps")
    value, alive = loss(head, target), weakref.ref(target)
    del target
    value.backward()
    assert alive() is None


@every_kind
def test_compiles_to_one_graph(kind):
    loss, head, target = problem(kind, **({} if kind == "heatmaps" else {"ignore_index": 255}))
    mask = torch.rand(2, 5, 4)
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_same(value_and_gradient(compiled, head, target, mask), value_and_gradient(loss, head, target, mask))
    if kind != "heatmaps":
        with pytest.raises(RuntimeError, match="the target holds a bad value"):
            compiled(head.detach().requires_grad_(), target + 20, mask)


@every_kind
def test_no_step_reads_a_value_back_from_the_device(kind):
    # The meta device has no values, so whatever would make a GPU wait raises here.
    loss, head, target = problem(kind, **({} if kind == "heatmaps" else {"ignore_index": 255}))
    mask = torch.rand(2, 5, 4, device="meta")
    _, gradient = value_and_gradient(loss, head.to("meta"), target.float().to("meta"), mask)
    assert gradient.shape == head.shape


@pytest.mark.gpu
@every_kind
def test_cuda_equals_the_cpu_and_soon_stops_waiting(kind):
    loss, head, target = problem(kind, size=(40, 50), dtype=torch.float16)
    expected = value_and_gradient(loss, head.float(), target)
    head, target = head.cuda(), target.cuda()
    for _ in range(40):
        loss(head, target)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            half = loss(head, target)
        got = value_and_gradient(loss, head.float(), target)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same([half.cpu(), *(part.cpu() for part in got)], [expected[0], *expected])
