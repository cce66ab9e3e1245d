"""A mapping as inputs, and networks that compute their own losses."""

from functools import partial
from typing import Optional

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from deepsup import (
    DeepSupervisionLoss,
    DeepSupervisionModule,
    PerSampleBackward,
    SupervisionError,
    Term,
    check,
)
from deepsup.losses import Precomputed
from deepsup.supervision._inputs import as_call
from tests.toys import gradient_of, trainer, weights_of


def tokens(ids, mask=None): ...
def annotated(ids: Optional[torch.LongTensor] = None, **others): ...  # noqa: UP045
def postponed(ids: "Tensor | None"): ...
def whole(ids: dict[str, Tensor]): ...
def open_ended(**inputs): ...


@pytest.mark.parametrize(
    ("forward", "keys", "unpacks"),
    [
        (tokens, "mask ids", True),
        (tokens, "ids", False),
        (tokens, "ids label", False),
        (annotated, "ids", True),
        (annotated, "ids label", True),
        (annotated, "mask label", False),
        (postponed, "ids", True),
        (whole, "ids", False),
        (open_ended, "ids mask", False),
    ],
)
def test_when_a_mapping_is_keywords(forward, keys, unpacks):
    mapping = dict.fromkeys(keys.split(), 1)
    assert as_call(forward, mapping) == (((), mapping) if unpacks else ((mapping,), {}))


class Sentences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, ids, mask=None):
        return self.head((self.embed(ids) * mask[..., None]).sum(1))


class OwnForward(DeepSupervisionModule):
    def forward(self, ids, mask=None):
        return self.model(ids, mask)


@pytest.mark.parametrize("kind", [DeepSupervisionModule, OwnForward])
def test_keywords_reach_forward_in_every_loop(kind):
    ids, mask, y = torch.randint(9, (4, 5)), torch.rand(4, 5) > 0.3, torch.arange(4) % 3
    data = DataLoader([({"mask": mask[i], "ids": ids[i]}, y[i]) for i in range(4)], 4)
    model, samples = Sentences(), PerSampleBackward(norms=True)
    module = kind(DeepSupervisionLoss(nn.CrossEntropyLoss()), model, optimizer=partial(torch.optim.SGD, lr=1))
    losses = F.cross_entropy(model(ids, mask), y, reduction="none")
    gradients = torch.stack([gradient_of(loss, model.parameters()) for loss in losses])
    expected = weights_of(model) - gradients.mean(0)
    for network in (model, module):
        assert check(network, module.criterion, {"ids": ids, "mask": mask}, y).problems == []

    run = trainer(callbacks=[samples])
    run.fit(module, data, data)
    assert_close(weights_of(model), expected)
    assert_close(samples.grad_norms, gradients.norm(dim=1))
    assert_close(run.callback_metrics["val/loss"], F.cross_entropy(model(ids, mask), y))
    assert_close(run.predict(module, data), [model(ids, mask)])


class Detector(DeepSupervisionModule):
    def split_batch(self, batch):
        images, targets = batch
        return (images, targets), targets

    def metric_inputs(self, head, target, batch):
        return ([len(found["boxes"]) - len(true["boxes"]) for found, true in zip(head, target, strict=True)],)


def faster_rcnn():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.ReLU())
    backbone.out_channels = 4
    model = detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((8, 16),), ((1.0,),)),
        box_head=detection.faster_rcnn.TwoMLPHead(4 * 49, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
    )
    true = {"boxes": torch.tensor([[4.0, 4, 20, 20]]), "labels": torch.tensor([1])}
    batch = ([torch.rand(3, 32, 32), torch.rand(3, 32, 32)], [true, true])
    return model, batch, DataLoader([0], collate_fn=lambda _: batch)


def test_faster_rcnn_trains_on_its_own_losses_and_has_metrics_but_no_validation_loss():
    model, (images, targets), data = faster_rcnn()
    criterion = DeepSupervisionLoss(Precomputed(), weights={"loss_box_reg": 2})
    assert check(model, criterion, (images, targets), targets).problems == []
    module = Detector(criterion, model, metrics={"excess": MeanMetric()}, optimizer=partial(torch.optim.SGD, lr=0.1))
    own = model(images, targets)  # so few proposals that all are sampled
    total = sum(own.values()) + own["loss_box_reg"]
    expected = weights_of(model) - 0.1 * gradient_of(total, model.parameters())

    run = trainer()
    run.fit(module, data, data)
    assert_close(weights_of(model), expected)
    found = model.eval()(images)
    assert [tag for tag in run.logger.curves if "val" in tag] == ["val/excess"]
    assert run.callback_metrics["val/excess"] == sum(len(each["boxes"]) - 1 for each in found) / 2
    assert_close(run.predict(module, data), [found])
    with torch.no_grad(), pytest.raises(SupervisionError, match="no loss on the returned heads"):
        criterion(found, targets)


@pytest.mark.parametrize("watcher", ["stopping", "plateau"])
def test_a_validation_loss_that_is_not_there_cannot_be_monitored(watcher):
    model, _, data = faster_rcnn()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau if watcher == "plateau" else None
    run = trainer(callbacks=[pl.callbacks.EarlyStopping("val/loss", strict=False)] * (watcher == "stopping"))
    with pytest.raises(SupervisionError, match=r"val/loss is monitored.*metrics"):
        run.fit(Detector(DeepSupervisionLoss(Precomputed()), model, scheduler=scheduler), data, data)
    assert run.global_step == 0


def test_a_loss_that_also_comes_in_eval_mode_is_scored_and_is_not_the_answer():
    logits, y = torch.randn(4, 3), torch.arange(4) % 3
    terms = [Term(Precomputed(), heads="balance", weights=0.5), Term(nn.CrossEntropyLoss(), heads="logits")]
    module = DeepSupervisionModule(DeepSupervisionLoss(terms))
    module.infer = lambda _: {"balance": torch.tensor(3.0), "logits": logits}
    assert_close(module.validation_step((logits, y), 0), 1.5 + F.cross_entropy(logits, y))
    assert module.predict_step((logits, y)) is logits


def test_what_precomputed_cannot_know_is_refused():
    losses = {"a": torch.ones((), requires_grad=True), "b": torch.ones((), requires_grad=True)}
    with pytest.raises(SupervisionError, match=r"'logits'.*\(2, 3\).*heads="):
        DeepSupervisionLoss(Precomputed())(losses | {"logits": torch.ones(2, 3)})
    with pytest.raises(SupervisionError, match="weights="):
        DeepSupervisionLoss(Precomputed(), side_weight=0)(losses)
