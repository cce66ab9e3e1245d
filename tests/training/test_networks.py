"""Other people's networks train under a real Trainer with no adapter code."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.data import DataLoader

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, Term
from deepsup.losses import DiceCE, HeatmapMSE
from tests.toys import Pyramid, trainer


def fit(model, criterion, sample, **options):
    """Returns the weights logged in training, and the heads scored in validation."""
    module, run = DeepSupervisionModule(criterion, model), trainer()
    data = DataLoader([sample] * 2, batch_size=2, **options)
    before, reached = [parameter.clone() for parameter in module.parameters()], []
    for parameter in module.parameters():
        parameter.register_post_accumulate_grad_hook(reached.append)
    run.fit(module, data, data)
    assert len(reached) == len(before)
    assert not all(map(torch.equal, before, module.parameters()))
    assert run.callback_metrics["val/loss"].isfinite()
    (answer,) = run.predict(module, data)
    assert isinstance(answer, torch.Tensor | dict)
    curves = run.logger.curves
    weights = {tag.removeprefix("head_weight/"): curves[tag][0] for tag in curves if tag.startswith("head_weight/")}
    return weights, [tag.removeprefix("head_loss/val/") for tag in curves if tag.startswith("head_loss/val/")]


class Stacks(nn.Module):
    def __init__(self, stacked):
        super().__init__()
        self.stacks, self.stacked = nn.ModuleList(nn.Conv2d(1, 3, 1) for _ in range(4)), stacked

    def forward(self, x):
        outputs = [[stack(F.avg_pool2d(x, 2**scale)) for scale in range(5)] for stack in self.stacks]
        return [torch.stack(scale) for scale in zip(*outputs, strict=True)] if self.stacked else outputs


@pytest.mark.parametrize(
    ("stacked", "options", "last"), [(False, {"main": "-1/0"}, "3/4"), (True, {"main": "0/-1", "stack_dim": 0}, "4/3")]
)
def test_hourglasses(stacked, options, last):
    criterion = DeepSupervisionLoss(HeatmapMSE(), weights="halving", **options)
    weights, validated = fit(Stacks(stacked), criterion, (torch.randn(1, 16, 16), torch.rand(3, 16, 16)))
    assert len(weights) == len(validated) == 20
    assert weights[last] == 1 / 16


def test_googlenet():
    model = torchvision.models.googlenet(num_classes=3, init_weights=False)
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(), weights={"aux_*": 0.3})
    weights, validated = fit(model, criterion, (torch.randn(3, 32, 32), 1))
    assert weights == {"logits": 1, "aux_logits2": 0.3, "aux_logits1": 0.3}
    assert validated == ["main"]


def test_deeplab():
    model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(
        weights_backbone=None, num_classes=3, aux_loss=True
    )
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(ignore_index=255), weights={"aux": 0.4})
    result = fit(model, criterion, (torch.randn(3, 33, 33), torch.randint(0, 3, (33, 33))))
    assert result == ({"out": 1, "aux": 0.4}, ["out", "aux"])


def test_monai():
    nets = pytest.importorskip("monai.networks.nets")
    sample = {"image": torch.randn(1, 16, 16, 16), "label": torch.randint(0, 3, (1, 16, 16, 16)).float()}
    dynunet = nets.DynUNet(3, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [4] * 4, deep_supervision=True, deep_supr_num=2)
    result = fit(dynunet, DeepSupervisionLoss(DiceCE(), stack_dim=1, weights="monai"), sample)
    assert result == ({"0": 1, "1": 0.5, "2": 0.25}, ["main"])
    segresnet = nets.SegResNetDS(3, 4, 1, 3, blocks_down=(1, 1, 1), dsdepth=2)
    assert fit(segresnet, DeepSupervisionLoss(DiceCE(), weights="halving"), sample) == ({"0": 1, "1": 0.5}, ["main"])


def test_two_tasks_with_a_mask():
    class TwoTasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.seg, self.depth = Pyramid(out=3), Pyramid(out=1)

        def forward(self, x):
            return {"seg": self.seg(x), "depth": self.depth(x)}

    terms = [
        Term(DiceCE(), heads="seg/*", target="labels", weights="halving"),
        Term(HeatmapMSE(), heads="depth/*", target="depth", mask="valid", weights=0.1),
    ]
    valid = torch.rand(1, 8, 8) > 0.5
    depth = torch.rand(1, 8, 8).masked_fill(~valid, torch.nan)
    sample = {"image": torch.randn(1, 8, 8), "labels": torch.randint(0, 3, (8, 8)), "depth": depth, "valid": valid}
    weights, _ = fit(TwoTasks(), DeepSupervisionLoss(terms, main="seg/0"), sample)
    assert weights == {"seg/0": 1, "seg/1": 0.5, "seg/2": 0.25, "depth/0": 0.1, "depth/1": 0.1, "depth/2": 0.1}


def test_detr_shaped_outputs():
    class Detr(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 6) for _ in range(3))

        def forward(self, x):
            *aux, last = ({"pred_logits": y[..., :2], "pred_boxes": y[..., 2:]} for y in (f(x) for f in self.layers))
            return {**last, "aux_outputs": aux}

    def matched(layer, targets):
        assert set(layer) == {"pred_logits", "pred_boxes"}
        boxes = sum(torch.cdist(p, t["boxes"]).amin(0).sum() for p, t in zip(layer["pred_boxes"], targets, strict=True))
        return boxes + layer["pred_logits"].square().mean(), {"boxes": boxes}

    def collate(samples):
        return torch.stack([image for image, _ in samples]), [target for _, target in samples]

    criterion = DeepSupervisionLoss(matched, heads=[".", "aux_outputs/*"])
    weights, validated = fit(Detr(), criterion, (torch.randn(5, 8), {"boxes": torch.rand(3, 4)}), collate_fn=collate)
    assert list(weights) == ["main", "aux_outputs/0", "aux_outputs/1"]
    assert "aux_outputs/1/boxes" in validated


def test_a_flow_net_with_two_inputs():
    class Flow(Pyramid):
        def forward(self, first, second):
            return super().forward(second - first)

    def shrink(flow, size):
        return F.adaptive_avg_pool2d(flow, size) * size[-1] / flow.shape[-1]

    def loss(head, flow):
        assert flow.unique().tolist() == [head.shape[-1]]
        return F.l1_loss(head, flow)

    sample = ((torch.randn(1, 8, 8), torch.randn(1, 8, 8)), torch.full((2, 8, 8), 8.0))
    assert fit(Flow(), DeepSupervisionLoss(loss, rescale=shrink), sample)[1] == ["0", "1", "2"]
