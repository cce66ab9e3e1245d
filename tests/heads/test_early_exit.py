"""``EarlyExit`` against the eager network, which runs every head on every sample."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from deepsup import EarlyExit, SupervisionError, WithSideHeads, gather
from deepsup.heads.exits._thresholds import Predictions, choose


def naive(heads, thresholds):
    """Each sample's logits and exit, by a loop."""
    exits = [
        next((k for k, least in enumerate(thresholds) if heads[k][i].softmax(0).max() >= least), len(thresholds))
        for i in range(len(heads[0]))
    ]
    return torch.stack([heads[k][i] for i, k in enumerate(exits)]), torch.tensor(exits)


def splitting(heads):
    """Thresholds at which two samples leave at each side head."""
    thresholds, left = [], torch.ones(len(heads[0]), dtype=torch.bool)
    for head in heads[:-1]:
        sure = head.softmax(1).amax(1)
        thresholds.append(sure[left].topk(3).values[1:].mean().item())
        left &= sure < thresholds[-1]
    return thresholds


def assert_exits_equal_a_loop(model, names, *inputs, **named):
    with torch.no_grad():
        heads = [gather(model(*inputs, **named))[name] for name in names]
    thresholds = splitting(heads)
    exits = EarlyExit(model, names, named or inputs, thresholds)
    expected = naive(heads, thresholds)
    assert set(expected[1].tolist()) == set(range(len(names)))
    assert_close(exits(*inputs, **named), expected, rtol=1e-3, atol=1e-4)
    return exits


