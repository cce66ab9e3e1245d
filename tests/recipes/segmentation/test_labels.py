"""Which file, and which value in it, becomes a label."""

import json

import numpy as np
import pytest
from PIL import Image

from deepsup.recipes.segmentation import SegmentationData
from tests.cli.commands import load, scores_of, succeed
from tests.recipes.segmentation.layouts import COLOURS, classes, save, write

SQUARE = np.pad(np.ones((8, 8), np.uint8), [(4, 4), (8, 8)])


def scored(root, **options):
    """The data, and the labels of its first case."""
    data = SegmentationData(val_root=root, patch_size=(8, 8), **options)
    return data, data.val_dataloader().dataset[0][1].numpy()


def one_case(root, labels, name="a"):
    save(root / f"images/{name}.png", classes(0) * 100)
    save(root / f"labels/{name}.png", labels)
    return root


def drive(root):
    for split, numbers in {"training": range(21, 26), "test": range(1, 3)}.items():
        for number in numbers:
            save(root / f"{split}/images/{number:02}_{split}.tif", classes(number) * 100)
            save(root / f"{split}/mask/{number:02}_{split}_mask.gif", np.full_like(SQUARE, 255))
            save(root / f"{split}/1st_manual/{number:02}_manual1.gif", SQUARE * 255)
    return root


def test_drives_field_of_view_is_not_taken_for_its_labels(tmp_path):
    with pytest.raises(ValueError, match=r"both mask/ and 1st_manual/ .* data.labels=1st_manual"):
        SegmentationData(drive(tmp_path), patch_size=(8, 8)).setup("fit")
    data = SegmentationData(tmp_path, labels="1st_manual", patch_size=(8, 8))
    assert [np.array_equal(labels[0], SQUARE) for _, labels in data.test_dataloader()] == [True, True]


@pytest.mark.parametrize("folders", [(".", "."), ("images", "masks")])
def test_a_second_mask_is_refused(tmp_path, folders):
    for number in (3, 4):
        save(tmp_path / folders[0] / f"scan ({number}).png", classes(number) * 100)
        save(tmp_path / folders[1] / f"scan ({number})_mask.png", SQUARE * 255)
    save(tmp_path / folders[1] / "scan (4)_mask_1.png", SQUARE * 255)
    with pytest.raises(ValueError, match=r"\(4\)_mask_1\.png is a second mask beside scan \(4\)_mask\.png"):
        scored(tmp_path)


def test_the_training_splits_rule_pairs_the_others(tmp_path):
    for seed, split in enumerate(["train", "train", "val"]):
        save(tmp_path / f"images/{split}/c{seed}.png", classes(seed) * 100)
        save(tmp_path / f"labels/{split}/c{seed}_gt.png", classes(seed))
    save(tmp_path / "labels/val/c2.png", SQUARE)
    ((_, labels),) = SegmentationData(tmp_path, patch_size=(8, 8)).val_dataloader()
    assert np.array_equal(labels[0], classes(2))


def test_stray_pixels_are_refused_with_the_line_that_ignores_them(tmp_path):
    mask = SQUARE * 255
    mask[0, :2] = 130, 233
    advice = r"0: 318, 130: 1, 233: 1, 255: 64\. .*'data.label_values=\[0,255\]' data.ignore_index=255"
    with pytest.raises(ValueError, match=advice):
        scored(one_case(tmp_path, mask))
    data, labels = scored(tmp_path, label_values=[0, 255], ignore_index=255)
    assert (data.num_classes, labels[0, :3].tolist(), labels[1:].sum()) == (2, [255, 255, 0], 64)


def test_a_small_class_counts_if_its_number_leaves_no_gap_or_a_legend_names_it(tmp_path):
    mask = SQUARE.copy()
    mask[0, 0] = 2
    assert scored(one_case(tmp_path, mask))[0].num_classes == 3
    write(one_case(tmp_path, mask * 2) / "dataset.json", json.dumps({"labels": {"background": 0, "a": 2, "b": 4}}))
    assert scored(tmp_path)[0].class_names == ["background", "a", "b"]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_background(tmp_path, mode):
    strokes = np.dstack([255 - SQUARE * 255] * 3 + [SQUARE * 255])
    picture = Image.fromarray(strokes)
    (picture.quantize(2) if mode == "P" else picture.convert(mode)).save(one_case(tmp_path, SQUARE) / "labels/a.png")
    assert np.array_equal(scored(tmp_path)[1], SQUARE)


