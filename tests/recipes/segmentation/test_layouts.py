import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE
from deepsup.recipes.segmentation import SegmentationData, SegmentationModule
from tests.cli.commands import scores_of, succeed
from tests.recipes.segmentation import layouts
from tests.recipes.segmentation.layouts import classes, load, save, write
from tests.recipes.splits import files_of
from tests.toys import trainer


class Oracle(nn.Module):
    """Reads the classes off the first channel."""

    def forward(self, images):
        levels = torch.tensor([0, 100, 200]).view(-1, *[1] * (images.ndim - 2)) / 255
        return -(images[:, :1] - levels).abs()


def sizes_of(data):
    loaders = {"train": data.train_dataloader(), "val": data.val_dataloader()}
    loaders |= {"test": data.test_dataloader()} if data.has_split("test") else {}
    return {split: len(loader.dataset) for split, loader in loaders.items()}


def seeds_of(loader):
    """Which of the made-up cases a loader holds."""
    return [next(seed for seed in range(99) if np.array_equal(labels[0], classes(seed))) for _, labels in loader]


def plain(root, seeds):
    for seed in seeds:
        save(root / f"images/c{seed:02}.png", classes(seed) * 100)
        save(root / f"labels/c{seed:02}.png", classes(seed))
    return root


@pytest.mark.parametrize("layout", layouts.ALL)
def test_each_image_meets_its_labels_and_predictions_are_stored_as_they_were(layout, tmp_path):
    made, dims = layout(root := tmp_path / "data"), 3 if layout in layouts.VOLUMES else 2
    data = SegmentationData(root, patch_size=[8] * dims, ignore_index=made.ignore_index, intensity_window=(0, 255))
    assert (sizes_of(data), data.in_channels) == (made.sizes, {layouts.nnunet: 2, layouts.decathlon: 1}.get(layout, 3))
    for images, labels in data.train_dataloader():
        assert ((Oracle()(images).argmax(1) == labels) | (labels == 255)).all()

    criterion = DeepSupervisionLoss(DiceCE(ignore_index=made.ignore_index))
    module = SegmentationModule(criterion, Oracle(), spatial_dims=dims, ignore_index=made.ignore_index)
    (scores,) = trainer().validate(module, data, verbose=False)
    assert {tag: value for tag, value in scores.items() if "iou" in tag} == {
        "val/miou": 1,
        **{f"val/class_iou/{name}": 1 for name in made.names},
    }

    name, labels = next(iter(made.results.items()))
    source = min(path for path in root.rglob(f"{Path(name).name.split('.')[0]}*") if is_an_image(path))
    predicted = load(module.predict_file(source, tmp_path / "result"))
    if layout is layouts.cvat:
        predicted = np.asarray(Image.open(tmp_path / "result.png").convert("RGB"))
    first = 1 if layout is layouts.voc else 0  # its top row is void
    assert np.array_equal(predicted[first:], load(labels)[first:])


def is_an_image(path):
    return path.suffix == ".tif" or any("image" in part.lower() or "Img" in part for part in path.parts[-4:-1])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("layout", layouts.ALL)
def test_the_commands_train_and_predict_with_no_file_moved(layout, tmp_path):
    made, dims = layout(root := tmp_path / "data"), 3 if layout in layouts.VOLUMES else 2
    before = sorted(root.rglob("*"))
    settings = [f"experiment=unet{dims}d", "debug=quick", "run_dir=run", "data.root=data", "callbacks.images=null"]
    small = [f"data.patch_size={[8] * dims}", "model.widths=[4,8,8]", "model.depths=null"]
    said = succeed(tmp_path, "train", *settings, *small, f"data.ignore_index={made.ignore_index or 'null'}")
    assert f"{made.sizes['train']} for train, {made.sizes['val']} for val" in said
    assert all(f"val/class_dice/{name}" in json.dumps(scores_of(tmp_path / "run")) for name in made.names)

    succeed(tmp_path, "predict", "ckpt_path=run/checkpoints/last.ckpt", f"input='data/{made.input}'", "output=out")
    written = {path.relative_to(tmp_path / "out").as_posix(): path for path in (tmp_path / "out").rglob("*.*")}
    assert written.keys() == made.results.keys()
    for name, labels in made.results.items():
        assert labels is None or load(written[name]).shape == load(labels).shape[:dims]
    assert sorted(root.rglob("*")) == before


