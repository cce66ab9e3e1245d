"""Triton's kernels against the formulas: on a GPU if there is one, else in Triton's interpreter."""

import json
import math
import os
import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from deepsup import DeepSupervisionLoss, SupervisionError
from deepsup.losses import DiceBCE, DiceCE
from deepsup.losses._kernels import _fused, _passes
from deepsup.losses._kernels._pixels import PixelLoss
from deepsup.losses._values import ValueCheck
from tests.losses.formulas import (
    KINDS,
    SIZES,
    any_problem,
    assert_same,
    by_formula,
    channels_last,
    enlarged,
    enlarging,
    every_kind,
    picker,
    problem,
    value_and_gradient,
)
from tests.losses.test_enlarged import any_cross_entropy, check_per_sample_norms
from tests.ranks import on_ranks

interpreter = pytest.importorskip("triton.runtime.interpreter")
from deepsup.losses._kernels._launch import Launch  # noqa: E402
from tests.losses.compiling import CASES  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    pytest.importorskip("triton", "3.8", reason="older interpreters fail with NumPy 2.4")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
EXAMPLES = 2 if DEVICE == "cuda" else 12  # on a GPU, each is compiled
SCALE = 2**10  # as a GradScaler's

pytestmark = [pytest.mark.filterwarnings("error:deepsup's Triton"), *[pytest.mark.gpu] * (DEVICE == "cuda")]


@pytest.fixture(autouse=True, scope="module")
def _options_of_a_launch():
    """The interpreter drops them: it would skip our assertion, and spend half its time looking for overflows."""
    options = interpreter.InterpreterOptions(debug=True, sanitize_overflow=False)
    with mock.patch.object(interpreter.interpreter_builder, "options", options):
        yield


