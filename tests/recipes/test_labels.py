import unicodedata

import pytest

from deepsup.recipes._labels import ImageFinder, Labels, choose_file, read_splits
from tests.recipes.coco import write_image

FILES = {
    None: Labels(["a"], list(range(10))),
    "val": Labels(["a"], [20]),
    "test": Labels(["a"], [30]),
    "other": Labels(["b"], [40]),
}


@pytest.mark.parametrize(
    ("val", "test", "expected"),
    [
        (None, None, {"train": [0, 1, 2, 3, 5, 6, 7, 8], "val": [4, 9], "test": [4, 9]}),
        (None, "test", {"train": [0, 1, 2, 3, 5, 6, 7, 8], "val": [4, 9], "test": [30]}),
        ("val", None, {"train": list(range(10)), "val": [20], "test": [20]}),
    ],
)
def test_splits(val, test, expected):
    assert read_splits(FILES.get, None, val, test) == (["a"], expected)


def test_splits_must_agree_on_names_and_have_something_to_validate():
    with pytest.raises(ValueError, match=r"other names \['b'\]"):
        read_splits(FILES.get, None, "other", None)
    with pytest.raises(ValueError, match="Label at least five"):
        read_splits(FILES.get, "val", None, None)


@pytest.mark.parametrize(
    "name",
    [
        "día 1/a.PNG",
        r".\día 1\a.PNG",
        "DÍA 1/A.png",
        unicodedata.normalize("NFD", "día 1/a.PNG"),
        r"C:\Users\lab\project\día 1\a.PNG",
        "/moved/project/día 1/a.PNG",
    ],
)
def test_an_image_is_found_whatever_system_named_it(tmp_path, name):
    path = write_image(tmp_path / "día 1" / "a.PNG")
    write_image(tmp_path / "a.PNG")
    assert ImageFinder(tmp_path / "labels.csv", [tmp_path]).find(name).samefile(path)


def test_a_namesake_in_another_folder_is_not_taken(tmp_path):
    write_image(tmp_path / "a.png")
    with pytest.raises(FileNotFoundError, match=r"labels\.csv names the image video/a\.png"):
        ImageFinder(tmp_path / "labels.csv", [tmp_path]).find("video/a.png")


def test_the_file_of_labels_is_found_but_never_guessed(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        choose_file(tmp_path / "missing", None, "*.json")
    with pytest.raises(FileNotFoundError, match=r"has no \*\.json"):
        choose_file(tmp_path, None, "*.json")
    for name in ("a.JSON", "._a.JSON", "Thumbs.db"):
        (tmp_path / name).touch()
    assert choose_file(tmp_path, None, "*.json") == tmp_path / "a.JSON"
    (tmp_path / "b.json").touch()
    with pytest.raises(ValueError, match=r"several files of labels: a\.JSON, b\.json"):
        choose_file(tmp_path, None, "*.json")
    assert choose_file(tmp_path, "b.json", "*.json") == tmp_path / "b.json"
    with pytest.raises(FileNotFoundError, match=r"no file of labels .*c\.json"):
        choose_file(tmp_path, "c.json", "*.json")
