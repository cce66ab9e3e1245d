"""The LightningModule."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import MetricCollection

from .._lightning_private import config_of_lightning_cli, store_for_loading, trainer_of
from .._read_only import read_only
from ..heads.side_heads._side_heads import WithSideHeads
from ..migration._layouts import layout_of_format_1
from ..supervision._criterion import DeepSupervisionLoss, engine_of, require_criterion, specs_of
from ..supervision._engine import Step, steps_inside
from ..supervision._errors import NotYetKnown, SupervisionError
from ..supervision._inputs import call, forward_of
from ..supervision._nested import as_arguments, computed, tensors_in
from ..supervision._patterns import Patterns, as_patterns
from ..supervision.planning._layout import Layout
from ..supervision.planning._plan import Plan
from ..supervision.planning._untrained import Hints
from . import _batches, _record
from ._command_options import CommandOptions
from ._eval_heads import EvalHeads
from ._loading import LoadWithHint
from ._optimizers import Schedule, check_factories, make_optimizer, make_scheduler
from ._packages import ModuleBase, is_a, is_overridden, package_of
from ._setups import is_sharded
from ._sharding import computed_on_all_ranks, gathered_once, shard
from .callbacks._bookkeeping import BookkeepingMixin
from .metrics._evaluation import as_in_training
from .metrics._loader_scores import MetricSettings
from .metrics._tasks import Metrics, by_task, checked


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
        metrics: torchmetrics or MONAI's, for the main head: one, a list, a dict or a collection.
            ``{pattern: {name: metric}}`` is for one task: the pattern's main or finest head.
        metric_heads: Patterns of further heads to score with ``metrics``.
        metrics_at: ``"target"`` enlarges a coarse head to its labels for the metrics. ``"head"`` shrinks the labels,
            as for the loss, which flatters it.
        eval_heads: For a network that returns its side heads only while its own ``training`` flag is set, as
            ``WithSideHeads`` does: ``True``, or the name of the submodule that has this flag. Validation, tests,
            images and export then get all heads, while the layers stay in eval mode. It is refused unless the
            heads come, two calls agree, and the main head is unchanged.
    """

    _bookkeeping_class: ClassVar[type[BookkeepingMixin]]
    _cli_config: dict[str, Any] | None = None
    _has_bookkeeping = False
    _command_options = CommandOptions()
    _eval_heads = EvalHeads(False)
    if not TYPE_CHECKING:
        load_from_checkpoint = LoadWithHint()

    def __init__(
        self,
        criterion: DeepSupervisionLoss,
        model: nn.Module | None = None,
        *,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        scheduler: type[LRScheduler] | Callable[[Optimizer], LRScheduler] | Callable[..., Any] | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        metrics: Metrics | None = None,
        metric_heads: Patterns | None = None,
        metrics_at: Literal["head", "target"] | None = "target",
        eval_heads: bool | str = False,
    ) -> None:
        super().__init__()
        require_criterion(criterion)
        check_factories(optimizer, scheduler, scheduler_interval)
        if metrics_at not in (None, "head", "target"):
            raise ValueError(f"metrics_at must be 'head' or 'target', but is {metrics_at!r}.")
        self._cli_config = config_of_lightning_cli(package_of(self))
        vars(self).update(scheduler_interval=scheduler_interval, metric_heads=metric_heads)
        vars(self).update(metrics_at=metrics_at, eval_heads=eval_heads)
        self.criterion = criterion
        self.model = model
        self._make_optimizer = optimizer or partial(torch.optim.Adam, lr=1e-3)
        self._make_scheduler = scheduler
        self._scheduler_interval = scheduler_interval
        self._scheduler: Any = None
        self._metrics = (checked(metrics),)  # in a tuple, to stay out of the state dict
        self._metric_heads = as_patterns(() if metric_heads is None else metric_heads, "metric_heads")
        self._metrics_at = metrics_at
        self._eval_heads = EvalHeads(eval_heads)
        self._inputs: list[dict[str, Any]] | None = None

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if self.model is None:
            raise NotImplementedError(f"{type(self).__name__} has no network. Write forward, or pass model=.")
        return self.model(*inputs, **named_inputs) if named_inputs else call(self.model, inputs)

    def infer(self, *inputs: Any) -> Any:
        """The outputs in validation, testing and prediction. Override it for a sliding window, say."""
        return call(self, inputs)

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """``(inputs, targets)`` of ``(x, y)``, ``(x, y1, y2)`` or a dict with an ``"image"`` key.

        A tuple of inputs is unpacked into ``forward``, and so is a mapping of its keywords.
        """
        specs = specs_of(self.criterion)
        named = {key for spec in specs for key in (spec.target, spec.mask) if isinstance(key, str | int)}
        return _batches.split(batch, named, _own_forward(self))

    def configure_metrics(self, stage: str) -> Metrics | None:
        """The metrics of ``"val"`` or ``"test"``. Each scored head gets a copy."""
        return self._metrics[0]

    def metric_inputs(self, head: Any, target: Any, batch: Any) -> tuple[Any, ...]:
        """The arguments of the metrics' ``update``, given a head and its target at the size of ``metrics_at``.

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
        optimizer = make_optimizer(self._make_optimizer, self.parameter_groups(), self, self.criterion)
        if self._make_scheduler is None:
            return optimizer
        scheduler = make_scheduler(self._make_scheduler, self._scheduler_interval, optimizer, self.trainer)
        self._scheduler = scheduler["scheduler"]
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, targets = self.split_batch(batch)
        arguments, targets = as_arguments(inputs), _batches.only_labels(targets, self.criterion)
        self._inputs = self._inputs or _record.describe_inputs(arguments)
        total: Tensor = self.criterion(_outputs(self, partial(call, self, arguments), arguments), targets)
        return total

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return self._evaluate("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return self._evaluate("test", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """The main head."""
        return self._predicted_head(as_arguments(self.split_batch(batch)[0]))

    def _predicted_head(self, arguments: tuple[Any, ...], *, whole: bool = False) -> Any:
        picks_any = self._command_options.picks_any
        outputs = inferred(self, arguments, all_heads=picks_any, whole=whole, deferred=not picks_any)
        return computed(self._command_options.pick(heads_of(self, outputs, arguments)).value)

    def configure_callbacks(self) -> Any:
        trainer: Any = self.trainer
        # First in line, so that every other callback finds the scores logged; returned ones would come last.
        others = [callback for callback in trainer.callbacks if not isinstance(callback, BookkeepingMixin)]
        # A validation_step of the user's may change the batch, and can only run inside Lightning's loop.
        is_ours = type(self).validation_step is ModuleMixin.validation_step
        score_batch = partial(self._evaluate, "val") if is_ours else None
        trainer.callbacks = [self._bookkeeping_class(self._metric_settings, score_batch, self._take_schedule), *others]
        # Not a method: its mere presence would keep FSDPStrategy from wrapping the model.
        if is_a(trainer.strategy, "ModelParallelStrategy") and not is_overridden(self, "configure_model"):
            self.configure_model = partial(shard, self)  # type: ignore[method-assign]
        self._has_bookkeeping = True
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        skipped = self._has_bookkeeping and _record.KEY not in checkpoint  # a weights-only save skips the callbacks
        if skipped and (bookkeeping := self._bookkeeping()) is not None:
            bookkeeping.on_save_checkpoint(self.trainer, self, checkpoint)
        layout, carried = engine_of(self.criterion).layout.to_record(), self._command_options.carried
        _record.write_record(checkpoint, layout=layout, inputs=self._inputs, **(carried or {}))
        if self._cli_config is not None and "hyper_parameters" not in checkpoint:
            store_for_loading(checkpoint, self._cli_config)
        if carried:
            _record.drop_objects(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = _record.read_record(checkpoint)
        self._inputs = record.get("inputs")
        if "layout" in record:
            is_old = record["format"] == 1
            layout = layout_of_format_1(record, self.criterion) if is_old else Layout.from_record(record["layout"])
            engine_of(self.criterion).layout = layout

    def on_fit_start(self) -> None:
        self._bookkeeping()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, DeepSupervisionLoss) and isinstance(old := getattr(self, name, None), DeepSupervisionLoss):
            new = engine_of(value)  # the network's heads are what they were
            new.layout = new.layout if new.layout.heads else engine_of(old).layout
        super().__setattr__(name, value)

    def _metric_settings(self, stage: str) -> MetricSettings:
        return MetricSettings(
            stage,
            by_task(self.configure_metrics(stage)),
            self._metric_heads if self._command_options.metric_heads is None else self._command_options.metric_heads,
            self._metrics_at,
            None if type(self).metric_inputs is ModuleMixin.metric_inputs else self.metric_inputs,
            self.on_metrics_computed,
            self.device,
            engine_of(self.criterion).warn,
        )

    def _take_schedule(self) -> Schedule | None:
        made, self._scheduler = self._scheduler, None
        for config in self.trainer.lr_scheduler_configs:
            if config.scheduler is made and self._make_scheduler is not None:
                return Schedule(config, self._make_scheduler, self._scheduler_interval)
        return None

    def _bookkeeping(self) -> BookkeepingMixin | None:
        """``None`` without a Trainer, and while Lightning's Tuner has put the callbacks aside."""
        trainer = trainer_of(self)
        if trainer is not None and not self._has_bookkeeping:
            raise RuntimeError(f"{type(self).__name__}.configure_callbacks must call super().configure_callbacks().")
        return next((c for c in getattr(trainer, "callbacks", ()) if isinstance(c, BookkeepingMixin)), None)

    def _evaluate(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int) -> Tensor | None:
        bookkeeping, trainer = self._bookkeeping(), trainer_of(self)
        real = batch if trainer is None else _batches.without_padding(self, batch, batch_idx, dataloader_idx)
        inputs, targets = self.split_batch(batch if real is None else real)
        targets = _batches.only_labels(targets, self.criterion)
        # On padding too: under FSDP all ranks must run.
        outputs = inferred(self, as_arguments(inputs), all_heads=True, deferred=True)
        if trainer is not None and is_sharded(trainer):
            outputs = computed_on_all_ranks(outputs)
        if real is None:
            return None
        try:
            with torch.no_grad(), engine_of(self.criterion).with_hints(_hints(self, inputs)), steps_inside() as steps:
                breakdown = as_in_training(self.criterion, outputs, targets, steps)
        except NotYetKnown:
            if trainer is not None and trainer.sanity_checking:  # the first training step will settle it
                return None
            raise
        if not steps:
            raise SupervisionError(f"{type(self.criterion).__name__}.breakdown must call super().breakdown.")
        if bookkeeping is not None:
            plan, scores, _ = next((step for step in steps if step.breakdown.losses is breakdown.losses), steps[-1])
            samples = _batches.count_samples(inputs, [entry.node.value for entry in plan.entries])
            bookkeeping.evaluation.of_loader(dataloader_idx).add(Step(plan, scores, breakdown), samples, real, targets)
        return breakdown.total if breakdown.losses else None


