"""After a resume from version 0.1, whose validation losses were means over samples, score the best checkpoints anew."""

import copy
import math
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .._preserve import RandomState
from ..supervision._ranks import from_every_rank
from ._packages import is_a
from ._setups import is_sharded


def rescore_best(module: Any, changed: set[str], validate: Callable[[], dict[str, float]]) -> None:
    """Make the best values of the ``changed`` tags comparable. What can't be scored anew counts as the worst."""
    trainer, best = module.trainer, {}
    for saver in trainer.checkpoint_callbacks:
        if getattr(saver, "monitor", None) not in changed or not getattr(saver, "best_k_models", None):
            continue
        sign = 1 if saver.mode == "min" else -1
        scores = {
            path: _scores_of(module, path, validate).get(saver.monitor, sign * math.inf) for path in saver.best_k_models
        }
        first, *_ = ranked = sorted(scores, key=lambda path, scores=scores, sign=sign: sign * scores[path])  # type: ignore[misc]
        saver.best_k_models = {path: torch.tensor(score) for path, score in scores.items()}
        saver.best_model_path, saver.best_model_score = first, saver.best_k_models[first]
        saver.kth_best_model_path, saver.kth_value = ranked[-1], saver.best_k_models[ranked[-1]]
        best[saver.monitor] = scores[first]

    def best_of(tag: str, mode: str) -> float:
        return best.get(tag, math.inf if mode == "min" else -math.inf)

    for stopper in trainer.callbacks:
        if is_a(stopper, "EarlyStopping") and stopper.monitor in changed:
            stopper.best_score = torch.tensor(best_of(stopper.monitor, stopper.mode))
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and config.monitor in changed:
            config.scheduler.best = best_of(config.monitor, config.scheduler.mode)


def _scores_of(module: Any, path: str, validate: Callable[[], dict[str, float]]) -> dict[str, float]:
    if is_sharded(module.trainer):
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
