import pytest
import torch
from torchvision.ops import masks_to_boxes

from deepsup.recipes.detection import DetectionData
from tests.recipes.coco import coco_content, write_coco


def test_a_batch_has_a_list_of_boxes_as_fractions(tmp_path, caplog):
    content = coco_content()
    first, _, third, fourth, _ = content["annotations"]
    content["annotations"] = [
        first,
        {**first, "category_id": 9, "bbox": [30, 10, 15, 10], "iscrowd": 1},
        {**third, "bbox": [5, 5, 0, 3]},
        fourth,
        *({**fourth, "bbox": box} for box in ([40, 5, 9, 9], [5, 20, 9, 9], [-9, 5, 9, 9], [70, 5, 9, 9])),
    ]
    write_coco(tmp_path, content)
    data = DetectionData(tmp_path, test_labels="labels.json", size=16)
    assert (data.class_names, data.num_classes, data.synthetic) == (["ball", "cat"], 2, False)
    ((images, objects),) = data.test_dataloader()
    assert images.shape == (5, 3, 16, 16)
    assert [each["labels"].tolist() for each in objects] == [[1, 0], [], [], [1], []]
    assert objects[0]["iscrowd"].tolist() == [0, 1]
    torch.testing.assert_close(objects[0]["boxes"], torch.tensor([[0.025, 0.2, 0.425, 0.6], [0.75, 0.5, 1, 1]]))
    assert "boxes without area" in caplog.text
    assert "labels.json: 5, the first in" in caplog.text


def test_augmented_boxes_stay_around_their_objects(tmp_path):
    write_coco(tmp_path, coco_content())
    samples = DetectionData(tmp_path, size=64, crop=0.6).train_dataloader().dataset
    kept = [(image, objects["boxes"]) for image, objects in (samples[3] for _ in range(40)) if len(objects["boxes"])]
    assert 10 < len(kept) < 40
    for image, boxes in kept:
        white = masks_to_boxes(image[:1] > 0.5) + torch.tensor([0, 0, 1, 1])
        torch.testing.assert_close(boxes * 64, white, atol=0.51, rtol=0)


@pytest.mark.parametrize(
    ("bbox", "message"),
    [
        (None, r"0\.png without a bbox"),
        ([50, 0, 5, 5], "has any area inside its image"),
        ([0.1, 0.1, 0.5, 0.5], "look like fractions"),
    ],
)
def test_unusable_boxes(tmp_path, bbox, message):
    content = coco_content()
    for annotation in content["annotations"]:
        annotation["bbox"] = bbox
    write_coco(tmp_path, content)
    with pytest.raises(ValueError, match=message):
        DetectionData(tmp_path).train_dataloader()


@pytest.mark.parametrize(("options", "message"), [({"labels": "a.json"}, "root is not"), ({"crop": 1}, "not 1")])
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        DetectionData(**options)


def test_a_box_that_is_mostly_outside_is_trained_on_as_it_is_scored(tmp_path):
    content = coco_content()
    content["annotations"][0]["bbox"] = [30, 10, 50, 5]
    write_coco(tmp_path, content)
    _, objects = DetectionData(tmp_path, crop=0, flip=False).train_dataloader().dataset[0]
    assert objects["boxes"].tolist() == [[0.75, 0.5, 1, 0.75]]


def test_it_tells_whether_it_tests_on_the_validation_split(tmp_path):
    write_coco(tmp_path, coco_content())
    for split in ("val", "test"):
        write_coco(tmp_path, coco_content(), f"{split}/labels.json", split)
    val, test = "val/labels.json", "test/labels.json"
    files = [(None, None), (val, None), (val, val), (val, test), (None, test)]
    answers = [DetectionData(tmp_path, val_labels=v, test_labels=t).tests_on_val for v, t in files]
    assert answers == [True, True, True, False, False]
    assert not DetectionData().tests_on_val


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "only 4 to split. Label at least five"), ({"val_labels": "labels.json"}, "left for the train split")],
)
def test_training_does_not_start_with_an_empty_split(tmp_path, options, message):
    write_coco(tmp_path, coco_content(4))
    with pytest.raises(ValueError, match=message):
        DetectionData(tmp_path, **options).train_dataloader()