class Chain(nn.Module):
    """Three blocks with a head each, which only training mode returns."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(6, 3) for _ in range(3))

    def step(self, x):
        return x

    def forward(self, x):
        logits = [head(x := self.step(x + block(x))) for block, head in zip(self.blocks, self.heads, strict=True)]
        return logits if self.training else logits[-1]


def chain(step=None):
    model = Chain().eval()
    model.step = step or model.step
    return model


def all_of(model, x):
    model.training = True
    with torch.no_grad():
        heads = model(x)
    model.training = False
    return heads


@pytest.fixture(scope="module")
def made():
    torch.manual_seed(0)
    model, x = chain(), torch.randn(9, 6)
    return EarlyExit(model, ["0", "1", "2"], [1, 6], splitting(all_of(model, x))), x


def test_batches_shrink_and_no_layer_runs_twice(made):
    exits, x = made
    with FlopCounterMode(display=False) as counter:
        logits, left = exits(x)
    assert_close((logits, left), naive(all_of(exits.model, x), exits.thresholds))
    assert exits.flops == [2 * (36 + 18) * blocks for blocks in (1, 2, 3)]
    assert counter.get_total_flops() == sum(exits.flops[k] for k in left) < len(x) * exits.flops[-1]
    for i in range(len(x)):
        assert_close(exits(x[i, None]), (logits[i, None], left[i, None]))


def test_without_thresholds_nothing_leaves_and_the_network_is_left_alone():
    model, x = Chain(), 100 * torch.randn(4, 6)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    logits, left = EarlyExit(model, ["0", "2"], x)(x)
    assert all(module.training for module in model.modules())
    assert torch.equal(random, torch.get_rng_state())
    assert_close((model.state_dict(), logits, left), (state, model.eval()(x), torch.ones(4).long()))


def test_it_follows_the_networks_weights_and_dtype_and_survives_copies(made):
    (exits, x), other = made, EarlyExit(chain(), ["0", "1", "2"], [1, 6])
    other.load_state_dict(copy.deepcopy(exits.state_dict()), assign=True)
    assert_close(other(x), exits(x))
    twin = pickle.loads(pickle.dumps(other)).double()
    other.model.heads[0].bias.data += 100
    with torch.inference_mode():
        assert_close(twin(x.double()), exits(x), check_dtype=False, rtol=1e-4, atol=1e-5)
    with torch.autocast("cpu"):
        assert exits(x)[0].dtype == torch.bfloat16


def test_it_follows_a_weight_that_is_parametrized_later():
    model, x = chain(), torch.randn(5, 6)
    exits = EarlyExit(model, ["0", "2"], x)
    nn.utils.parametrize.register_parametrization(model.heads[2], "weight", nn.Tanh())
    assert_close(exits(x)[0], model(x))


def test_a_write_through_a_view_is_kept():
    def step(x):
        x[:, :2].mul_(3)
        return x

    model, x = chain(step), torch.randn(7, 6)
    thresholds = splitting(heads := all_of(model, x))
    assert_close(EarlyExit(model, ["0", "1", "2"], [1, 6], thresholds)(x), naive(heads, thresholds))


def wrapped(model, taps, example, **options):
    return WithSideHeads(model, taps, 5, example, eval_heads=True, **options).eval()


def test_a_resnet_with_our_heads():
    model = wrapped(torchvision.models.resnet18(num_classes=5), ["layer1", "layer3.0"], [1, 3, 32, 32], head="conv")
    assert_exits_equal_a_loop(model, ["layer1", "layer3.0", "main"], 30 * torch.randn(6, 3, 32, 32))


def test_timms_swin():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": (2, 1), "num_heads": (1, 1)}
    model = wrapped(
        timm.create_model("swin_tiny_patch4_window7_224", num_classes=5, **sizes), "layers.0", [1, 3, 32, 32]
    )
    assert_exits_equal_a_loop(model, ["layers.0", "main"], torch.randn(5, 3, 32, 32))


def test_bert_by_keywords_with_padding():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, num_labels=5, **sizes))
    mask = (torch.arange(7) < torch.tensor([7, 3, 5, 2, 6])[:, None]).long()
    batch = {"input_ids": torch.randint(20, (5, 7)), "attention_mask": mask}
    names = ["bert.encoder.layer.0", "main/logits"]
    exits = assert_exits_equal_a_loop(wrapped(bert, names[0], batch), names, **batch)
    exits.calibrate([batch | {"labels": torch.zeros(5).long(), "text": ["a"] * 5}], max_drop=0.9)
    assert exits(**batch)[1].tolist() == [0] * 5


def test_time_first_values_are_cut_on_their_batch_axis():
    class TimeFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8) for _ in range(2))

        def forward(self, x):
            early = self.layers[0](x.transpose(0, 1))
            return {"early": early[0], "late": self.layers[1](early)[0]}

    assert_exits_equal_a_loop(TimeFirst().eval(), ["early", "late"], torch.randn(5, 3, 4))


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        folded = self.first(x.view(-1, 3))
        return [each.view(x.shape[0], 6) for each in (folded, self.second(folded))]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: chain(lambda x: x - x.mean(0)), "samples depend on each other"),
        (lambda: chain(lambda x: F.dropout(x)), "or it is random"),
        (lambda: chain(lambda x: x if x.sum() > 0 else -x), "torch.export failed.*decisions on values"),
        (Folding, "can't cut the network at the head '0'.*'model.first'.*one row for each sample"),
    ],
)
def test_what_cannot_be_cut_is_refused(model, message):
    with pytest.raises(SupervisionError, match=message):
        EarlyExit(model(), ["0", "1"], [1, 6])


@pytest.mark.parametrize(
    ("heads", "thresholds", "message"),
    [
        (["2"], None, "two or more"),
        (["0", "aux"], None, "no head 'aux'. Its heads are '0', '1', '2'"),
        (["2", "0"], None, "cheapest first"),
        (["0", "2"], [0.5, 0.5], "a probability, or inf, for each of '0'"),
        (["0", "2"], [90], "a probability"),
    ],
)
def test_bad_arguments_are_named(heads, thresholds, message):
    with pytest.raises(SupervisionError, match=message):
        EarlyExit(chain(), heads, [1, 6], thresholds)


def test_maps_are_no_exits():
    model = WithSideHeads(nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1)), "0", 2, [1, 1, 4, 4])
    with pytest.raises(SupervisionError, match=r"logits \(B, C\)"):
        EarlyExit(model, ["0", "main"], [1, 1, 4, 4])


def test_bad_inputs_are_named(made):
    exits, x = made
    with pytest.raises(SupervisionError, match=r"made for the arguments \(\(1, 6\)\).*got \(\(9, 5\)\)"):
        exits(x[:, :5])
    with pytest.raises(SupervisionError, match="one class number for each sample"):
        exits.calibrate([(x, torch.rand(9, 3))])
    with pytest.raises(SupervisionError, match="Count classes from 0"):
        exits.calibrate([(x, torch.full((9,), 3))])
    with pytest.raises(SupervisionError, match="there are none"):
        exits.calibrate([])
    with pytest.raises(SupervisionError, match=r"0\.005 for half a point"):
        exits.calibrate([(x, torch.zeros(9).long())], max_drop=1)


@pytest.mark.parametrize("max_drop", [0, 0.02, 0.1])
def test_calibration_keeps_the_accuracy_that_it_promises(made, max_drop):
    exits, x = copy.deepcopy(made[0]), torch.randn(400, 6)
    labels = sum(all_of(exits.model, x)).argmax(1)
    accuracy = (exits.model(x).argmax(1) == labels).float().mean()
    logits, left = exits.calibrate(zip(x.split(64), labels.split(64), strict=True), max_drop)(x)
    assert (logits.argmax(1) == labels).float().mean() >= accuracy - max_drop
    assert left.min() < 2 or not max_drop


def test_a_few_samples_that_lose_nothing_prove_nothing():
    answers = Predictions(torch.rand(2, 30), torch.ones(2, 30, dtype=torch.bool))
    assert choose(answers, [1, 2], 0.005).isinf().all()
    assert choose(answers, [1, 2], 0.05) <= answers.confidence[0].min()


def test_thresholds_stay_exact_in_half_precision_and_inputs_stay_positive():
    exits = EarlyExit(chain(), ["0", "1", "2"], [1, 6], [0.9985, None]).bfloat16()
    assert exits.thresholds.tolist() == pytest.approx([0.9985, torch.inf])
    model = nn.Sequential(nn.Identity(), chain())
    model[0].forward, model[1].forward = torch.log, lambda x: [head(x) for head in model[1].heads]
    assert EarlyExit(model, ["0", "1"], [1, 6]).flops == [36, 72]


def simulated(count, seed):
    """Calibrated heads that get surer with depth; the second costs nearly as much as the last."""
    generator = torch.Generator().manual_seed(seed)
    ease, luck = torch.rand(2, count, generator=generator)
    sure = torch.stack([0.3 + 0.7 * ease**power for power in (0.8, 0.3, 0.2)])
    sure = (sure - 0.05 * torch.rand(3, count, generator=generator)).clamp(0, 1)
    return Predictions(sure, luck < sure)


def test_thresholds_are_about_as_cheap_as_a_full_search_finds_and_hold_on_new_samples():
    answers, flops = simulated(4000, 0), torch.tensor([2.0, 9, 10])

    def outcome(answers, thresholds):
        left = answers.exits(thresholds)
        lost = answers.right[-1].float() - answers.right_at(left).float()
        return flops[left].mean(), lost.mean(), lost.norm() / len(lost)

    grid = [outcome(answers, torch.tensor(each)) for each in itertools.product(torch.linspace(0.3, 1, 36), repeat=2)]
    chosen = choose(answers, flops.tolist(), 0.02)
    assert outcome(answers, chosen)[0] <= 1.03 * min(cost for cost, lost, error in grid if lost + error <= 0.02)
    assert outcome(simulated(100_000, 1), chosen)[1] <= 0.023
