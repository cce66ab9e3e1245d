"""Norms on published architectures, unchanged but small, against a loop over samples."""

import pytest
import timm
import torch
import transformers as hf
from monai.networks.nets import SegResNet
from torch import nn
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, SampleGradients
from tests.toys import gradient_of

TEXT = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
LAYERS = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


def images(*shape):
    return lambda: {"x": torch.randn(3, *shape)}


def words(*names):
    mask = (torch.arange(6) < torch.tensor([[6], [4], [5]])).long()
    return lambda: {name: torch.randint(3, 20, (3, 6)) for name in names} | {"attention_mask": mask}


NETWORKS = {
    "Swin": (
        lambda: timm.models.SwinTransformer(32, 4, 3, 5, embed_dim=8, depths=(2, 1), num_heads=(2, 2), window_size=4),
        images(3, 32, 32),
    ),
    "ConvNeXt": (
        lambda: timm.models.ConvNeXt(3, 5, depths=(1, 1, 1, 1), dims=(4, 8, 8, 8), ls_init_value=0.5),
        images(3, 32, 32),
    ),
    "MLP-Mixer": (lambda: timm.models.MlpMixer(5, 16, 3, 4, num_blocks=2, embed_dim=8), images(3, 16, 16)),
    "Llama": (
        lambda: hf.LlamaForCausalLM(
            hf.LlamaConfig(
                hidden_size=8,
                intermediate_size=8,
                num_hidden_layers=2,
                num_attention_heads=2,
                num_key_value_heads=1,
                tie_word_embeddings=True,
                **TEXT,
            )
        ),
        words("input_ids"),
    ),
    "T5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2, dropout_rate=0.0, **TEXT)
        ),
        words("input_ids", "decoder_input_ids"),
    ),
    "SegFormer": (
        lambda: hf.SegformerForImageClassification(
            hf.SegformerConfig(
                depths=[1] * 4, hidden_sizes=[4] * 4, num_attention_heads=[2] * 4, drop_path_rate=0.0, num_labels=5
            )
        ),
        lambda: {"pixel_values": torch.randn(3, 3, 64, 64)},
    ),
    "Whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(
                num_mel_bins=4,
                max_source_positions=6,
                encoder_attention_heads=2,
                decoder_attention_heads=2,
                decoder_start_token_id=1,
                **LAYERS,
                **TEXT,
            )
        ),
        lambda: {"input_features": torch.randn(3, 4, 12), "decoder_input_ids": torch.randint(3, 20, (3, 6))},
    ),
    "SegResNet": (lambda: SegResNet(2, 8, blocks_down=(1, 1), blocks_up=(1,)), images(1, 8, 8)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_norms_are_those_of_a_loop_and_no_parameter_is_slow(name):
    """A slow parameter would warn, which is an error here."""
    torch.manual_seed(0)
    build, batch = NETWORKS[name]
    model = build().double().train()
    for layer in model.modules():
        if isinstance(layer, timm.layers.DropPath):
            layer.drop_prob = 0
    criterion = DeepSupervisionLoss(nn.MSELoss())

    def run(inputs):
        output = model(**inputs)
        return getattr(output, "logits", output)

    for _ in range(2):  # the second step goes by what the first found
        inputs = {key: value.double() if value.is_floating_point() else value for key, value in batch().items()}
        with SampleGradients(model, criterion, max_norm=1.0) as samples:
            samples.backward(criterion(output := run(inputs), target := torch.randn_like(output)))
        losses = [(run({k: v[i, None] for k, v in inputs.items()}) - target[i]).square().mean() for i in range(3)]
        expected = torch.stack([gradient_of(loss, model.parameters()).norm() for loss in losses])
        assert_close(samples.grad_norms, expected, rtol=1e-5, atol=0)
