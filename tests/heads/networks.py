"""Tiny random configs of other people's networks, with a batch for each."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator

from deepsup import Term
from deepsup.losses import Precomputed

SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def hugging_face(model, config, **options):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, model)(getattr(transformers, config)(num_labels=3, **options))


def vit(model="ViTForImageClassification", **options):
    return hugging_face(model, "ViTConfig", image_size=16, patch_size=4, **SMALL, **options)


def swin():
    options = {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
    return hugging_face("SwinForImageClassification", "SwinConfig", **options)


def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2]}
    more = {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "num_encoder_blocks": 2, "decoder_hidden_size": 8}
    return hugging_face("SegformerForSemanticSegmentation", "SegformerConfig", **stages, **more)


def bert(model="BertForTokenClassification"):
    return hugging_face(model, "BertConfig", vocab_size=20, **SMALL)


def gpt2(model="GPT2ForSequenceClassification"):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return hugging_face(model, "GPT2Config", vocab_size=20, n_embd=8, n_layer=2, n_head=2, n_positions=12, **special)


def detr():
    stages = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1], "out_features": ["stage2"]}
    options = {"backbone_config": pytest.importorskip("transformers").ResNetConfig(**stages)}
    for part, layers in (("encoder", 1), ("decoder", 3)):
        options |= {f"{part}_layers": layers, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    return hugging_face(
        "DetrForObjectDetection", "DetrConfig", d_model=8, num_queries=5, auxiliary_loss=True, **options
    )


def timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=3, **options)


def smp(name):
    options = {"encoder_weights": None, "encoder_depth": 3, "decoder_channels": (16, 8, 4), "classes": 3}
    return getattr(pytest.importorskip("segmentation_models_pytorch"), name)("mobilenet_v2", **options)


def faster_rcnn():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 4, 3, 2))
    backbone.out_channels = 4
    detection = torchvision.models.detection
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((8,),), ((1.0,),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
    )


def images(side=32, dense=False):
    return torch.randn(2, 3, side, side), torch.randint(3, (2, side, side) if dense else (2,))


def sentences(dense=False):
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    inputs = {"input_ids": torch.randint(2, 20, (2, 12)) * mask, "attention_mask": mask.long()}
    return inputs, torch.randint(3, (2, 12)).masked_fill(~mask, -100) if dense else torch.tensor([0, 2])


def scenes_for_detr():
    labels = [{"class_labels": torch.tensor([i]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])} for i in range(2)]
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": labels}, torch.randint(3, (2, 5))


def scenes_for_faster_rcnn():
    boxes = [{"boxes": torch.tensor([[4.0, 4, 14, 16]]), "labels": torch.tensor([i])} for i in (1, 2)]
    return (list(torch.rand(2, 3, 32, 32)), boxes), torch.tensor([1, 2])


def by_token(head, target):
    return F.cross_entropy(head.movedim(-1, 1), target)


@dataclass
class Case:
    build: Callable
    batch: Callable
    heads: dict  # each tap's head's shape, without the batch axis
    options: dict = field(default_factory=dict)
    terms: Callable = nn.CrossEntropyLoss


NETWORKS = {
    "Hugging Face ViT": Case(vit, lambda: images(16), {"vit.layers.0": (3,)}, {"pool": "first"}),
    "Hugging Face Swin": Case(swin, images, {"swin.encoder.layers.0.blocks.1": (3,)}),
    "Hugging Face SegFormer": Case(
        segformer,
        lambda: images(dense=True),
        {"segformer.stages.0.blocks.0": (3, 8, 8), "segformer.stages.1": (3, 4, 4)},
        terms=lambda: Term(nn.CrossEntropyLoss(), rescale="nearest"),
    ),
    "Hugging Face BERT, token labels": Case(
        bert,
        lambda: sentences(dense=True),
        {"bert.encoder.layer.0": (12, 3)},
        terms=lambda: Term(by_token, rescale="none"),
    ),
    "Hugging Face GPT-2": Case(gpt2, sentences, {"transformer.h.0": (3,)}, {"pool": "last"}),
    "Hugging Face DETR": Case(
        detr,
        scenes_for_detr,
        {"model.encoder.layers.0": (16, 3), "model.decoder.layers.0": (5, 3)},
        terms=lambda: [
            Term(Precomputed(), heads="main/loss"),
            Term(by_token, heads=["main/auxiliary_outputs/*/logits", "model.decoder.*"], rescale="none"),
            Term(lambda head, _: head.square().mean(), heads="model.encoder.*", rescale="none"),
        ],
    ),
    "timm ConvNeXt": Case(lambda: timm("convnext_atto", depths=(1, 1, 1, 1)), images, {"stem": (3,), "stages.1": (3,)}),
    "timm Swin": Case(
        lambda: timm(
            "swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=8, depths=(2, 2), num_heads=(2, 2)
        ),
        images,
        {"patch_embed": (3,), "layers.1": (3,)},
    ),
    "smp Unet": Case(lambda: smp("Unet"), lambda: images(dense=True), {"decoder.blocks.1": (3, 16, 16)}),
    "smp UnetPlusPlus": Case(
        lambda: smp("UnetPlusPlus"), lambda: images(dense=True), {"decoder.blocks.x_0_1": (3, 16, 16)}
    ),
    "torchvision Faster R-CNN": Case(
        faster_rcnn,
        scenes_for_faster_rcnn,
        {"backbone.1": (3,)},
        {"eval_heads": True},
        terms=lambda: [Term(Precomputed(), heads="main/*"), Term(nn.CrossEntropyLoss(), heads="backbone.*")],
    ),
}
