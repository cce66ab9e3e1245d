"""``metrics={pattern: {name: metric}}``."""

import pytest
import torch
import torch.nn.functional as F
from monai.metrics import SSIMMetric
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional.image import structural_similarity_index_measure
from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, SupervisionError, Term
from tests.ranks import on_ranks
from tests.toys import trainer

GENERATOR = torch.Generator().manual_seed(0)
X, DEPTH = torch.rand(2, 5, 1, 16, 16, generator=GENERATOR)
LABELS = torch.randint(3, (5, 16, 16), generator=GENERATOR)
VALID = DEPTH > 0.3


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.seg, self.depth = (nn.ModuleList(nn.Conv2d(1, out, size, size) for size in (2, 1)) for out in (3, 1))

    def forward(self, x):
        return {"seg": [conv(x) for conv in self.seg], "depth": [conv(x) for conv in self.depth]}


def scores(metrics, mask=None, main=None, **options):
    terms = [Term(F.cross_entropy, heads="seg/*", target="y"), Term(F.l1_loss, heads="depth/*", target="d", mask=mask)]
    module = DeepSupervisionModule(DeepSupervisionLoss(terms, main=main), TwoTasks(), metrics=metrics, **options)
    data = DataLoader([{"image": X[i], "y": LABELS[i], "d": DEPTH[i], "valid": VALID[i]} for i in range(5)], 2)
    (found,) = trainer().validate(module, data, verbose=False)
    return {tag.removeprefix("val/"): value for tag, value in found.items() if "loss" not in tag}


def of_both_tasks():
    metrics = {"seg": {"accuracy": MulticlassAccuracy(3, average="micro")}, "depth/*": {"mae": MeanAbsoluteError()}}
    return scores(metrics, mask="valid", metric_heads="*/0")


def test_each_task_is_scored_on_its_own_labels_on_one_rank_and_on_two():
    outputs = TwoTasks()(X)
    seg, depth = ([F.interpolate(head, 16, mode="bilinear") for head in outputs[task]] for task in ("seg", "depth"))
    accuracy = [(head.argmax(1) == LABELS).float().mean().item() for head in seg]
    mae = [(head - DEPTH).abs()[VALID].mean().item() for head in depth]
    expected = {"accuracy": accuracy[1], "accuracy/seg/0": accuracy[0], "mae": mae[1], "mae/depth/0": mae[0]}
    assert [of_both_tasks(), *on_ranks(2, of_both_tasks)] == [pytest.approx(expected)] * 3


def test_metrics_without_a_pattern_stay_with_the_main_heads_task():
    metrics = {"mse": MeanSquaredError(), "seg": MetricCollection([MulticlassAccuracy(3)])}
    found = scores(metrics, main="depth/0", metric_heads="*/1")
    assert found.keys() == {"mse", "mse/depth/1", "MulticlassAccuracy", "MulticlassAccuracy/seg/1"}
    assert found["mse/depth/1"] == pytest.approx(F.mse_loss(TwoTasks()(X)["depth"][1], DEPTH).item())


def test_ssim_gets_whole_images():
    expected = structural_similarity_index_measure(TwoTasks()(X)["depth"][1], DEPTH, data_range=1.0)
    found = scores({"depth": {"ssim": StructuralSimilarityIndexMeasure(data_range=1.0)}})
    assert found == {"ssim": pytest.approx(expected.item(), abs=1e-6)}


@pytest.mark.parametrize("metric", [StructuralSimilarityIndexMeasure(), SSIMMetric(2)], ids=["torchmetrics", "MONAI"])
def test_beside_a_mask_ssim_is_refused_and_psnr_is_not(metric):
    with pytest.raises(SupervisionError, match=r"'ssim' failed: it needs whole images.*metric_inputs"):
        scores({"depth": {"ssim": metric}}, mask="valid")
    error = (TwoTasks()(X)["depth"][1] - DEPTH)[VALID].square().mean()
    found = scores({"depth": {"psnr": PeakSignalNoiseRatio(1.0)}}, mask="valid")
    assert found == {"psnr": pytest.approx(-10 * error.log10().item())}


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"normals": {"mae": MeanAbsoluteError()}}, "'normals' in metrics matches none of the heads.*'depth/1'"),
        ({"*/1": {"mae": MeanAbsoluteError()}}, "'depth/1', 'seg/1' tie"),
        (
            {"seg": {"e": MeanAbsoluteError()}, "depth": {"e": MeanSquaredError()}},
            "Several tasks have a metric named 'e'",
        ),
    ],
)
def test_mistakes_name_the_fix(metrics, message):
    with pytest.raises(ValueError, match=message):
        scores(metrics)


def test_a_metric_that_is_named_like_another_tasks_head_is_refused():
    with pytest.raises(SupervisionError, match=r"'seg' would score the main head.*metrics=\{'seg': \{"):
        scores({"depth": MeanAbsoluteError(), "seg": MeanAbsoluteError()}, main="depth/1")