def test_folds_cover_each_case_once_and_the_last_is_the_default(tmp_path):
    plain(tmp_path, range(10))
    folds = [SegmentationData(tmp_path, patch_size=(8, 8), fold=fold, folds=3) for fold in range(3)]
    assert [seeds_of(data.val_dataloader()) for data in folds] == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]
    assert [sizes_of(data)["train"] for data in folds] == [6, 7, 7]
    assert seeds_of(SegmentationData(tmp_path, patch_size=(8, 8)).val_dataloader()) == [4, 9]
    with pytest.raises(ValueError, match=r"data\.fold is from 0"):
        SegmentationData(tmp_path, patch_size=(8, 8), fold=5).setup("fit")


@pytest.mark.parametrize("place", ["nnUNet_raw/Dataset001", "nnUNet_preprocessed/Dataset001", "elsewhere/Dataset001"])
def test_a_fold_is_nnunets_where_it_has_written_one(tmp_path, monkeypatch, caplog, place):
    root = plain(tmp_path / "nnUNet_raw/Dataset001", range(6))
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "elsewhere"))
    folds = [{"train": ["c00", "c01"], "val": ["c02"]}, {"train": ["c02", "c03", "c04"], "val": ["c01", "c00"]}]
    write(tmp_path / place / "splits_final.json", json.dumps(folds))
    data = SegmentationData(root, patch_size=(8, 8), fold=1)
    assert (seeds_of(data.val_dataloader()), sizes_of(data)["train"]) == ([0, 1], 3)
    assert "c05.png" in caplog.text
    assert seeds_of(SegmentationData(root, patch_size=(8, 8)).val_dataloader()) == [2]
    assert len(SegmentationData(val_root=root, patch_size=(8, 8)).val_dataloader()) == 6
    (root / "images/c00.png").unlink()
    (root / "labels/c00.png").unlink()
    with pytest.raises(FileNotFoundError, match="names c00"):
        SegmentationData(root, patch_size=(8, 8), fold=1).setup("fit")


def test_a_test_root_is_the_test_split(tmp_path):
    root, test = plain(tmp_path / "a", range(5)), plain(tmp_path / "b", [7, 8])
    data = SegmentationData(root, test_root=test, patch_size=(8, 8))
    assert (seeds_of(data.val_dataloader()), seeds_of(data.test_dataloader())) == ([4], [7, 8])


def test_folders_and_patterns_can_be_stated(tmp_path):
    for seed in range(5):
        save(tmp_path / f"raw/{seed}.png", classes(seed) * 100)
        save(tmp_path / f"drawn/{seed}_ann.png", classes(seed))
        save(tmp_path / f"drawn/{seed}_bob.png", classes(seed + 10))
    with pytest.raises(ValueError, match=r"Several files could be the labels of .*0\.png: .*0_ann\.png, .*0_bob\.png"):
        SegmentationData(tmp_path, images="raw", labels="drawn", patch_size=(8, 8)).setup("fit")
    data = SegmentationData(tmp_path, images="raw", labels="drawn/*_bob.png", patch_size=(8, 8))
    assert seeds_of(data.val_dataloader()) == [14]


def test_sub_folders_beside_cases_are_named_and_change_no_split(tmp_path, caplog):
    plain(tmp_path, range(5))
    for seed in range(20, 25):
        save(tmp_path / f"images/batch2/d{seed}.png", classes(seed) * 100)
        save(tmp_path / f"labels/batch2/d{seed}.png", classes(seed))
    assert seeds_of(SegmentationData(tmp_path, patch_size=(8, 8)).val_dataloader()) == [4]
    assert "Leaving out 10 files" in caplog.text
    assert sizes_of(SegmentationData(tmp_path, images="images/**", patch_size=(8, 8))) == {"train": 8, "val": 2}


