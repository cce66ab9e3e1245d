"""What the recipes' LightningModules share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from deepsup import DeepSupervisionModule
from deepsup._lightning_private import trainer_of
from deepsup.recipes._data import _format_1
from deepsup.recipes._data._base import CaseData
from deepsup.recipes._data.files._folders import IMAGE_SUFFIXES
from deepsup.recipes._data.files._images import read_image

_KEY = "deepsup_recipe"  # in a checkpoint: what the data module has told of itself


class RecipeModule(DeepSupervisionModule):
    """Scores a task by its own metrics, and knows how its data was read, also when it comes from a checkpoint."""

    input_suffixes: tuple[str, ...] = IMAGE_SUFFIXES
    _trained_on: dict[str, Any] = {}  # noqa: RUF012  # replaced, and never written to

    def configure_metrics(self, stage: str) -> Any:
        """The recipe's own stay beside the user's, since its experiment monitors one.

        The exceptions are one that would have the same tags, and a subclass that gives the metrics other inputs.
        """
        given: Any = super().configure_metrics(stage)
        if not given:
            return MetricCollection({**self._own_metrics(stage)})
        if isinstance(given, Mapping):  # some are for a task
            return {**self._own_metrics(stage), **given}
        both: MetricCollection = given.clone()
        members = dict(given.items(keep_base=True))
        # One that goes by its class's name returns a dict, and is logged by the keys of that.
        taken = {*members, *(type(each).__name__ for each in members.values())}
        if type(self).metric_inputs.__module__.startswith("deepsup."):
            both.add_metrics({name: each for name, each in self._own_metrics(stage).items() if name not in taken})
        return both

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self._about_data()
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._trained_on = checkpoint.get(_KEY, {})
        if _format_1.is_format_1(checkpoint):
            self._trained_on = _format_1.description_in(checkpoint)
            if isinstance(data := getattr(trainer_of(self), "datamodule", None), CaseData):
                data.load_state_dict(_format_1.state_in(checkpoint))

    def _own_metrics(self, stage: str) -> dict[str, Metric]:
        raise NotImplementedError

    def _about_data(self) -> dict[str, Any]:
        """What the Trainer's data module tells, or else the checkpoint."""
        data = getattr(trainer_of(self), "datamodule", None)
        return data._described() if isinstance(data, CaseData) else self._trained_on  # noqa: SLF001

    def _about_export(self) -> dict[str, Any]:
        """The task, the names of the classes or keypoints, and how ``predict_file`` prepares its input."""
        return {}

    def _read_image(self, source: Path) -> Tensor:
        return read_image(source, as_format_1=self._about_data().get("is_format_1", False))

    def _predict_image(self, image: Tensor) -> Any:
        """The main head of one image, without the batch axis."""
        return self.predict_step({"image": image[None].to(self.device)})[0]


def write_json(result: object, destination: Path) -> Path:
    path = destination.with_name(f"{destination.name}.json")
    path.write_text(json.dumps(result, ensure_ascii=False) + "\n", encoding="utf-8")
    return path
