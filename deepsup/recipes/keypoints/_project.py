"""Find a project's labels, and read them in whichever format they are."""

from pathlib import Path

import torch

from deepsup.recipes._coco import read_coco
from deepsup.recipes._labels import Labels, choose_file, match_files
from deepsup.recipes.keypoints._deeplabcut import read_deeplabcut
from deepsup.recipes.keypoints._subject import Subject
from deepsup.recipes.keypoints._window import Window

_PER_VIDEO = "labeled-data/*/CollectedData*.csv"
_BOX_MARGIN = 1.25  # as COCO's top-down baselines have it


def read_project(root: Path, name: str | None, *, crop: bool) -> Labels[list[Subject]]:
    """Each labelled image's subjects, from the file ``name``, or from what ``root`` holds."""
    if name is None and not match_files(root, "CollectedData*.csv") and match_files(root, _PER_VIDEO):
        files = match_files(root, _PER_VIDEO)
    else:
        patterns = "CollectedData.csv", "CollectedData*.csv", _PER_VIDEO, "*.json", "annotations/*.json"
        files = [choose_file(root, name, *patterns)]

    if files[0].suffix.lower() == ".json":
        labels = _read_coco_keypoints(files[0], root, crop)
    elif crop:
        raise ValueError(f"crop needs COCO's boxes, and {files[0]} has none. Set crop to false.")
    else:
        labels = read_deeplabcut(files, root)
    labelled = [subjects for subjects in labels.items if any(s.points.isfinite().any() for s in subjects)]
    if not labelled:
        raise ValueError(f"{files[0]} has no labelled keypoint. Label some images first.")
    return Labels(labels.names, labelled)


def _read_coco_keypoints(file: Path, root: Path, crop: bool) -> Labels[list[Subject]]:
    coco = read_coco(file, root)
    skeletons = {tuple(category.keypoints) for category in coco.categories if category.keypoints}
    if len(skeletons) != 1:
        raise ValueError(
            f"The categories of {file} have {len(skeletons)} different lists of 'keypoints'. "
            "Give the categories that have keypoints one list of names."
        )
    names = list(skeletons.pop())
    items = []
    for image in coco.images:
        subjects = []
        for annotation in image.annotations:
            points = torch.tensor(annotation.keypoints)
            if annotation.crowd or not points.isfinite().any():
                continue
            if len(points) != len(names):
                raise ValueError(
                    f"{file} names {len(names)} keypoints, but an annotation of {image.path} has "
                    f"{len(points)}. Write 0, 0, 0 for each one that is unlabelled."
                )
            window = Window.around(0, 0, image.width, image.height)
            if crop:
                if annotation.box is None or annotation.box[:2] == annotation.box[2:]:
                    raise ValueError(f"crop needs a bbox, and {file} lacks one for {image.path}. Add it.")
                window = Window.around(*annotation.box, margin=_BOX_MARGIN)
            subjects.append(Subject(image.path, window, points))
        if len(subjects) > 1 and not crop:
            raise ValueError(
                f"{file} has {len(subjects)} subjects in {image.path}, and a heatmap finds one. "
                "Set crop to true, to train on the box around each."
            )
        items.append(subjects)
    return Labels(names, items)
