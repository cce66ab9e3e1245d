import pickle
import shutil

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from deepsup.recipes.segmentation import SegmentationData


def everything(root, **options):
    data = SegmentationData(root, patch_size=(8, 8), **options)
    data.setup("fit")
    torch.manual_seed(0)
    return [*data.train_dataloader(), *data.val_dataloader()]


def save(path, values):
    Image.fromarray(np.asarray(values, dtype=np.uint8)).save(path)


@pytest.mark.parametrize(("size", "channels", "classes"), [((16, 24), 3, 5), ((12, 20, 12), 1, 3)])
def test_without_a_root_the_cases_are_synthetic(size, channels, classes):
    data = SegmentationData(patch_size=size, batch_size=8)
    assert (data.synthetic, data.in_channels, data.num_classes) == (True, channels, classes)
    images, labels = next(iter(data.train_dataloader()))
    assert (images.shape, labels.shape) == ((8, channels, *size), (8, *size))
    assert labels.unique().tolist() == list(range(classes))
    assert images.amax(1)[labels > 0].mean() > images.amax(1)[labels == 0].mean() + 0.3
    assert not torch.equal(next(iter(data.val_dataloader()))[0], next(iter(data.test_dataloader()))[0])


def test_pictures_give_patches_and_the_fifth_whole(pictures):
    batches = everything(pictures, batch_size=3, flip_axes=[0, 1])
    assert [labels.shape for _, labels in batches] == [(3, 8, 8), (2, 8, 8), (1, 14, 15)]
    for images, labels in batches:
        torch.testing.assert_close(images, labels[:, None].expand(-1, 3, -1, -1) * 100 / 255)


def test_volumes_tell_their_channels_and_classes(volumes):
    data = SegmentationData(volumes, patch_size=(8, 8, 8))
    assert (data.synthetic, data.in_channels, data.num_classes) == (False, 1, 3)
    assert [labels.shape[1] for _, labels in data.val_dataloader()] == [8, 7, 9]


def test_a_folder_as_people_have_it_gives_the_same_batches(pictures):
    clean = everything(pictures)
    images, labels = pictures / "images", pictures / "labels"
    for litter in (images / "Thumbs.db", images / "._0.png", labels / "._0.png", labels / ".DS_Store"):
        litter.write_text("litter")
    (images / "1.png").rename(images / "1.PNG")
    (images / "2.png").rename(images / "2 \u00e9.v2.png")
    (labels / "2.png").rename(labels / "2 e\u0301.v2.png")
    Image.open(labels / "3.png").save(labels / "3.tif")
    (labels / "3.png").unlink()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(images / "4.png").rotate(90, expand=True).convert("RGBA").save(images / "4.png", exif=exif)
    images.rename(pictures / "Images")
    torch.testing.assert_close(everything(pictures), clean)


def test_the_cache_gives_the_same_batches_without_the_files(pictures):
    clean = everything(pictures)
    data = SegmentationData(pictures, patch_size=(8, 8), cache=True)
    data.setup("fit")
    shutil.rmtree(pictures)
    torch.manual_seed(0)
    torch.testing.assert_close([*data.train_dataloader(), *data.val_dataloader()], clean)


def test_white_is_a_class_in_two_class_masks_unless_it_is_ignored(pictures):
    for path in (pictures / "labels").iterdir():
        save(path, 255 * (np.array(Image.open(path)) > 0))
    assert everything(pictures)[-1][1].unique().tolist() == [0, 1]
    assert everything(pictures, num_classes=2, ignore_index=255)[-1][1].unique().tolist() == [0, 255]
    with pytest.raises(ValueError, match="nothing but background"):
        everything(pictures, ignore_index=255)


@pytest.mark.parametrize("num_classes", [None, 3])
def test_a_stray_label_names_its_file_and_the_setting(pictures, num_classes):
    save(pictures / "labels/0.png", np.resize([0, 1, 255], (10, 19)))
    with pytest.raises(ValueError, match=r"0\.png holds the label 255.*data\.ignore_index=255"):
        everything(pictures, num_classes=num_classes)
    assert SegmentationData(pictures, patch_size=(8, 8), ignore_index=255).num_classes == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "labels/3.png").unlink(), r"3\.png has no labels"),
        (lambda root: save(root / "labels/3.png", np.zeros((4, 5))), r"3\.png has the size \(4, 5\)"),
        (lambda root: (root / "images/3.png").write_text("?"), r"3\.png can't be read"),
        (lambda root: save(root / "images/3.jpg", np.zeros((13, 16))), r"3\.jpg and .*3\.png are both"),
        (lambda root: [path.unlink() for path in root.glob("images/*")], "images has no file"),
        (lambda root: [path.unlink() for path in root.glob("*/[01].png")], "only 4 to split"),
        (lambda root: shutil.rmtree(root / "labels"), "no folder .*labels"),
        (lambda root: shutil.rmtree(root / "images"), "but no folder of images"),
        (shutil.rmtree, "no folder .*données"),
    ],
)
def test_faults_in_a_folder_show_before_training(pictures, spoil, message):
    spoil(pictures)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        SegmentationData(pictures, patch_size=(8, 8), num_classes=3).setup("fit")


