import copy
import inspect
import pickle
import weakref
from functools import partial

import pytest
import torch
import torchvision
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, SupervisionError, WithSideHeads, gather
from tests.toys import gradient_of, trainer


def smp_unet():
    smp = pytest.importorskip("segmentation_models_pytorch")
    return smp.Unet("resnet18", encoder_weights=None, encoder_depth=3, decoder_channels=(16, 8, 4), classes=3)


def monai_net():
    return pytest.importorskip("monai.networks.nets").BasicUNet(3, 1, 3, features=(4, 4, 4, 4, 4, 4))


NETWORKS = {
    "resnet": (partial(torchvision.models.resnet18, num_classes=3), (3, 32, 32), {"layer2": (3,), "layer3.1": (3,)}),
    "vit": (
        partial(torchvision.models.VisionTransformer, 16, 8, 2, 2, 8, 16, num_classes=3),
        (3, 16, 16),
        {"encoder.layers.encoder_layer_0": (3,)},
    ),
    "smp": (smp_unet, (3, 32, 32), {"decoder.blocks.0": (3, 8, 8), "decoder.blocks.1": (3, 16, 16)}),
    "monai": (monai_net, (1, 32, 32, 32), {"upcat_2": (3, 16, 16, 16)}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_add_train_and_strip(name):
    build, shape, taps = NETWORKS[name]
    network, x = build(), torch.randn(2, *shape)
    before = copy.deepcopy(network.state_dict())
    model = WithSideHeads(network, list(taps), 3, x)
    assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in network.modules())
    outputs = model(x)
    assert {tap: head.shape[1:] for tap, head in outputs.items() if tap != "main"} == taps

    labels, heads = torch.randint(0, 3, (2, *outputs["main"].shape[2:])), copy.deepcopy(model.heads)
    data = DataLoader(list(zip(x, labels, strict=True)), batch_size=2)
    trainer().fit(DeepSupervisionModule(DeepSupervisionLoss(nn.CrossEntropyLoss()), model), data, data)
    assert not any(map(torch.equal, heads.parameters(), model.heads.parameters()))

    plain, calls = build().eval(), []
    plain.load_state_dict(model.strip().state_dict(), strict=True)
    for head in model.heads.values():
        head.register_forward_hook(lambda *call: calls.append(call))
    assert torch.equal(model.eval()(x), plain(x))
    assert calls == []
    assert not any(module._forward_hooks for module in network.modules())
    model.eval_heads = True
    assert list(model(x)) == ["main", *taps]


class Small(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.block = nn.Sequential(nn.Conv1d(2, 4, 1), nn.ReLU(inplace=True), nn.Conv1d(4, 4, 1))
        self.act, self.out, self.unused, self.reentrant = nn.Tanh(), nn.Conv1d(4, 2, 1), nn.ModuleList(), reentrant

    def forward(self, x):
        x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.out(self.act(self.act(x)))


def small(reentrant=None, **options):
    torch.manual_seed(0)
    return WithSideHeads(Small(reentrant), ["block.0"], 2, [1, 2, 4], **options)


def gradient(model, x):
    return gradient_of(sum(head.square().sum() for head in gather(model(x)).values()), model.parameters())


def test_a_later_in_place_operation_does_not_reach_the_head():
    model, x = small(head=lambda *_: nn.Identity()), torch.randn(3, 2, 4)
    assert torch.equal(model(x)["block.0"], model.model.block[0](x))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_it_survives_copies_checkpointing_and_compilation():
    model, x = small(), torch.randn(3, 2, 4)
    expected, counter = gradient(model, x), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(small(), backend=counter, fullgraph=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), small(reentrant=False), compiled, compiled):
        assert_close(gradient(twin, x), expected)
    assert counter.frame_count == 1
    with pytest.raises(SupervisionError, match="use_reentrant=False"):
        small(reentrant=True)


def test_no_activation_is_kept():
    model, seen = small(), []
    model.heads["on_block/0"].register_forward_pre_hook(lambda _, inputs: seen.append(weakref.ref(inputs[0])))
    model(torch.randn(3, 2, 4))
    assert seen[0]() is None


@pytest.mark.parametrize(
    ("taps", "message"),
    [
        ("blok.0", "nearest are 'block.0'"),
        ("act", "ran 2 times"),
        ("unused", "ran 0 times"),
        (["out", "out"], "distinct"),
    ],
)
def test_bad_taps(taps, message):
    with pytest.raises(SupervisionError, match=message):
        WithSideHeads(Small(), taps, 2, [1, 2, 4])


def test_a_tap_that_returns_a_tuple_is_told_its_items():
    with pytest.raises(SupervisionError, match=r"'0' returns 2 tensors.*Choose from '0:0', '0:1'"):
        WithSideHeads(nn.Sequential(nn.GRU(2, 2, batch_first=True)), "0", 2, [1, 3, 2])


def test_tokens_are_told_from_a_1d_map_of_the_same_shape():
    x = torch.randn(2, 4, 4)
    for layer, pooled in ((nn.Linear(4, 4), 1), (nn.Conv1d(4, 4, 1), 2)):
        model = WithSideHeads(nn.Sequential(layer, nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)), "1", 3, x)
        assert_close(model(x)["1"], model.heads["on_1"][-1](layer(x).relu().mean(pooled)))


