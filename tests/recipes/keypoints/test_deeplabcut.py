import math

import pytest
import torch

from deepsup.recipes.keypoints import KeypointData
from deepsup.recipes.keypoints._project import read_project
from tests.recipes.coco import write_image

CLEAN = """scorer,lab,lab,lab,lab
bodyparts,nez,nez,côté,côté
coords,x,y,x,y
labeled-data/v 1/b.png,30,2.25,,
labeled-data/v 1/a.png,1.5,2,3,4.125
"""
THREE_COLUMNS = CLEAN.replace("/", ",")
for _row in ("scorer", "bodyparts", "coords"):
    THREE_COLUMNS = THREE_COLUMNS.replace(_row, f"{_row},,")
POINTS = torch.tensor([[[1.5, 2], [3, 4.125]], [[30, 2.25], [math.nan, math.nan]]])


@pytest.fixture
def read(tmp_path):
    for name in ("v 1/a.png", "v 1/b.png", "v 2/a.png", "v 2/b.png"):
        write_image(tmp_path / "labeled-data" / name)

    def read(text, name="CollectedData.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        labels = read_project(tmp_path, None, crop_to_box=False)
        subjects = [case.labels[0] for case in sorted(labels.cases)]
        points = [[each.points.get(name, (math.nan,) * 2) for name in labels.names] for each in subjects]
        return labels.names, torch.tensor(points)

    return read


SAME = {
    "clean": CLEAN,
    "three index columns": THREE_COLUMNS,
    "backslashes": CLEAN.replace("/", "\\"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace(",png", ".png"),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("2.25", '"2,25"').replace("4.125", '"4,125"'),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "a title": "Mouse, day 3\n" + CLEAN,
    "an empty first column": "," + CLEAN.replace("\n", "\n,"),
    "a repeated header": CLEAN + CLEAN[: CLEAN.index("labeled")],
    "merged cells": CLEAN.replace("nez,nez,côté,côté", "nez,,côté,"),
    "NaN": CLEAN.replace("2.25,,", "2.25,NaN,NA"),
    "minus one": CLEAN.replace("2.25,,", "2.25,-1,-1.0"),
    "a short row": CLEAN.replace("2.25,,", "2.25"),
    "an unlabelled frame": CLEAN + "labeled-data/v 2/a.png,,,,\n",
    "one individual": CLEAN.replace("bodyparts", "individuals,m,m,m,m\nbodyparts"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_files_as_people_save_them(read, text):
    names, points = read(text)
    assert names == ["nez", "côté"]
    torch.testing.assert_close(points, POINTS, equal_nan=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert read(CLEAN, encoding=encoding)[0] == ["nez", "côté"]


def test_each_individual_has_its_own_keypoints(read):
    text = CLEAN.replace("bodyparts,nez,nez,côté,côté", "individuals,m,m,f,f\nbodyparts,nez,nez,nez,nez")
    assert read(text)[0] == ["m/nez", "f/nez"]


def test_columns_other_than_x_and_y_are_passed_over(read):
    text = "bodyparts,a,a,a,b,b,b\ncoords,x,y,likelihood,x,y,likelihood\nlabeled-data/v 1/a.png,1,2,0.9,3,4,0.8"
    assert read(text)[1].tolist() == [[[1, 2], [3, 4]]]


def test_the_files_of_all_videos_are_joined_by_body_part(read):
    read(THREE_COLUMNS, "labeled-data/v 1/CollectedData_lab.csv")
    second = CLEAN.replace("v 1", "v 2").replace("nez,nez,côté,côté", "côté,côté,nez,nez")
    names, points = read(second, "labeled-data/v 2/CollectedData_lab.csv")
    assert names == ["nez", "côté"]
    torch.testing.assert_close(points, torch.cat([POINTS, POINTS.flip(1)]), equal_nan=True)
    names, points = read(second.replace("nez", "tail"), "labeled-data/v 2/CollectedData_lab.csv")
    assert (names, points[0, 2].isnan().all(), points[2, 0].isnan().all()) == (["nez", "côté", "tail"], True, True)
    assert points[2, 1:].tolist() == POINTS[0].tolist()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("coords", "axes", "has no row that starts with 'coords'"),
        ("bodyparts", "parts", "has no 'bodyparts' row"),
        ("x,y,x,y", "x,y,x,x", r"has the columns \['x', 'x'\] for 'côté'"),
        ("x,y,x,y", "u,v,u,v", "has no x and y"),
        ("30,", "thirty,", r"line 4, nez: \['thirty', '2.25'\] are not two numbers"),
        ("30,", ",", "line 4, nez: .* is half a point"),
        ("30,", "300,", r"line 4, nez: \(300, 2.25\) is outside the image, which is 40×20"),
        ("30,", "inf,", "line 4, nez: .* is outside the image"),
        ("30,", '"1,234",', "line 4: 1,234 may have a decimal mark or a thousands separator"),
        ("1.5", "1,5", "line 5 has more cells than the header"),
        ("b.png", "a.png", r"line 5 labels .*a\.png a second time"),
        ("b.png", "c.png", r"names the image labeled-data/v 1/c\.png"),
        ("labeled-data/v 1/b.png", "", "line 4 names no image"),
        ("4.125\n", "4.125\nbodyparts,a,a,b,b\n", "line 6 starts another table"),
        (CLEAN[CLEAN.index("labeled") :], "", "has no labelled keypoint"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(read, old, new, message):
    with pytest.raises((ValueError, FileNotFoundError), match=rf"CollectedData\.csv,? {message}"):
        read(CLEAN.replace(old, new))


def test_one_video_in_fractions_is_refused(read):
    read(CLEAN, "labeled-data/v 1/CollectedData.csv")
    with pytest.raises(ValueError, match=r"v 2.CollectedData\.csv .* look like fractions"):
        read("bodyparts,nez,nez,côté,côté\ncoords,x,y,x,y\na.png,0.25,0.5,,", "labeled-data/v 2/CollectedData.csv")


@pytest.mark.parametrize("video", ["v 1", "v 2"])
def test_the_video_for_validation_is_not_trained_on(read, tmp_path, video):
    for each in ("v 1", "v 2"):
        read(CLEAN.replace("v 1", each), f"labeled-data/{each}/CollectedData.csv")
    data = KeypointData(tmp_path, val_labels=f"labeled-data/{video}/CollectedData.csv")
    train, val = (
        [path.parent.name for path, _ in loader.dataset.subjects]
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert (len(train), video in train, val, data.test_dataloader()) == (2, False, [video] * 2, [])
