import json
from functools import partial

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from deepsup import DeepSupervisionLoss, PerSampleBackward
from deepsup.recipes.detection import BoxImages, BoxMAP, DetectionData, DetectionModule, GridDetector, GridLoss
from tests.ranks import on_ranks
from tests.recipes.coco import coco_content, quiet_trainer, write_coco, write_image

pytest.importorskip("pycocotools")


def make_module(optimizer=None):
    torch.manual_seed(0)
    criterion = DeepSupervisionLoss(GridLoss(2), per_sample=True, weights={"aux": 0.4}, main="main")
    network = GridDetector(2, widths=(8, 16))
    return DetectionModule(
        criterion, network, class_names=["ball", "cat"], size=12, metric_heads="aux", optimizer=optimizer
    )


def make_data(root):
    return DetectionData(root, val_labels="copy/labels.json", size=12, crop=0, flip=False, batch_size=5)


def scores_of(root, weights, devices):
    module, data = make_module(), make_data(root)
    module.load_state_dict(weights)
    data.batch_size = 2
    trainer = quiet_trainer(devices=devices, strategy="ddp" if devices > 1 else "auto")
    return trainer.validate(module, data, verbose=False)[0]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    content = coco_content()
    del content["annotations"][2]
    for folder in (root, root / "copy"):
        write_coco(folder, content)
        write_image(folder / "2.png")
    return root


@pytest.fixture(scope="module")
def trainer(root):
    trainer = quiet_trainer(
        max_epochs=50,
        check_val_every_n_epoch=50,
        logger=TensorBoardLogger(root),
        callbacks=[PerSampleBackward(), BoxImages()],
    )
    trainer.fit(make_module(partial(torch.optim.Adam, lr=0.02)), make_data(root))
    return trainer


def test_both_heads_learn_and_are_drawn(trainer):
    assert min(trainer.callback_metrics[tag] for tag in ("val/map_50", "val/map_50/aux")) > 0.9
    tags = EventAccumulator(trainer.logger.log_dir).Reload().Tags()
    assert set(tags["images"]) == {"boxes/true", "boxes/main", "boxes/aux"}
    assert "head_loss/train/aux/box" in tags["scalars"]


def test_a_prediction_is_in_the_files_own_pixels(trainer, root, tmp_path):
    module = trainer.lightning_module.eval()
    source = write_image(tmp_path / "a.png", size=(120, 200), box=(12, 40, 60, 120))
    with torch.no_grad():
        found = json.loads(module.predict_file(source, tmp_path / "a").read_text())
        assert json.loads(module.predict_file(root / "2.png", tmp_path / "empty").read_text()) == []
    assert found[0]["category"] == "cat"
    assert found[0]["bbox"] == pytest.approx([12, 40, 48, 80], abs=8)


def test_two_ranks_score_five_images_as_one_does(trainer, root):
    weights = trainer.lightning_module.state_dict()
    assert on_ranks(2, scores_of, root, weights, 2) == [pytest.approx(scores_of(root, weights, 1), rel=1e-5)] * 2


def test_per_sample_backward_trains_as_the_batch_does(root):
    def weights_after(callbacks):
        module = make_module(partial(torch.optim.SGD, lr=0.01))
        quiet_trainer(max_epochs=2, limit_val_batches=0, callbacks=callbacks).fit(module, make_data(root))
        return module.state_dict()

    torch.testing.assert_close(weights_after([PerSampleBackward()]), weights_after([]))


def test_the_network_exports_for_any_batch_and_size():
    network, free = GridDetector(2, widths=(4, 4)).eval(), torch.export.Dim.DYNAMIC
    program = torch.export.export(network, (torch.rand(2, 3, 16, 16),), dynamic_shapes=({0: free, 2: free, 3: free},))
    images = torch.rand(3, 3, 21, 30)
    torch.testing.assert_close(program.module()(images), network(images))


def test_the_options_of_the_network_and_the_metric():
    assert GridDetector(2, num_boxes=3, widths=(4, 4))(torch.rand(2, 3, 8, 8))["aux"].shape[1] == 2 + 5 * 3
    assert not BoxMAP(sync_on_compute=False).sync_on_compute
