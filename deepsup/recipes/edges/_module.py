"""The LightningModule of the edges recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from deepsup import DeepSupervisionLoss
from deepsup.recipes._module import RecipeModule
from deepsup.recipes.edges._metric import BoundaryF, RelaxedF
from deepsup.recipes.edges._tensorboard import draw_curve


class EdgeModule(RecipeModule):
    """Trains a network of edge logits on the batches of ``EdgeData``.

    It takes the arguments of ``DeepSupervisionModule``. ``metrics`` join ``RelaxedF``, and are updated with
    probabilities ``(B, H, W)`` and boundaries ``(B, annotators, H, W)``.

    Args:
        backbone_lr_scale: a factor on the learning rate of ``model.backbone``.
        benchmark: the stages, of ``"val"`` and ``"test"``, that get ``BoundaryF``'s ``ods``, ``ois`` and
            ``ap``. The others, and validation always, get ``relaxed_f``: ODS without the one-to-one rule, and cheap.
        thresholds: how many thresholds either metric tries.

    >>> from deepsup import DeepSupervisionLoss
    >>> from deepsup.losses import BalancedBCE
    >>> from deepsup.recipes.edges import HED
    >>> module = EdgeModule(DeepSupervisionLoss(BalancedBCE(ignore_index=2), main="fuse"), HED())
    >>> [group["name"] for group in module.parameter_groups()]
    ['backbone', 'heads']
    """

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        backbone_lr_scale: float = 1.0,
        benchmark: Sequence[str] = (),
        thresholds: int = 99,
        **options: Any,
    ) -> None:
        super().__init__(criterion, model, **options)
        if not set(benchmark) <= {"val", "test"}:
            raise ValueError(f"module.benchmark is a list of stages, such as [test] or [val, test]; got {benchmark!r}.")
        self.backbone_lr_scale, self.benchmark, self.thresholds = backbone_lr_scale, benchmark, thresholds

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        return batch["image"], batch.get("edges")

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = [(name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad]
        backbone = [parameter for name, parameter in trained if name.startswith("model.backbone.")]
        heads = [parameter for name, parameter in trained if not name.startswith("model.backbone.")]
        groups: list[dict[str, Any]] = [
            {"name": "backbone", "params": backbone, "lr_scale": self.backbone_lr_scale},
            {"name": "heads", "params": heads},
        ]
        return [group for group in groups if group["params"]]

    def configure_metrics(self, stage: str) -> dict[str, Metric]:
        benchmark = {"boundary_f": BoundaryF(self.thresholds)} if stage in self.benchmark else {}
        return dict(super().configure_metrics(stage).items()) | benchmark

    def _own_metrics(self, stage: str) -> dict[str, Metric]:
        """Validation keeps it beside the benchmark, since a checkpoint may monitor it."""
        return {} if stage == "test" and stage in self.benchmark else {"relaxed_f": RelaxedF(self.thresholds)}

    def _about_export(self) -> dict[str, Any]:
        return {"task": "edges", "names": ["edge"], "preparation": {"resize": None}}

    def metric_inputs(self, head: Any, target: Any, batch: Any) -> tuple[Any, ...]:
        return head[:, 0].float().sigmoid(), batch["boundaries"]

    def on_metrics_computed(self, stage: str, head: str, metrics: MetricCollection) -> None:
        for metric in metrics.values():
            if isinstance(metric, BoundaryF) and not self.trainer.sanity_checking:
                draw_curve(self.trainer, f"{stage}/precision_recall/{head}", metric)

    def predict_file(self, source: Path, destination: Path) -> Path:
        """Write the probability of an edge at each pixel of ``source`` as a grey PNG, white for 1."""
        logits: Tensor = self._predict_image(self._read_image(source))
        grey = (logits[0].float().sigmoid() * 255).round().to("cpu", torch.uint8)
        path = destination.with_name(destination.name + ".png")
        Image.fromarray(grey.numpy()).save(path)
        return path