def test_labels_without_an_image_are_named(pictures, caplog):
    (pictures / "images/3.png").unlink()
    everything(pictures)
    assert "labels/3.png): they have no image" in caplog.text


def test_volumes_must_agree_on_channels(volumes):
    nibabel.Nifti1Image(np.ones((7, 12, 9, 2)), np.eye(4)).to_filename(volumes / "imagesTr/03.nii.gz")
    with pytest.raises(ValueError, match=r"03\.nii\.gz has 2 channels"):
        SegmentationData(volumes, patch_size=(8, 8, 8)).setup("fit")


def test_the_wrong_experiment_for_a_folder_is_told_the_right_one(pictures, volumes):
    with pytest.raises(FileNotFoundError, match="experiment=unet3d"):
        SegmentationData(volumes, patch_size=(8, 8)).setup("fit")
    with pytest.raises(FileNotFoundError, match="experiment=unet2d"):
        SegmentationData(pictures, patch_size=(8, 8, 8)).setup("fit")


@pytest.mark.parametrize(
    "option", [{"patch_size": [8]}, {"flip_axes": [2]}, {"warp": 15}, {"num_classes": 1}, {"num_classes": 3}]
)
def test_impossible_settings_are_named(option):
    with pytest.raises(ValueError, match=f"data.{next(iter(option))}"):
        SegmentationData(**{"patch_size": (16, 16), **option})


@pytest.mark.parametrize(
    "affine", [np.diag([-1, -2, 3, 1]), np.eye(4), nibabel.affines.from_matvec(np.diag([1, 2, 3]), [1, 0, 0])]
)
def test_labels_that_lie_elsewhere_than_their_scan_are_refused(volumes, affine):
    nibabel.Nifti1Image(np.ones((7, 12, 9)), affine).to_filename(volumes / "labelsTr/03.nii.gz")
    with pytest.raises(ValueError, match=r"labelsTr.03\.nii\.gz and .*imagesTr.03\.nii\.gz .*scan\.affine"):
        SegmentationData(volumes, patch_size=(8, 8, 8), num_classes=3).setup("fit")


def test_labels_on_the_same_grid_may_keep_another_order_of_axes(volumes):
    labels = nibabel.load(path := volumes / "labelsTr/04.nii.gz")
    expected = labels.get_fdata()
    turned = labels.as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.Nifti1Image(np.array(turned.dataobj), turned.affine + np.diag([1e-3] * 3 + [0])).to_filename(path)
    np.testing.assert_array_equal(
        SegmentationData(volumes, patch_size=(8, 8, 8)).val_dataloader().dataset[0][1], expected
    )


@pytest.fixture
def held_out(pictures, tmp_path):
    """Two of the pictures, moved to a folder of their own under names that the training folder has too."""
    for folder in ("images", "labels"):
        (tmp_path / "val" / folder).mkdir(parents=True)
        for index in (0, 1):
            (pictures / folder / f"{index + 4}.png").rename(tmp_path / "val" / folder / f"{index}.png")
    return tmp_path / "val"


def test_a_second_folder_is_scored_whole_and_the_first_trained_on_whole(pictures, held_out):
    save(held_out / "labels/0.png", np.full((14, 15), 3))
    data = SegmentationData(pictures, val_root=held_out, patch_size=(8, 8))
    assert (len(data.train_dataloader().dataset), data.num_classes, data.test_dataloader()) == (4, 4, [])
    alone = SegmentationData(val_root=held_out, patch_size=(8, 8))
    for loader in (data.val_dataloader(), alone.val_dataloader()):
        assert [labels.shape[1:] for _, labels in loader] == [(14, 15), (15, 14)]
    with pytest.raises(ValueError, match=r"set data\.root too"):
        alone.setup("fit")


def test_a_second_folder_that_overlaps_keeps_its_cases(pictures, held_out, caplog):
    for folder in ("images", "labels"):
        shutil.copy(pictures / folder / "2.png", held_out / folder / "copy.png")
    assert len(SegmentationData(pictures, val_root=held_out, patch_size=(8, 8)).train_dataloader().dataset) == 3
    assert "out of train (images/2.png): the val split has their image" in caplog.text
    with pytest.raises(ValueError, match="No case is left for the train split"):
        everything(pictures, val_root=pictures)
    with pytest.raises(FileNotFoundError, match=r"Check data\.val_root"):
        everything(pictures, val_root=held_out / "missing")


def test_the_cache_reaches_a_spawned_worker_without_tensors(pictures):
    cases = SegmentationData(pictures, patch_size=(8, 8), cache=True).val_dataloader().dataset
    assert b"_rebuild_tensor" in pickle.dumps(cases[0])
    assert b"_rebuild_tensor" not in pickle.dumps(cases)


@pytest.mark.data
def test_the_hippocampus_task_reads_as_published(real_data):
    data = SegmentationData(real_data / "hippocampus", patch_size=(24, 40, 24), batch_size=1)
    assert (data.in_channels, data.num_classes) == (1, 3)
    assert (len(data.train_dataloader()), len(data.val_dataloader())) == (208, 52)
