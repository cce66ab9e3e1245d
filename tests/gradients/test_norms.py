"""Per-sample norms against one sample at a time."""

import copy
import warnings
from functools import partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from deepsup import DeepSupervisionLoss, SampleGradients
from deepsup.gradients.per_sample._layout import Layout
from deepsup.gradients.per_sample._outer import norms_of_sum
from deepsup.gradients.per_sample._rules import RULES, Use
from deepsup.supervision._nested import widen
from tests.gradients.pieces import Scale
from tests.toys import gradient_of


def losses_of(output):
    flat = output.flatten(1)
    return (flat * torch.linspace(-1, 2, flat.shape[1], dtype=flat.dtype)).sin().sum(1)


def norms_of(model, x, clips=False):
    """The norms, the parameters that took the slow way, and the losses with a graph that is still usable."""
    criterion = DeepSupervisionLoss(lambda head, _: losses_of(head).mean())
    options = {"norms": True, "max_norm": 1.0 if clips else None, "mean_over": "sample"}
    with warnings.catch_warnings(), SampleGradients(model, criterion, **options) as samples:
        warnings.filterwarnings("ignore", ".*exact but slow")
        output = model(x)
        samples.backward(criterion(output), partial(torch.autograd.backward, retain_graph=True))
    return samples.grad_norms, samples._samples._norms.slow, losses_of(widen(output))


def assert_exact(model, x):
    found, slow, losses = norms_of(model, x)
    assert_close(found, torch.stack([gradient_of(loss, model.parameters()).norm() for loss in losses]))
    return slow


def assert_fast_and_exact(model, x):
    model, x = model.double(), x.double() if x.is_floating_point() else x
    found, slow, _ = norms_of(model, x)
    expected = [gradient_of(losses_of(model(sample[None])), model.parameters()).norm() for sample in x]
    assert_close(found, torch.stack(expected))
    assert slow == []


@given(
    st.integers(1, 3),
    st.booleans(),
    st.data(),
    st.sampled_from([(2, 4, 1), (4, 4, 2), (4, 8, 4), (16, 16, 1)]),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_convolutions(dims, transposed, data, channels, padding_mode, bias):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    options = {"kernel_size": each(1, 3), "stride": each(1, 2), "dilation": each(1, 2), "padding": each(0, 2)}
    if transposed:
        options["output_padding"] = tuple(data.draw(st.integers(0, stride - 1)) for stride in options["stride"])
    else:
        options["padding_mode"] = padding_mode
        if data.draw(st.booleans()):
            options |= {"padding": "same", "stride": 1}
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")(
        *channels[:2], groups=channels[2], bias=bias, **options
    )
    x = torch.randn(3, channels[0], *each(3, 6))
    try:
        assume(layer(x).numel())
    except RuntimeError:
        assume(False)
    assert_fast_and_exact(nn.Sequential(layer, nn.LeakyReLU(0.2, inplace=True)), x)


def trained(layer, shape):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    layer(torch.randn(shape) * 2 + 1)
    return layer


def frozen(layer, name):
    getattr(layer, name).requires_grad_(False)
    return layer


LAYERS = {
    "linear": lambda: (nn.Linear(5, 4), (5,)),
    "linear on few tokens": lambda: (nn.Linear(16, 16), (2, 16)),
    "linear on many tokens": lambda: (nn.Linear(3, 2, bias=False), (4, 5, 3)),
    "frozen weight": lambda: (frozen(nn.Conv1d(2, 3, 2), "weight"), (2, 5)),
    "frozen bias": lambda: (frozen(nn.Linear(2, 3), "bias"), (2,)),
    "channels last": lambda: (nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), (3, 5, 5)),
    "group norm": lambda: (trained(nn.GroupNorm(2, 4), (3, 4, 3, 3)), (4, 3, 3)),
    "group norm of vectors": lambda: (nn.GroupNorm(2, 8), (8,)),
    "instance norm 1d": lambda: (nn.InstanceNorm1d(3, affine=True), (3, 6)),
    "instance norm 3d": lambda: (nn.InstanceNorm3d(2, affine=True), (2, 2, 3, 2)),
    "instance norm, running": lambda: (
        trained(nn.InstanceNorm2d(2, affine=True, track_running_stats=True), (3, 2, 3, 3)).eval(),
        (2, 3, 3),
    ),
    "layer norm": lambda: (nn.LayerNorm(5), (3, 5)),
    "layer norm, two axes": lambda: (nn.LayerNorm((3, 5), bias=False), (3, 5)),
    "batch norm 1d, eval": lambda: (trained(nn.BatchNorm1d(3), (4, 3)).eval(), (3,)),
    "batch norm 2d, eval": lambda: (trained(nn.BatchNorm2d(3), (4, 3, 2, 2)).eval(), (3, 2, 2)),
    "batch norm 3d, eval": lambda: (trained(nn.BatchNorm3d(2), (4, 2, 2, 2, 2)).eval(), (2, 2, 2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch", [1, 5])
def test_other_layers(name, batch):
    layer, shape = LAYERS[name]()
    assert_fast_and_exact(nn.Sequential(layer, nn.LeakyReLU(0.2, inplace=True)), torch.randn(batch, *shape))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"sparse": True}])
