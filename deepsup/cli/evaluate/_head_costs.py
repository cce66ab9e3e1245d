"""What ``deepsup-evaluate`` says of each head beside its scores: its parameters and FLOPs."""

import copy
from contextlib import ExitStack, suppress
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from ..._random_state import random_state_kept
from ...heads._flops import counting
from ...heads.exits._costs import Cost, CostTracker
from ...supervision._criterion import engine_of
from ...supervision._errors import first_line
from ...supervision._nested import tensors_in
from ...supervision._tree import Node
from ...supervision.planning._plan import Plan
from ...training._command_options import CommandOptions
from ...training._module import ModuleMixin, set_command_options
from ._exits import Exits, predictions_in


class _Seen(Exception):
    """Ends a prediction once its heads are known: under sliding windows, after the first pass."""


class HeadCosts(pl.Callback):
    """Follows one further pass over the first batch and, for a classifier, keeps every head's predictions.

    Attributes:
        costs: By head, with the FLOPs of one sample.
        failure: Why there are none.
    """

    def __init__(self, options: CommandOptions) -> None:
        self.costs: dict[str, Cost] = {}
        self.failure: str | None = None
        self.exits: Exits | None = None
        self._command_options, self._listening = options, ExitStack()

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not (self.costs or self.failure):
            self._follow(pl_module, batch)
        if (exits := self.exits) is not None and dataloader_idx == 0:
            kept = exits.predictions["test" if trainer.testing else "val"]
            listening = engine_of(pl_module.criterion).listening(
                lambda step: kept.extend(predictions_in(step, exits.heads))
            )
            self._listening.enter_context(listening)

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._listening.close()

    on_validation_batch_start, on_validation_batch_end = on_test_batch_start, on_test_batch_end

    def _follow(self, module: Any, batch: Any) -> None:
        def note(plan: Plan) -> Node:
            self._note(plan, tracker)
            raise _Seen

        set_command_options(module, self._command_options._replace(pick=note, picks_any=True))
        try:
            own = copy.deepcopy(batch)  # it is scored next, and split_batch or forward may change it
            with random_state_kept(), suppress(_Seen), counting() as counter, CostTracker(module, counter) as tracker:
                ModuleMixin.predict_step(module, own)
        except Exception as error:  # the scores are worth having without the costs
            self.failure = first_line(error)
        finally:
            set_command_options(module, self._command_options)

    def _note(self, plan: Plan, tracker: CostTracker) -> None:
        def cost_of(*nodes: Node) -> Cost:
            parameters, flops = tracker.cost_of((node.value, node.stack and node.stack[1]) for node in nodes)
            return Cost(parameters, round(flops / samples))

        samples = len(tensors_in(plan.selection.heads()[0].value)[0])
        self.costs = {node.label: cost_of(node) for node in plan.selection.nodes}
        main = plan.main
        if main is None or not isinstance(main.value, Tensor) or main.value.ndim != 2 or main.value.shape[1] < 2:
            return
        alike = [n for n in plan.selection.scored().values() if getattr(n.value, "shape", None) == main.value.shape]
        plain = cost_of(main).flops
        heads = [*sorted((n for n in alike if cost_of(n).flops < plain), key=lambda n: cost_of(n).flops), main]
        if len(heads) > 1:
            flops: list[float] = [cost_of(*heads[: index + 1]).flops for index in range(len(heads))]
            self.exits = Exits([node.label for node in heads], flops, plain)
