"""Images with a heatmap for each keypoint: from a labelled project, or synthetic."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deepsup.recipes._labels import LabelledData, Labels
from deepsup.recipes._loading import make_loader
from deepsup.recipes._pictures import read_image
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.keypoints._heatmaps import draw_heatmaps
from deepsup.recipes.keypoints._project import read_project
from deepsup.recipes.keypoints._subject import Subject
from deepsup.recipes.keypoints._window import Window

_Sample = dict[str, Tensor]
_SCENES = {"train": 64, "val": 32, "test": 64}


class KeypointData(LabelledData[list[Subject]]):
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
        val_labels: Without it, every fifth labelled image is for validation.
        test_labels: Without it, the test split is the validation split.
        crop_to_box: Make each COCO annotation a sample of its own, cut out by its box.
        size: The network's input, in pixels.
        sigma: The Gaussians' standard deviation, in cells of the heatmap.
        degrees: The most that training turns an image.
        zoom_jitter: The most that it scales one, as a fraction.
        shift: The most that it moves one, as a fraction.
        brightness: The most that it dims or brightens one, as a fraction.
        verify: Read every picture before training, so that a broken one is named at once.

    >>> batch = next(iter(KeypointData(batch_size=2).val_dataloader()))
    >>> batch["heatmaps"].shape, batch["labelled"].shape
    (torch.Size([2, 4, 128, 128]), torch.Size([2, 4, 1, 1]))
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        labels: str | None = None,
        val_labels: str | None = None,
        test_labels: str | None = None,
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
        super().__init__(root, labels, val_labels, test_labels, verify)
        if not isinstance(crop_to_box, bool):
            raise ValueError(f"data.crop_to_box is true or false, not {crop_to_box!r}.")
        if size < 4 or size % 4 or sigma <= 0:
            raise ValueError(f"data.size must be a multiple of 4 and data.sigma above 0, not {size} and {sigma}.")
        if not isinstance(zoom_jitter, int | float) or zoom_jitter < 0:
            raise ValueError(f"data.zoom_jitter is one number from 0 up, such as 0.15, not {zoom_jitter!r}.")
        self.crop_to_box, self.size, self.sigma = crop_to_box, size, sigma
        self.degrees, self.zoom_jitter, self.shift, self.brightness = degrees, zoom_jitter, shift, brightness
        self.batch_size, self.num_workers = batch_size, num_workers

    @property
    def keypoint_names(self) -> list[str]:
        return list(self._splits[0])

    @property
    def num_keypoints(self) -> int:
        return len(self.keypoint_names)

    def _read(self, root: Path, name: str | None) -> Labels[list[Subject]]:
        return read_project(root, name, crop_to_box=self.crop_to_box)

    def _loader(self, split: str, items: list[list[Subject]] | None) -> DataLoader[_Sample]:
        samples = _Samples(self, split, [subject for image in items or () for subject in image])
        return make_loader(self, samples, self.batch_size, trains=split == "train")


class _Samples(Dataset[_Sample]):
    def __init__(self, data: KeypointData, split: str, subjects: list[Subject]) -> None:
        self.split, self.subjects = split, subjects
        self.synthetic, self.size, self.sigma = data.synthetic, data.size, data.sigma
        self.jitter, self.brightness = (data.degrees, data.zoom_jitter, data.shift), data.brightness

    def __len__(self) -> int:
        return _SCENES[self.split] if self.synthetic else len(self.subjects)

    def file_of(self, index: int) -> Path | None:
        return None if self.synthetic else self.subjects[index].path

    def __getitem__(self, index: int) -> _Sample:
        if self.synthetic:
            if self.split == "train":  # an epoch is as short as a small project's, but its scenes are new
                index = int(torch.randint(2**31, ()))
            scene = draw_scene(index, self.split, self.size)
            image, window, points = scene.image, Window.around(0, 0, self.size, self.size), scene.keypoints
        else:
            subject = self.subjects[index]
            image, window, points = read_image(subject.path), subject.window, torch.tensor(subject.points)
        gain = 1.0
        if self.split == "train":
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
