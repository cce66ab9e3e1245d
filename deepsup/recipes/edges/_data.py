"""Images with boundaries: BSDS500's photographs, or synthetic scenes."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from deepsup.recipes._layouts import read_layout
from deepsup.recipes._loading import make_loader
from deepsup.recipes._pictures import read_image
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes._split_names import warn_of_held_out
from deepsup.recipes._splits import say_what_was_found, split_fold, verify_pictures
from deepsup.recipes.edges import _bsds

Sample = dict[str, Tensor]

UNSURE = 2  # the label of a pixel that too few people marked; 0 is ground and 1 is an edge


class EdgeData(pl.LightningDataModule):
    """BSDS500 or a folder like it, or synthetic scenes when ``root`` is None.

    A batch has ``image``, ``(B, 3, H, W)`` in [0, 1], and ``edges``, ``(B, 1, H, W)``: 1 where enough people
    marked the pixel, 0 where nobody did, and 2, which the loss should ignore, in between. Validation and test
    batches hold whole images, and also ``boundaries``, ``(B, people, H, W)``.

    Args:
        root: the folder of the official archive, at any of its levels, or one with images and pictures of their edges.
        download: fetch the archive from ``url`` into ``root``, unless the data is there.
        batch_size: photographs differ in size, so they are validated and tested one at a time.
        size: the side of a training crop, and of a scene.
        consensus: the share of people who must have marked a pixel for it to be an edge.
        zoom: the range of the random magnification of a training photograph.
        scenes: the number of training scenes; validation and test have an eighth as many each.
        verify: read every picture before training, so that a broken one is named at once.

    >>> data = EdgeData(batch_size=2, size=32)
    >>> data.setup("fit")
    >>> next(iter(data.train_dataloader()))["edges"].shape
    torch.Size([2, 1, 32, 32])
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        download: bool = False,
        url: str = _bsds.URL,
        batch_size: int = 8,
        num_workers: int = 0,
        size: int = 64,
        consensus: float = 0.3,
        zoom: Sequence[float] = (1.0, 1.0),
        scenes: int = 512,
        verify: bool = True,
    ) -> None:
        super().__init__()
        if download and root is None:
            raise ValueError("data.download needs a folder to download into. Set data.root as well.")
        if not 0 < consensus <= 1:
            raise ValueError(f"data.consensus is a share of the people, above 0 and at most 1; got {consensus}.")
        if len(zoom) != 2 or not 0 < zoom[0] <= zoom[1]:
            raise ValueError(f"data.zoom is a range of positive factors, such as [0.7, 1.4]; got {zoom}.")
        if "://" in str(root):
            raise ValueError(f"data.root must be a folder on this machine, but is the URL {root}.")
        self.root = None if root is None else Path(root).expanduser()
        self.synthetic = root is None
        self.download, self.url, self._verify = download, url, verify
        self.batch_size, self.num_workers = batch_size, num_workers
        self.size, self.consensus, self.zoom, self.scenes = size, consensus, zoom, scenes
        self._splits: dict[str, Dataset[Sample]] = {}

    def prepare_data(self) -> None:
        if self.download and self.root is not None and _bsds.locate(self.root) is None:
            _bsds.download(self.url, self.root)

    @property
    def tests_on_val(self) -> bool:
        """Whether the folder has no test images, so that testing scores the validation split."""
        return self.root is not None and "test" not in self._files

    def setup(self, stage: str) -> None:
        for split in {"fit": ("train", "val"), "validate": ("val",)}.get(stage, ("test",)):
            self._dataset(split)
        if stage == "fit" and self.root is not None and self._verify:
            self._dataset("test")  # a broken file is better found before training
            verify_pictures([image for files in self._files.values() for image, _ in files])

    def train_dataloader(self) -> DataLoader[Sample]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Sample]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._loader("test")

    def _training_cases(self) -> DataLoader[Sample] | None:
        """Whole, and without augmentation."""
        if self.root is None:
            return None
        return make_loader(self, _Photographs(self._files["train"], self.consensus, None), 1, trains=False)

    def _loader(self, split: str) -> DataLoader[Sample]:
        batch_size = self.batch_size if split == "train" or self.synthetic else 1
        return make_loader(self, self._dataset(split), batch_size, trains=split == "train")

    def _dataset(self, split: str) -> Dataset[Sample]:
        if self.root is None:
            return _Scenes(split, self.scenes if split == "train" else max(1, self.scenes // 8), self.size)
        if split == "test" and self.tests_on_val:
            split = "val"
        if split not in self._splits:
            if not (files := self._files.get(split)):
                raise FileNotFoundError(f"{self.root} has no {split} split. Add one, or give it five images or more.")
            augment = _Augment(self.size, self.zoom) if split == "train" else None
            self._splits[split] = _Photographs(files, self.consensus, augment)
        return self._splits[split]

    @cached_property
    def _files(self) -> dict[str, list[tuple[Path, Path]]]:
        assert self.root is not None
        try:
            folder, pairs = read_layout(_bsds.locate(self.root) or self.root, _bsds.KINDS)
        except (FileNotFoundError, ValueError) as error:
            if _bsds.locate(self.root) is not None:
                raise
            raise type(error)(
                f"{self.root} does not hold BSDS500, which data.download=true fetches, nor images/ with labels/. "
                + re.sub(r" (Set|Choose) .*data\.images.*", "", str(error))  # segmentation's keys
            ) from None
        warn_of_held_out(pairs.get("train", ()), folder)
        if "val" not in pairs and "train" in pairs:
            pairs["train"], pairs["val"] = split_fold(pairs["train"])
        files = {split: [(pair.images[0], pair.labels) for pair in each] for split, each in pairs.items()}
        say_what_was_found(folder, {split: [image for image, _ in each] for split, each in files.items()})
        return files


class _Augment:
    """A random square of an image and its labels, zoomed to ``size``, mirrored at times, and recoloured."""

    def __init__(self, size: int, zoom: Sequence[float]) -> None:
        self.size = size
        self.log_zoom = torch.tensor(zoom, dtype=torch.float).log().tolist()
        self.flip = v2.RandomHorizontalFlip()
        self.recolour = v2.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.3)

    def __call__(self, image: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        zoom = torch.empty(()).uniform_(*self.log_zoom).exp().item()
        crop = v2.RandomCrop(min(max(1, round(self.size / zoom)), *image.shape[1:]))
        image, edges = self.flip(*crop(tv_tensors.Image(image), tv_tensors.Mask(edges)))
        # As plain tensors: v2 resizes a Mask by its off-centre "nearest", which shifts edges off the image's.
        image, edges, size = image.as_subclass(Tensor), edges.as_subclass(Tensor), [self.size, self.size]
        return (
            self.recolour(v2.functional.resize(image, size).clamp(0, 1)),
            v2.functional.resize(edges, size, v2.InterpolationMode.NEAREST_EXACT),
        )


class _Photographs(Dataset[Sample]):
    """Reads all the labels at once, so that a bad file stops a run before it starts."""

    def __init__(self, files: list[tuple[Path, Path]], consensus: float, augment: _Augment | None) -> None:
        self.files, self.augment = files, augment
        # Arrays, since a spawned worker would need a file descriptor for each tensor.
        self.edges = [_vote(_bsds.read_labels(image, labels), consensus).numpy() for image, labels in files]

    def __len__(self) -> int:
        return len(self.files)

    def file_of(self, index: int) -> Path:
        return self.files[index][0]

    def __getitem__(self, index: int) -> Sample:
        image_file, labels_file = self.files[index]
        image, edges = read_image(image_file), torch.from_numpy(self.edges[index])
        if self.augment is None:
            return {"image": image, "edges": edges.float(), "boundaries": _bsds.read_boundaries(labels_file)}
        image, edges = self.augment(image, edges)
        return {"image": image, "edges": edges.float()}


def _vote(boundaries: Tensor, consensus: float) -> Tensor:
    share = boundaries.sum(0, keepdim=True, dtype=torch.float64) / len(boundaries)
    return torch.where(share >= consensus, 1, UNSURE * (share > 0)).to(torch.uint8)


class _Scenes(Dataset[Sample]):
    def __init__(self, split: str, count: int, size: int) -> None:
        self.split, self.count, self.size = split, count, size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        scene = draw_scene(index, self.split, self.size)
        return {"image": scene.image, "edges": scene.edges[None].float(), "boundaries": scene.edges[None]}
