"""Gradient norms and angles in TensorBoard."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..._autograd_nodes import leaves_of, nodes_below
from ..._read_only import read_only
from ..._torch_private import allow_second_backward, is_view, running_backward, unscales_itself
from ...gradients._graph import refuse_hidden, refuse_reentrant
from ...gradients._probing import PassingHook, probing
from ...gradients.per_head._accumulator import HeadGradients, main_names, probe
from ...gradients.per_head._modules import group_of, squares_by_group
from ...gradients.per_head._observed import ObservedBackward
from ...heads._submodules import find_submodule
from ...supervision._criterion import engine_of
from ...supervision._engine import Breakdown, Step
from ...supervision._nested import map_tensors, tensors_in
from .._logging import log_scalars
from .._packages import ModuleBase, Trainer, is_a
from .._setups import is_sharded, loss_scale, scaler_of
from ._criterion_callback import CriterionCallback
from ._gradient_alerts import GradientAlerts
from ._manual import TrackedOptimizer, only_announced_backward

_WHO = "GradientLogger"


class GradientLoggerMixin(CriterionCallback):
    """Logs the gradient's norm, in all and by module, and each head's own norm and cosine with the main head.

    Values are unscaled, taken before the Trainer's clipping, and over all ranks and accumulated batches. It only
    watches: the trained weights are the same without it. Under manual optimization it logs for each optimizer, over
    that optimizer's parameters.

    Args:
        every_n_steps: How often, in steps of an optimizer. Other steps cost nothing.
        per_head: Also probe each head, at the price of a backward pass a head on the steps that are logged.
        at: The name of a submodule. Head gradients are then taken at its output, not over all parameters.
    """

    _tracked: Sequence[TrackedOptimizer] = ()

    def __init__(self, every_n_steps: int = 50, per_head: bool = True, at: str | None = None) -> None:
        if not isinstance(every_n_steps, int) or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be a whole number from 1 up, but is {every_n_steps}.")
        if at is not None and not per_head:
            raise ValueError("at= says where head gradients are taken, but per_head is off. Drop one of them.")
        self._every_n_steps, self._per_head, self._at = every_n_steps, per_head, at
        vars(self).update(every_n_steps=every_n_steps, per_head=per_head, at=at)
        self._step_hooks, self._on_layer, self._after_backward = ExitStack(), ExitStack(), ExitStack()
        self._steps: list[Step] = []
        self._totals: dict[int, Any] = {}
        self._edges: list[Any] = []
        self._in_backward = False

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        if is_sharded(trainer) and not is_a(trainer.strategy, "ModelParallelStrategy"):
            raise ValueError(
                f"GradientLogger can't read the gradients of {type(trainer.strategy).__name__}. "
                "Use ModelParallelStrategy (trainer=fsdp) or DDP."
            )
        if is_sharded(trainer) and self._per_head and self._at is None:
            raise ValueError(
                "Under FSDP a head's gradient can't be taken over the parameters. "
                "Use GradientLogger(at='<a submodule that all heads share>'), or per_head=False."
            )
        if self._per_head:
            allow_second_backward()

    def _start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._checked(getattr(pl_module, "criterion", None))
        self._is_manual, optimizers = not pl_module.automatic_optimization, trainer.optimizers
        self._tracked = [
            TrackedOptimizer(optimizer, trainer.global_step // len(optimizers)) for optimizer in optimizers
        ]
        self._alerts = [GradientAlerts() for _ in optimizers]
        if self._at is not None:
            self._layer = find_submodule(
                self._at, pl_module, getattr(pl_module, "model", None), argument=f"at={self._at!r}"
            )
        if not self._is_manual:
            return
        if not any(tracked.parameters() for tracked in self._tracked):
            raise ValueError(
                "GradientLogger follows the optimizers that configure_optimizers returns, and it has none."
            )
        if self._at is not None and len(optimizers) > 1:
            raise ValueError(
                f"A gradient at the output of {self._at!r} belongs to none of several optimizers. Drop at=, to take "
                "the heads' gradients over each optimizer's parameters."
            )
        for tracked in self._tracked:
            self._step_hooks.enter_context(tracked.optimizer.register_step_post_hook(tracked.count_step))

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._unwatch()
        if not self._tracked:
            self._start(trainer, pl_module)
        for tracked in self._tracked:
            tracked.is_logged = False
            if not self._is_manual:
                tracked.steps = trainer.global_step
        # By hand, an optimizer may step several times in a batch, and so fall due in the middle of it.
        if not self._per_head or not (self._is_manual or self._due()):
            return
        batch_end = self._watch()
        batch_end.callback(self._steps.clear)
        batch_end.callback(self._totals.clear)
        batch_end.callback(self._edges.clear)
        if self._at is not None:
            batch_end.callback(self._on_layer.close)
            self._on_layer.enter_context(self._layer.register_forward_hook(PassingHook(self._keep_output)))
        if self._is_manual:
            parameters = [parameter for tracked in self._due() for parameter in tracked.parameters()]
            batch_end.enter_context(only_announced_backward(parameters, lambda: self._in_backward))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: ModuleBase, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unwatch()

    def on_before_backward(self, trainer: Trainer, pl_module: ModuleBase, loss: Tensor) -> None:
        self._after_backward.close()
        self._in_backward, due = True, self._due() if self._per_head else []
        for tracked in due if self._is_manual else ():
            tracked.notice_zero_grad()
        if due and self._steps:
            self._probe(loss, due)
        if not self._is_manual:
            self._unwatch()

    def on_after_backward(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._after_backward.close()
        self._in_backward = False

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: ModuleBase, optimizer: Any) -> None:
        self._after_backward.close()
        index = next((i for i, each in enumerate(self._tracked) if each.optimizer is optimizer), 0)
        tracked = self._tracked[index]
        is_due, tracked.is_logged = tracked in self._due(), True
        if not is_due:
            return
        if self._is_manual and self._per_head:
            tracked.notice_zero_grad()
            if (tracked.heads or self._steps) and not tracked.is_complete:
                tracked.heads = None
                self._warn(
                    f"{_WHO} logs no heads for this optimizer, as it can't trace all of its gradient. Call zero_grad "
                    "before each step's backward, and send the loss backward in one stage, or set per_head=False."
                )
        gradients = tracked.heads or HeadGradients(shared=self._at is None)
        heads, cosines = gradients.results(pl_module.device) if self._per_head else ({}, {})
        tracked.heads, scaler = None, scaler_of(trainer)
        # Lightning leaves the unscaling to a fused optimizer's own step.
        scale = scaler.get_scale() if scaler and unscales_itself(optimizer) else 1.0
        squares = squares_by_group(pl_module, set(self._parameters_of(tracked)))
        modules = {name: math.sqrt(square) / scale for name, square in squares.items()}
        self._log(index, math.sqrt(sum(squares.values())) / scale, modules, heads, cosines)
        # A head that branches off before `at`, or that only another optimizer trains, rightly has no gradient here.
        is_whole = self._at is None and len(self._tracked) == 1
        places = {f"head {name!r}": norm for name, norm in heads.items() if norm or is_whole}
        places |= {f"module {name!r}": norm for name, norm in modules.items()}
        for alert in self._alerts[index].new(places, scaled=bool(scaler)):
            if trainer.is_global_zero:
                warnings.warn(f"{alert} (step {trainer.global_step}). Try deepsup.check.", stacklevel=1)

    def _due(self) -> list[TrackedOptimizer]:
        return [each for each in self._tracked if (each.steps + 1) % self._every_n_steps == 0 and not each.is_logged]

    def _parameters_of(self, tracked: TrackedOptimizer) -> list[Tensor]:
        """The optimizer's own parameters, since nobody zeroes the gradients of those that are in no optimizer."""
        if len(self._tracked) > 1:
            return tracked.parameters()
        own = set(tracked.parameters())
        return [parameter for parameter in self._module.parameters() if parameter.requires_grad and parameter in own]

    def _keep_output(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        output = map_tensors(lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
        if running_backward() is None:  # else activation checkpointing is running it again
            self._edges += [get_gradient_edge(tensor) for tensor in tensors_in(output) if tensor.requires_grad]
        return output

    def _on_step(self, step: Step) -> None:
        if step.plan.training:
            self._steps.append(step)
            self._totals[id(step)] = step.breakdown.total.grad_fn  # before the training step changes it in place

    def _probe(self, loss: Tensor, due: list[TrackedOptimizer]) -> None:
        nodes, scale = nodes_below(loss.grad_fn), loss_scale(self._trainer, loss)
        used = set(nodes)
        steps = [step for step in self._steps if _is_in(used, step.breakdown)]
        if self._is_manual and not steps:
            for tracked in due if loss.numel() > 1 else ():  # the second stage of a backward that was cut in two
                tracked.is_complete &= set(leaves_of(nodes)).isdisjoint(tracked.parameters())
            return
        edges = [edge for edge in self._edges if edge.node in used or not self._is_manual]
        if self._at is not None and not edges:
            raise ValueError(
                f"GradientLogger(at={self._at!r}) saw no output with a gradient there. Name a submodule that runs "
                "in training, is not frozen, and lies outside torch.compile."
            )
        refuse_reentrant(nodes, f"{_WHO}(per_head=True)")
        main = main_names((steps or self._steps)[0].plan, _WHO, self._warn)
        inputs = {tracked: edges or self._parameters_of(tracked) for tracked in due}
        with probing(self._module, loss.device, nodes), refuse_hidden(self._module, nodes, f"{_WHO}(per_head=True)"):
            if not self._is_manual and len(self._steps) == 1:
                for tracked, places in inputs.items():
                    self._add(tracked, probe(self._weighted(bool(steps)), places, [scale]), main)
                return
            # Under FSDP all ranks must probe alike, so also a call that this one threw away.
            taken = self._steps if is_sharded(self._trainer) and not self._is_manual else steps
            calls = [(step.breakdown, self._totals[id(step)]) for step in taken]
            observed, reached = ObservedBackward(calls, scale), set(leaves_of(nodes))
            for tracked, places in inputs.items():
                if edges or not reached.isdisjoint(places):
                    observed.probe(tracked, places)
        observed.watch()

        def finish() -> None:
            observed.stop()
            for tracked, places in inputs.items():
                self._add(tracked, observed.vectors(tracked, places), main)

        self._after_backward.callback(finish)

    def _add(self, tracked: TrackedOptimizer, vectors: dict[str, Tensor], main: list[str]) -> None:
        if vectors:
            tracked.heads = tracked.heads or HeadGradients(shared=self._at is None)
            tracked.heads.add(vectors, main)

    def _weighted(self, is_used: bool) -> dict[str, Tensor]:
        """The heads' shares of a step with one call, without any factor that it puts on the total."""
        breakdown, batches = self._steps[0].breakdown, self._trainer.accumulate_grad_batches
        losses = {name: loss if is_used else loss.detach() for name, loss in breakdown.losses.items()}
        return {name: loss * breakdown.weights[name] / batches for name, loss in losses.items()}

    def _log(
        self, index: int, norm: float, modules: dict[str, float], heads: dict[str, float], cosines: dict[str, float]
    ) -> None:
        scalars = {"grad/norm": norm}
        for tag, values in (("grad_head", heads), ("grad_cosine", cosines)):
            scalars |= {f"{tag}/{name}": value for name, value in values.items()}
        if len(self._tracked) > 1:  # as with several loaders, the first also answers to the plain tags
            suffixed = {f"{tag}/optimizer_idx_{index}": value for tag, value in scalars.items()}
            scalars = suffixed | (scalars if index == 0 else {})
        others = {p for other in self._tracked if other is not self._tracked[index] for p in other.parameters()}
        shared = {group_of(name) for name, parameter in self._module.named_parameters() if parameter in others}
        for name, value in modules.items():
            scalars[f"grad_module/{name}" + f"/optimizer_idx_{index}" * (name in shared)] = value
        log_scalars(self._trainer, scalars, self._trainer.global_step)
        if index == 0:
            self._trainer.callback_metrics["grad/norm"] = torch.tensor(norm)

    def _warn(self, message: str) -> None:
        engine_of(self._criterion).warn(message)

    def _release(self) -> None:
        super()._release()
        self._step_hooks.close()
        self._after_backward.close()
        self._tracked, self._in_backward = [], False


read_only(GradientLoggerMixin, ["every_n_steps", "per_head", "at"])


def _is_in(graph: set[Any], breakdown: Breakdown) -> bool:
    return any(loss.grad_fn in graph for loss in (breakdown.total, *breakdown.losses.values()))
