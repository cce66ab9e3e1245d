"""What the Triton kernels would issue on an H100, and how often they compile. It needs no GPU.

A count is not a time. It takes each of the 132 × 4 schedulers to issue a warp's instruction in every cycle, so it
leaves out waiting for memory, the lower rates of shuffles and of the special-function units, and that of atomics.
"""

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from deepsup import DeepSupervisionLoss
from deepsup.losses import DiceCE

from .counts import count, triton_on_meta
from .measure import Bench, table
from .work import shape_name, size_name

if TYPE_CHECKING:
    from .assembly import Launched

_ISSUED_PER_MS, _BYTES_PER_MS = 132 * 4 * 1.75e6, 3.35e9


class Case(NamedTuple):
    """One loss on one bfloat16 head, against labels of size ``large``."""

    loss: str
    batch: int
    classes: int
    small: tuple[int, ...]
    large: tuple[int, ...]

    def title(self) -> str:
        head = f"{self.loss}, {shape_name(self.batch, self.classes, self.small)}"
        return head if self.small == self.large else f"{head} enlarged to {size_name(self.large)}"

    def step(self) -> Callable[[], object]:
        """Forward and backward, on ``meta`` tensors."""
        loss = DiceCE(ignore_index=255) if self.loss == "Dice + CE" else nn.CrossEntropyLoss(ignore_index=255)
        criterion = DeepSupervisionLoss(loss, rescale="output")
        head = torch.empty(self.batch, self.classes, *self.small, dtype=torch.bfloat16, device="meta").requires_grad_()
        labels = torch.empty(self.batch, *self.large, dtype=torch.long, device="meta")
        return lambda: torch.autograd.grad(criterion([head], labels), head)

    def kernels(self) -> list["Launched"]:
        from .assembly import launches

        with triton_on_meta():
            return launches(self.step())

    def resized(self, index: int) -> "Case":
        """The ``index``-th of many sizes, with odd and even lengths, ratios that are not whole, and other batches."""
        small = tuple(8 + index * (axis + 1) for axis in range(len(self.small)))
        large = small if self.small == self.large else tuple((2 + index % 7) * length - index % 2 for length in small)
        return self._replace(batch=1 + index % 3, small=small, large=large)


CASES = (
    Case("cross-entropy", 8, 150, (128, 128), (512, 512)),
    Case("cross-entropy", 8, 150, (32, 32), (512, 512)),
    Case("cross-entropy", 8, 19, (128, 256), (512, 1024)),
    Case("Dice + CE", 2, 14, (64, 64, 64), (128, 128, 128)),
    Case("Dice + CE", 2, 14, (128, 128, 128), (128, 128, 128)),
    Case("Dice + CE", 2, 118, (96, 96, 96), (96, 96, 96)),
)


def milliseconds(kernel: "Launched") -> float:
    return kernel.issued(_trips(kernel)) / _ISSUED_PER_MS


def operations(kernel: "Launched", pattern: str) -> float:
    """How often threads run the instructions that match, idle threads too."""
    return 32 * kernel.issued(_trips(kernel), pattern)


def compiles(case: Case, sizes: int = 20) -> int:
    """Of both kernels together."""
    return len({kernel.compiled.hash for index in range(sizes) for kernel in case.resized(index).kernels()})


def tables(bench: Bench) -> Iterator[str]:
    if not find_spec("triton") or import_module("triton").knobs.runtime.interpret:
        print("The subject kernels is left out: it needs Triton, without TRITON_INTERPRET.", file=sys.stderr)
        return
    columns = "work", "sums, ms", "gradient, ms", "both, ms", "atomics, millions", "torch path's bytes, ms"
    rows = [_row(case) for case in CASES[: 1 if bench.quick else None]]
    yield table("Triton's kernels, counted for an H100", [*columns, "compiles over twenty sizes"], rows)


def _row(case: Case) -> list[str]:
    sums, gradient = case.kernels()
    times = milliseconds(sums), milliseconds(gradient)
    atomics = operations(gradient, r"\b(RED|ATOM)G?\.")
    floor = count(case.step()).moved / _BYTES_PER_MS
    figures = [*(f"{time:.2f}" for time in (*times, sum(times))), f"{atomics / 1e6:.0f}", f"{floor:.1f}"]
    return [case.title(), *figures, str(compiles(case))]


def _trips(kernel: "Launched") -> list[float]:
    """A program's mean trips over tasks, and over the places of an enlarged head's cells."""
    given = kernel.arguments
    places = [-(-given["cells"] // given["BLOCK"]) * given["places"]] if given["small"] else []
    return [trips / given["programs"] for trips in (given["tasks"], *places)]
