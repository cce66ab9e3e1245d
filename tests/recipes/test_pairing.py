import sys

import pytest

from deepsup.recipes._data._pairing import channel_files, pair_files
from deepsup.recipes._data.files._folders import IMAGE_SUFFIXES, find_files, of_kind

KINDS = (IMAGE_SUFFIXES, (*IMAGE_SUFFIXES, ".gif"))


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def paired(root, images, labels, beside=False):
    folders = touch(root / "i", images), touch(root / ("i" if beside else "l"), labels)
    return {
        pair.images[0].relative_to(folders[0]).as_posix(): pair.labels.relative_to(folders[1]).as_posix()
        for pair in pair_files(*folders, KINDS)
    }


def test_listing_is_sorted_takes_any_case_and_skips_litter(tmp_path):
    touch(tmp_path, ["b.PNG", "a é.jpg", "._b.PNG", ".c.png", "Thumbs.db", "__MACOSX/a.png", "z.png/[1].png"])
    (tmp_path / "z.png/circle").symlink_to(tmp_path)
    found = of_kind(find_files(tmp_path)[1], IMAGE_SUFFIXES, tmp_path)
    assert [path.name for path in found] == ["a é.jpg", "b.PNG", "[1].png"]
    assert find_files(tmp_path / "*.png") == (tmp_path, [tmp_path / "b.PNG"])
    assert find_files(tmp_path / "**/[1].png")[1] == [tmp_path / "z.png/[1].png"]


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*nowhere"):
        find_files(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=rf"{tmp_path.name} has no file .* It is empty"):
        of_kind([], IMAGE_SUFFIXES, tmp_path)


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("{}.jpg", "{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.jpg", "{}_mask.gif"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("ISIC_{}.jpg", "ISIC_{}_segmentation.png"),
        ("{}_training.tif", "{}_manual1.gif"),
        ("p{}/scan.png", "p{}/scan_gt.png"),
        ("volume-{}.png", "segmentation-{}.png"),
    ],
)
def test_names_pair_whatever_they_all_share(tmp_path, image, labels, beside):
    expected = {image.format(number): labels.format(number) for number in (1, 10, 11, 2, 21)}
    if beside and image.startswith("volume"):
        with pytest.raises(ValueError, match=r"no name in it shows labels.*data\.labels="):
            paired(tmp_path, expected, expected.values(), beside)
    else:
        assert paired(tmp_path, expected, expected.values(), beside) == expected


@pytest.mark.parametrize("labels", [["1_m.png", "20_m.png"], ["1.png", "2_old.png"], ["1.png", "a/2.png", "b/2.png"]])
def test_a_near_name_is_not_taken_for_a_missing_one(tmp_path, labels):
    with pytest.raises(FileNotFoundError, match=r"2\.png has no labels"):
        paired(tmp_path, ["1.png", "2.png"], labels)


def test_the_work_grows_as_the_number_of_files(tmp_path):
    def calls(count):
        root, made = tmp_path / str(count), []
        images = touch(root / "i", [f"{n % 7}/a_{n}_leftImg8bit.png" for n in range(count)])
        labels = touch(root / "l", [f"{n % 7}/a_{n}_gtFine_labelIds.png" for n in range(count)])
        sys.setprofile(lambda *_: made.append(None))
        try:
            assert len(pair_files(images, labels, KINDS)) == count
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls(400) < 4.5 * calls(100)


def test_labels_are_not_taken_from_another_folder_that_has_images(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no labels"):
        paired(tmp_path, ["left/0.png", "right/1.png"], ["right/0.png", "left/1.png"])


def test_a_case_has_exactly_the_channels_of_training(tmp_path):
    first, *others = sorted(touch(tmp_path, [f"a_000{number}.png" for number in range(3)]).iterdir())
    assert (channel_files(first, 3, True), channel_files(first, 1, False)) == ([first, *others], [first])
    for count in (1, 2, 4):
        with pytest.raises(FileNotFoundError, match=f"exactly {count} files"):
            channel_files(first, count, True)
