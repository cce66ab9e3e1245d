"""Images with a heatmap for each keypoint: from a labelled project, or synthetic."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deepsup.recipes._files import read_image
from deepsup.recipes._labels import read_splits
from deepsup.recipes._scenes import CLASSES, draw_scene
from deepsup.recipes.keypoints._heatmaps import draw_heatmaps
from deepsup.recipes.keypoints._project import read_project
from deepsup.recipes.keypoints._subject import Subject
from deepsup.recipes.keypoints._window import Window

_Sample = dict[str, Tensor]
_SCENES = {"train": 64, "val": 32, "test": 64}


class KeypointData(LightningDataModule):
    """Batches of square windows on the images: the whole image, padded, or with ``crop`` a subject's box.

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
        crop: Make each COCO annotation a sample of its own, cut out by its box.
        size: The network's input, in pixels.
        sigma: The Gaussians' standard deviation, in cells of the heatmap.
        degrees, zoom, shift, brightness: The most that training turns, scales, moves and dims or brightens
            a window; all but the first are fractions.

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
        crop: bool = False,
        size: int = 256,
        sigma: float = 3.0,
        degrees: float = 12.0,
        zoom: float = 0.15,
        shift: float = 0.08,
        brightness: float = 0.25,
        batch_size: int = 4,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if root is None and (labels or val_labels or test_labels):
            raise ValueError("A file of labels is set, but root is not. Set root to the project's folder.")
        if size < 4 or size % 4 or sigma <= 0:
            raise ValueError(f"size must be a multiple of 4 and sigma above 0, but got {size=} and {sigma=}.")
        self.root = None if root is None else Path(root).expanduser()
        self.synthetic = root is None
        self.crop, self.size, self.sigma = crop, size, sigma
        self.degrees, self.zoom, self.shift, self.brightness = degrees, zoom, shift, brightness
        self.batch_size, self.num_workers = batch_size, num_workers
        self._files = labels, val_labels, test_labels

    @property
    def keypoint_names(self) -> list[str]:
        return list(self._splits[0])

    @property
    def num_keypoints(self) -> int:
        return len(self.keypoint_names)

    def train_dataloader(self) -> DataLoader[_Sample]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[_Sample]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[_Sample]:
        return self._loader("test")

    @cached_property
    def _splits(self) -> tuple[Sequence[str], dict[str, list[list[Subject]]]]:
        if self.root is None:
            return CLASSES, {}
        return read_splits(partial(read_project, self.root, crop=self.crop), *self._files)

    def _loader(self, split: str) -> DataLoader[_Sample]:
        subjects = [subject for image in self._splits[1].get(split, []) for subject in image]
        samples = _Samples(self, split, subjects)
        return DataLoader(samples, self.batch_size, shuffle=split == "train", num_workers=self.num_workers)


class _Samples(Dataset[_Sample]):
    def __init__(self, data: KeypointData, split: str, subjects: list[Subject]) -> None:
        self.split, self.subjects = split, subjects
        self.synthetic, self.size, self.sigma = data.synthetic, data.size, data.sigma
        self.jitter, self.brightness = (data.degrees, data.zoom, data.shift), data.brightness

    def __len__(self) -> int:
        return _SCENES[self.split] if self.synthetic else len(self.subjects)

    def __getitem__(self, index: int) -> _Sample:
        if self.synthetic:
            if self.split == "train":  # an epoch is as short as a small project's, but its scenes are new
                index = int(torch.randint(2**31, ()))
            scene = draw_scene(index, self.split, self.size)
            image, window, points = scene.image, Window.around(0, 0, self.size, self.size), scene.keypoints
        else:
            subject = self.subjects[index]
            image, window, points = read_image(subject.path), subject.window, subject.points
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
