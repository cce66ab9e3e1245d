"""A resumed run goes on where its checkpoint was written, with the same samples and the same random numbers."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch

from ... import _lightning_private as lightning
from ..._random_state import RandomState, random_state, set_random_state
from ...supervision._ranks import from_every_rank
from .._packages import Trainer
from .._resumable_sampler import ResumableSampler, resumable_sampler_of, with_resumable_sampler

_PLAIN_HOOK = "Callback.on_train_epoch_start"


class Resuming:
    """Lightning is made to begin the checkpoint's epoch afresh, and is then moved on to the stored batch.

    What the epoch still owed then follows as in an unbroken run: a validation, its end, a step of the plateau schedule.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._place: lightning.Place | None = None
        self._stored: dict[str, Any] = {}
        self._before_validation: RandomState | None = None
        self._before_epoch: RandomState | None = None
        self._has_validated = False

    def install(self, patches: ExitStack) -> None:
        trainer = self._trainer

        def loader(process: Callable[[Any], Any], given: Any) -> Any:
            return with_resumable_sampler(process(given)) if trainer.training else process(given)

        def validation(run: Callable[[], Any]) -> Any:
            self._before_validation = self._random_state()  # a checkpoint from here on validates again
            return run()

        patches.enter_context(lightning.around(trainer.strategy, "process_dataloader", loader))
        patches.enter_context(lightning.around_validation(trainer, validation))
        patches.enter_context(lightning.around_epoch_start(trainer, self._start_epoch))
        patches.enter_context(lightning.around_first_batch(trainer, self._enter_epoch))

    def start_batch(self) -> None:
        self._has_validated = False

    def end_validation(self) -> None:
        self._before_validation, self._has_validated = None, True

    def fields(self) -> dict[str, Any]:
        """The fields for the checkpoint's record. Every rank calls this."""
        trainer = self._trainer
        samplers = [
            None if each is None else each.state()
            for each in map(resumable_sampler_of, lightning.train_loaders(trainer))
        ]
        own = (self._before_validation or self._random_state()) | {
            "draws": samplers,
            "before_epoch": self._before_epoch,
        }
        metrics = {tag: value.item() for tag, value in trainer.callback_metrics.items() if value.numel() == 1}
        epoch = {"batches": self._length(), "has_validated": self._has_validated, "metrics": metrics}
        return {"random": from_every_rank(own), "epoch": epoch}

    def load(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        self._place, self._stored = lightning.begin_epoch_afresh(checkpoint), record

    def start_training(self) -> None:
        if self._place is None:
            return
        trainer, metrics = self._trainer, self._stored.get("epoch", {}).get("metrics", {})
        lightning.forget_restart(trainer)
        trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in metrics.items()})
        if self._place.owes_plateau and metrics:
            lightning.step_plateau_of_last_epoch(trainer)
        self._restore_random_state()

    def _start_epoch(self, start: Callable[[], None]) -> None:
        """An epoch's hooks run again when it is resumed, as only they can set up what no checkpoint holds."""
        is_again = self._place is not None and self._place.batches > 0
        if is_again and (state := self._own_stored().get("before_epoch")):
            set_random_state(state)
        if self._place is not None:
            lightning.reload_if_due(self._trainer)
        self._before_epoch = random_state(gpus=False)
        with _states_kept(self._trainer) if is_again else nullcontext():
            start()

    def _enter_epoch(self, start: Callable[[], None]) -> None:
        for loader in lightning.train_loaders(self._trainer):
            if (sampler := resumable_sampler_of(loader)) is not None:
                sampler.update(loader)
        if (place := self._place) is None:
            start()
            return
        trainer, self._place, epoch = self._trainer, None, self._stored.get("epoch", {})
        done, loaders = self._batches_done(place, epoch), lightning.train_loaders(trainer)
        samplers, self._has_validated = self._with_states(loaders), epoch.get("has_validated", place.was_completed)
        has_own_state = [hasattr(loader, "load_state_dict") for loader in loaders]
        if done and not place.is_last and sum(bool(state) for _, state in samplers) + sum(has_own_state) < len(loaders):
            warnings.warn("The checkpoint can't place a loader in mid-epoch, so some samples repeat.", stacklevel=1)
        cycles = lightning.cycles_short_loaders(trainer)
        for sampler, state in samplers:
            if 0 < done < trainer.num_training_batches:
                sampler.resume(state, (done - 1) % len(sampler) + 1 if cycles else done)
            else:
                sampler.set_generators(state)
        lightning.go_to_batch(trainer, done, place, is_new_pass=not (done and any(has_own_state)))
        start()
        if done:  # in the unbroken run, the epoch's hooks and its loaders had drawn their numbers before
            self._restore_random_state()
            for sampler, state in samplers:
                sampler.set_generators(state)
            if place.owes_batch_end:
                lightning.end_batch(trainer, validates=not self._has_validated)

    def _batches_done(self, place: lightning.Place, epoch: dict[str, Any]) -> int:
        done, batches = place.batches, self._trainer.num_training_batches
        if epoch.get("batches") and (length := self._length()):  # they differ with the batch size, or the ranks
            done = done * length // epoch["batches"]
        if not place.is_last:
            done -= done % self._trainer.accumulate_grad_batches  # no checkpoint holds a part of a step's gradient
        return int(batches if place.is_last and batches != math.inf else min(done, batches))

    def _length(self) -> int:
        """The batches of a whole pass, whatever ``limit_train_batches``; 0 for a stream."""
        found = map(resumable_sampler_of, lightning.train_loaders(self._trainer))
        return max((len(each) for each in found if each is not None), default=0)

    def _own_stored(self) -> dict[str, Any]:
        ranks: list[dict[str, Any]] = self._stored.get("random") or [{}]
        return ranks[self._trainer.global_rank % len(ranks)]

    def _with_states(self, loaders: list[Any]) -> list[tuple[ResumableSampler, dict[str, Any]]]:
        states = dict(enumerate(self._own_stored().get("draws", ())))
        return [
            (each, states.get(i) or {}) for i, each in enumerate(map(resumable_sampler_of, loaders)) if each is not None
        ]

    def _random_state(self) -> RandomState:
        device = self._trainer.lightning_module.device
        return random_state(gpus=False) | {"cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None}

    def _restore_random_state(self) -> None:
        """The states are of no use on another number of ranks."""
        if len(states := self._stored.get("random", [])) == self._trainer.world_size:
            state, device = states[self._trainer.global_rank], self._trainer.lightning_module.device
            set_random_state(state)
            if device.type == "cuda" and state["cuda"] is not None:
                torch.cuda.set_rng_state(state["cuda"].cpu(), device)


@contextmanager
def _states_kept(trainer: Any) -> Iterator[None]:
    """Learning rates, schedulers and callbacks are afterwards as the checkpoint has them."""
    groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
    hooked = [each for each in trainer.callbacks if type(each).on_train_epoch_start.__qualname__ != _PLAIN_HOOK]
    owners = [*(config.scheduler for config in trainer.lr_scheduler_configs), *hooked]
    states = [(owner, deepcopy(owner.state_dict())) for owner in owners]
    yield
    for group, before in groups:
        group.update(before)
    for owner, state in states:
        if state:
            owner.load_state_dict(state)