def test_a_network_with_a_dict_keeps_its_names_and_stays_the_main_head():
    class Coarse(Small):
        def forward(self, xs):
            return {"out": super().forward(xs[0])[..., ::2]}

    x, y = torch.randn(3, 2, 4), torch.randn(3, 2, 4)
    criterion = DeepSupervisionLoss(nn.MSELoss(), rescale="area", weights={"main/out": 2}, side_weight=0)
    module = DeepSupervisionModule(criterion, WithSideHeads(Coarse(), "block", 2, [x]))
    run, data = trainer(), DataLoader([([x], y)], batch_size=None)
    run.fit(module, data, data)
    assert (run.logger.curves["head_weight/main/out"][0], run.logger.curves["head_weight/block"][0]) == (2, 0)
    assert run.callback_metrics["val/loss"] == 2 * run.callback_metrics["head_loss/val/main/out"]
    assert run.predict(module, data)[0].shape == (3, 2, 2)


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("training", [False, True])
def test_it_exports_strictly(training):
    if training and torch.__version__ < "2.14":
        pytest.skip("an older torch can't trace get_submodule in a strict export")
    model, x = small().train(training), torch.randn(3, 2, 4)
    assert_close(torch.export.export(model, (x,), strict=True).module()(x), model(x))


def test_it_exports_with_the_networks_own_argument_names():
    model, x = small(), torch.randn(3, 2, 4)
    assert inspect.signature(model.forward) == inspect.signature(Small().forward)
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    program = torch.export.export(model, (x,), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}})
    assert_close(program.module()(x[:2]), model(x[:2]))


@pytest.mark.parametrize("compiled", [False, True])
def test_hooks_that_the_network_adds_while_it_runs_stay(compiled):
    class Hooking(Small):
        def forward(self, x):
            if self.training and not handles:
                torch.compiler.disable(lambda: handles.append(self.block.register_forward_hook(hook)))()
            return super().forward(x)

    handles, hook = [], lambda *_: None
    model = WithSideHeads(Hooking(), "block", 2, [1, 2, 4])
    (torch.compile(model, backend="eager") if compiled else model)(torch.randn(3, 2, 4))
    assert list(model.model.block._forward_hooks.values()) == [hook]
    if not compiled:
        handles[0].remove()
        assert not model.model.block._forward_hooks


def test_the_trial_runs_leave_no_trace_but_weights_made_in_the_first_call():
    class Remembering(Small):
        smallest = 99

        def forward(self, x):
            self.smallest = min(self.smallest, x.shape[-1])
            return super().forward(x)

    class Building(Remembering):
        def forward(self, x):
            if not hasattr(self, "late"):
                self.late = nn.Conv1d(2, 2, 1)
            return self.late(super().forward(x))

    assert WithSideHeads(Remembering(), "block", 2, [1, 2, 4]).model.smallest == 99
    built = WithSideHeads(Building(), "block", 2, [1, 2, 4]).model
    assert ("late.weight" in built.state_dict(), built.smallest, built.block.training) == (True, 4, True)
    lazy = WithSideHeads(nn.Sequential(nn.LazyConv1d(4, 1), nn.LazyConv1d(2, 1)), "0", 2, [1, 3, 4])
    assert lazy.model[0].weight.shape == (4, 3, 1)


def test_a_seeded_program_gets_the_head_that_a_bare_layer_would_be():
    network = Small()
    torch.manual_seed(3)
    expected = nn.Conv1d(4, 2, 1)
    torch.manual_seed(3)
    assert torch.equal(WithSideHeads(network, "block", 2, [1, 2, 4]).heads["on_block"][0].weight, expected.weight)


