"""Gradient norms and angles in TensorBoard."""

import difflib
import math
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..gradients._graph import nodes_below, refuse_hidden, refuse_reentrant
from ..gradients._heads import HeadGradients
from ..gradients._probing import allow_second_backward, norm_of, probing
from ..supervision._criterion import Breakdown
from ..supervision._errors import listing
from ..supervision._nested import map_tensors, tensors_in
from ._packages import CriterionCallback, ModuleBase, Trainer, is_a
from ._setups import is_sharded, loss_scale, require_automatic_optimization, scaler_of

_WHO = "GradientLogger(per_head=True)"
_ZEROS_IN_A_ROW = 3
_OVERFLOWS_IN_A_ROW = 20  # a GradScaler overflows now and then, and at the start, by design


class GradientLoggerMixin(CriterionCallback):
    """Logs the gradient's norm, in all and by module, and each head's own norm and cosine with the main head.

    Values are unscaled, taken before the Trainer's clipping, and over all ranks and accumulated batches. It only
    watches: the trained weights are the same without it.

    Args:
        every_n_steps: How often, in optimizer steps. Other steps cost nothing.
        per_head: Also probe each head, at the price of a backward pass a head on the steps that are logged.
        at: The name of a submodule. Head gradients are then taken at its output, not over all parameters.
    """

    def __init__(self, every_n_steps: int = 50, per_head: bool = True, at: str | None = None) -> None:
        if not isinstance(every_n_steps, int) or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be a whole number from 1 up, but is {every_n_steps}.")
        if at is not None and not per_head:
            raise ValueError("at= says where head gradients are taken, but per_head is off. Drop one of them.")
        self._every_n_steps = every_n_steps
        self._per_head = per_head
        self._at = at
        self._due = False
        self._heads: HeadGradients | None = None
        self._breakdowns: list[Breakdown] = []
        self._edges: list[Any] = []
        self._handle: Any = None
        self._streaks: Counter[tuple[str, str]] = Counter()
        self._said: set[tuple[str, str]] = set()

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        require_automatic_optimization(pl_module, "GradientLogger")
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

    def on_train_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        if self._at is not None:
            self._layer = _submodule(pl_module, self._at)

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._stand_down()
        self._due = (trainer.global_step + 1) % self._every_n_steps == 0
        if self._due and self._at is not None:
            self._handle = self._layer.register_forward_hook(self._keep_output)

    def _keep_output(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        # An in-place operation on a view would cut its node out of the graph.
        output = map_tensors(lambda tensor: tensor.clone() if tensor._is_view() else tensor, output)
        self._edges += [get_gradient_edge(tensor) for tensor in tensors_in(output) if tensor.requires_grad]
        return output

    def _on_breakdown(self, breakdown: Breakdown) -> None:
        if self._due and self._per_head and breakdown._selection.training:
            self._breakdowns.append(breakdown)

    def on_before_backward(self, trainer: Trainer, pl_module: ModuleBase, loss: Tensor) -> None:
        breakdowns, edges = self._breakdowns, self._edges
        self._stand_down()
        if not breakdowns:
            return
        if self._at is not None and not edges:
            raise ValueError(
                f"GradientLogger(at={self._at!r}) saw no output with a gradient there. Name a submodule that runs "
                "in training, is not frozen, and lies outside torch.compile."
            )
        nodes = nodes_below(loss.grad_fn)
        refuse_reentrant(nodes, _WHO)
        used = set(nodes)
        weighted: dict[str, Tensor] = {}
        for breakdown in breakdowns:
            # A result that the step threw away still has its slots, so that all ranks reduce the same heads.
            counts = any(each.grad_fn in used for each in (breakdown.total, *breakdown.losses.values()))
            for name, value in breakdown.losses.items():
                share = (value if counts else value.detach()) * breakdown.weights[name]
                weighted[name] = weighted.get(name, 0) + share / trainer.accumulate_grad_batches
        self._heads = self._heads or HeadGradients(shared=self._at is None)
        inputs = edges or [parameter for parameter in pl_module.parameters() if parameter.requires_grad]
        with probing(pl_module, loss.device), refuse_hidden(pl_module, nodes, _WHO):
            self._heads.add(weighted, self._main_entries(breakdowns[0]), inputs, loss_scale(trainer, loss))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: ModuleBase, optimizer: Any) -> None:
        if not self._due:
            return
        self._due = False  # LBFGS comes here several times a step
        scaler = scaler_of(trainer)
        # Lightning leaves the unscaling to a fused optimizer's own step.
        scale = scaler.get_scale() if scaler and getattr(optimizer, "_step_supports_amp_scaling", False) else 1.0
        squares = _squares_by_module(pl_module)
        modules = {name: math.sqrt(square) / scale for name, square in squares.items()}
        heads, cosines = self._heads.results() if self._heads else ({}, {})
        self._heads = None
        scalars = {"grad/norm": math.sqrt(sum(squares.values())) / scale}
        for tag, values in (("grad_module", modules), ("grad_head", heads), ("grad_cosine", cosines)):
            scalars |= {f"{tag}/{name}": value for name, value in values.items()}
        for logger in trainer.loggers:
            logger.log_metrics(scalars, step=trainer.global_step)
        trainer.callback_metrics["grad/norm"] = torch.tensor(scalars["grad/norm"])
        # A head that branches off before `at` rightly has no gradient there.
        places = {f"head {name!r}": norm for name, norm in heads.items() if norm or self._at is None}
        self._warn_of_trouble(places | {f"module {name!r}": norm for name, norm in modules.items()}, bool(scaler))

    def _main_entries(self, breakdown: Breakdown) -> list[str]:
        if breakdown._selection.main is None:
            self._warn("GradientLogger logs no cosines, as several heads tie for the main one. Set main=.")
            return []
        main = breakdown._selection.within_main()
        return [head.name for head in breakdown._heads if head.node.name in main]

    def _warn_of_trouble(self, norms: dict[str, float], scaled: bool) -> None:
        zero = [place for place, norm in norms.items() if norm == 0]
        broken = [place for place, norm in norms.items() if not math.isfinite(norm)]
        before, self._streaks = self._streaks, Counter()
        for trouble, places, patience in (
            ("has stayed zero", zero, _ZEROS_IN_A_ROW),
            ("is not finite", broken, _OVERFLOWS_IN_A_ROW if scaled else 1),
        ):
            self._streaks.update({(trouble, place): before[trouble, place] + 1 for place in places})
            lasting = {(trouble, place) for place in places if self._streaks[trouble, place] >= patience}
            if new := ", ".join(place for place in places if (trouble, place) in lasting - self._said):
                self._said |= lasting
                self._warn(f"The gradient of {new} {trouble} (step {self._trainer.global_step}). Try deepsup.check.")

    def _warn(self, message: str) -> None:
        if self._trainer.is_global_zero:
            warnings.warn(message, stacklevel=1)

    def _stand_down(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle, self._breakdowns, self._edges = None, [], []

    def _detach(self) -> None:
        super()._detach()
        self._stand_down()
        self._due, self._heads = False, None


def _submodule(module: nn.Module, name: str) -> nn.Module:
    modules: dict[str, nn.Module] = dict(module.named_modules())
    for candidate in (name, f"model.{name}"):
        if candidate in modules:
            return modules[candidate]
    nearest = difflib.get_close_matches(name, modules, n=5, cutoff=0)
    raise ValueError(f"GradientLogger(at={name!r}) names no submodule. The nearest are {listing(nearest)}.")


def _squares_by_module(module: nn.Module) -> dict[str, float]:
    """The squared gradient norm of each module two levels down, such as ``model.encoder``."""
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    norms = {name: norm_of(p.grad) for name, p in trained.items() if p.grad is not None}
    values = dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True)) if norms else {}
    squares: dict[str, float] = defaultdict(float)
    for name in trained:
        levels = [level for level in name.split(".") if level != "_orig_mod"]
        norm = values.get(name, 0.0)
        squares[".".join(levels[:-1][:2] or levels)] += norm * norm
    return squares