@pytest.mark.parametrize("shape", [(), (9,), (2, 4)])
def test_embeddings(options, shape):
    assert_fast_and_exact(nn.Embedding(4, 3, **options), torch.randint(0, 4, (5, *shape)))


class Odd(nn.Module):
    """``first``, then something that may defeat its rule, then ``last``."""

    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(4, 4), nn.Linear(4, 2), between
        self.gain, self.gate = nn.Parameter(torch.ones(4)), 0.0
        self.norm, self.attention = nn.BatchNorm1d(4), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.last(self.between(self, x))


ODD = {
    "bare parameter": (lambda m, x: m.first(x) * m.gain, set()),
    "called twice": (lambda m, x: m.first(m.first(x).tanh()), set()),
    "weight used outside": (lambda m, x: m.first(x).tanh() @ m.first.weight, set()),
    "weight used before": (lambda m, x: m.first(x @ m.first.weight), set()),
    "train-mode batch norm": (lambda m, x: m.norm(m.first(x)), {"first"}),
    "attention": (lambda m, x: m.attention(*[m.first(x)] * 3)[0], set()),
    "batch mean": (lambda m, x: (y := m.first(x)) - y.mean(0), {"first"}),
    "one pair mixed": (lambda m, x: (y := m.first(x)) + torch.cat([y[2:3], torch.zeros_like(y[1:])]), {"first"}),
    "batch on another axis": (lambda m, x: m.first(x.transpose(0, 1)).transpose(0, 1), set()),
    "NaN swallowed": (lambda m, x: (y := m.first(x), y.register_hook(torch.nan_to_num))[0] - y.mean(0), {"first"}),
    "batch folded": (lambda m, x: m.first(x.flatten(0, 1)).view_as(x), set()),
    "keyword call": (lambda m, x: m.first(input=x), set()),
    "checkpointed": (lambda m, x: checkpoint(lambda z: m.first(z).tanh(), x, use_reentrant=False), set()),
}


@pytest.mark.parametrize("name", ODD)
def test_only_what_comes_before_mixed_samples_is_slow(name):
    between, expected_slow = ODD[name]
    model = Odd(between).double()
    found, slow, losses = norms_of(model, torch.randn(4, 4, 4).double())
    assert_close(found, torch.stack([gradient_of(loss, model.parameters()).norm() for loss in losses]))
    assert {name.partition(".")[0] for name in slow} == expected_slow


def test_mixing_is_found_behind_a_gate_that_starts_closed():
    model = Odd(lambda m, x: (y := m.first(x)) + m.gate * y.mean(0))
    for model.gate in (0.0, 1.0):
        assert_exact(model, torch.randn(4, 4))


def test_mixing_is_found_behind_a_clamp_that_opens_later():
    model = Odd(lambda m, x: (y := m.first(x)) / y.norm().clamp(min=5))
    for size in (0.01, 100):
        assert_exact(model, size * torch.randn(4, 4))


def test_gram_matrices_survive_cancellation():
    class Siamese(nn.Linear):
        def forward(self, x):
            return x[:, 0] - x[:, 1]

    model = nn.Sequential(nn.Linear(64, 64), Siamese(1, 1))
    found, _, losses = norms_of(model, torch.randn(4, 1, 64) + 1e-3 * torch.randn(4, 2, 64))
    expected = torch.stack([gradient_of(loss, model.parameters()).norm() for loss in losses])
    assert_close(found, expected, rtol=1e-4, atol=0)


def test_mixing_that_depends_on_the_data_is_found_when_it_starts():
    model = Odd(lambda m, x: m.first(x)[m.order])
    for model.order in (torch.arange(4), torch.tensor([1, 0, 3, 2])):
        assert_exact(model, torch.randn(4, 4))


@pytest.mark.parametrize("cut", [torch.split, lambda y, sizes: (y[: sizes[0]], y[sizes[0] :])])
def test_packed_samples_whose_lengths_change(cut):
    model = Odd(lambda m, x: torch.stack([part.mean(0) for part in cut(m.first(x), m.lengths)]))
    for model.lengths in ([3, 3], [2, 4]):
        assert bool(assert_exact(model, torch.randn(6, 4))) == (model.lengths == [2, 4])


def test_a_layout_that_one_token_leaves_open_is_not_kept_for_other_sizes():
    """Rows 2 and 3 of (3·2, E) are also one of each sample in (2·3, E)."""
    model = Odd(lambda m, x: m.first(x.transpose(0, 1).contiguous())[1])
    for length in (3, 5):
        assert assert_exact(model, torch.randn(2, length, 4)) == []


@pytest.mark.parametrize("move", [lambda y, mixes: y.roll(mixes, 0), lambda y, mixes: y.flip(1 - mixes)])
def test_a_move_along_the_batch_is_found_when_it_starts(move):
    model = Odd(lambda m, x: (y := m.first(x)) * move(y, m.mixes))
    for model.mixes in (0, 1):
        assert bool(assert_exact(model, torch.randn(4, 4))) == bool(model.mixes)