def dropping_head(channels, classes):
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(channels * 8, classes))


@pytest.mark.parametrize("head", [None, "conv", dropping_head])
def test_detached_heads_learn_and_the_network_trains_as_without_them(head):
    def fit(wrap):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout(), nn.Flatten(), nn.Linear(32, 3))
        model = wrap(network)
        before = copy.deepcopy(model)
        data = DataLoader(list(zip(torch.randn(8, 2, 8), torch.randint(3, (8,)), strict=True)), 4, shuffle=True)
        trainer(max_epochs=2).fit(DeepSupervisionModule(DeepSupervisionLoss(nn.CrossEntropyLoss()), model), data)
        assert not any(map(torch.equal, before.parameters(), model.parameters()))
        return network.state_dict()

    wrap, plain = partial(WithSideHeads, taps="1", out_channels=3, example_input=[1, 2, 8], head=head), fit(lambda n: n)
    assert_close(fit(partial(wrap, detach=True)), plain, rtol=0, atol=0)
    assert not torch.equal(fit(wrap)["0.weight"], plain["0.weight"])


def test_a_detached_head_draws_a_new_dropout_mask_at_each_call():
    model, x = small(head=lambda *_: nn.Dropout(), detach=True), torch.randn(9, 2, 4)
    assert not torch.equal(model(x)["block.0"], model(x)["block.0"])
    model.eval_heads = True
    assert_close(torch.export.export(pickle.loads(pickle.dumps(model.eval())), (x,)).module()(x), model(x))


def test_the_keys_and_shapes_of_released_checkpoints_stay():
    def saved(*layers, example):
        state = WithSideHeads(nn.Sequential(*layers), "0", 3, example).heads.state_dict()
        return {key: value.shape for key, value in state.items() if "weight" in key}

    conv, linear = nn.Conv1d(2, 4, 1), nn.Linear(5, 4)
    assert saved(conv, example=[1, 2, 5]) == {"on_0.0.weight": (3, 4, 1)}
    assert saved(conv, nn.Flatten(), example=[1, 2, 5]) == {"on_0.1.weight": (3, 4)}
    assert saved(linear, example=[1, 2, 5]) == {"on_0.weight": (3, 4)}
    assert saved(linear, example=[1, 2, 2, 5]) == {"on_0.1.weight": (3, 4, 1, 1)}
    assert saved(linear, nn.Flatten(), example=[1, 2, 5]) == {"on_0.2.weight": (3, 4)}


@pytest.mark.parametrize(("size", "end"), [((32,), (4,)), ((28, 3), (4, 3)), ((4, 4), (4, 4)), ((4, 16, 9), (4, 4, 5))])
def test_the_conv_head_halves_each_long_side(size, end):
    x = torch.randn(2, 3, *size)
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(size) - 1]
    model = WithSideHeads(nn.Sequential(conv(3, 6, 1), nn.Flatten()), "0", 5, x, head="conv")
    assert model.heads["on_0"][:-2](model.model[0](x)).shape == (2, 128, *end)
    assert model(x)["0"].shape == (2, 5)


def test_conv_heads_cost_a_few_percent_of_a_resnet():
    network, x = torchvision.models.resnet18(num_classes=10), torch.randn(2, 3, 64, 64)
    counts = []
    for model in (network, WithSideHeads(network, ["layer1", "layer2", "layer3"], 10, x, head="conv")):
        with FlopCounterMode(display=False) as counter:
            model(x)
        counts.append(counter.get_total_flops())
    assert 1.005 < counts[1] / counts[0] < 1.04


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "linear"}, "head must be 'conv' or a factory"),
        ({"pool": "max"}, "pool must be"),
        ({"pool": "first"}, "Leave pool= out"),
        ({"layout": "NCHW"}, "layout must be"),
        ({"layout": {"block": "channels_last"}}, r"by tap \('block.0'\)"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)


def test_a_detached_head_of_ones_own_is_not_recomputed_with_other_random_numbers():
    model, x = small(head=lambda *_: nn.Dropout(), detach=True), torch.randn(9, 2, 4)
    model.heads["on_block/0"] = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
    outputs = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    with pytest.raises(SupervisionError, match="can't replay"):
        outputs["block.0"].sum().backward()