read_only(ModuleMixin, ["scheduler_interval", "metric_heads", "metrics_at", "eval_heads"])


# Not methods, whose names would collide with the attributes of users' subclasses.


def _network(module: ModuleMixin) -> nn.Module:
    return module.model if module.model is not None and type(module).forward is ModuleMixin.forward else module


def _own_forward(module: ModuleMixin) -> Callable[..., Any]:
    """The ``forward`` that the user wrote."""
    network = _network(module)
    return forward_of(network.model if isinstance(network, WithSideHeads) else network)


def _outputs(module: ModuleMixin, run: Callable[[], Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return run()
    except TypeError as error:
        _batches.explain_missing_inputs(_own_forward(module), arguments, error)
        raise


def _hints(module: ModuleMixin, inputs: Any) -> Hints:
    network, ndim = _network(module), max((tensor.ndim for tensor in tensors_in(inputs)), default=0)
    return Hints(ndim, returns_main=isinstance(network, WithSideHeads) and not network.eval_heads, needs_loss=False)


# What the commands need of a module. They are functions, since any method without an underscore would be public.


def inferred(
    module: ModuleMixin, arguments: tuple[Any, ...], *, all_heads: bool, whole: bool = False, deferred: bool = False
) -> Any:
    """What ``infer`` returns, or with ``whole``, ``forward``.

    Args:
        all_heads: Apply the module's ``eval_heads``.
        deferred: Leave deferred heads as they are.
    """
    run = partial(call, module, arguments) if whole else partial(module.infer, *arguments)
    if all_heads:
        run = partial(module._eval_heads.run, module, _network(module), run)
    # An infer of one's own, such as a sliding window, may call the network more often on one rank than on another.
    we_shard = getattr(vars(module).get("configure_model"), "func", None) is shard
    with gathered_once(module) if we_shard and type(module).infer is not ModuleMixin.infer else nullcontext():
        outputs = _outputs(module, run, arguments)
        return outputs if deferred else computed(outputs)


def heads_of(module: ModuleMixin, outputs: Any, inputs: Any) -> Plan:
    """The heads of an eval-mode output, and the main one among them."""
    engine = engine_of(module.criterion)
    with engine.with_hints(_hints(module, inputs)):
        return engine.read(module.criterion, outputs)


def trained_inputs(module: ModuleMixin) -> list[dict[str, Any]] | None:
    """The shape and dtype of each input of a training batch, and its name if they were a mapping."""
    return module._inputs


def set_command_options(module: ModuleMixin, options: CommandOptions) -> None:
    module._command_options = options
