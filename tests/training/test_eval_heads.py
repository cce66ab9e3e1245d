"""The module's ``eval_heads``, on networks that return their side heads in training only."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from deepsup import (
    DeepSupervisionLoss,
    DeepSupervisionModule,
    SideOutputImages,
    SupervisionError,
    SupervisionWarning,
    WithSideHeads,
)
from deepsup.recipes.segmentation import SegmentationModule
from deepsup.training.callbacks import _images
from tests.toys import trainer


def dynunet():
    nets = pytest.importorskip("monai.networks.nets")
    model = nets.DynUNet(2, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [4] * 4, norm_name="batch", deep_supervision=True)
    return model, {"stack_dim": 1, "main": "0"}, (1, 16, 16), (16, 16)


def segresnet():
    nets = pytest.importorskip("monai.networks.nets")
    return nets.SegResNetDS(2, 4, 1, 3, blocks_down=(1, 1, 1), dsdepth=2), {}, (1, 16, 16), (16, 16)


def googlenet():
    return torchvision.models.googlenet(num_classes=3, init_weights=False), {}, (3, 32, 32), ()


def tapped():
    network = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3))
    return WithSideHeads(network, ["2"], 3, [2, 5]), {}, (5,), ()


def heads_by_hand(model, x):
    """In training mode, but for the layers that it would change."""
    model.train()
    for layer in model.modules():
        if isinstance(layer, nn.Dropout | nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()
    with torch.no_grad():
        heads = model(x)
    if isinstance(heads, torch.Tensor):
        return {str(i): head for i, head in enumerate(heads.unbind(1))}
    return heads._asdict() if isinstance(heads, tuple) else heads if isinstance(heads, dict) else dict(enumerate(heads))


def fitted(build, **options):
    model, arguments, shape, labels = build()
    x, y = torch.randn(2, *shape), torch.randint(3, (2, *labels))
    criterion, metrics = (
        DeepSupervisionLoss(nn.CrossEntropyLoss(), **arguments),
        {"acc": MulticlassAccuracy(3, average="micro")},
    )
    module = DeepSupervisionModule(criterion, model, metrics=metrics, metric_heads="*", metrics_at="head", **options)
    run, data = trainer(), DataLoader(list(zip(x, y, strict=True)), 2)
    run.fit(module, data, data)
    return module, run, data


@pytest.mark.parametrize("build", [dynunet, segresnet, googlenet, tapped])
def test_validation_scores_every_head_with_the_layers_in_eval_mode(build):
    module, run, data = fitted(build, eval_heads=True)
    assert all(layer.training for layer in module.modules())
    (x, y), scores = next(iter(data)), dict(run.callback_metrics)
    heads = heads_by_hand(module.model, x)
    assert len(heads) > 1
    for name, head in heads.items():
        labels = (
            F.interpolate(y[:, None].float(), head.shape[2:], mode="nearest-exact")[:, 0].long() if y.ndim > 1 else y
        )
        assert_close(scores[f"head_loss/val/{name}"], F.cross_entropy(head, labels))
        assert_close(scores[f"val/acc/{name}"], (head.argmax(1) == labels).float().mean())
    assert_close(run.predict(module, data), [module.model.eval()(x)])


@pytest.mark.parametrize("build", [dynunet, segresnet, tapped])
def test_without_it_metric_heads_says_which_heads_are_absent(build):
    with pytest.warns(SupervisionWarning, match=r"heads '[12]' get no scores.*eval_heads=True"):
        fitted(build)


def test_the_pictures_show_the_side_heads(tmp_path, monkeypatch):
    drawn, sheet = [], torch.zeros(1, 1, 3).numpy()
    monkeypatch.setattr(_images, "contact_sheet", lambda _, heads, __: drawn.extend(h.name for h in heads) or sheet)
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.CrossEntropyLoss(), stack_dim=1), Flagged(), eval_heads=True)
    run = trainer(logger=TensorBoardLogger(tmp_path), callbacks=[SideOutputImages()])
    run.validate(module, DataLoader([(torch.randn(1, 4, 4), torch.randint(3, (4, 4)))]), verbose=False)
    assert drawn == ["0", "1"]


class Flagged(nn.Module):
    """Pointwise, so that windows change nothing."""

    def __init__(self, flaw=None):
        super().__init__()
        self.main, self.side, self.flaw, self.largest = nn.Conv2d(1, 3, 1), nn.Conv2d(1, 3, 1), flaw, 0

    def forward(self, x):
        self.largest = max(self.largest, x.shape[-1])
        main = self.main(x)
        if not self.training:
            return main.softmax(1) if self.flaw == "softmax" else main
        return torch.stack([main, self.side(F.dropout(x, training=self.flaw == "dropout"))], 1)


def validated(model, eval_heads, kind=DeepSupervisionModule, **options):
    x, y = torch.randn(2, 1, 16, 16), torch.randint(3, (2, 16, 16))
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(), stack_dim=1, main="0")
    return kind(criterion, model, eval_heads=eval_heads, **options).eval().validation_step((x, y), 0), x, y


@pytest.mark.parametrize("name", ["0", "model.0"])
def test_a_submodule_may_have_the_flag(name):
    loss, x, y = validated(nn.Sequential(inner := Flagged()), name)
    assert_close(loss, F.cross_entropy(inner.main(x), y) + F.cross_entropy(inner.side(x), y))


def test_sliding_windows_blend_every_head_and_the_check_takes_no_more_than_windows():
    loss, x, y = validated(model := Flagged(), True, SegmentationModule, window=(8, 8))
    assert_close(loss, F.cross_entropy(model.main(x), y) + F.cross_entropy(model.side(x), y))
    assert model.largest == 8


@pytest.mark.parametrize(
    ("model", "where", "message"),
    [
        (nn.Sequential(Flagged()), True, r"brings no further head.*eval_heads='<name>'.*'0'"),
        (nn.Sequential(Flagged()), "decoder", "names no submodule"),
        (Flagged("dropout"), True, "two calls.*differ"),
        (Flagged("softmax"), True, "changes the main head"),
    ],
)
def test_refusals_leave_the_network_in_eval_mode(model, where, message):
    with pytest.raises(SupervisionError, match=message):
        validated(model, where)
    assert not any(layer.training for layer in model.modules())
