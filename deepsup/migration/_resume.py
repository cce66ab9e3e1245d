"""Resuming a run from a checkpoint of format 1."""

import math
import warnings
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import fsspec
import torch
from torch import nn

from ..losses import DiceBCE, DiceCE, Distill
from ..supervision._criterion import DeepSupervisionLoss, engine_of, specs_of, tied_parameters
from ..supervision._engine import sides_of
from ..supervision._term import TermSpec
from ..supervision._traits import TORCH_IGNORE_INDEX, Traits
from ..supervision._tree import name_of
from ..supervision.planning._plan import weights_move
from ..supervision.planning._select import names_a_side_head
from ._layouts import layout_of_format_1


def has_new_meaning(record: dict[str, Any], criterion: DeepSupervisionLoss, settings: Any, tag: str) -> bool:
    """Whether the same weights may now get another score under this tag. ``settings`` are the module's metrics'."""
    losses = [Traits(term.loss) for term in criterion.terms]
    if tag.startswith(("val/loss", "head_loss/val/")):
        specs = specs_of(criterion)
        is_weighed_anew = tag.startswith("val/loss") and weights_move(specs, sides_of(criterion))
        return is_weighed_anew or not record.get("by_pixels") or any(map(_is_averaged_anew, losses, specs))
    if not tag.startswith("val/") or not settings.metrics or "layout" not in record:
        return False
    has_void = any(traits.ignore_index not in (None, TORCH_IGNORE_INDEX) for traits in losses)
    counted_void = settings.own_inputs is None and not all(
        hasattr(m, "ignore_index") for metrics in settings.metrics.values() for m in metrics.values()
    )
    layout = layout_of_format_1(record, criterion)
    heads = [head for head in layout.heads if head.path == layout.main or tag.endswith(f"/{name_of(head.path)}")]
    is_coarse = any(len(shape) > 2 and layout.target_shape[2 - len(shape) :] != shape[2:] for _, shape, _ in heads)
    has_new_main = engine_of(criterion).main is None and names_a_side_head(name_of(layout.main or ()))
    return has_new_main or (has_void and counted_void) or (is_coarse and settings.metrics_at != "head")


def _is_averaged_anew(traits: Traits, spec: TermSpec) -> bool:
    if isinstance(traits.loss, DiceCE | DiceBCE) and (spec.mask is not None or traits.ignore_index is not None):
        return True
    is_by_elements = isinstance(traits.loss, Distill) or (traits.is_torchs and not traits.takes_labels)
    return is_by_elements or spec.weights.preset in ("monai", "nnunet") or spec.weights.is_callable


def drop_best_scores(trainer: Any, is_outdated: Callable[[str], bool]) -> None:
    """Whatever monitors such a tag starts afresh. The best checkpoints so far are copied to other names."""
    for callback in trainer.callbacks:
        if not is_outdated(getattr(callback, "monitor", None) or ""):
            continue
        worst = torch.tensor(math.inf if getattr(callback, "mode", None) == "min" else -math.inf)
        if getattr(callback, "best_k_models", None):
            for path in callback.best_k_models if trainer.is_global_zero else ():
                _keep_apart(path, callback.monitor)
            callback.best_k_models, callback.best_model_score, callback.kth_value = {}, None, worst
            callback.best_model_path = callback.kth_best_model_path = ""
        elif hasattr(callback, "wait_count"):
            callback.best_score, callback.wait_count = worst, 0
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and is_outdated(config.monitor):
            config.scheduler.best, config.scheduler.num_bad_epochs = config.scheduler.mode_worse, 0


def _keep_apart(path: str, tag: str) -> None:
    files, inside = fsspec.url_to_fs(path)
    kept = PurePosixPath(inside).with_stem(f"{PurePosixPath(inside).stem}-before-upgrade")
    if files.exists(inside) and not files.exists(str(kept)):
        files.copy(inside, str(kept))  # the run may have been resumed from it, and may yet be again
        warnings.warn(f"{tag} is computed differently now, so its best starts afresh. Kept: {kept}", stacklevel=1)


def regroup_tied_parameters(checkpoint: dict[str, Any], module: nn.Module, criterion: DeepSupervisionLoss) -> None:
    """The criterion's parameters were one group. Those that it shares with the network now have their own."""
    tied = tied_parameters(module, criterion)
    is_tied = [parameter in tied for parameter in criterion.parameters() if parameter.requires_grad]
    if len(set(is_tied)) < 2 or len(checkpoint.get("optimizer_states", ())) != 1:
        return
    groups = checkpoint["optimizer_states"][0]["param_groups"]
    last, count = groups[-1], len(groups)
    if len(last["params"]) == len(is_tied) and last.get("weight_decay") == 0:
        indices = list(zip(last["params"], is_tied, strict=True))
        groups[-1:] = [last | {"params": [i for i, each in indices if each == kind]} for kind in (True, False)]
        for state in checkpoint.get("lr_schedulers", ()):
            state.update({k: [*v, v[-1]] for k, v in state.items() if isinstance(v, list) and len(v) == count})
