"""A recipe's own score stays beside those that the user adds, since its experiment monitors it."""

from typing import Any

from torchmetrics import Metric, MetricCollection

from deepsup import DeepSupervisionModule


def beside(
    given: Any, own: dict[str, Metric], module: DeepSupervisionModule, recipe: type[DeepSupervisionModule]
) -> MetricCollection:
    """Both, unless ``given`` has one of that name or class, or a subclass gives the metrics other inputs."""
    both: MetricCollection = given.clone()
    if type(module).metric_inputs is recipe.metric_inputs:
        for name, metric in own.items():
            if not any(key == name or isinstance(other, type(metric)) for key, other in given.items(keep_base=True)):
                both.add_metrics({name: metric})
    return both
