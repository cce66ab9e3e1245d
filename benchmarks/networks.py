"""The networks that whole steps are timed on."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LANGUAGE_MODEL = "GPT-2, language model"
TRANSFORMERS = ("BERT", "timm's ViT", "GPT-2, classifier", LANGUAGE_MODEL, "`nn.TransformerEncoder`")


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    """Two 3×3 convolutions, each with GroupNorm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
        nn.GroupNorm(8, outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        nn.GroupNorm(8, outputs),
        nn.ReLU(),
    )


class Encoder(nn.Module):
    """The features after each block. The size halves wherever the width grows."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        later = [block(inputs, outputs, 1 + (outputs > inputs)) for inputs, outputs in pairwise(widths)]
        self.blocks = nn.ModuleList([block(3, widths[0]), *later])

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := stage(x) for stage in self.blocks]


class Exits(nn.Module):
    """A head after each block: class logits, or with ``dense`` a map of them."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256), classes: int = 10, dense: bool = False) -> None:
        super().__init__()
        self.encoder, self.dense = Encoder(widths), dense
        self.heads = nn.ModuleList(nn.Conv2d(w, classes, 1) if dense else nn.Linear(w, classes) for w in widths)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [f if self.dense else f.mean((2, 3)) for f in self.encoder(x)]
        return [head(f) for head, f in zip(self.heads, features, strict=True)]


class UNet(nn.Module):
    """Five levels, with heads on the four of the decoder, finest first."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        widths = [width << level for level in range(5)]
        self.encoder = Encoder(widths)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.blocks = nn.ModuleList(block(2 * w, w) for w in widths[-2::-1])
        self.heads = nn.ModuleList(nn.Conv2d(w, classes, 1) for w in widths[-2::-1])

    def forward(self, x: Tensor) -> list[Tensor]:
        *skips, x = self.encoder(x)
        outputs = []
        for up, stage, head in zip(self.ups, self.blocks, self.heads, strict=True):
            x = stage(torch.cat([up(x), skips.pop()], 1))
            outputs.append(head(x))
        return outputs[::-1]


class Stacks(nn.Module):
    """A small net of four stacks with five scales each: 20 heads."""

    def __init__(self, keypoints: int, width: int = 16) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(nn.Conv2d(inputs, width, 3, padding=1) for inputs in (3, width, width, width))
        self.heads = nn.ModuleList(nn.Conv2d(width, keypoints, 1) for _ in range(20))

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for stack in self.stacks:
            features.append(x := stack(x).relu())
            for _ in range(4):
                features.append(F.avg_pool2d(features[-1], 2))
        return [head(f) for head, f in zip(self.heads, features, strict=True)]


class SegFormer(nn.Module):
    """Hugging Face's SegFormer-B0, whose one head is at ¼."""

    def __init__(self, classes: int) -> None:
        import transformers

        super().__init__()
        self.network = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=classes))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self.network(x).logits]


class DeepLab(nn.Module):
    """torchvision's DeepLabV3-MobileNet, with its heads as they are before its ``forward`` enlarges them."""

    def __init__(self, classes: int) -> None:
        from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

        super().__init__()
        self.network = deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=classes, aux_loss=True)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.network.backbone(x)
        return [self.network.classifier(features["out"]), self.network.aux_classifier(features["aux"])]


class Logits(nn.Module):
    """A model of Hugging Face's, whose one head has its classes on axis 1."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.network(ids).logits
        return logits.movedim(-1, 1)


class TextEncoder(nn.Module):
    """A classifier around ``nn.TransformerEncoder``."""

    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, 2)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(self.words(ids)).mean(1))
        return logits


def transformer(name: str, depth: int, words: int, image_size: int) -> nn.Module:
    """One of ``TRANSFORMERS`` as its library makes it, with random weights: 256 wide, or timm's ViT-Tiny."""
    import timm
    import transformers

    if name == "timm's ViT":
        vit: nn.Module = timm.create_model("vit_tiny_patch16_224", depth=3 * depth, img_size=image_size)
        return vit
    if name == "`nn.TransformerEncoder`":
        return TextEncoder(words, 256, depth)
    sizes = {"vocab_size": words, "hidden_size": 256, "num_hidden_layers": depth, "num_attention_heads": 4}
    if name == "BERT":
        bert = transformers.BertConfig(**sizes, intermediate_size=1024)
        return Logits(transformers.BertForSequenceClassification(bert))
    gpt2 = transformers.GPT2Config(**sizes, pad_token_id=0, bos_token_id=0, eos_token_id=0)
    make = transformers.GPT2LMHeadModel if name == LANGUAGE_MODEL else transformers.GPT2ForSequenceClassification
    return Logits(make(gpt2))


def nnunet(classes: int) -> nn.Module:
    """nnU-Net's 3D network as its planner makes it for a patch of 48³: four stages, and three heads."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    network: nn.Module = PlainConvUNet(
        input_channels=1,
        n_stages=4,
        features_per_stage=(32, 64, 128, 256),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2),
        n_conv_per_stage=2,
        num_classes=classes,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )
    return network
