"""Which training samples the network finds hardest: most often, those with a wrong label."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._lightning_private import around
from ..._read_only import read_only
from ..._spreadsheet import write_csv
from ...supervision._engine import Step
from ...supervision._errors import SupervisionError
from ...supervision._ranks import from_every_rank, this_rank_only
from .._packages import ModuleBase, Trainer, is_a
from ..callbacks._criterion_callback import CriterionCallback
from ..metrics._by_sample import losses_by_sample
from ._indices import Indexed, indexed
from ._sample_names import fingerprint, sample_name
from ._worst_images import show_worst

_BY_INDEX = "SampleRanking knows samples by their indices, but"
_SHOWN = 8
_POWER = 4  # epoch k counts k to this power


class RankedSample(NamedTuple):
    """A sample's ``index`` in the training data set, its ``name``, and its ``score``: the higher, the worse."""

    index: int  # type: ignore[assignment]
    name: str
    score: float


class _Visit(NamedTuple):
    """One column's values on one batch. They wait on the device until the epoch ends."""

    indices: list[int]
    values: Tensor


class SampleRankingMixin(CriterionCallback):
    """Ranks the training samples by their loss over the run, worst first, to find wrong labels and broken files.

    A sample's score is the mean of its main head's loss over the run, in which epoch k has the weight k⁴. The
    callback only watches: batches and trained weights are the same without it. When training ends, it writes
    ``samples.csv`` to the Trainer's ``log_dir``, and shows the worst samples in TensorBoard.

    Args:
        names: From an index of the training data set to that sample's name. By default its file, for the recipes,
            ``ImageFolder`` and MONAI's data sets.

    Raises:
        SupervisionError: If it can't tell which samples a batch holds, as with a stream or a sorting ``collate_fn``.
    """

    def __init__(self, names: Callable[[int], object] | None = None) -> None:
        if names is not None and not callable(names):
            raise TypeError("names is a function of a sample's index. For a list, pass its __getitem__.")
        self._names = vars(self)["names"] = names
        self._dataset: Any = None
        self._totals: dict[str, Tensor] = {}  # by column, (3, samples): Σ weight · value, Σ weight, and the visits
        self._fingerprint = ""
        self._visits: dict[tuple[str, int], list[_Visit]] = defaultdict(list)  # by column and epoch
        self._patches = ExitStack()

    def worst(self, n: int) -> list[RankedSample]:
        """The ``n`` samples of the highest score, as of the last finished epoch. The same on every rank."""
        if n < 0:
            raise ValueError(f"n is a number of samples, but is {n}.")
        scores = self._means("score") if self._totals else torch.empty(0)
        drawn = int((~scores.isnan()).sum())
        order = scores.nan_to_num(-torch.inf).argsort(descending=True, stable=True)[: min(n, drawn)].tolist()
        return [RankedSample(i, self._name(i), score) for i, score in zip(order, scores[order].tolist(), strict=True)]

    def setup(self, trainer: Trainer, pl_module: ModuleBase, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":  # the one place between Lightning's changes to a loader and its first batch

            def noting(process: Callable[[Any], Any], loader: Any) -> Any:
                return indexed(process(loader)) if trainer.training else process(loader)

            self._patches.enter_context(around(trainer.strategy, "process_dataloader", noting))

    def on_train_start(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._dataset, self._folder = _loader_of(trainer).dataset, trainer.log_dir or trainer.default_root_dir
        before, self._fingerprint, self._size = self._fingerprint, fingerprint(self._dataset), len(self._dataset)
        if len(set(from_every_rank(self._fingerprint))) > 1:
            raise SupervisionError(f"{_BY_INDEX} the ranks have different data sets. Give all the same one.")
        if trainer.global_step and self._totals and before != self._fingerprint:
            warnings.warn("The training data is not the checkpoint's, so SampleRanking starts afresh.", stacklevel=1)
        if trainer.global_step == 0 or before != self._fingerprint:
            self._totals = {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: ModuleBase, batch: Any, batch_idx: int) -> None:
        self._loader, self._calls = _loader_of(trainer), 0
        if batch_idx == 0 and fingerprint(self._loader.dataset) != self._fingerprint:
            raise SupervisionError(f"{_BY_INDEX} this epoch has other samples under them. Draw a part with a sampler.")
        self._norms_before = _grad_norms(trainer)
        self._watch()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._unwatch()
        if self._calls and (norms := _grad_norms(trainer)) is not None and norms is not self._norms_before:
            self._note("grad_norm", norms)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._add_up()

    def on_train_end(self, trainer: Trainer, pl_module: ModuleBase) -> None:
        self._add_up()
        self._write()
        if self._totals:
            show_worst(pl_module, _loader_of(trainer), self.worst(_SHOWN))

    def on_exception(self, trainer: Trainer, pl_module: ModuleBase, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if self._dataset is not None and trainer.state.fn == "fit":
            with suppress(OSError):  # which may be what has ended the run
                self._write()

    def state_dict(self) -> dict[str, Any]:
        # After an exception the other ranks may be gone.
        with this_rank_only() if self._visits and self._trainer.interrupted else nullcontext():
            self._add_up()
        return {"totals": {column: each.clone() for column, each in self._totals.items()}, "data": self._fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A test that loads the best checkpoint must not take back the later epochs' scores.
        if getattr(self, "_trainer", None) is None or self._trainer.state.fn == "fit":
            self._totals = {column: totals.cpu() for column, totals in state_dict["totals"].items()}
            self._fingerprint = state_dict["data"]

    def _on_step(self, step: Step) -> None:
        if not step.learns or not step.scores:
            return
        self._calls += 1
        if self._calls > 1 and not any(is_a(each, "LBFGS") for each in self._trainer.optimizers):
            raise SupervisionError(
                "SampleRanking can't tell whose losses these are: a step calls the criterion several times, as mixup "
                "does. Rank in a run with one call a step."
            )
        score, losses = losses_by_sample(step)
        for column, values in {"score": score, **{f"loss/{name}": each for name, each in losses.items()}}.items():
            self._note(column, values)

    def _note(self, column: str, values: Tensor) -> None:
        rows = self._loader.rows_of_each(len(values))
        if column == "score":  # the batch's first
            try:
                self._indices = [range(self._size)[operator.index(index)] for index in self._loader.indices]
            except (TypeError, IndexError):
                raise SupervisionError("SampleRanking needs a sampler whose keys are the data set's indices.") from None
        visit = _Visit(self._indices, values if rows == 1 else values.view(-1, rows).mean(1))
        self._visits[column, self._trainer.current_epoch].append(visit)

    def _add_up(self) -> None:
        """Every rank calls this, and ends with the same totals."""
        visits, self._visits = self._visits, defaultdict(list)
        own = {
            key: (
                torch.tensor([i for visit in each for i in visit.indices], device="cpu"),
                torch.cat([visit.values for visit in each]).cpu(),
            )
            for key, each in visits.items()
        }
        for (column, epoch), (indices, values) in (item for rank in from_every_rank(own) for item in rank.items()):
            weights = values.isfinite().double() * (epoch + 1) ** _POWER  # a GradScaler's overflow is no sample's fault
            totals = self._totals.setdefault(column, torch.zeros(3, self._size, dtype=torch.float64, device="cpu"))
            totals.index_add_(
                1, indices, torch.stack([weights * values.nan_to_num(0, 0, 0), weights, torch.ones_like(weights)])
            )

    def _means(self, column: str) -> Tensor:
        """NaN for a sample that was never drawn, and infinite for one whose value was never finite."""
        total, weight, visits = self._totals[column]
        return torch.where((weight == 0) & (visits > 0), torch.inf, total / weight)

    def _name(self, index: int) -> str:
        return sample_name(self._dataset, index) if self._names is None else str(self._names(index))

    def _write(self) -> None:
        if not (self._totals and self._trainer.is_global_zero):
            return
        ranked = [sample.index for sample in self.worst(self._size)]
        order = [*ranked, *sorted(set(range(self._size)).difference(ranked))]
        values = torch.stack([self._means(column) for column in self._totals], 1)[order].tolist()
        rows = ([i, self._name(i), *(float(f"{x:.6g}") for x in row)] for i, row in zip(order, values, strict=True))
        write_csv(f"{self._folder}/samples.csv", ["index", "name", *self._totals], rows)

    def _release(self) -> None:
        super()._release()
        self._patches.close()
        self._visits.clear()


read_only(SampleRankingMixin, ["names"])


def _loader_of(trainer: Trainer) -> Indexed:
    if not isinstance(loader := trainer.train_dataloader, Indexed):
        raise SupervisionError(
            "SampleRanking needs one training DataLoader, not in a list or dict, and not loaded before the Trainer's "
            "setup ends, as by estimated_stepping_batches."
        )
    return loader


def _grad_norms(trainer: Any) -> Tensor | None:
    return next((each.grad_norms for each in trainer.callbacks if is_a(each, "PerSampleBackwardMixin")), None)
