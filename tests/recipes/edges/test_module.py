from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from deepsup import DeepSupervisionLoss
from deepsup.losses import BalancedBCE
from deepsup.recipes.edges import HED, BoundaryF, EdgeData, EdgeModule, RelaxedF
from tests.ranks import on_ranks


def module(**options):
    torch.manual_seed(0)
    criterion = DeepSupervisionLoss(BalancedBCE(ignore_index=2), main="fuse")
    return EdgeModule(criterion, HED(stages=2), optimizer=partial(torch.optim.AdamW, lr=1e-2), **options)


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}
    return pl.Trainer(accelerator="cpu", enable_model_summary=False, **(quiet | options))


def test_it_learns_the_scenes():
    edges, data = module(), EdgeData(size=32, scenes=64)
    (before,) = trainer().validate(edges, data, verbose=False)
    trainer(max_epochs=5, limit_val_batches=0).fit(edges, data)
    (after,) = trainer().validate(edges, data, verbose=False)
    assert before["val/relaxed_f"] < 0.7 < 0.85 < after["val/relaxed_f"]
    assert after["val/loss"] < before["val/loss"] / 2


def test_the_backbone_has_its_own_rate():
    edges = module(backbone_lr_scale=0.1)
    backbone, heads = edges.configure_optimizers().param_groups
    assert (backbone["lr"], heads["lr"]) == pytest.approx((1e-3, 1e-2))
    assert set(backbone["params"]) == set(edges.model.backbone.parameters())
    assert set(heads["params"]) == set(edges.parameters()) - set(backbone["params"])


def test_the_benchmark_scores_and_draws_each_head(archive, tmp_path):
    edges, data = module(benchmark=["test"], thresholds=9, metric_heads="side*"), EdgeData(archive, size=16)
    run = trainer(max_epochs=8, check_val_every_n_epoch=8, logger=TensorBoardLogger(tmp_path))
    run.fit(edges, data)
    (scores,) = run.test(edges, data, verbose=False)
    events = EventAccumulator(run.logger.log_dir).Reload()
    for head, suffix in (("fuse", ""), ("side1", "/side1"), ("side2", "/side2")):
        metric = BoundaryF(9)
        for batch in data.test_dataloader():
            metric.update(edges.eval()(batch["image"])[head][0].sigmoid(), batch["boundaries"])
        for name, value in metric.compute().items():
            assert scores[f"test/{name}{suffix}"] == pytest.approx(value.item())
        (curve,) = events.Tensors(f"test/precision_recall/{head}")
        assert make_ndarray(curve.tensor_proto)[4:, 1:-1] == pytest.approx(np.stack(metric.curve()))
    assert scores["test/ods"] > 0


def test_the_benchmark_in_validation_keeps_the_monitored_score():
    quick, full = (
        trainer().validate(module(benchmark=stages), EdgeData(size=32, scenes=16), verbose=False)[0]
        for stages in ([], ["val"])
    )
    assert full.keys() - quick.keys() == {"val/ods", "val/ois", "val/ap"}
    assert full["val/relaxed_f"] == quick["val/relaxed_f"]


def test_given_metrics_join_the_relaxed_score():
    edges = module(metrics={"mine": RelaxedF(3)}, benchmark=["val"])
    (scores,) = trainer().validate(edges, EdgeData(size=32, scenes=16), verbose=False)
    assert {tag[4:] for tag in scores if tag.startswith("val/")} == {"loss", "mine", "relaxed_f", "ods", "ois", "ap"}


def scores_on(devices):
    run = trainer(devices=devices, strategy="ddp" if devices > 1 else "auto")
    data = EdgeData(size=32, scenes=40, batch_size=2)
    return run.test(module(benchmark=["test"]), data, verbose=False)[0]


def test_five_images_score_the_same_on_two_ranks():
    assert on_ranks(2, scores_on, 2) == [pytest.approx(scores_on(1))] * 2


@torch.no_grad()
def test_a_prediction_is_the_fused_map_at_the_size_of_the_file(tmp_path):
    pixels = torch.randint(256, (21, 34, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(tmp_path / "in.png")
    edges = module().eval()
    edges.model.fuse.weight *= 500
    path = edges.predict_file(tmp_path / "in.png", tmp_path / "photo.v2")
    expected = edges(pixels.permute(2, 0, 1)[None] / 255)["fuse"][0, 0].sigmoid() * 255
    assert path == tmp_path / "photo.v2.png"
    assert np.array(Image.open(path)) == pytest.approx(expected.numpy(), abs=0.51)


def test_benchmark_is_a_list_of_stages():
    with pytest.raises(ValueError, match=r"such as \[test\]"):
        module(benchmark="test")
