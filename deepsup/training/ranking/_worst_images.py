"""The worst samples in TensorBoard, with their targets and what the network now makes of them."""

import html
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._lightning_private import as_the_loop_would
from ..._preserve import preserved
from ...supervision._criterion import engine_of
from ...supervision._engine import Step
from ...supervision._errors import first_line
from ...supervision._nested import as_arguments, tensors_in
from ...supervision._ranks import from_every_rank, this_rank_only
from ...supervision.scoring._entry import Entry
from .._batches import only_labels
from .._logging import tensorboards
from .._module import ModuleMixin, inferred
from ..callbacks._contact_sheet import contact_sheet, is_drawable


def show_worst(module: Any, loader: Any, worst: Sequence[tuple[int, str, float]]) -> None:
    """Every rank calls this, and runs the network, as it must under FSDP."""
    trainer, writers = module.trainer, tensorboards(module.trainer)
    if not any(from_every_rank(bool(writers))):
        return
    lines = []
    for place, (index, name, score) in enumerate(worst):
        try:
            sheet, verdict = _look_at(module, loader, index) if isinstance(module, ModuleMixin) else (None, "")
        except Exception as error:  # the ranking and the run are worth having without
            warnings.warn(f"SampleRanking can't draw the worst samples: {first_line(error)}.", stacklevel=1)
            sheet, verdict = None, ""
        lines.append(html.escape(f"{place}: {name}, score {score:.4g}{verdict and f', {verdict}'}"))
        for writer in writers if sheet is not None else ():
            writer.add_image(f"worst_samples/{place}", sheet, trainer.global_step, dataformats="HWC")
    for writer in writers:
        writer.add_text("worst_samples", "<pre>" + "\n".join(lines) + "</pre>", trainer.global_step)


def _look_at(module: Any, loader: Any, index: int) -> tuple[Any, str]:
    engine, steps = engine_of(module.criterion), list[Step]()
    with preserved(module, weights=False), torch.no_grad(), this_rank_only():
        inputs, targets = module.split_batch(as_the_loop_would(module, loader.collate_fn([loader.dataset[index]]), 0))
        with (
            module.trainer.precision_plugin.forward_context(),
            engine.listening(steps.append),
        ):
            outputs = inferred(module.eval(), as_arguments(inputs), all_heads=False)
            module.criterion(outputs, only_labels(targets, module.criterion))
        main, image = steps[-1].plan.main_entries()[0], max(tensors_in(inputs), key=Tensor.dim)
        verdict, heads = _verdict(main, getattr(module, "class_names", None)), [main] * _is_a_map(main)
        return contact_sheet(image, heads, 0, verdict or "input") if heads or image.ndim in (4, 5) else None, verdict


def _is_a_map(main: Entry) -> bool:
    return is_drawable(main) and isinstance(main.prepared().target, Tensor)


def _verdict(main: Entry, class_names: Sequence[str] | None) -> str:
    """A classifier's label and prediction, as text; empty for other tasks."""
    head, target = main.pair()
    if not (isinstance(head, Tensor) and isinstance(target, Tensor) and head.ndim == 2 and target.numel() == 1):
        return ""
    if target.is_floating_point() or head.shape[1] == 1:
        return f"target {target.item():.3g}, output {head.flatten()[0].item():.3g}"
    label, predicted = (
        dict(enumerate(class_names or ())).get(each, each) for each in (int(target), int(head.argmax()))
    )
    return f"{label}, predicted {predicted}"
