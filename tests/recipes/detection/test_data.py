import pytest
import torch
from torchvision.ops import masks_to_boxes

from deepsup.recipes.detection import DetectionData
from deepsup.recipes.keypoints import KeypointData
from tests.recipes.coco import coco_content, write_coco
from tests.recipes.splits import files_of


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


@pytest.mark.parametrize(("options", "message"), [({"labels": "a.json"}, "Set data.root"), ({"crop": 1}, "not 1")])
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        DetectionData(**options)


def test_a_box_that_is_mostly_outside_is_trained_on_as_it_is_scored(tmp_path):
    content = coco_content()
    content["annotations"][0]["bbox"] = [30, 10, 50, 5]
    write_coco(tmp_path, content)
    _, objects = DetectionData(tmp_path, crop=0, flip=False).train_dataloader().dataset[0]
    assert objects["boxes"].tolist() == [[0.75, 0.5, 1, 0.75]]


@pytest.mark.parametrize(
    ("val", "test", "sizes"),
    [
        (None, None, {"train": 4, "val": 1}),
        ("val", None, {"train": 5, "val": 5}),
        ("val", "val", {"train": 5, "val": 5}),
        ("val", "test", {"train": 5, "val": 5, "test": 5}),
        (None, "test", {"train": 4, "val": 1, "test": 5}),
    ],
)
def test_validation_is_never_the_test(tmp_path, val, test, sizes):
    write_coco(tmp_path, coco_content())
    for split in ("val", "test"):
        write_coco(tmp_path, coco_content(), f"{split}/labels.json", split)
    data = DetectionData(tmp_path, val_labels=val and f"{val}/labels.json", test_labels=test and f"{test}/labels.json")
    assert {split: len(files) for split, files in files_of(data).items()} == sizes


@pytest.mark.parametrize("labels", [None, "train/_annotations.coco.json"])
@pytest.mark.parametrize("kind", [DetectionData, KeypointData])
def test_roboflows_folders_are_its_splits(tmp_path, kind, labels):
    for folder, count in {"train": 6, "valid": 2, "test": 1}.items():
        write_coco(tmp_path, coco_content(count), f"{folder}/_annotations.coco.json", folder)
    (tmp_path / "README.dataset.txt").write_text("An export")
    train = [f"train/{i}.png" for i in range(6)]
    assert files_of(kind(tmp_path, labels=labels)) == {
        "train": train,
        "val": ["valid/0.png", "valid/1.png"],
        "test": ["test/0.png"],
    }


def test_the_classes_of_two_files_meet_by_name(tmp_path):
    write_coco(tmp_path, coco_content())
    other = coco_content(2) | {"categories": [{"id": 10, "name": "cat "}, {"id": 11, "name": "dog"}]}
    other["annotations"][1]["category_id"] = 11
    write_coco(tmp_path, other, "val/labels.json", "val")
    data = DetectionData(tmp_path, val_labels="val/labels.json")
    ((_, objects),) = data.val_dataloader()
    assert (data.class_names, [each["labels"].tolist() for each in objects]) == (["ball", "cat", "dog"], [[1], [2]])


@pytest.mark.parametrize("verify", [True, False])
def test_an_image_of_another_size_than_was_labelled_is_refused(tmp_path, verify):
    content = coco_content()
    content["images"][1]["width"] = 80
    write_coco(tmp_path, content)
    with pytest.raises(ValueError, match=r"1\.png was labelled at 80×20, but is 40×20"):
        list(DetectionData(tmp_path, verify=verify).train_dataloader())


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "only 4 to split"), ({"val_labels": "labels.json"}, "left for the train split")],
)
def test_training_does_not_start_with_an_empty_split(tmp_path, options, message):
    write_coco(tmp_path, coco_content(4))
    with pytest.raises(ValueError, match=message):
        DetectionData(tmp_path, **options).train_dataloader()
