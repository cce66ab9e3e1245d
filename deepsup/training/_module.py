"""The LightningModule."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection

from ..heads._side_heads import WithSideHeads
from ..supervision._criterion import DeepSupervisionLoss
from ..supervision._errors import NotYetKnown, describe
from ..supervision._nested import as_arguments
from ..supervision._patterns import Patterns, as_patterns
from ..supervision._selection import Layout
from . import _batches, _record
from ._keeper import KeeperMixin
from ._optimizers import make_optimizer, make_scheduler, stretch
from ._packages import ModuleBase, is_a
from ._scores import Metrics, Scores, as_collection
from ._sharding import shard


class ModuleMixin(ModuleBase):
    """Trains a network with many outputs: one scalar and one backward a step, and a curve for each head.

    Subclass it and write ``forward``, or pass ``model``.

    Args:
        criterion: Scores the outputs of ``forward``.
        model: The network, unless a subclass has its own ``forward``.
        optimizer: A factory ``(parameters) -> Optimizer``. By default Adam with a rate of 0.001.
        scheduler: A factory ``(optimizer) -> scheduler``. One that leaves ``T_max`` or ``total_steps`` open is
            given the length of the run.
        scheduler_interval: When the scheduler steps. By default at each step if it spans the run or is cyclic,
            and else at each epoch.
        metrics: torchmetrics for the main head: one, a list, a dict or a collection.
        metric_heads: Patterns of further heads to score with ``metrics``.
    """

    _keeper_class: ClassVar[type[KeeperMixin]]

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        metrics: Metrics | None = None,
        metric_heads: Patterns | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(criterion, DeepSupervisionLoss):
            raise TypeError(f"criterion is {describe(criterion)}. Wrap it: DeepSupervisionLoss(your_loss).")
        for name, factory in (("optimizer", optimizer), ("scheduler", scheduler)):
            if factory is not None and not callable(factory):
                raise TypeError(
                    f"{name} must be a factory, but is {describe(factory)}. "
                    "Use functools.partial(cls, ...), or _partial_: true in a config."
                )
        if scheduler_interval not in (None, "step", "epoch"):
            raise ValueError(f"scheduler_interval must be 'step' or 'epoch', but is {scheduler_interval!r}.")
        self.criterion = criterion
        self.model = model
        self._make_optimizer = optimizer or partial(torch.optim.Adam, lr=1e-3)
        self._make_scheduler = scheduler
        self._scheduler_interval = scheduler_interval
        self._scheduler: Any = None
        self._has_keeper = False
        self._metrics = (as_collection(metrics),)  # in a tuple, to stay out of the state dict
        self._metric_heads = as_patterns(() if metric_heads is None else metric_heads, "metric_heads")
        self._inputs: list[dict[str, Any]] | None = None
        self._run: dict[str, Any] = {}  # what deepsup-train wants checkpoints to carry

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if self.model is None:
            raise NotImplementedError(f"{type(self).__name__} has no network. Write forward, or pass model=.")
        return self.model(*inputs, **named_inputs)

    def infer(self, *inputs: Any) -> Any:
        """The outputs in validation, testing and prediction. Override it for a sliding window, say."""
        return self(*inputs)

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """``(inputs, targets)`` of ``(x, y)``, ``(x, y1, y2)`` or a dict with an ``"image"`` key.

        A tuple of inputs is unpacked into ``forward``.
        """
        terms = self.criterion._terms
        named = {key for term in terms for key in (term._target, term._mask) if isinstance(key, str | int)}
        network: nn.Module = (
            self.model if self.model is not None and type(self).forward is ModuleMixin.forward else self
        )
        network = network.model if isinstance(network, WithSideHeads) else network
        return _batches.split(batch, named, network.forward)

    def configure_metrics(self, stage: str) -> Metrics | None:
        """The metrics of ``"val"`` or ``"test"``. Each scored head gets a copy."""
        return self._metrics[0]

    def metric_inputs(self, head: Any, target: Any, batch: Any) -> tuple[Any, ...]:
        """The arguments of the metrics' ``update``, given a head and its target as the loss saw them.

        Unless this is overridden, pixels that the term's mask leaves out are dropped, and the rest flattened.
        """
        return head, target

    def on_metrics_computed(self, stage: str, head: str, metrics: MetricCollection) -> None:
        """Called on every rank once a head's metrics are computed, to draw a curve from them, say."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups. ``"lr_scale"`` multiplies a group's rate. The criterion's are added."""
        learned_weights = set(self.criterion.parameters())
        return [{"params": [p for p in self.parameters() if p not in learned_weights]}]

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self._make_optimizer, self.parameter_groups(), self.criterion)
        if self._make_scheduler is None:
            return optimizer
        scheduler = make_scheduler(self._make_scheduler, self._scheduler_interval, optimizer, self.trainer)
        self._scheduler = scheduler["scheduler"]
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, targets = self.split_batch(batch)
        arguments = as_arguments(inputs)
        self._inputs = self._inputs or _record.describe_inputs(arguments)
        total: Tensor = self.criterion(self(*arguments), targets)
        return total

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return self._evaluate("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return self._evaluate("test", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """The main head."""
        arguments = as_arguments(self.split_batch(batch)[0])
        return self.criterion._select(self.infer(*arguments), arguments).answer().value

    def configure_callbacks(self) -> Any:
        trainer: Any = self.trainer
        # First in line, so that every other callback finds the scores logged; returned ones would come last.
        others = [callback for callback in trainer.callbacks if not isinstance(callback, KeeperMixin)]
        trainer.callbacks = [self._keeper_class(), *others]
        # Not a method: its mere presence would keep FSDPStrategy from wrapping the model.
        shards_itself = not type(self).configure_model.__module__.startswith(("pytorch_lightning", "lightning."))
        if is_a(trainer.strategy, "ModelParallelStrategy") and not shards_itself:
            self.configure_model = partial(shard, self)  # type: ignore[method-assign]
        self._has_keeper = True
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        skipped = self._has_keeper and _record.KEY not in checkpoint  # a weights-only save skips the callbacks
        if skipped and (keeper := self._keeper()) is not None:
            keeper.on_save_checkpoint(self.trainer, self, checkpoint)
        _record.write_record(checkpoint, layout=asdict(self.criterion._seen), inputs=self._inputs, **self._run)
        if self._run:
            _record.drop_objects(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = _record.read_record(checkpoint)
        self._inputs = record.get("inputs")
        if "layout" in record and len(record["layout"]["names"]) == len(self.criterion.terms):
            self.criterion._seen = Layout(**record["layout"])

    def on_fit_start(self) -> None:
        self._keeper()

    def _stretch_schedule(self) -> None:
        made, self._scheduler = self._scheduler, None
        for config in self.trainer.lr_scheduler_configs:
            if config.scheduler is made and self._make_scheduler is not None:
                stretch(config, self._make_scheduler, self._scheduler_interval, self.trainer)

    def _keeper(self) -> KeeperMixin | None:
        """``None`` without a Trainer, and while Lightning's Tuner has put the callbacks aside."""
        trainer: Any = self._trainer
        if trainer is not None and not self._has_keeper:
            raise RuntimeError(f"{type(self).__name__}.configure_callbacks must call super().configure_callbacks().")
        return next((c for c in getattr(trainer, "callbacks", ()) if isinstance(c, KeeperMixin)), None)

    def _evaluate(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int) -> Tensor | None:
        keeper = self._keeper()
        scores = {} if keeper is None else keeper.scores
        if dataloader_idx not in scores:
            scores[dataloader_idx] = Scores(stage, self.configure_metrics(stage), self._metric_heads, self.device)
        real = _batches.without_padding(self, batch, batch_idx, dataloader_idx)
        inputs, targets = self.split_batch(batch if real is None else real)
        outputs = self.infer(*as_arguments(inputs))  # on padding too: under FSDP all ranks must run
        if real is None:
            return None
        try:
            with torch.no_grad():
                breakdown = self.criterion.breakdown(outputs, targets)
        except NotYetKnown:
            if self.trainer.sanity_checking:
                return None
            raise
        samples = _batches.count_samples(inputs)
        own_inputs = None if type(self).metric_inputs is ModuleMixin.metric_inputs else self.metric_inputs
        scores[dataloader_idx].add(breakdown, samples, real, own_inputs)
        return breakdown.total
