"""Where a tap's channels lie, and how its tokens reach a head."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from deepsup import SupervisionError, WithSideHeads, list_taps
from tests.cli.commands import DISCS, succeed
from tests.heads.networks import NETWORKS, bert, gpt2, hugging_face, vit


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def fixed(*layers, size):
    """A classifier that takes one size only."""
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(size, 3))


def swap():
    return Apply(lambda x: x.flatten(2).transpose(1, 2).contiguous())


def mean():
    return Apply(lambda x: x.flatten(1).mean(1, keepdim=True))


TIES = {
    "a linear layer, then a transposition": (fixed(nn.Linear(4, 4), swap(), size=16), (4, 4), 1),
    "patches as tokens": (fixed(nn.Conv2d(1, 4, 2, 2), swap(), size=16), (1, 4, 4), -1),
    "a LayerNorm on a channels-first map": (
        fixed(nn.Conv1d(4, 4, 1), nn.Sequential(swap(), nn.LayerNorm(4), swap()), size=16),
        (4, 4),
        1,
    ),
    "channels joined to the map's width": (
        fixed(nn.Conv1d(2, 2, 1), Apply(lambda x: torch.cat([x, x], 1)), size=16),
        (2, 4),
        1,
    ),
    "half of a linear layer's channels": (fixed(nn.Linear(4, 8), Apply(lambda x: x[..., :4]), size=16), (4, 4), -1),
    "only the next layer shows it": (fixed(nn.Identity(), nn.Tanh(), nn.Linear(4, 4), size=16), (4, 4), -1),
    "only another size shows it, last": (
        nn.Sequential(nn.Tanh(), Apply(lambda x: x @ torch.eye(4)), mean()),
        (4, 4),
        -1,
    ),
    "only another size shows it, first": (
        nn.Sequential(nn.Tanh(), Apply(lambda x: torch.eye(4) @ x), mean()),
        (4, 4),
        1,
    ),
}


@pytest.mark.parametrize("name", TIES)
def test_the_channels_are_found_where_both_ends_are_equally_long(name):
    network, shape, channels = TIES[name]
    x = torch.randn(2, *shape)
    model = WithSideHeads(network, "1", 3, x)
    assert_close(model(x)["1"], model.heads["on_1"][-1](network[:2](x).mean(2 if channels == 1 else 1)))


def test_layers_whose_class_misleads():
    ids = torch.randint(2, 20, (1, 12))
    assert WithSideHeads(gpt2(), "transformer.h.0", 3, ids).heads["on_transformer/h/0"][-1].in_features == 8
    convnext = NETWORKS["timm ConvNeXt"].build()
    assert WithSideHeads(convnext, "stem", 3, [1, 3, 32, 32]).heads["on_stem"][-1].in_features == 40


def test_what_nothing_proves_must_be_stated():
    wrap = partial(WithSideHeads, fixed(nn.Tanh(), nn.Tanh(), size=24), ["0", "1"], 3)
    with pytest.raises(SupervisionError, match=r"'1' returns \(1, 4, 6\).*layout='channels_last'"):
        wrap([1, 4, 6], layout={"0": "channels_last"})
    stated = wrap([1, 4, 6], layout={"0": "channels_last", "1": "channels_first"})
    assert [head[-1].in_features for head in stated.heads.values()] == [6, 4]
    with pytest.raises(SupervisionError, match="layout="):
        wrap([1, 2, 3, 4])
    assert wrap([1, 2, 3, 4], layout="channels_first").heads["on_0"][-1].in_features == 2


def test_a_tap_with_no_fixed_axis_is_refused_and_what_is_stated_wins():
    network = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x @ x.mT), mean())
    with pytest.raises(SupervisionError, match="layout="):
        WithSideHeads(network, "1", 3, [1, 4, 4])
    assert WithSideHeads(network, "0", 3, [1, 6, 4], layout="channels_first").heads["on_0"][-1].in_features == 6


@pytest.mark.parametrize(("pool", "read"), [("mean", slice(None)), ("first", slice(1)), ("last", slice(-1, None))])
def test_padding_on_either_side_changes_no_head(pool, read):
    network, ids = gpt2(), torch.randint(2, 20, (1, 5))
    model = WithSideHeads(network, "transformer.h.0", 3, {"input_ids": ids, "use_cache": False}, pool=pool).eval()
    model.eval_heads = True
    tokens = network(ids, output_hidden_states=True).hidden_states[1]
    expected = model.heads["on_transformer/h/0"][-1](tokens[:, read].mean(1))
    assert_close(model(ids)["transformer.h.0"], expected)
    padded = torch.cat([nn.functional.pad(ids, sides) for sides in ((0, 3), (3, 0), (1, 2))])
    mask = (padded > 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    assert_close(model(padded, attention_mask=mask, position_ids=positions)["transformer.h.0"], expected.expand(3, -1))


def test_a_mask_is_found_among_positional_arguments_and_compiles():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(5, 4)

        def forward(self, ids, attention_mask):
            return self.embed(ids)[:, 0]

    inputs = torch.tensor([[1, 2, 0], [0, 0, 0]]), torch.tensor([[1, 1, 0], [0, 0, 0]])
    model = WithSideHeads(Masked(), "embed", 3, inputs)
    expected = model.heads["on_embed"][-1](torch.stack([model.model.embed.weight[1:3].mean(0), torch.zeros(4)]))
    for twin in (model, torch.compile(model, backend="eager", fullgraph=True)):
        assert_close(twin(*inputs)["embed"], expected)
        assert_close(twin(inputs[0], attention_mask=inputs[1])["embed"], expected)


def test_a_decoders_tap_takes_the_decoders_mask():
    sizes = {f"{part}_{key}": 2 for part in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    network = hugging_face("BartForSequenceClassification", "BartConfig", vocab_size=20, d_model=8, **sizes).eval()
    inputs = {"input_ids": torch.tensor([[5, 2, 1, 1]]), "attention_mask": torch.tensor([[1, 1, 0, 0]])}
    inputs |= {
        "decoder_input_ids": torch.tensor([[2, 5, 6, 1]]),
        "decoder_attention_mask": torch.tensor([[1, 1, 1, 0]]),
    }
    model = WithSideHeads(network, "model.decoder.layers.0", 3, inputs, eval_heads=True)
    tokens = network(**inputs, output_hidden_states=True).decoder_hidden_states[1]
    (head,) = model.heads.values()
    assert_close(model(**inputs)["model.decoder.layers.0"], head[-1](tokens[:, :3].mean(1)))


def test_a_mask_that_a_head_cannot_apply_is_refused():
    ids = torch.tensor([[3, 4, 0]] * 2)
    model = WithSideHeads(bert("BertForSequenceClassification"), "bert.encoder.layer.0", 3, ids, head="conv")
    model(ids, attention_mask=torch.ones_like(ids))
    with pytest.raises(SupervisionError, match="would pool padding too"):
        model(ids, attention_mask=ids > 0)
    with pytest.raises(RuntimeError, match="would pool padding too"):
        torch.compile(model, backend="eager")(ids, attention_mask=ids > 0)


def test_items_of_a_tuple_and_of_a_dict():
    both = Apply(lambda x: (x.tanh(), x[:, :2]))
    network = nn.Sequential(nn.Linear(3, 4), both, Apply(lambda xs: {"a": xs[1], "b": xs[0]}), Apply(lambda d: d["a"]))
    model, x = (
        WithSideHeads(network, ["1:0", "1:1", "2:b"], 3, [1, 3], head=lambda *_: nn.Identity()),
        torch.randn(2, 3),
    )
    hidden = network[0](x)
    assert_close(model(x), {"main": hidden[:, :2], "1:0": hidden.tanh(), "1:1": hidden[:, :2], "2:b": hidden.tanh()})
    assert [tap.name for tap in list_taps(network, x)] == ["0", "1:0", "1:1", "2:a", "2:b", "3"]
    with pytest.raises(SupervisionError, match=r"'1:2' is not one tensor\. Choose from '1:0', '1:1'"):
        WithSideHeads(network, "1:2", 3, x)


class Patches(nn.Module):
    """Tokens of a patch grid, between others."""

    def __init__(self, conv, before, after):
        super().__init__()
        self.conv, self.tokens, self.before, self.after = conv, nn.Identity(), before, after

    def forward(self, x):
        grid = self.conv(x)
        tokens = grid.flatten(2).transpose(1, 2)
        tokens = torch.cat([x.new_ones(len(x), self.before, 5), tokens], 1)
        self.tokens(torch.cat([tokens, x.new_ones(len(x), self.after, 5)], 1))
        return x


@pytest.mark.parametrize(
    ("conv", "before", "after", "example", "later"),
    [
        (nn.Conv2d(1, 5, 4, 4), 1, 0, (8, 12), (13, 10)),
        (nn.Conv2d(1, 5, 7, 4, 3), 0, 0, (16, 16), (9, 18)),
        (nn.Conv2d(1, 5, 2, 2), 2, 3, (8, 4), (4, 8)),
        (nn.Conv3d(1, 5, (1, 2, 2), (1, 2, 2)), 1, 0, (2, 4, 6), (3, 6, 4)),
    ],
)
def test_tokens_reach_a_dense_head_as_the_map_that_they_came_from(conv, before, after, example, later):
    model = WithSideHeads(Patches(conv, before, after), "tokens", 3, [1, 1, *example])
    for size in (example, later):
        x = torch.randn(2, 1, *size)
        assert_close(model(x)["tokens"], model.heads["on_tokens"][-1](conv(x)))
    if after:
        assert_close(torch.compile(model, backend="eager", fullgraph=True, dynamic=True)(x), model(x))
        assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_a_vit_with_a_dense_output_gets_a_grid_without_its_class_token():
    network, x = vit("ViTForMaskedImageModeling", encoder_stride=4), torch.randn(2, 3, 16, 16)
    model = WithSideHeads(network, "vit.layers.0", 2, x)
    grid = network(x, output_hidden_states=True).hidden_states[1][:, 1:].mT.reshape(2, 8, 4, 4)
    assert_close(model(x)["vit.layers.0"], model.heads["on_vit/layers/0"][-1](grid))


def test_tokens_that_fill_no_grid_are_refused():
    model = WithSideHeads(Patches(nn.Conv2d(1, 5, 6, 2), 0, 0), "tokens", 3, [1, 1, 8, 8])
    with pytest.raises(SupervisionError, match="fill no grid"):
        model(torch.randn(1, 1, 16, 16))
    network = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x[:, None]))
    with pytest.raises(SupervisionError, match="no 1×1 convolution"):
        WithSideHeads(network, "0", 3, [1, 9, 4])


def test_list_taps_gives_shape_layout_stride_and_flops():
    network, x = vit(attn_implementation="eager"), torch.randn(1, 3, 16, 16)
    state = torch.get_rng_state()
    taps = {tap.name: tap for tap in list_taps(network, x)}
    assert torch.equal(state, torch.get_rng_state())
    assert network.training
    with FlopCounterMode(display=False) as counter:
        network(x)
    projection = taps["vit.embeddings.patch_embeddings.projection"]
    assert projection[1:] == ((1, 8, 4, 4), "channels_first", 4, 2 * 48 * 8 * 16 / counter.get_total_flops())
    assert taps["vit.layers.0"][1:4] == ((1, 17, 8), "channels_last", 4)
    assert taps["classifier"][1:] == ((1, 3), None, None, 1)
    assert "vit.layers" not in taps


def test_list_taps_takes_a_network_that_hands_a_parameter_to_a_module():
    network = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: network[0].weight.expand(len(x), 2, 2)), nn.Tanh())
    assert [tap.name for tap in list_taps(network, [1, 2])] == ["0", "1", "2"]


def test_the_check_command_lists_the_taps_on_request(tmp_path):
    assert re.search(
        r"^coarse_head +\(.*\) +channels_first +\d", succeed(tmp_path, "check", *DISCS, "list_taps=true"), re.M
    )


@pytest.mark.parametrize("name", ["Hugging Face Swin", "Hugging Face GPT-2", "torchvision Faster R-CNN"])
def test_every_listed_tap_takes_a_head(name):
    network, (inputs, _) = NETWORKS[name].build(), NETWORKS[name].batch()
    taps = [tap.name for tap in list_taps(network, inputs) if tap.layout or len(tap.shape) == 2]
    assert len(WithSideHeads(network, taps, 3, inputs).heads) > 10
