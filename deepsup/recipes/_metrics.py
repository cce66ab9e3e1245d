"""A recipe's own score stays beside those that the user adds, since its experiment monitors it."""

from typing import Any

from torchmetrics import Metric, MetricCollection

from deepsup import DeepSupervisionModule


def beside(
    given: Any, own: dict[str, Metric], module: DeepSupervisionModule, recipe: type[DeepSupervisionModule]
) -> MetricCollection:
    """Both, unless ``given`` has one that would give the same tags, or a subclass gives the metrics other inputs."""
    both: MetricCollection = given.clone()
    if type(module).metric_inputs is recipe.metric_inputs:
        for name, metric in own.items():
            # One that goes by its class's name returns a dict, and is logged by the keys of that.
            members = dict(given.items(keep_base=True))
            if name not in members and name not in (type(other).__name__ for other in members.values()):
                both.add_metrics({name: metric})
    return both
