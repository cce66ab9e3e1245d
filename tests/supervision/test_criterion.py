import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, SupervisionError, Term
from deepsup.losses import BalancedBCE, HeatmapMSE


def rand(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options)


def assert_same(ours, theirs, heads):
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, heads), torch.autograd.grad(theirs, heads))


class Spy:
    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.calls = []

    def __call__(self, head, target, mask=None):
        self.calls.append((head, target, mask))
        return torch.zeros((), requires_grad=True)


@pytest.mark.parametrize(("ours", "theirs"), [("monai", "exp"), ("equal", "same")])
@pytest.mark.parametrize("shape", [(33, 47), (17, 12, 9)])
def test_equals_monais_wrapper(ours, theirs, shape):
    monai = pytest.importorskip("monai.losses")
    inner = monai.DiceCELoss(to_onehot_y=True, softmax=True)
    heads = [rand(2, 3, *(max(1, n >> i) for n in shape)) for i in range(6)]
    labels = torch.randint(0, 3, (2, 1, *shape)).float()
    expected = monai.DeepSupervisionLoss(inner, weight_mode=theirs)(heads, labels)
    assert_same(DeepSupervisionLoss(inner, weights=ours)(heads, labels), expected, heads)


@given(
    st.lists(
        st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=4), min_size=1, max_size=3
    ),
    st.sampled_from([torch.half, torch.bfloat16, torch.float, torch.double]),
    st.sampled_from(["nearest", "area", "max", "linear", "output"]),
)
def test_equals_a_naive_loop(sizes, dtype, mode):
    outputs = [[rand(2, 3, *size, dtype=dtype) for size in stack] for stack in sizes]
    weights = [[float(torch.rand(())) + 0.1 for _ in stack] for stack in sizes]
    target = torch.randn(2, 3, 12, 12, dtype=torch.promote_types(dtype, torch.float))
    resize = {
        "nearest": lambda size: F.interpolate(target.float(), size, mode="nearest-exact").to(target.dtype),
        "area": lambda size: F.adaptive_avg_pool2d(target, size),
        "max": lambda size: F.adaptive_max_pool2d(target, size),
        "linear": lambda size: F.interpolate(target, size, mode="bilinear"),
        "output": lambda size: target,
    }[mode]
    expected, heads = 0, [head for stack in outputs for head in stack]
    for head, weight in zip(heads, (w for stack in weights for w in stack), strict=True):
        head = head.to(target.dtype)
        scored = F.interpolate(head, (12, 12), mode="bilinear") if mode == "output" else head
        expected = expected + weight * F.mse_loss(scored, resize(head.shape[2:]))
    assert_same(DeepSupervisionLoss(nn.MSELoss(), weights=weights, rescale=mode)(outputs, target), expected, heads)


def test_stacked_heads():
    stack, labels = rand(2, 3, 4, 8, 8), torch.randint(0, 4, (2, 8, 8))
    stacked = DeepSupervisionLoss(nn.CrossEntropyLoss(), stack_dim=1, weights=[3, 2, 1])
    with torch.no_grad():
        with pytest.raises(SupervisionError, match="3 weights for 1 heads"):
            stacked(stack[:, 0], labels)
        assert list(stacked.breakdown(stack, labels).losses) == ["0", "1", "2"]
    listed = DeepSupervisionLoss(nn.CrossEntropyLoss(), weights=[3, 2, 1])
    assert_same(stacked(stack, labels), listed(stack.unbind(1), labels), stack)
    with torch.no_grad(), pytest.raises(SupervisionError, match="main="):
        stacked(stack[:, 0], labels)
    volume = torch.randint(0, 3, (2, 4, 8, 8))
    assert list(DeepSupervisionLoss(nn.CrossEntropyLoss()).breakdown(stack, volume).losses) == ["main"]
    for flat in (labels, labels[:, None]):
        with pytest.raises(SupervisionError, match="stack_dim"):
            DeepSupervisionLoss(Spy())(stack, flat)


