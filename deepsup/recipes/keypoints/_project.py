"""Find a project's labels, and read them in whichever format they are."""

import math
from pathlib import Path

from deepsup.recipes._data._case import Case, Listing
from deepsup.recipes._data.files._coco import Annotation, CocoImage, read_coco
from deepsup.recipes._data.files._finding import choose_file, match_files
from deepsup.recipes._data.files._folders import files_below, folders_in, name_from, say_left_out
from deepsup.recipes.keypoints._deeplabcut import read_deeplabcut
from deepsup.recipes.keypoints._subject import Subject, checked_point, refuse_fractions
from deepsup.recipes.keypoints._window import Window

_PER_VIDEO = "labeled-data/*/CollectedData*.csv"
_BOX_MARGIN = 1.25  # as COCO's top-down baselines have it


def read_project(root: Path, name: str | None, *, crop_to_box: bool) -> Listing:
    """Each labelled image's subjects, from the file ``name``, or from what ``root`` holds."""
    if name is None and not match_files(root, "CollectedData*.csv") and match_files(root, _PER_VIDEO):
        files = match_files(root, _PER_VIDEO)
        for video in set(folders_in(files[0].parents[1])) - {file.parent for file in files}:
            if not video.name.endswith("_labeled"):  # DeepLabCut's own drawings of the labels
                say_left_out(files_below(video), "their video has no CollectedData CSV file. An .h5 file is not read.")
    else:
        patterns = "CollectedData.csv", "CollectedData*.csv", _PER_VIDEO, "*.json", "annotations/*.json"
        if (
            name is None
            and (tables := match_files(root, "labeled-data/*/CollectedData*.h5"))
            and not match_files(root, *patterns)
        ):
            raise FileNotFoundError(
                f"{tables[0]} has no CSV file beside it. Write one: pandas.read_hdf(h5).to_csv(csv)."
            )
        files = [choose_file(root, name, *patterns)]

    if files[0].suffix.lower() == ".json":
        labels = _read_coco_keypoints(files[0], root, crop_to_box)
    elif crop_to_box:
        raise ValueError(f"data.crop_to_box needs COCO's boxes, and {files[0]} has none. Set it to false.")
    else:
        labels = read_deeplabcut(files, root)
    labelled = [case for case in labels.cases if any(subject.points for subject in case.labels)]
    if not labelled:
        raise ValueError(f"{files[0]} has no labelled keypoint. Label some images first.")
    return Listing(labelled, labels.names)


def _read_coco_keypoints(file: Path, root: Path, crop_to_box: bool) -> Listing:
    coco = read_coco(file, root)
    skeletons = {tuple(names) for names in coco.categories.values() if names}
    if len(skeletons) != 1:
        raise ValueError(
            f"The categories of {file} have {len(skeletons)} different lists of 'keypoints'. "
            "Give the categories that have keypoints one list of names."
        )
    names = list(skeletons.pop())
    cases = []
    for path, image in coco.images.items():
        found = (_subject(file, path, image, annotation, names, crop_to_box) for annotation in image.annotations)
        subjects = [subject for subject in found if subject is not None]
        cases.append(Case(name_from(root, path), (path,), subjects))
        if len(subjects) > 1 and not crop_to_box:
            raise ValueError(
                f"{file} has {len(subjects)} subjects in {path}, and a heatmap finds one. "
                "Set data.crop_to_box=true, to train on the box around each."
            )
    refuse_fractions(file, (subject for case in cases for subject in case.labels))
    return Listing(cases, names)


def _subject(
    file: Path, path: Path, image: CocoImage, annotation: Annotation, names: list[str], crop_to_box: bool
) -> Subject | None:
    """``None`` for a crowd, and for an annotation without a labelled keypoint."""
    if annotation.crowd or all(math.isnan(x) for x, _ in annotation.keypoints):
        return None
    if len(annotation.keypoints) != len(names):
        raise ValueError(
            f"{file} names {len(names)} keypoints, but an annotation of {path} has "
            f"{len(annotation.keypoints)}. Write 0, 0, 0 for each one that is unlabelled."
        )
    points = {
        name: checked_point(x, y, image.width, image.height, f"{file}, {name} in {path}")
        for name, (x, y) in zip(names, annotation.keypoints, strict=True)
    }
    if not (whole := Subject.whole(image.height, image.width, points)).points:
        return None
    if not crop_to_box:
        return whole
    box = annotation.box
    window = None if box is None else Window.around(*box, margin=_BOX_MARGIN)
    if window is None or not any(
        max(abs(x - window.x), abs(y - window.y)) < window.side / 2 for x, y in whole.points.values()
    ):
        raise ValueError(
            f"data.crop_to_box needs a bbox around each subject, and {file} lacks one for {path}. "
            "Write x, y, width and height in pixels."
        )
    return whole._replace(window=window)
