import pickle

import pytest
import torch

from deepsup.recipes.keypoints import KeypointData
from deepsup.recipes.keypoints._heatmaps import find_peaks
from tests.recipes.coco import coco_content, write_coco


def test_a_batch_of_whole_images(tmp_path):
    write_coco(tmp_path, coco_content())
    data = KeypointData(tmp_path, size=80)
    assert (data.keypoint_names, data.num_keypoints, data.synthetic) == (["nose", "tail"], 2, False)
    (batch,) = data.val_dataloader()
    assert batch["labelled"].tolist() == [[[[True]], [[False]]]]
    assert batch["side"].tolist() == [40]
    nose = torch.tensor([9.0, 6 + 10]) / 40  # ten rows of padding lie above the image
    torch.testing.assert_close(batch["keypoints"][0, 0], nose)
    torch.testing.assert_close(find_peaks(batch["heatmaps"])[0][0, 0], nose)
    assert not batch["heatmaps"][0, 1].any()


def test_crops_of_one_image_stay_in_one_split(tmp_path):
    content = coco_content()
    last = content["annotations"][4]
    content["annotations"] += [
        {**last, "bbox": [20, 0, 8, 8], "keypoints": [24, 4, 1, 29, 4, 2]},
        {**last, "iscrowd": 1},
        {**last, "keypoints": [0] * 6},
    ]
    write_coco(tmp_path, content)
    with pytest.raises(ValueError, match=r"2 subjects in .*4\.png.*crop_to_box=true"):
        KeypointData(tmp_path).train_dataloader()
    data = KeypointData(tmp_path, crop_to_box=True, size=16)
    (batch,) = data.val_dataloader()
    assert len(data.train_dataloader().dataset) == 4
    assert batch["side"].tolist() == [20, 10]
    assert batch["keypoints"][1].tolist() == [[0.5, 0.5], [1, 0.5]]


def test_augmented_keypoints_stay_on_their_objects(tmp_path):
    write_coco(tmp_path, coco_content())
    samples = KeypointData(tmp_path, size=80, degrees=90).train_dataloader().dataset
    places = set()
    for _ in range(20):
        sample = samples[3]
        x, y = (sample["keypoints"][0] * 80).long().tolist()
        assert sample["image"][0, y, x] > 0.7
        places.add((x, y))
    assert len(places) > 10


@pytest.mark.parametrize(
    ("section", "change", "crop", "message"),
    [
        ("annotations", {"keypoints": [1, 2, 2]}, False, r"names 2 keypoints, but .*0\.png has 1"),
        ("annotations", {"bbox": []}, True, r"crop_to_box needs a bbox.*0\.png"),
        ("annotations", {"bbox": [5, 6, 0, 0]}, True, "needs a bbox"),
        ("annotations", {"bbox": [0.1, 0.2, 0.4, 0.4]}, True, "needs a bbox"),
        ("annotations", {"bbox": [40, 5, 9, 9]}, True, "needs a bbox"),
        ("annotations", {"keypoints": [500, 6, 2, 0, 0, 0]}, False, r"nose in .*0\.png: \(500, 6\) is outside"),
        ("categories", {"keypoints": []}, False, "0 different lists of 'keypoints'"),
    ],
)
def test_unusable_coco_keypoints(tmp_path, section, change, crop, message):
    content = coco_content()
    content[section][0].update(change)
    write_coco(tmp_path, content)
    with pytest.raises(ValueError, match=message):
        KeypointData(tmp_path, crop_to_box=crop).train_dataloader()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "a.csv"}, "Set data.root"),
        ({"size": 30}, "multiple of 4"),
        ({"sigma": 0}, "sigma above 0"),
        ({"crop_to_box": 0.2}, "true or false, not 0.2"),
        ({"zoom_jitter": [0.7, 1.4]}, "one number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        KeypointData(**options)


def test_coco_points_in_fractions_are_refused(tmp_path):
    content = coco_content()
    for annotation in content["annotations"]:
        annotation["keypoints"][:2] = [0.25, 0.5]
    write_coco(tmp_path, content)
    with pytest.raises(ValueError, match=r"labels\.json .* look like fractions"):
        KeypointData(tmp_path).train_dataloader()


@pytest.mark.parametrize("tail", [[-1, -1, 2], [500, 500, 0]])
def test_unlabelled_coco_points(tmp_path, tail):
    content = coco_content()
    content["annotations"][4]["keypoints"][3:] = tail
    write_coco(tmp_path, content)
    (batch,) = KeypointData(tmp_path, size=8).val_dataloader()
    assert batch["labelled"].flatten().tolist() == [True, False]


def test_workers_are_sent_no_tensors(tmp_path):
    """Each would hold a file descriptor open."""
    write_coco(tmp_path, coco_content())
    assert b"_rebuild_tensor" in pickle.dumps(torch.ones(1))
    assert b"_rebuild_tensor" not in pickle.dumps(KeypointData(tmp_path).train_dataloader().dataset)


@pytest.mark.data
def test_guessing_the_mean_position_on_mirror_mouse(real_data):
    data = KeypointData(real_data / "mirror-mouse", size=8, degrees=0, zoom_jitter=0, shift=0, batch_size=90)
    (train,), (val,) = data.train_dataloader(), data.val_dataloader()
    assert (train["keypoints"].shape, val["keypoints"].shape) == ((72, 17, 2), (18, 17, 2))
    errors = (val["keypoints"] - train["keypoints"].nanmean(0)).norm(dim=-1) * val["side"][:, None]
    assert errors.nanmean().item() == pytest.approx(39.5, abs=0.05)
