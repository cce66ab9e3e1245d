"""Which way the monitored score is better."""

from typing import Any

from hydra.core.hydra_config import HydraConfig

from ...recipes._module import RecipeModule
from ...training.metrics._tasks import by_task
from .._config import is_sweep, key_of, typed_overrides
from .._scores import direction_of
from ._start import Run


def settle_mode(run: Run, module: Any) -> None:
    """Fill in ``monitor_mode``, unless it was stated for this very monitor."""
    config, before = run.config, run.record.get("config", {}).get("monitor")
    is_same = before == config.monitor
    overridden = set(map(key_of, run.overrides if is_same else typed_overrides()))
    is_for_another = "monitor" in overridden and "monitor_mode" not in overridden
    if config.monitor is not None and (config.monitor_mode is None or is_for_another):
        config.monitor_mode = _mode_of(config.monitor, module) or (config.monitor_mode if is_same else None)
        if config.monitor_mode is None:
            raise ValueError(
                f"Is a higher or a lower {config.monitor} better? Set monitor_mode=max or monitor_mode=min."
            )
    _check_sweeper(config.monitor, config.monitor_mode)


def _mode_of(tag: str, module: Any) -> str | None:
    name = "".join(tag.split("/")[1:2]) or tag
    if "loss" in name or tag.startswith("head_loss/"):
        return "min"
    named = {key: metric for task in by_task(module.configure_metrics("val")).values() for key, metric in task.items()}
    if (is_higher := getattr(named.get(name), "higher_is_better", None)) is not None:
        return "max" if is_higher else "min"
    return direction_of(tag) if isinstance(module, RecipeModule) else None  # their metrics give several scores each


def _check_sweeper(monitor: str | None, mode: str | None) -> None:
    direction = HydraConfig.get().sweeper.get("direction") if is_sweep() else None  # Optuna's
    if direction is None:
        return
    if monitor is None:
        raise ValueError("The sweeper gets the monitored score, and monitor is null. Set monitor.")
    wanted = "maximize" if mode == "max" else "minimize"
    if wanted not in str(direction):
        raise ValueError(
            f"The sweeper would seek the worst {monitor}. Set hydra.sweeper.direction={wanted}, or another monitor."
        )
