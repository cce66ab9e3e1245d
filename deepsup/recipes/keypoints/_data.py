"""Images with a heatmap for each keypoint: from a labelled project, or synthetic."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from deepsup.recipes._data._case import Case, Listing
from deepsup.recipes._data._label_files import LabelFileData, coco_file_of
from deepsup.recipes._data._preview import CaseStatistics, Drawing
from deepsup.recipes._data._split import Folding
from deepsup.recipes._data.files._coco import check_size
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.keypoints._heatmaps import draw_heatmaps
from deepsup.recipes.keypoints._project import read_project
from deepsup.recipes.keypoints._window import Window

_Sample = dict[str, Tensor]
_SCENES = {"train": 64, "val": 32, "test": 64}


class KeypointData(LabelFileData):
    """Batches of square windows on the images: the whole image, padded, or with ``crop_to_box`` a subject's box.

    A batch is a dict:

    - ``image``: ``(B, 3, size, size)`` in [0, 1];
    - ``heatmaps``: ``(B, K, size / 2, size / 2)``, a Gaussian of height 1 on each keypoint;
    - ``labelled``: ``(B, K, 1, 1)`` booleans, the loss's mask;
    - ``keypoints``: ``(B, K, 2)`` x and y as fractions of the window, NaN where unlabelled;
    - ``side``: ``(B,)`` the window's side in the original image's pixels.

    Args:
        root: A DeepLabCut, Lightning Pose or COCO folder; ``None`` for the synthetic scenes.
        labels: The CSV or JSON file, from ``root``, where it can't be found without help.
        val_labels: The default is a split that the data set states, and without that a fold.
        test_labels: Likewise, and without that there is no test.
        fold: Of ``folds``, for validation. By default the last of five: every fifth group.
        group: What keeps cases on one side: ``"folder"``, ``"case"``, a CSV column, or a regular expression.
        crop_to_box: Make each COCO annotation a sample of its own, cut out by its box.
        size: The network's input, in pixels.
        sigma: The Gaussians' standard deviation, in cells of the heatmap.
        degrees: The most that training turns an image.
        zoom_jitter: The most that it scales one, as a fraction.
        shift: The most that it moves one, as a fraction.
        brightness: The most that it dims or brightens one, as a fraction.
        verify: Read every image before training, so that a broken one is named at once.

    >>> batch = next(iter(KeypointData(batch_size=2).val_dataloader()))
    >>> batch["heatmaps"].shape, batch["labelled"].shape
    (torch.Size([2, 4, 128, 128]), torch.Size([2, 4, 1, 1]))
    """

    _counted = "labelled points"

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        labels: str | None = None,
        val_labels: str | None = None,
        test_labels: str | None = None,
        fold: int | None = None,
        folds: int | None = None,
        group: str | None = None,
        crop_to_box: bool = False,
        size: int = 256,
        sigma: float = 3.0,
        degrees: float = 12.0,
        zoom_jitter: float = 0.15,
        shift: float = 0.08,
        brightness: float = 0.25,
        batch_size: int = 4,
        num_workers: int = 0,
        verify: bool = True,
    ) -> None:
        files, folding = (labels, val_labels, test_labels), Folding(fold, folds, group)
        super().__init__(root, files, folding, verify=verify, batch_size=batch_size, num_workers=num_workers)
        if not isinstance(crop_to_box, bool):
            raise ValueError(f"data.crop_to_box is true or false, not {crop_to_box!r}.")
        if size < 4 or size % 4 or sigma <= 0:
            raise ValueError(f"data.size must be a multiple of 4 and data.sigma above 0, not {size} and {sigma}.")
        if not isinstance(zoom_jitter, int | float) or zoom_jitter < 0:
            raise ValueError(f"data.zoom_jitter is one number from 0 up, such as 0.15, not {zoom_jitter!r}.")
        self.crop_to_box, self.size, self.sigma = crop_to_box, size, sigma
        self.degrees, self.zoom_jitter, self.shift, self.brightness = degrees, zoom_jitter, shift, brightness

    @property
    def keypoint_names(self) -> list[str]:
        return self._names

    @property
    def num_keypoints(self) -> int:
        return len(self.keypoint_names)

    def _read(self, root: Path, name: str | None) -> Listing:
        return read_project(root, name, crop_to_box=self.crop_to_box)

    def _own_labels(self, root: Path, split: str) -> str | None:
        return coco_file_of(root, split, self._sources["labels"])

    def _verify(self, case: Case) -> None:
        check_size(case.images[0], self._read_image(case.images[0]), case.labels[0].size)

    def _dataset(self, split: str, cases: list[Case] | None, *, trains: bool) -> Dataset[_Sample]:
        return _Samples(self, split, cases or [], self._read_image, trains=trains)

    def _statistics(self, case: Case) -> CaseStatistics:
        points = Counter(name for subject in case.labels for name in subject.points)
        return CaseStatistics.of(points, self._read_image(case.images[0]))

    def _drawing(self, sample: _Sample) -> Drawing:
        points = enumerate(zip(self._names, sample["keypoints"].tolist(), strict=True))
        return Drawing(sample["image"], boxes=[(i, name, at * 2) for i, (name, at) in points if math.isfinite(at[0])])


class _Samples(Dataset[_Sample]):
    def __init__(
        self, data: KeypointData, split: str, cases: list[Case], read: Callable[[Path], Tensor], *, trains: bool
    ) -> None:
        self.split, self.trains, self.read, self.names = split, trains, read, data.keypoint_names
        self.subjects = [(case.images[0], subject) for case in cases for subject in case.labels]
        self.synthetic, self.size, self.sigma = data.synthetic, data.size, data.sigma
        self.jitter, self.brightness = (data.degrees, data.zoom_jitter, data.shift), data.brightness

    def __len__(self) -> int:
        return _SCENES[self.split] if self.synthetic else len(self.subjects)

    def file_of(self, index: int) -> Path | None:
        return None if self.synthetic else self.subjects[index][0]

    def __getitem__(self, index: int) -> _Sample:
        if self.synthetic:
            if self.trains:  # an epoch is as short as a small project's, but its scenes are new
                index = int(torch.randint(2**31, ()))
            scene = draw_scene(index, self.split, self.size)
            image, window, points = scene.image, Window.around(0, 0, self.size, self.size), scene.keypoints
        else:
            path, subject = self.subjects[index]
            image, window = check_size(path, self.read(path), subject.size), subject.window
            points = torch.tensor([subject.points.get(name, (math.nan, math.nan)) for name in self.names])
        gain = 1.0
        if self.trains:
            window = window.jittered(*self.jitter)
            gain += self.brightness * (2 * torch.rand(()).item() - 1)
        fractions = window.from_image(points)
        return {
            "image": (gain * window.cut(image, self.size)).clamp_(0, 1),
            "heatmaps": draw_heatmaps(fractions, self.size // 2, self.sigma),
            "labelled": points.isfinite().all(-1)[:, None, None],
            "keypoints": fractions,
            "side": torch.tensor(float(window.side)),
        }