@pytest.fixture(autouse=True, scope="module")
def _language_patched_once_for_each_launch():
    """The interpreter patches Triton's language anew at each call inside a kernel, which takes half its time."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__name__ in ("sums", "gradient"):
            patched.clear()
        elif function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    with mock.patch.object(interpreter, "_patch_lang", patch_once):
        yield


@contextmanager
def first_use():
    with mock.patch.multiple(_fused, _is_on_gpu=lambda head: head.device.type == DEVICE, _trusted=set(), _failed=set()):
        yield


@contextmanager
def kernels_only():
    """They are taken on trust, and the torch path is gone."""
    with (
        first_use(),
        mock.patch.object(_fused, "_compare"),
        mock.patch.multiple(_passes, forward=None, backward=None),
    ):
        yield


def on_device(*tensors):
    return [None if tensor is None else tensor.to(DEVICE) for tensor in tensors]


def assert_kernels_give(expected, function, head):
    """``expected`` and ``function`` take a head."""
    with kernels_only():
        value, gradient = value_and_gradient(lambda z: SCALE * function(z), head.to(DEVICE))
    theirs = value_and_gradient(lambda z: SCALE * expected(z), head.double())
    assert (value.dtype, gradient.dtype) == (torch.float32, head.dtype)
    assert_same([value.cpu()], theirs[:1], 2e-5)
    assert_same([gradient.cpu()], theirs[1:], TOLERANCE[head.dtype])


def any_channels(kind, pick):
    return KINDS[kind][1] if KINDS[kind][1] == 1 else pick(2, 3, 4) if kind == "few classes" else pick(5, 14, 33, 150)


@every_kind
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_any_options_dtype_layout_and_mask_equal_the_formula(kind, data):
    pick = picker(data)
    size = pick((13, 11), (7,), (3, 5, 6), (1, 1))
    loss, head, target, mask = any_problem(kind, pick, size, any_channels(kind, pick))
    there = dict(zip(("target", "mask"), on_device(target, mask), strict=True))
    head = head.to(pick(*TOLERANCE))
    assert_kernels_give(partial(by_formula, loss, target=target, mask=mask), partial(loss, **there), head)


@pytest.mark.slow_after_first
@every_kind
@settings(max_examples=EXAMPLES // 2)
@given(data=st.data())
def test_our_losses_equal_the_formula_on_the_enlarged_head(kind, data):
    pick = picker(data)
    small, large = pick(*SIZES)
    loss, head, target, mask = any_problem(kind, pick, large, min(any_channels(kind, pick), 14))
    head = torch.randn(*head.shape[:2], *small).to(pick(*TOLERANCE))
    assert_kernels_give(
        lambda z: by_formula(loss, enlarged(z, large), target, mask),
        enlarging(loss, *on_device(target, mask)),
        pick(head, channels_last(head)),
    )


@pytest.mark.parametrize(("small", "large"), SIZES)
@pytest.mark.parametrize("classes", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_torchs_cross_entropy_keeps_its_values_at_any_ratio(small, large, classes):
    def pick(*choices):
        return choices[torch.randint(len(choices), ())]

    torch.manual_seed(sum(small + large) + classes)
    loss, labels = any_cross_entropy(pick, classes, large)
    options = loss.keywords if isinstance(loss, partial) else vars(loss) | {"weight": loss.weight}
    rest = {name: options[name] for name in ("ignore_index", "label_smoothing", "reduction")}
    weight, labels = options["weight"], labels[:1] if classes > 3 else labels
    theirs = torch.nn.CrossEntropyLoss(None if weight is None else weight.double(), **rest)
    ours = enlarging(torch.nn.CrossEntropyLoss(weight, **rest).to(DEVICE), labels.to(DEVICE))
    head = torch.randn(len(labels), classes, *small).to(pick(torch.float32, torch.bfloat16))
    assert_kernels_give(lambda z: theirs(enlarged(z, large), labels), ours, head)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.float64])
def test_a_head_of_many_programs_and_labels_of_any_dtype(dtype):
    head, labels, loss = torch.randn(2, 2, 47, 53), torch.randint(2, (2, 47, 53)), DiceCE(ignore_index=-255)
    assert_kernels_give(partial(by_formula, loss, target=labels), partial(loss, target=labels.to(DEVICE, dtype)), head)


@every_kind
def test_huge_logits_nan_under_a_mask_and_nan_in_the_head(kind):
    loss, head, target = problem(kind)
    head, mask = head.detach().sign() * (1e2 if kind == "heatmaps" else 1e4), torch.rand(2, 1, 5, 4) > 0.3
    ours = partial(loss, target=torch.where(mask, target, torch.nan).to(DEVICE), mask=mask.to(DEVICE))
    assert_kernels_give(partial(by_formula, loss, target=target, mask=mask), ours, head)
    head[:, 0] = torch.nan
    with kernels_only():
        assert ours(head.to(DEVICE)).isnan()


def test_an_absent_class_may_be_ruled_out_with_minus_infinity():
    loss, head, labels = problem("few classes", ignore_index=0)
    head.detach()[:, 0] = -torch.inf
    expected = lambda z: by_formula(loss, z.clamp_min(-1e4), labels)  # noqa: E731
    assert_kernels_give(expected, partial(loss, target=labels.to(DEVICE)), head)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("size", [3, 5], ids=["own size", "enlarged"])
def test_offsets_are_safe_past_two_to_the_31(axis, size):
    """No stride needs 64 bits, but the last offset does. On a CPU, pages that are never touched take no memory."""
    strides = [16, 4, 1]
    strides[axis] = 2**30 + 64
    memory = torch.empty(2**31 + 512, dtype=torch.float16, device=DEVICE)
    head, out = (memory.as_strided((3, 3, 3), strides, offset) for offset in (0, 256))
    out.zero_()
    head.copy_(torch.randn(3, 3, 3))
    pixels = PixelLoss("softmax", torch.randint(3, (3, 1, size), device=DEVICE), None, dice=True)
    far, near = Launch(pixels, head, (size,)), Launch(pixels, head.contiguous(), (size,))
    slopes = torch.randn(3, 7, 1, device=DEVICE)
    assert_same([far.sums(), far.gradient(slopes, out)], [near.sums(), near.gradient(slopes)], 2e-3)


@pytest.mark.parametrize(
    ("small", "large", "suits"),
    [
        ((128, 128), (2**14, 2**14), True),
        ((128, 128), (2**15, 2**15), False),
        ((2**15, 2**15), (2**15, 2**15), False),
        ((60, 60, 60), (64, 64, 64), True),
        ((1, 1), (16, 16), True),
        ((1, 1), (512, 512), False),
    ],
)
def test_a_sample_too_large_for_32_bits_or_with_mostly_idle_lanes_takes_the_torch_path(small, large, suits):
    head, labels = torch.empty(8, 3, *small, device="meta"), torch.empty(8, 1, math.prod(large), device="meta")
    assert Launch(PixelLoss("softmax", labels, None), head, large).suits() == suits


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("since", ["forward", "backward"])
def test_deterministic_mode_gives_an_enlarged_head_no_atomics(since):
    loss, _, labels = problem("few classes", size=(7, 9))
    head = torch.randn(2, 3, 3, 4, device=DEVICE, requires_grad=True)
    with first_use(), mock.patch.object(_fused, "_compare"), mock.patch.object(Launch, "gradient", None):
        with deterministic() if since == "forward" else nullcontext():
            value = enlarging(loss, labels.to(DEVICE))(head)
        with deterministic():
            (gradient,) = torch.autograd.grad(value, head)
    expected = value_and_gradient(lambda z: by_formula(loss, enlarged(z, (7, 9)), labels), head.cpu())
    assert_same([value.cpu(), gradient.cpu()], expected)


def test_a_head_that_is_left_to_the_torch_path_still_has_its_target_checked(monkeypatch):
    monkeypatch.setattr(ValueCheck, "_may_read", lambda *_: False)
    head, target = on_device(torch.zeros(1, 1, 2), torch.full((1, 1, 4), 255.0))
    with first_use(), deterministic(), mock.patch("deepsup.losses._values.assert_on_device") as asserted:
        enlarging(DiceBCE(), target)(head)
    assert not all(call.args[0] for call in asserted.call_args_list)


@pytest.mark.parametrize("large", [(3, 4), (7, 9)], ids=["own size", "enlarged"])
def test_a_second_backward_and_a_second_derivative(large):
    loss, _, labels = problem("few classes", size=large, ignore_index=1)
    head = torch.randn(2, 3, 3, 4, device=DEVICE, requires_grad=True)

    def derivatives(value):
        once, twice = (torch.autograd.grad(value, head, retain_graph=True)[0] for _ in range(2))
        (smooth,) = torch.autograd.grad(value, head, create_graph=True)
        return once, twice, torch.autograd.grad(smooth.square().sum(), head)[0]

    with kernels_only():
        got = derivatives(enlarging(loss, labels.to(DEVICE))(head))
    assert_same(got[:1], got[1:2], 1e-6 * (large != (3, 4)))  # atomics add in any order
    assert_same(got, derivatives(by_formula(loss, enlarged(head, large).cpu(), labels)), 1e-4)


@pytest.mark.parametrize("mean_over", ["sample", "batch"])
def test_per_sample_norms_equal_a_loop(mean_over):
    with kernels_only():
        check_per_sample_norms(mean_over, DEVICE)


def _two_heads(batch_dice):
    torch.manual_seed(1)
    loss, head, labels = problem("few classes", 3, (6, 6), ignore_index=2, batch_dice=batch_dice)
    return loss, [head.detach(), torch.randn(3, 3, 2, 3)], labels


def _own_share():
    own, results = [slice(0, 2), slice(2, 3)][dist.get_rank()], []
    for batch_dice in (False, True):
        loss, heads, labels = _two_heads(batch_dice)
        heads = [head[own].to(DEVICE).requires_grad_() for head in heads]
        with kernels_only():
            total = DeepSupervisionLoss(loss, rescale="output")(heads, labels[own].to(DEVICE))
            results.append([part.detach().cpu() for part in (total, *torch.autograd.grad(total, heads))])
    return results


@pytest.mark.slow
def test_two_ranks_equal_one_process():
    for batch_dice, *ranks in zip((False, True), *on_ranks(2, _own_share), strict=True):
        loss, heads, labels = _two_heads(batch_dice)
        total = sum(by_formula(loss, enlarged(head.requires_grad_(), (6, 6)), labels) for head in heads)
        values, *gradients = zip(*ranks, strict=True)
        got = [*values, *(torch.cat(parts) / 2 for parts in gradients)]
        assert_same(got, [total, total, *torch.autograd.grad(total, heads)], 2e-5)


def _step(head=None, size=(5, 4)):
    torch.manual_seed(0)
    loss, drawn, labels = problem("few classes", size=size)
    head = drawn if head is None else head
    got = value_and_gradient(loss, *on_device(head, labels))
    return [part.cpu() for part in got], value_and_gradient(partial(by_formula, loss), head, labels)


def test_kernels_are_compared_with_the_torch_path_once_and_on_few_pixels(monkeypatch):
    monkeypatch.setattr(_fused, "_COMPARED", 16)
    with first_use(), mock.patch.object(_passes, "forward", wraps=_passes.forward) as torch_path:
        for _ in range(2):
            assert_same(*_step(size=(9, 9)))
    assert [call.args[1].shape for call in torch_path.call_args_list] == [(1, 3, 16)]


@pytest.mark.slow_after_first
@every_kind
@settings(max_examples=max(EXAMPLES // 2, 2))
@given(data=st.data())
def test_the_comparison_raises_no_false_alarm_whatever_the_batch_holds(kind, data):
    pick = picker(data)
    small, large = pick(((5, 4), (5, 4)), ((1, 1), (1, 1)), SIZES[1])
    loss, head, target, mask = any_problem(kind, pick, large)
    head = torch.zeros(*head.shape[:2], *small, dtype=pick(*TOLERANCE), device=DEVICE)
    head[:, 0] = pick(16, torch.nan)
    with first_use():
        enlarging(loss, *on_device(torch.zeros_like(target), mask))(head)
        assert (len(_fused._trusted), _fused._failed) == (1, set())


def _wrong(method):
    right = getattr(Launch, method)
    return mock.patch.object(Launch, method, lambda *given: right(*given) * 1.02)


@pytest.mark.parametrize(
    ("fault", "trusted", "cause"),
    [
        (_wrong("sums"), False, "sums differ"),
        (_wrong("gradient"), False, "gradient differs"),
        (mock.patch.object(Launch, "_run", side_effect=RuntimeError("Failed to find C compiler")), False, "C compiler"),
        (mock.patch.object(Launch, "gradient", side_effect=RuntimeError("ptxas died")), True, "ptxas died"),
    ],
)
def test_a_kernel_that_is_wrong_or_fails_gives_one_warning_and_the_right_values(fault, trusted, cause):
    with first_use(), ExitStack() as stack, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if trusted:
            _step()
        stack.enter_context(fault)
        for _ in range(2):
            assert_same(*_step())
    (message,) = [str(warning.message) for warning in caught if "Triton" in str(warning.message)]
    assert cause in message
    assert "DEEPSUP_TRITON=0" in message


@pytest.mark.parametrize("how", ["switched off", "not installed"])
def test_without_the_kernels_nothing_is_said(how, monkeypatch):
    if how == "switched off":
        monkeypatch.setenv("DEEPSUP_TRITON", "0")
    else:
        monkeypatch.setattr(_fused, "_has_triton", lambda: False)
    with first_use(), mock.patch.object(Launch, "_run", None):
        assert_same(*_step())


def test_the_first_checks_name_a_bad_label():
    with kernels_only(), pytest.raises(SupervisionError, match="holds the value 3"):
        DiceCE()(*on_device(torch.randn(1, 3, 4), torch.tensor([[0, 1, 2, 3]])))


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends a GPU's process")
@pytest.mark.parametrize(("kind", "bad"), [("softmax", 3), ("softmax", -1), ("softmax", 0.5), ("sigmoid", 1.5)])
def test_the_kernel_itself_refuses_a_bad_target(kind, bad):
    head, target = torch.randn(1, 3 if kind == "softmax" else 1, 3), torch.tensor([[[0.0, 1, bad]]])
    assert Launch(PixelLoss(kind, target, torch.tensor([[[1.0, 1, 0]]])), head, (3,)).sums().isfinite().all()
    with pytest.raises(interpreter.InterpreterError, match="holds a bad value"):
        Launch(PixelLoss(kind, target, None), head, (3,)).sums()


@cache
def _compiled(capability):
    with TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-m", "tests.losses.compiling", capability],
            env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": folder},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, the other tests compile them")
@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.slow
def test_the_kernels_compile_without_spills_and_only_an_enlarged_gradient_has_atomics(capability):
    kernels = _compiled(capability)["kernels"]
    assert [kernel["kernel"] for kernel in kernels] == ["sums", "gradient"] * len(CASES)
    for kernel in kernels:
        assert (kernel["STACK"], kernel["LOCAL"]) == (0, 0), kernel
        assert kernel["atomics"] == (kernel["kernel"] == "gradient" and kernel["enlarged"]), kernel
        assert kernel["asserts"] == (kernel["kernel"] == "sums" and "squared" not in kernel["case"]), kernel


@pytest.mark.skipif(DEVICE == "cuda", reason="the count needs no GPU")
@pytest.mark.slow
def test_150_classes_are_worked_out_once_without_padding_and_other_sizes_compile_nothing():
    counts = _compiled("90")
    assert all(1 <= each < 1.1 for each in counts["exponentials for each logit"])
    assert counts["milliseconds"] < 1.5
    assert counts["compiles"] == [2, 2, 2]