@pytest.mark.parametrize(("copy", "val"), [("c09", ["c04"]), ("c03", ["c05"]), ("c05", ["c04", "c05"])])
def test_an_image_under_two_names_lies_on_one_side(tmp_path, copy, val):
    plain(tmp_path, range(10))
    save(tmp_path / f"images/{copy}.png", classes(4 if copy == "c05" else 0) * 100)
    found = files_of(SegmentationData(tmp_path, patch_size=(8, 8)))
    assert (len(found["train"]), found["val"]) == (10 - len(val), [f"images/{name}.png" for name in val])


@pytest.mark.parametrize("name", ["images/c02.png", "labels/c04.png"])
def test_a_file_cut_short_is_named_before_training(tmp_path, name):
    file = plain(tmp_path, range(5)) / name
    os.truncate(file, file.stat().st_size - 60)
    with pytest.raises((ValueError, OSError), match=name):
        SegmentationData(tmp_path, patch_size=(8, 8), num_classes=3).setup("fit")


def test_the_last_batch_is_never_a_single_case(tmp_path):
    data = SegmentationData(plain(tmp_path, range(11)), patch_size=(8, 8), batch_size=8)
    assert (sizes_of(data)["train"], [len(images) for images, _ in data.train_dataloader()]) == (9, [8])


def cases_in(root, image, labels, folders):
    for seed, folder in enumerate(folders):
        save(root / image.format(folder, seed), classes(seed) * 100)
        save(root / labels.format(folder, seed), classes(seed))


@pytest.mark.parametrize(
    ("image", "labels", "splits", "stated"),
    [
        ("images/{}/{}.png", "masks/{}/{}.png", ("train2017", "val2017", "test2017"), {}),
        ("images/{}/{}.png", "masks/{}/{}.png", ("trainval", "Validation_A", "test"), {}),
        ("images/{}/{}.png", "masks/{}/{}.png", ("train", "valset", "testA"), {}),
        ("images/{}/{}.png", "masks/{}/{}.png", ("train2017", "val", "test"), {}),
        ("images/train_test_split/{}/{}.png", "masks/train_test_split/{}/{}.png", ("train", "val", "test"), {}),
        ("JPEGImages/{}/{}.png", "SegmentationClass/{}/{}.png", ("train", "val", "test"), {}),
        ("{}/{}.png", "{}annot/{}.png", ("train", "val", "test"), {"images": "*/*.png", "labels": "*annot/*.png"}),
        ("{}/i/{}.png", "{}/l/{}.png", ("train", "val", "test"), {"images": "*/i/*.png", "labels": "*/l/*.png"}),
        (
            "X_{}_In/{}.png",
            "X_{}_GT/{}_s.png",
            ("Training", "Validation", "Test"),
            {"images": "*In/*", "labels": "*GT/*"},
        ),
    ],
)
def test_what_a_folders_name_holds_out_is_never_trained_on(tmp_path, image, labels, splits, stated):
    cases_in(tmp_path, image, labels, [splits[0], *splits, splits[2]])
    data = SegmentationData(tmp_path, patch_size=(8, 8), **stated)
    assert (sizes_of(data)["train"], seeds_of(data.val_dataloader()), seeds_of(data.test_dataloader())) == (
        2,
        [2],
        [3, 4],
    )


@pytest.mark.parametrize("name", ["Test", "test_set"])
def test_a_list_of_test_cases_holds_them_out_without_one_for_validation(tmp_path, name):
    cases_in(tmp_path, "JPEGImages/{1}.png", "SegmentationClass/{1}.png", range(7))
    write(tmp_path / f"ImageSets/Segmentation/{name}.txt", "0\n3")
    data = SegmentationData(tmp_path, patch_size=(8, 8))
    assert (seeds_of(data.val_dataloader()), seeds_of(data.test_dataloader())) == ([6], [0, 3])


