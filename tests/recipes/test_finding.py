import unicodedata

import pytest

from deepsup.recipes._data.files._finding import ImageFinder, choose_file
from tests.recipes.coco import write_image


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
    assert ImageFinder(tmp_path / "labels.csv", [tmp_path], [name]).find(name).samefile(path)


def test_a_namesake_in_another_folder_is_not_taken(tmp_path):
    write_image(tmp_path / "a.png")
    with pytest.raises(FileNotFoundError, match=r"labels\.csv names the image video/a\.png"):
        ImageFinder(tmp_path / "labels.csv", [tmp_path], ["video/a.png"]).find("video/a.png")


@pytest.mark.parametrize("prefix", ["", "/moved/video/", "{}/video/"])
def test_a_namesake_does_not_stand_in_for_a_missing_image(tmp_path, prefix):
    for name in ("video/a.png", "a.png", "b.png"):
        write_image(tmp_path / name)
    a, b = (prefix.format(tmp_path) + name for name in ("a.png", "b.png"))
    finder = ImageFinder(tmp_path / "labels.csv", [tmp_path / "video", tmp_path], [b, a])
    assert finder.find(a) == tmp_path / "video/a.png"
    with pytest.raises(FileNotFoundError, match=r"b\.png, which is not in"):
        finder.find(b)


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
