"""Callbacks that hear the steps of the module's criterion."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...supervision._criterion import DeepSupervisionLoss, engine_of
from ...supervision._engine import Step
from ...supervision._ranks import over_ranks
from .._packages import CallbackBase, ModuleBase, Trainer, is_a, require_same_package


class CriterionCallback(CallbackBase):
    """Watches ``module.criterion`` for a batch at a time, whichever object that is and whenever it is replaced."""

    _watching: ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        require_same_package(self, trainer)
        self._trainer, self._module = trainer, pl_module

    def teardown(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        self._release()

    def on_exception(self, trainer: Trainer, pl_module: ModuleBase, exception: BaseException) -> None:
        self._release()

    @property
    def _criterion(self) -> DeepSupervisionLoss:
        return self._checked(getattr(self._module, "criterion", None))

    def _checked(self, criterion: Any) -> DeepSupervisionLoss:
        if not isinstance(criterion, DeepSupervisionLoss):
            name = type(self).__name__
            raise TypeError(
                f"{name} needs a DeepSupervisionLoss as the module's `criterion`, as DeepSupervisionModule has."
            )
        return criterion

    def _watch(self) -> ExitStack:
        """Start on a batch. What is put on the result ends with it."""
        self._unwatch()
        self._watching, joined = ExitStack(), ExitStack()

        def follow(owner: nn.Module, name: str, criterion: Any) -> None:
            if owner is self._module and name == "criterion":
                joined.close()
                joined.enter_context(self._join(self._checked(criterion)))

        # Only the module's own callback sees every batch. It also ends first, so checkpoints span all ranks again.
        model = self._trainer.strategy.model
        if isinstance(model, DistributedDataParallel) and is_a(self, "BookkeepingMixin"):
            self._watching.enter_context(over_ranks(model.process_group))
        self._watching.enter_context(joined)
        self._watching.enter_context(nn.modules.module.register_module_module_registration_hook(follow))
        follow(self._module, "criterion", self._criterion)
        return self._watching

    def _unwatch(self) -> None:
        watching, self._watching = self._watching, None
        if watching is not None:
            watching.close()

    def _join(self, criterion: DeepSupervisionLoss) -> AbstractContextManager[Any]:
        return engine_of(criterion).listening(self._on_step)

    def _on_step(self, step: Step) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        """The run has ended, or has failed."""
        self._unwatch()
