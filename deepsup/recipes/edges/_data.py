"""Images with boundaries: BSDS500's photographs, or synthetic scenes."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from deepsup.recipes._data._base import CaseData
from deepsup.recipes._data._case import Case, Listing
from deepsup.recipes._data._layouts import folder_of, read_layout
from deepsup.recipes._data._preview import CaseStatistics, Drawing
from deepsup.recipes._data._split import Folding
from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.edges import _bsds

Sample = dict[str, Tensor]

UNSURE = 2  # the label of a pixel that too few annotators marked; 0 is ground and 1 is an edge


class EdgeData(CaseData):
    """BSDS500 or a folder like it, or synthetic scenes when ``root`` is None.

    A batch has ``image``, ``(B, 3, H, W)`` in [0, 1], and ``edges``, ``(B, 1, H, W)``: 1 where enough annotators
    marked the pixel, 0 where nobody did, and 2, which the loss should ignore, in between. Validation and test
    batches hold whole images, and also ``boundaries``, ``(B, annotators, H, W)``.

    Args:
        root: the folder of the official archive, at any of its levels, or one with images and their edge maps.
        download: fetch the archive from ``url`` into ``root``, unless the data is there.
        fold: of ``folds``, for validation. By default the last of five: every fifth group.
        group: what keeps cases on one side: ``"folder"``, ``"case"``, a CSV column, or a regular expression.
        batch_size: photographs differ in size, so they are validated and tested one at a time.
        size: the side of a training crop, and of a scene.
        consensus: the share of annotators who must have marked a pixel for it to be an edge.
        zoom: the range of the random magnification of a training photograph.
        scenes: the number of training scenes; validation and test have an eighth as many each.
        verify: read every image before training, so that a broken one is named at once.

    >>> data = EdgeData(batch_size=2, size=32)
    >>> data.setup("fit")
    >>> next(iter(data.train_dataloader()))["edges"].shape
    torch.Size([2, 1, 32, 32])
    """

    _counted = "pixels"

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        download: bool = False,
        url: str = _bsds.URL,
        fold: int | None = None,
        folds: int | None = None,
        group: str | None = None,
        batch_size: int = 8,
        num_workers: int = 0,
        size: int = 64,
        consensus: float = 0.3,
        zoom: Sequence[float] = (1.0, 1.0),
        scenes: int = 512,
        verify: bool = True,
    ) -> None:
        folding = Folding(fold, folds, group)
        super().__init__({"root": root}, folding, verify=verify, batch_size=batch_size, num_workers=num_workers)
        if download and root is None:
            raise ValueError("data.download needs a folder to download into. Set data.root as well.")
        if not 0 < consensus <= 1:
            raise ValueError(f"data.consensus is a share of the annotators, above 0 and at most 1; got {consensus}.")
        if len(zoom) != 2 or not 0 < zoom[0] <= zoom[1]:
            raise ValueError(f"data.zoom is a range of positive factors, such as [0.7, 1.4]; got {zoom}.")
        if "://" in str(root):
            raise ValueError(f"data.root must be a folder on this machine, but is the URL {root}.")
        self.download, self.url = download, url
        self.size, self.consensus, self.zoom, self.scenes = size, consensus, zoom, scenes

    def prepare_data(self) -> None:
        if self.download and self.root is not None and _bsds.locate(self.root) is None:
            _bsds.download(self.url, self.root)

    def _folder(self, key: str) -> Path:
        return _bsds.locate(root := super()._folder(key)) or folder_of(root)

    def _list(self, key: str) -> Listing:
        try:
            return Listing(read_layout(self._folder(key), _bsds.KINDS))
        except (FileNotFoundError, ValueError) as error:
            if _bsds.locate(self._folder(key)) is not None:
                raise
            raise type(error)(
                f"{self.root} does not hold BSDS500, which data.download=true fetches, nor images/ with labels/. "
                + re.sub(r" (Set|Choose) .*data\.images.*", "", str(error))  # segmentation's keys
            ) from None

    def _dataset(self, split: str, cases: list[Case] | None, *, trains: bool) -> Dataset[Sample]:
        if cases is None:
            return _Scenes(split, self.scenes if split == "train" else max(1, self.scenes // 8), self.size)
        return _Photographs(cases, self.consensus, self._read_image, _Augment(self.size, self.zoom) if trains else None)

    def _loader(self, dataset: Any, *, trains: bool, **options: Any) -> DataLoader[Sample]:
        return super()._loader(dataset, trains=trains, **({} if trains or self.synthetic else {"batch_size": 1}))

    def _statistics(self, case: Case) -> CaseStatistics:
        counts = _vote(_bsds.read_boundaries(case.labels), self.consensus).flatten().bincount(minlength=3).tolist()
        by_name = dict(zip(("ground", "edge", "ignored"), counts, strict=True))
        return CaseStatistics.of(by_name, self._read_image(case.images[0]))

    def _drawing(self, sample: Sample) -> Drawing:
        edges = sample["edges"][0].long()
        return Drawing(sample["image"], edges.masked_fill(edges == UNSURE, -1))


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

    def __init__(
        self, cases: list[Case], consensus: float, read: Callable[[Path], Tensor], augment: _Augment | None
    ) -> None:
        self.files, self.read, self.augment = [(case.images[0], case.labels) for case in cases], read, augment
        # Arrays, since a spawned worker would need a file descriptor for each tensor.
        self.edges = [_vote(_bsds.read_labels(image, labels), consensus).numpy() for image, labels in self.files]

    def __len__(self) -> int:
        return len(self.files)

    def file_of(self, index: int) -> Path:
        return self.files[index][0]

    def __getitem__(self, index: int) -> Sample:
        image_file, labels_file = self.files[index]
        image, edges = self.read(image_file), torch.from_numpy(self.edges[index])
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