def test_colours_on_a_transparent_layer_are_classes_unless_one_is_black(tmp_path):
    layer = np.dstack([np.array([[255] * 3, *COLOURS[1:]], np.uint8)[classes(0)], (classes(0) > 0) * np.uint8(255)])
    assert np.array_equal(scored(one_case(tmp_path, layer))[1], np.array([0, 2, 1])[classes(0)])
    layer[0, 0] = 0, 0, 0, 255
    with pytest.raises(ValueError, match="black may be a class or the background"):
        scored(one_case(tmp_path, layer))


def test_with_colours_ignore_index_asks_for_the_classes(tmp_path):
    one_case(tmp_path, np.array([[0, 0, 0], [128, 0, 0], [224, 224, 192]], np.uint8)[classes(0)])
    with pytest.raises(ValueError, match=r"'data.label_values=\[\[0,0,0\],\[128,0,0\],\[224,224,192\]\]'"):
        scored(tmp_path, ignore_index=255)
    _, labels = scored(tmp_path, ignore_index=255, label_values=[[0, 0, 0], [128, 0, 0]])
    assert np.array_equal(labels, np.array([0, 1, 255])[classes(0)])


@pytest.mark.parametrize(("ending", "stored"), [("labelIds", [7, 26, 4]), ("labelTrainIds", [0, 13, 255])])
def test_cityscapes_has_the_benchmarks_classes(tmp_path, ending, stored):
    save(tmp_path / "leftImg8bit/bonn/bonn_1_leftImg8bit.png", classes(0) * 100)
    values = np.array(stored, np.uint8)[classes(0)]
    values[-1] = np.resize([33] if ending == "labelIds" else range(19), 24)
    save(tmp_path / f"gtFine/bonn/bonn_1_gtFine_{ending}.png", values)
    data, labels = scored(tmp_path)
    assert (data.num_classes, data.ignore_index, data.class_names[13]) == (19, 255, "car")
    assert np.array_equal(labels[:-1], np.array([0, 13, 255])[classes(0)][:-1])


@pytest.mark.parametrize("options", [{}, {"num_classes": 2}, {"label_values": [0, 1]}])
def test_a_label_named_ignore_is_ignored(tmp_path, options):
    write(one_case(tmp_path, classes(0)) / "dataset.json", json.dumps({"labels": {"a": 0, "b": 1, "ignore": 2}}))
    data, labels = scored(tmp_path, **options)
    assert (data.class_names, data.ignore_index, np.array_equal(labels, classes(0))) == (["a", "b"], 2, True)


def test_an_implied_ignore_index_reaches_the_loss_and_the_scores(tmp_path):
    for seed in range(5):
        save(tmp_path / f"data/images/{seed}.png", classes(seed) * 100)
        save(tmp_path / f"data/labels/{seed}.png", classes(seed))
    write(tmp_path / "data/dataset.json", json.dumps({"labels": {"a": 0, "b": 1, "ignore": 2}}))
    small = ("debug=quick", "model.widths=[4,8]", "data.patch_size=[8,8]")
    succeed(tmp_path, "train", "experiment=unet2d", "data.root=data", "run_dir=run", *small)
    assert {tag for tag in scores_of(tmp_path / "run") if tag.count("/") == 2 and "class_iou" in tag} == {
        "val/class_iou/a",
        "val/class_iou/b",
    }
    data = load(tmp_path / "run/checkpoints/last.ckpt")["deepsup"]["config"]["data"]
    assert (data["ignore_index"], data["flip_axes"]) == (2, [])


def test_several_values_merge_into_one_class(tmp_path):
    one_case(tmp_path, np.array([0, 26, 27], np.uint8)[classes(0)])
    data, labels = scored(tmp_path, label_values=[0, {"name": "vehicle", "values": [27, 26]}])
    assert (data.class_names, np.array_equal(labels, classes(0) > 0)) == (["0", "vehicle"], True)
    for values, message in [([0, {"values": [0, 26]}], "a value twice"), ([0, {"value": 26}], "two or more classes")]:
        with pytest.raises(ValueError, match=message):
            scored(tmp_path, label_values=values)
