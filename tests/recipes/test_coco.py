import json
import math

import pytest
from PIL import ExifTags, Image

from deepsup.recipes._data.files._coco import read_coco
from tests.recipes.coco import coco_content, write_coco


def summary(coco):
    return repr((coco.categories, sorted(coco.images.items())))


def test_reads_boxes_keypoints_and_categories_in_order_of_id(tmp_path):
    coco = read_coco(write_coco(tmp_path, coco_content()), tmp_path)
    assert list(coco.categories) == ["ball", "cat"]
    image = coco.images[tmp_path / "2.png"]
    (annotation,) = image.annotations
    assert (image.height, image.width) == (20, 40)
    assert (annotation.category, annotation.box, annotation.crowd) == ("cat", (3, 4, 19, 12), False)
    assert annotation.keypoints[0] == (7, 6)
    assert all(map(math.isnan, annotation.keypoints[1]))


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("labels.json", "images"),
        ("train/_annotations.coco.json", "train"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
    ],
)
def test_finds_the_images_of_common_layouts(tmp_path, name, images):
    coco = read_coco(write_coco(tmp_path, coco_content(), name, images), tmp_path)
    assert tmp_path / images / "0.png" in coco.images


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_tools_save_it_reads_as_a_clean_one(tmp_path, encoding):
    content = coco_content()
    content["categories"][1]["name"] = "pétanque"
    file = write_coco(tmp_path, content)
    clean = summary(read_coco(file, tmp_path))
    content["images"].reverse()
    for image in content["images"]:
        image.update(id=float(image["id"]), width="40", height=None)
    for annotation in content["annotations"]:
        annotation.update(category_id="10", iscrowd="0", bbox=[str(value) for value in annotation["bbox"]])
    file.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert summary(read_coco(file, tmp_path)) == clean


def test_sizes_are_those_of_the_upright_image(tmp_path):
    content = coco_content(1)
    content["images"][0] = {"id": 0, "file_name": "turned.jpg"}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (20, 40)).save(tmp_path / "turned.jpg", exif=exif)
    (image,) = read_coco(write_coco(tmp_path, content), tmp_path).images.values()
    assert (image.width, image.height) == (40, 20)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"id": 0}, "image 0: an earlier one has the same id"),
        ("images", {"file_name": "./0.PNG"}, r"image 1: image 0 is .*0\.png too"),
        ("images", {"file_name": "gone.png"}, r"names the image gone\.png"),
        ("images", {"file_name": "labels.json", "width": None}, "can't be read as an image"),
        ("annotations", {"image_id": 77}, "annotation 101: its image_id 77 is not in the file"),
        ("annotations", {"category_id": 3}, "annotation 101: its category_id 3 is not in the file"),
        ("annotations", {"bbox": [1, 2, 3]}, r"its bbox is \[1, 2, 3\]"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "width and height of 0 or more"),
        ("annotations", {"bbox": [1, 2, math.nan, 4]}, "its bbox is"),
        ("annotations", {"bbox": [1, 2, None, 4]}, "its bbox is"),
        ("annotations", {"bbox": "1234"}, "its bbox is"),
        ("annotations", {"keypoints": [1, 2]}, "x, y and visibility"),
        ("annotations", {"keypoints": [1, "two", 2]}, "its keypoints is"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, section, change, message):
    content = coco_content()
    content[section][1].update(change)
    with pytest.raises((ValueError, FileNotFoundError), match=rf"labels\.json.*{message}"):
        read_coco(write_coco(tmp_path, content), tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "is not valid JSON"),
        ("[]", "has no list of 'images'"),
        ('{"images": [], "annotations": [], "categories": []}', "has an empty list of 'images'"),
        ('{"images": [{"id": 1}], "annotations": [], "categories": [{"id": 1}]}', "category 1: it has no 'name'"),
        ('{"images": [1], "annotations": [], "categories": ["cat"]}', "has 'cat' where an object"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(ValueError, match=rf"labels\.json.*{message}"):
        read_coco(tmp_path / "labels.json", tmp_path)


def test_all_images_of_a_file_come_from_one_folder(tmp_path):
    write_coco(tmp_path, coco_content())
    file = write_coco(tmp_path, coco_content(), "valid/labels.json", "valid")
    (tmp_path / "valid/0.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"0\.png, which is not in \S*valid, where others"):
        read_coco(file, tmp_path)


@pytest.mark.parametrize(
    ("degrees", "corners"), [(90, (45, 20, 55, 80)), (180, (20, 45, 80, 55)), (0, (20, 45, 80, 55))]
)
def test_a_box_that_cvat_has_turned_is_the_upright_one_around_it(tmp_path, degrees, corners):
    content = coco_content(1)
    content["annotations"][0] |= {"bbox": [20, 45, 60, 10], "attributes": {"occluded": False, "rotation": degrees}}
    (image,) = read_coco(write_coco(tmp_path, content), tmp_path).images.values()
    assert image.annotations[0].box == corners
