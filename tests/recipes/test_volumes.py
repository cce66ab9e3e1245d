import nibabel
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt, ornt_transform

from deepsup.recipes._data.files._volumes import (
    read_label_volume,
    read_volume,
    standardised,
    volume_shape,
    write_volume,
)

VOXELS = np.random.default_rng(0).integers(4, size=(4, 5, 6), dtype=np.uint8)


def save(path, voxels, codes="RAS", **options):
    volume = nibabel.Nifti1Image(voxels, np.diag([1, 2, 3, 1]), **options)
    volume.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(codes))).to_filename(path)
    return path


@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIL", "SRA"])
@pytest.mark.parametrize("name", ["a.nii", "a.NII.GZ"])
def test_any_order_of_axes_reads_alike_and_is_written_back_as_it_came(tmp_path, codes, name):
    path = save(tmp_path / name, VOXELS.astype(">f4"), codes)
    assert volume_shape(path) == (1, 4, 5, 6)
    labels = read_label_volume(path)
    assert torch.equal(labels, torch.tensor(VOXELS).long())
    write_volume(labels, tmp_path / "out.nii.gz", like=path)
    scan, written = nibabel.load(path), nibabel.load(tmp_path / "out.nii.gz")
    assert written.get_data_dtype() == np.uint8
    np.testing.assert_array_equal(written.get_fdata(), scan.get_fdata())
    np.testing.assert_array_equal(written.affine, scan.affine)


def test_each_channel_is_standardised_by_itself(tmp_path):
    path = save(tmp_path / "a.nii", np.stack([VOXELS, 900.0 * VOXELS - 50, 0 * VOXELS + 7], axis=-1), "PIL")
    standard = torch.tensor((VOXELS - VOXELS.mean()) / VOXELS.std()).float()
    assert volume_shape(path) == (3, 4, 5, 6)
    torch.testing.assert_close(standardised(read_volume(path)), torch.stack([standard, standard, 0 * standard]))


def test_voxels_marked_nan_become_the_mean(tmp_path):
    volume = standardised(read_volume(save(tmp_path / "a.nii", np.float32([[[1, 3, np.nan]]]))))
    assert volume.flatten().tolist() == [-1, 1, 0]


def test_labels_with_a_scale_factor_or_a_fourth_axis_of_one_read_alike(tmp_path):
    path = save(tmp_path / "a.nii", VOXELS[..., None] * 1.0, dtype=np.int16)
    assert nibabel.load(path).dataobj.slope != 1
    assert torch.equal(read_label_volume(path), torch.tensor(VOXELS).long())


@pytest.mark.parametrize(
    ("voxels", "message"), [(VOXELS / 2, "not whole numbers"), (np.stack([VOXELS] * 2, -1), "has 2 channels")]
)
def test_labels_that_are_not_class_numbers_are_refused(tmp_path, voxels, message):
    with pytest.raises(ValueError, match=rf"a\.nii .*{message}"):
        read_label_volume(save(tmp_path / "a.nii", voxels))


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.9])
def test_a_corrupt_file_is_named(tmp_path, name, kept):
    whole = save(tmp_path / name, np.random.default_rng(0).random((9, 9, 9))).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(ValueError, match=f"{name} can't be read"):
        read_volume(tmp_path / name)


def test_too_large_a_volume_is_refused_from_its_header(tmp_path):
    header = nibabel.Nifti1Header()
    for name, depth in (("full.nii", 1000), ("over.nii", 1001)):
        header.set_data_shape((1000, 1000, depth))
        (tmp_path / name).write_bytes(header.binaryblock + bytes(4))
    assert volume_shape(tmp_path / "full.nii") == (1, 1000, 1000, 1000)
    for read in (volume_shape, read_volume, read_label_volume):
        with pytest.raises(ValueError, match=r"over\.nii has more than 1,000,000,000 voxels"):
            read(tmp_path / "over.nii")