def test_stacks_can_be_chosen_and_weighed_by_pattern():
    criterion = DeepSupervisionLoss(Spy(), heads=["0", "1/-1"], stack_dim=0, weights={"*/0": 0.5}, main="0/-1")
    result = criterion.breakdown([rand(2, 1, 1, 4, 4), rand(2, 1, 1, 2, 2)], torch.zeros(1, 1, 4, 4))
    assert result.weights == {"0/0": 0.5, "0/1": 1, "1/1": 1}


def test_sequence_labels_are_not_resampled():
    spy, labels = Spy(), torch.randint(0, 5, (4, 16))
    DeepSupervisionLoss(spy)(rand(4, 16, 5), labels)
    assert spy.calls[0][1] is labels


def test_ignored_edges():
    labels = torch.tensor([[1, 2, 2, 2], [2, 2, 2, 2], [0, 2, 0, 0], [2, 2, 0, 0]])[None]
    head = rand(1, 1, 2, 2)
    DeepSupervisionLoss(BalancedBCE(ignore_index=2))(head, labels).backward()
    assert head.grad.sign().flatten().tolist() == [-1, 0, 1, 1]


def test_no_silent_broadcast():
    for loss in (nn.MSELoss(), F.l1_loss, nn.BCEWithLogitsLoss()):
        with pytest.raises(SupervisionError, match=r"Head 'main'.*unsqueeze\(1\)"):
            DeepSupervisionLoss(loss)(rand(2, 1, 4, 4), torch.zeros(2, 4, 4))


def test_torchs_cross_entropy_is_0_where_all_is_ignored():
    labels = torch.full((1, 4, 4), 255)
    labels[0, 0, 0] = 1
    heads = [rand(1, 2, 4, 4), rand(1, 2, 1, 1)]
    result = DeepSupervisionLoss(nn.CrossEntropyLoss(ignore_index=255)).breakdown(heads, labels)
    result.total.backward()
    assert result.losses["1"] == 0
    assert_close(result.total, F.cross_entropy(heads[0], labels, ignore_index=255))
    assert not heads[1].grad.any()


@pytest.mark.parametrize(
    ("loss", "options", "target", "message"),
    [
        (nn.MSELoss(), {}, torch.zeros(2, 5, 8, 8), "Head 'a'.*channel counts differ"),
        (nn.CrossEntropyLoss(), {}, torch.full((2, 8, 8), 7), "Head 'a'.*out of bounds.*channels"),
        (nn.CrossEntropyLoss(), {}, torch.zeros(2, 1, 8, 8).long(), r"Head 'a'.*squeeze\(1\)"),
        (HeatmapMSE(), {}, torch.zeros(2, 5, 8, 8), "Head 'a'"),
        (Spy(), {}, torch.zeros(1, 3, 8, 8), "Head 'a'.*batch sizes differ"),
        (Spy(), {"heads": "c*"}, None, "'c\\*' in heads matches nothing. The heads are: 'a', 'b'"),
        (Spy(), {"exclude": "c"}, None, "in exclude matches nothing"),
        (Spy(), {"main": "c"}, None, "in main matches nothing"),
        (Spy(), {"main": "*"}, None, "must match one head"),
        (Spy(), {"target": "seg"}, {"mask": 1}, "Head 'a'.*target='seg'.*keys 'mask'"),
        (nn.MSELoss(), {}, {"x": 1, "y": 2}, "Head 'a'.*target="),
        (nn.MSELoss(reduction="none"), {}, torch.zeros(2, 3, 8, 8), "Head 'a'.*scalar"),
        (nn.MultiMarginLoss(), {"mask": "valid"}, None, "takes no mask="),
        (
            Spy(),
            {"target": 0, "mask": 1},
            (torch.zeros(2, 3, 8, 8), torch.ones(2, 3, 1)),
            "Head 'a'.*weight per channel",
        ),
        (nn.MSELoss, {}, None, r"Call it: MSELoss\(\)"),
        (Spy(), {"rescale": "bicubic"}, None, "Unknown rescale mode"),
        ([Term(Spy()), Term(Spy())], {}, None, "both named 'a'.*name="),
        ([Term(Spy())], {"weights": 1}, None, "into each Term"),
    ],
)
def test_mistakes_name_the_head_and_the_fix(loss, options, target, message):
    with pytest.raises(SupervisionError, match=message):
        DeepSupervisionLoss(loss, **options)({"a": rand(2, 3, 8, 8), "b": rand(2, 3, 4, 4)}, target)