def test_batch_norm_is_found_when_its_own_flag_changes():
    statistics = torch.zeros(4), torch.ones(4)
    model = Odd(lambda m, x: nn.functional.batch_norm(m.first(x), *statistics, training=m.mixes))
    for model.mixes in (False, True):
        assert bool(assert_exact(model, torch.randn(4, 4))) == model.mixes


def test_mixing_is_found_when_only_the_wiring_changes():
    def between(m, x):
        pair = m.first(x), nn.functional.linear(x.sin(), m.attention.out_proj.weight, m.gain)
        return pair[0] + pair[1] - pair[m.tap].mean(0)

    model = Odd(between)
    for model.tap in (0, 1):
        assert_exact(model, torch.randn(4, 4))


def test_rows_that_are_sorted_and_put_back_are_not_mixed():
    def between(m, x):
        order = x[:, 0].argsort()
        return m.first(x).index_select(0, order).tanh().index_select(0, order.argsort())

    model = Odd(between)
    for _ in range(3):
        assert assert_exact(model, torch.randn(4, 4)) == []


def counted(passes, tensor):
    tensor.register_hook(lambda _: passes.append(None))
    return tensor


@pytest.mark.parametrize(
    "between",
    [
        lambda m, x, count: count(m.first(x).tanh()),
        lambda m, x, count: count(m.first(x).tanh()).sin()[torch.arange(len(x)), x[..., 0].argmax(1)],
    ],
    ids=["plain", "indexing near the loss"],
)
def test_other_lengths_and_indices_cost_no_new_test_of_the_whole_graph(between):
    passes = []
    model = Odd(partial(between, count=partial(counted, passes)))
    for length in (6, 7, 10):
        passes.clear()
        norms_of(model, torch.randn(4, length, 4))
    assert len(passes) == 1


def test_a_parameter_without_a_rule_costs_the_layers_after_it_no_pass_per_sample():
    passes = []
    model = Odd(lambda m, x: counted(passes, m.first(Scale.apply(x, m.gain)).tanh()))
    assert assert_exact(model, torch.randn(8, 3, 4)) == ["gain"]
    passes.clear()
    norms_of(model, torch.randn(8, 3, 4))
    assert len(passes) == 2


OF_OTHER_DEVICES = {
    "LinearBackward0": (nn.functional.linear, (2, 4)),
    "FusedRmsNormBackward0": (lambda x, w: nn.functional.rms_norm(x, (4,), w, 0.1), (4,)),
    "CudnnBatchNormBackward0": (lambda x, w: nn.functional.batch_norm(x, None, None, w, None, True, 0, 0.1), (5,)),
}


@pytest.mark.parametrize("name", OF_OTHER_DEVICES)
def test_rules_for_nodes_that_no_cpu_makes(name):
    function, shape = OF_OTHER_DEVICES[name]
    x, weight = torch.randn(3, 5, 4), torch.randn(shape, requires_grad=True)
    saved = {"input": x, "result1": (x.square().mean(2) + 0.1).rsqrt(), "training": True, "epsilon": 0.1}
    losses = losses_of(output := function(x, weight))

    def read(key):
        assert hasattr(getattr(torch._C._functions, name), f"_saved_{key}")
        return saved[key]

    by_sample = RULES[name](Use(1, weight.shape, output.shape, Layout(0, 1, 3, 1), read))
    found = norms_of_sum([by_sample(gradient_of(losses.sum(), [output]).view_as(output))])
    assert_close(found, torch.stack([gradient_of(loss, [weight]).norm() for loss in losses]))


def test_a_weight_shared_through_autocasts_cache():
    model = Odd(lambda m, x: nn.functional.linear(m.first(x).tanh(), m.first.weight))
    with torch.autocast("cpu"):
        found, slow, losses = norms_of(model, torch.randn(4, 4))
    expected = torch.stack([gradient_of(loss, model.parameters()).norm() for loss in losses])
    assert_close(found, expected, rtol=2e-2, atol=0)
    assert slow == []


def test_reentrant_checkpointing_is_refused():
    model = Odd(lambda m, x: checkpoint(m.first, x * m.gain, use_reentrant=True))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        norms_of(model, torch.randn(4, 4))


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_equals_opacus():
    opacus = pytest.importorskip("opacus")
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=2, dilation=2),
        nn.InstanceNorm2d(8, affine=True), nn.Flatten(2), nn.LayerNorm(16), nn.Linear(16, 3),
    )  # fmt: skip
    x, wrapped = torch.randn(6, 3, 16, 16), opacus.GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    losses_of(wrapped(x)).sum().backward()
    expected = torch.cat([p.grad_sample.flatten(1) for p in wrapped.parameters()], 1).norm(dim=1)
    assert_close(norms_of(model, x)[0], expected, rtol=1e-4, atol=0)
