"""Batches: what in them is input and what target, how many samples they hold, and which are padding."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler

from .._batch_labels import labels_among
from .._lightning_private import as_the_loop_would, running_loaders
from ..supervision._criterion import DeepSupervisionLoss, specs_of
from ..supervision._errors import SupervisionError, listing
from ..supervision._inputs import as_call
from ..supervision._nested import as_arguments, tensors_in
from ..supervision._traits import Traits
from ._packages import ModuleBase


def split(batch: Any, named: set[Any], forward: Callable[..., Any]) -> tuple[Any, Any]:
    """Inputs and targets. ``named`` holds the keys that terms ask for."""
    if isinstance(batch, Mapping):
        if "image" not in batch:
            raise SupervisionError(
                f"A dict batch needs its input under 'image', but has the keys {listing(batch)}. "
                "Rename the key, or override split_batch(batch) to return (inputs, targets)."
            )
        inputs = batch["image"]
        targets: Any = {key: value for key, value in batch.items() if key != "image"} or None
        if targets is not None and len(targets) == 1 and named.isdisjoint(targets):
            (targets,) = targets.values()
    elif isinstance(batch, list | tuple):
        inputs, *rest = batch
        targets = tuple(rest) if len(rest) > 1 else next(iter(rest), None)
    else:
        inputs, targets = batch, None
    # DataLoader turns tuples into lists, so a list is several arguments unless forward takes it as one.
    return (tuple(inputs) if isinstance(inputs, list) and len(_required(forward)) != 1 else inputs), targets


def only_labels(targets: Any, criterion: DeepSupervisionLoss) -> Any:
    """The labels without further items, such as file names, if no term names one and each loss needs one tensor."""
    if isinstance(targets, Tensor):
        return targets
    for term, spec in zip(criterion.terms, specs_of(criterion), strict=True):
        traits, home = Traits(term.loss), type(term.loss).__module__.partition(".")[0]
        takes_a_tensor = traits.is_torchs or traits.is_ours or home in ("monai", "segmentation_models_pytorch")
        is_plain = spec.teacher is not None or (spec.target is None and spec.rescale != "given" and takes_a_tensor)
        if not is_plain or spec.mask is not None or spec.per_sample:
            return targets
    return labels_among(targets)


def count_samples(inputs: Any, heads: list[Any]) -> int:
    """The length of the heads, unless they have time first or are flattened; else that of the first input."""
    first, sizes = as_arguments(inputs)[0], [len(tensor) for tensor in tensors_in(inputs) if tensor.ndim]
    rows = len(first) if isinstance(first, list) else next(iter(sizes), 1)
    shapes = [head.shape for head in heads if isinstance(head, Tensor) and head.ndim]
    if len(lengths := {shape[0] for shape in shapes}) != 1:
        return rows
    length = lengths.pop()
    second = first.shape[1] if isinstance(first, Tensor) and first.ndim > 1 else None  # the input's second axis
    has_time_first = any(shape[1:2] == (rows,) and (len(shape) > 2 or length == second) for shape in shapes)
    if second is not None and has_time_first:
        return rows
    is_packed = 0 < length < (rows if isinstance(first, list) else max(sizes, default=math.inf))  # as graphs are
    return length if is_packed or length in sizes or (length == second and rows > 1) else rows


def without_padding(module: ModuleBase, batch: Any, batch_idx: int, dataloader_idx: int) -> Any | None:
    """The batch less the repeated sample that evens out the ranks, or ``None`` if that is all it holds.

    The batch is collated again rather than cut: only its collate function knows where samples lie in it.
    """
    trainer = module.trainer
    if trainer.world_size == 1:
        return batch
    loader = running_loaders(trainer)[dataloader_idx]
    sampler, size = getattr(loader, "sampler", None), getattr(loader, "batch_size", None)
    if not isinstance(sampler, DistributedSampler) or (size is None and loader.batch_sampler is not None):
        return batch
    size = size or 1  # without a batch size, each item is a batch
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if real >= sampler.num_samples or batch_idx != real // size:
        return batch
    indices = list(sampler)[batch_idx * size : real]
    if not indices:
        return None
    return as_the_loop_would(module, loader.collate_fn([loader.dataset[i] for i in indices]), dataloader_idx)


def explain_missing_inputs(forward: Callable[..., Any], arguments: tuple[Any, ...], error: TypeError) -> None:
    """Raise a clearer error if ``forward`` failed because the batch gave it too few inputs."""
    if as_call(forward, arguments)[1]:
        return
    if len(arguments) < len(names := _required(forward)):
        raise SupervisionError(
            f"forward takes {listing(names)}, but the batch gave it {len(arguments)}: only a batch's first item is "
            "input. Nest the inputs, as in ((a, b), target), or override split_batch to return (inputs, targets)."
        ) from error


def _required(forward: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(forward).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