def test_a_target_is_made_once_a_size_and_never_changed():
    first, second, calls = Spy(), Spy(), []
    target = torch.randn(1, 1, 8, 8)
    before = target.clone()

    def halve(target, size):
        calls.append(size)
        return F.adaptive_avg_pool2d(target, size) / 2

    outputs = [[rand(1, 1, 4, 4), rand(1, 1, 2, 2)] for _ in range(3)]
    DeepSupervisionLoss([Term(first, rescale=halve), Term(second, rescale=halve, name="again")])(outputs, target)
    assert calls == [(4, 4), (2, 2)]
    assert len({id(target) for _, target, _ in first.calls + second.calls}) == 2
    assert torch.equal(target, before)


def test_masks():
    target = torch.tensor([[[1.0, 9, 3, 5, 7, 7]]])
    valid, head = torch.tensor([[True, False, True, True, False, False]]), rand(1, 1, 3)

    def seen(mode, mask):
        spy = Spy()
        DeepSupervisionLoss(spy, rescale=mode, target=0, mask=1)(head, (target, mask))
        return spy.calls[0][1].flatten().tolist(), spy.calls[0][2].tolist()

    assert seen("area", valid) == ([1, 4, 0], [[True, True, False]])
    assert seen("max", valid.float()) == ([1, 5, 0], [[0.5, 1, 0]])
    assert seen("nearest", valid) == ([9, 5, 7], [[False, True, False]])
    assert seen(lambda target, size, mask: target[..., :3] * 2, valid.float()) == ([2, 18, 6], [[0.5, 1, 0]])
    assert seen("area", torch.ones(1, 1, 1)) == ([5, 4, 7], [[[1]]])


def test_given_targets():
    heads, targets = [rand(2, 1, 4, 4), rand(2, 1, 2, 2)], [torch.randn(2, 1, 4, 4), torch.randn(2, 1, 2, 2)]
    criterion = DeepSupervisionLoss(nn.MSELoss(), rescale="given")
    assert_same(criterion(heads, targets), sum(map(F.mse_loss, heads, targets)), heads)
    assert_close(criterion(heads[0].detach(), targets), F.mse_loss(heads[0], targets[0]))
    with pytest.raises(SupervisionError, match="2 heads and 3 targets"):
        criterion(heads, [*targets, targets[0]])
    with pytest.raises(SupervisionError, match="structure of the outputs"):
        criterion(heads, targets[0])
    stack, stacked = rand(3, 2, 1, 4, 4), torch.randn(3, 2, 1, 4, 4)
    criterion = DeepSupervisionLoss(nn.MSELoss(), rescale="given", stack_dim=0)
    assert_same(criterion(stack, stacked), 3 * F.mse_loss(stack, stacked), stack)


def test_a_derived_target_is_detached():
    teacher, student = rand(1, 1, 4, 4), rand(1, 1, 2, 2)
    criterion = DeepSupervisionLoss(nn.MSELoss(), heads="1", target=lambda outputs, _: outputs[0], rescale="area")
    total = criterion([teacher, student])
    total.backward()
    assert_close(total, F.mse_loss(student, F.avg_pool2d(teacher, 2)))
    assert teacher.grad is None


