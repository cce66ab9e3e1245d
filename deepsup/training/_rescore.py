"""After a resume from version 0.1, whose validation losses were means over samples, score the best checkpoints anew."""

import copy
import math
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .._preserve import RandomState
from ..supervision._errors import Warn
from ..supervision._ranks import from_every_rank
from ._packages import is_a
from ._setups import is_sharded

Validate = Callable[[], dict[str, float]]


def rescore_best(module: Any, ratios: dict[str, float], validate: Validate | None, warn: Warn) -> None:
    """Make the best values so far comparable with those to come.

    Args:
        ratios: For each tag whose meaning has changed, its new value over its old one, on the present weights.
        validate: Scores the module as it stands, if that can be done outside Lightning's loop.
    """
    trainer, best = module.trainer, {}
    for saver in trainer.checkpoint_callbacks:
        if (tag := getattr(saver, "monitor", "")) not in ratios or not getattr(saver, "best_k_models", None):
            continue
        scores, worst = {}, math.inf if saver.mode == "min" else -math.inf
        for path, old in saver.best_k_models.items():
            if not saver.file_exists(path, trainer):
                scores[path] = worst
            elif tag in (found := _scores_of(module, path, validate)):
                scores[path] = found[tag]
            else:  # a checkpoint that counted as the worst would be deleted
                scores[path] = float(old) * ratios[tag]
                warn(
                    f"{tag} is now a mean over counted pixels, and {path} can't be scored anew here, so its score is "
                    "converted by estimate. Copy that file if it must not be replaced."
                )
        ranked = sorted(scores, key=scores.__getitem__, reverse=saver.mode != "min")
        saver.best_k_models = {path: torch.tensor(score) for path, score in scores.items()}
        saver.best_model_path, saver.best_model_score = ranked[0], saver.best_k_models[ranked[0]]
        saver.kth_best_model_path, saver.kth_value = ranked[-1], saver.best_k_models[ranked[-1]]
        best[tag] = scores[ranked[0]]
    for stopper in trainer.callbacks:
        if is_a(stopper, "EarlyStopping") and (tag := stopper.monitor) in ratios:
            stopper.best_score = torch.tensor(best.get(tag, float(stopper.best_score) * ratios[tag]))
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and (tag := config.monitor) in ratios:
            config.scheduler.best = best.get(tag, config.scheduler.best * ratios[tag])


def _scores_of(module: Any, path: str, validate: Validate | None) -> dict[str, float]:
    if validate is None or is_sharded(module.trainer):
        return {}
    try:
        weights = module.trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=True)["state_dict"]
    except (OSError, RuntimeError, pickle.UnpicklingError):
        weights = None
    if not all(from_every_rank(weights is not None)):
        return {}
    present, random = copy.deepcopy(module.state_dict()), RandomState.now()
    try:
        module.load_state_dict(weights, strict=False)
        return validate()
    finally:
        module.load_state_dict(present, strict=False)
        random.restore()