@pytest.mark.parametrize("names", [("test_A", "test_B"), ("test", "test_B"), ("train", "val_fold0", "val_fold1")])
def test_several_lists_for_one_split_are_refused(tmp_path, names):
    cases_in(tmp_path, "JPEGImages/{1}.png", "SegmentationClass/{1}.png", range(7))
    for number, name in enumerate(names):
        write(tmp_path / f"ImageSets/Segmentation/{name}.txt", str(number))
    with pytest.raises(ValueError, match=f"several lists.*{names[-2]}.txt.*{names[-1]}.txt"):
        SegmentationData(tmp_path, patch_size=(8, 8)).setup("fit")


def test_splits_that_share_a_folder_of_labels_name_only_those_that_none_uses(tmp_path, caplog):
    cases_in(tmp_path, "images/{}/{}.png", "masks/{1}.png", ["train", "train", "val"])
    save(tmp_path / "masks/stray.png", classes(0))
    assert seeds_of(SegmentationData(tmp_path, patch_size=(8, 8)).val_dataloader()) == [2]
    assert f"Leaving out 1 file ({tmp_path}/masks/stray.png)" in caplog.text


def test_a_folder_of_test_images_finds_its_labels_in_one_flat_folder(tmp_path):
    cases_in(tmp_path, "images/{}/{}.png", "masks/{1}.png", ["train", "train", "val", "test_set", "test_set"])
    assert seeds_of(SegmentationData(tmp_path, patch_size=(8, 8)).test_dataloader()) == [3, 4]


@pytest.mark.parametrize("masks", ["masks/{}/{}.png", "masks/{1}.png"])
def test_a_folder_of_test_images_without_labels_is_left_out_by_any_name(tmp_path, caplog, masks):
    cases_in(tmp_path, "images/{}/{}.png", masks, ["train", "train", "val"])
    save(tmp_path / "images/test_unlabeled/a.png", classes(0))
    assert seeds_of(SegmentationData(tmp_path, patch_size=(8, 8)).val_dataloader()) == [2]
    assert "test_unlabeled" in caplog.text


@pytest.mark.parametrize("ending", ["", "_mask"])
def test_every_folder_that_is_not_read_is_named(tmp_path, caplog, ending):
    cases_in(tmp_path, "images/{}/{}.png", "masks/{}/{}" + ending + ".png", ["."] * 5 + ["backup"])
    save(tmp_path / "1st_manual/0.png", classes(0))
    plain(tmp_path / "val", [9])
    write(tmp_path / "notes/a.txt", "")
    assert sizes_of(SegmentationData(tmp_path, patch_size=(8, 8))) == {"train": 4, "val": 1}
    assert (": 1st_manual, val. " in caplog.text, "backup/5.png" in caplog.text) == (True, True)
    caplog.clear()
    SegmentationData(tmp_path, val_root=tmp_path / "val", patch_size=(8, 8)).setup("fit")
    assert ": 1st_manual. " in caplog.text


def test_a_fold_tells_namesakes_apart_by_their_folders(tmp_path):
    for seed, name in enumerate(["A/0", "A/1", "B/0"]):
        save(tmp_path / f"images/{name}.png", classes(seed) * 100)
        save(tmp_path / f"labels/{name}.png", classes(seed))
    write(tmp_path / "splits_final.json", json.dumps([{"train": ["A/0", "A/1"], "val": ["B/0"]}]))
    assert seeds_of(SegmentationData(tmp_path, patch_size=(8, 8), fold=0).val_dataloader()) == [2]
    assert len(SegmentationData(val_root=tmp_path, patch_size=(8, 8), fold=0).val_dataloader()) == 3


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
def test_smoothed_outlines_are_no_classes(tmp_path, resample):
    disc = (np.hypot(*np.mgrid[-20:20, -20:20]) < 12).astype(np.uint8) * 255
    mask = np.asarray(Image.fromarray(disc).resize((80, 80), resample))
    save(tmp_path / "images/a.png", mask)
    save(tmp_path / "labels/a.png", mask)
    with pytest.raises(
        ValueError,
        match=r"a\.png has \d+ values that lie only along outlines.*label_values=\[0,255\]' data\.ignore_index=255",
    ):
        SegmentationData(val_root=tmp_path, patch_size=(8, 8), ignore_index=255).setup("validate")
    ((_, labels),) = SegmentationData(
        val_root=tmp_path, patch_size=(8, 8), ignore_index=255, label_values=[0, 255]
    ).val_dataloader()
    assert np.array_equal(labels[0], np.select([mask == 0, mask == 255], [0, 1], 255))


