import csv
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hydra.utils import instantiate
from omegaconf import OmegaConf
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from deepsup import DeepSupervisionLoss
from deepsup.losses import HeatmapMSE
from deepsup.recipes.keypoints import KeypointData, KeypointError, KeypointImages, KeypointModule, StackedHourglass
from tests.ranks import on_ranks
from tests.recipes.coco import coco_content, quiet_trainer, write_coco, write_image


class Brightest(torch.nn.Module):
    """Puts both keypoints on the middle of the white box; the first stack is off by 4 cells."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        offsets = torch.arange(-12, 13.0)
        blur = torch.exp(-(offsets[:, None] ** 2 + offsets**2) / 72)[None, None]
        heatmaps = self.gain * F.conv2d(F.avg_pool2d(images[:, :1], 2), blur, padding=12).repeat(1, 2, 1, 1)
        return [[heatmaps.roll(4, -1)], [heatmaps]]


def make_module(model, **options):
    criterion = DeepSupervisionLoss(HeatmapMSE(), target="heatmaps", mask="labelled", main="-1/0")
    return KeypointModule(criterion, model, keypoint_names=["nose", "tail"], metric_heads="*/0", **options)


def scores_of(root, devices=1):
    data = KeypointData(root, test_labels="labels.json", size=64, batch_size=2)
    trainer = quiet_trainer(devices=devices, strategy="ddp" if devices > 1 else "auto")
    return trainer.test(make_module(Brightest()), data, verbose=False)[0]


@pytest.fixture
def project(tmp_path):
    """Image i's nose is labelled i pixels above the middle of its box."""
    content = coco_content()
    for i, annotation in enumerate(content["annotations"]):
        annotation["keypoints"][:2] = [i + 9, 8 - i]
    return write_coco(tmp_path, content).parent


def test_each_stack_is_scored_in_the_original_pixels(project):
    scores = scores_of(project)
    assert scores["test/pixel_error"] == scores["test/pixel_error/1/0"] == pytest.approx(2, abs=0.05)
    off = sum((5**2 + i**2) ** 0.5 for i in range(5)) / 5  # 4 cells of 40 / 32 pixels
    assert scores["test/pixel_error/0/0"] == pytest.approx(off, abs=0.05)


def test_two_ranks_score_five_images_as_one_does(project):
    expected = scores_of(project)
    assert on_ranks(2, scores_of, project, 2) == [pytest.approx(expected)] * 2


def test_the_metric_counts_keypoints_and_not_batches():
    metric = KeypointError(threshold=0.1, sync_on_compute=False)
    assert not metric.sync_on_compute
    metric.update(torch.zeros(1, 2, 2), torch.tensor([[[3.0, 4], [6, 8]]]), torch.tensor([60.0]))
    metric.update(torch.zeros(1, 2, 2), torch.tensor([[[0, 15], [torch.nan] * 2]]), torch.tensor([200.0]))
    assert metric.compute() == pytest.approx({"pixel_error": 10, "pck": 2 / 3})
    with pytest.raises(ValueError, match=r"got \(1, 1, 2\), \(1, 2, 2\)"):
        metric.update(torch.zeros(1, 1, 2), torch.zeros(1, 2, 2), torch.ones(1))


def test_a_prediction_is_in_the_files_own_pixels(tmp_path):
    source = write_image(tmp_path / "a.1.png", size=(90, 200), box=(20, 140, 40, 160))
    with torch.no_grad():
        path = make_module(Brightest(), size=64).eval().predict_file(source, tmp_path / "a.1")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert (path.name, [row["keypoint"] for row in rows]) == ("a.1.csv", ["nose", "tail"])
    assert (float(rows[0]["x"]), float(rows[0]["y"])) == pytest.approx((30, 150), abs=0.5)


def test_a_prediction_keeps_its_names_as_text_in_a_spreadsheet(tmp_path):
    module = make_module(Brightest(), size=64).eval().requires_grad_(False)
    module.keypoint_names = ["-left", "Öhr"]
    path = module.predict_file(write_image(tmp_path / "a.png"), tmp_path / "a")
    assert [row[0] for row in csv.reader(path.read_text("utf-8").splitlines())] == ["\ufeffkeypoint", "'-left", "Öhr"]


def test_it_learns_the_labelled_keypoint_only_and_draws_it(tmp_path):
    write_coco(tmp_path, coco_content())
    data = KeypointData(tmp_path, size=32, sigma=1.5, degrees=0, shift=0.15)
    module = make_module(StackedHourglass(2, 2, (8, 8)), optimizer=partial(torch.optim.Adam, lr=0.02))
    logger = TensorBoardLogger(tmp_path)
    trainer = quiet_trainer(max_epochs=60, check_val_every_n_epoch=60, logger=logger, callbacks=KeypointImages())
    trainer.fit(module, data)
    assert trainer.callback_metrics["val/pixel_error"] < 2
    assert not module(torch.rand(2, 3, 32, 32))[-1][0][:, 1].any()
    assert EventAccumulator(logger.log_dir).Reload().Tags()["images"] == ["keypoints"]


@pytest.mark.parametrize("expected", [[2, 4], [1, 1, 2, 4], [1, 1, 1, 2, 4], [1, 1, 1, 1, 2, 4]])
def test_the_configured_weights_follow_the_number_of_scales(expected):
    config = OmegaConf.load(Path(__file__).parents[3] / "conf/criterion/keypoints.yaml")
    batch = next(iter(KeypointData(size=64, batch_size=2).val_dataloader()))
    outputs = StackedHourglass(4, stacks=2, widths=[4] * (len(expected) - 1))(batch["image"])
    weights = instantiate(config, _convert_="all").breakdown(outputs, batch).weights
    assert list(weights.values()) == [weight / 2 for weight in expected] + expected