def test_containers_go_to_the_loss_whole_less_what_is_matched_apart():
    spy, boxes = Spy(), [{"boxes": torch.zeros(3, 4)}]
    layer = {"logits": rand(1, 5, 3, dtype=torch.half), "boxes": rand(1, 5, 4)}
    outputs = {**layer, "aux_outputs": [dict(layer), dict(layer)]}
    result = DeepSupervisionLoss(spy, heads=[".", "aux_outputs/*"], weights={".": 2}).breakdown(outputs, boxes)
    assert result.weights == {"main": 2, "aux_outputs/0": 1, "aux_outputs/1": 1}
    assert [list(head) for head, _, _ in spy.calls] == [["logits", "boxes"]] * 3
    assert all(target is boxes and head["logits"].dtype == torch.float for head, target, _ in spy.calls)
    assert "aux_outputs" in outputs


def test_per_sample_terms_get_one_image_and_report_parts():
    head, ragged = rand(3, 4), [torch.ones(n) for n in (2, 0, 5)]

    def loss(one, boxes):
        assert one.shape == (1, 4)
        return one.sum() * len(boxes), {"count": len(boxes)}

    result = DeepSupervisionLoss(loss, per_sample=True, name="det").breakdown(head, ragged)
    assert_same(result.total, (head.sum(1) * torch.tensor([2, 0, 5])).mean(), head)
    assert_close(result.parts, {"det/main/count": torch.tensor(7 / 3)})
    with pytest.raises(SupervisionError, match=r"Head 'main'.*3 samples.*has 2"):
        DeepSupervisionLoss(loss, per_sample=True)(head, ragged[:2])


def test_losses_run_in_float32_under_autocast():
    head = rand(2, 3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        total = DeepSupervisionLoss(lambda head, _: (head @ head.T).sum())(head)
    assert_close(total, (head.float() @ head.float().T).sum())


def test_a_head_without_a_gradient_gets_one_warning():
    criterion, outputs = DeepSupervisionLoss(lambda head, _: head.sum()), [rand(2), torch.zeros(2)]
    with pytest.warns(UserWarning, match="Head '1'") as caught:  # noqa: PT031
        criterion(outputs)
        criterion(outputs)
    assert len(caught) == 1


def test_a_subclass_of_our_loss_is_called_as_written():
    class Doubled(HeatmapMSE):
        def forward(self, head, target, mask=None):
            return 2 * super().forward(head, target, mask)

    head, target = rand(1, 2, 4, 4), torch.randn(1, 2, 4, 4)
    assert_close(DeepSupervisionLoss(Doubled())(head, target), 2 * F.mse_loss(head, target))


def test_it_copies_pickles_and_keeps_no_tensor():
    criterion, head = DeepSupervisionLoss(nn.MSELoss(), weights="halving"), rand(1, 1, 4, 4)
    target = torch.randn(1, 1, 8, 8)
    gc.disable()
    try:
        total, alive = criterion([head], target).item(), weakref.ref(head)
        assert (
            copy.deepcopy(criterion)([head], target) == pickle.loads(pickle.dumps(criterion))([head], target) == total
        )
        del head
        assert alive() is None
    finally:
        gc.enable()


def test_compiled_it_gives_the_same():
    heads, target = [rand(2, 1, 4, 4), rand(2, 1, 2, 2)], torch.randn(2, 1, 4, 4)
    criterion = DeepSupervisionLoss(HeatmapMSE(), weights="halving")
    assert_same(torch.compile(criterion, backend="aot_eager")(heads, target), criterion(heads, target), heads)


def test_nothing_reads_a_value_from_the_device():
    """Meta tensors have no values, so any sync would raise."""
    heads = [rand(2, 3, n, n, device="meta") for n in (8, 4, 3)]
    for loss, target in [(nn.MSELoss(), torch.zeros(2, 3, 8, 8)), (nn.CrossEntropyLoss(), torch.zeros(2, 8, 8).long())]:
        assert DeepSupervisionLoss(loss, weights=[1, 0.5, 0.1])(heads, target.to("meta")).is_meta