def test_numbered_images_are_no_channels_and_ten_steps_train(tmp_path):
    cases_in(tmp_path, "data/images/img_{1:04}.png", "data/masks/mask_{1:04}.png", range(5))
    settings = ["experiment=unet2d", "run_dir=run", "data.root=data", "model.widths=[4,8]", "callbacks.images=null"]
    succeed(tmp_path, "train", *settings, "trainer.max_epochs=10", "data.patch_size=[8,8]")
    said = succeed(tmp_path, "predict", "ckpt_path=run/checkpoints/last.ckpt", "input=data/images", "data.mean=0")
    assert ("5 of 5 files" in said, "does not read 'data.mean'" in said) == (True, True)


def test_folders_that_are_linked_or_unreadable_are_not_said_to_be_left_out(tmp_path, caplog, monkeypatch):
    for split in ("train", "val"):
        (tmp_path / "data" / split).mkdir(parents=True)
        for folder in plain(tmp_path / split, [len(split)]).iterdir():
            (tmp_path / "data" / split / folder.name).symlink_to(folder)
    (tmp_path / "data/lost+found").mkdir()

    def listed(folder, listdir=os.listdir):
        if Path(folder).name == "lost+found":
            raise PermissionError(folder)
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", listed)
    assert sizes_of(SegmentationData(tmp_path / "data", patch_size=(8, 8))) == {"train": 1, "val": 1}
    assert "Leaving out" not in caplog.text


@pytest.mark.parametrize(
    ("colour", "size", "resample", "advice"),
    [
        ([128, 0, 0], 76, Image.Resampling.BILINEAR, "[[0,0,0],[128,0,0]]"),
        ([128] * 3, 76, Image.Resampling.BILINEAR, "[0,128]"),
        ([255] * 3, 40, Image.Resampling.BOX, "[0,255]"),
    ],
)
def test_smoothing_is_found_in_any_colours(tmp_path, colour, size, resample, advice):
    disc = (np.hypot(*np.mgrid[-40:40, -40:40]) < 24)[..., None] * np.array(colour, np.uint8)
    for folder in ("images", "labels"):
        save(
            tmp_path / folder / "a.png",
            np.asarray(Image.fromarray(disc).resize((size, size), resample)),
        )
    with pytest.raises(ValueError, match="only along outlines") as refused:
        SegmentationData(val_root=tmp_path, patch_size=(8, 8)).setup("validate")
    assert f"data.label_values={advice}" in str(refused.value)


def test_smoothing_is_found_on_lines_too_thin_to_be_areas(tmp_path):
    rows, columns = np.mgrid[:128, :128]
    line = (abs(rows - 0.37 * columns - 30) < 2).astype(np.uint8) * 255
    for folder in ("images", "labels"):
        save(tmp_path / folder / "a.png", np.asarray(Image.fromarray(line).resize((96, 96), Image.Resampling.BILINEAR)))
    with pytest.raises(ValueError, match=r"only along outlines.*or threshold them.$"):
        SegmentationData(val_root=tmp_path, patch_size=(8, 8)).setup("validate")


def test_a_case_may_itself_be_numbered_0000(tmp_path):
    cases_in(tmp_path, "imagesTr/case_{1:05}_0000.png", "labelsTr/case_{1:05}.png", range(5))
    assert SegmentationData(tmp_path, patch_size=(8, 8))._reading.is_numbered
