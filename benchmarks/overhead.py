"""What the criterion adds to a hand-written weighted sum, on heads so small that only bookkeeping is left."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from deepsup import DeepSupervisionLoss

from .measure import Bench, check_equal, table


def tables(bench: Bench) -> Iterator[str]:
    columns = ["heads", "by hand, µs", "`DeepSupervisionLoss`, µs", "added for each head, µs"]
    yield table("The criterion's overhead, in the forward pass", columns, [_row(bench, n) for n in (1, 4, 20, 200)])


def _row(bench: Bench, count: int) -> list[str]:
    heads = [torch.randn(2, 1, 4, 4, device=bench.device, requires_grad=True) for _ in range(count)]
    target, loss, weights = torch.randn_like(heads[0]), nn.MSELoss(), [0.9**index for index in range(count)]
    criterion = DeepSupervisionLoss(loss, weights=weights)

    def by_hand() -> list[Tensor]:
        first, *rest = (weight * loss(head, target) for weight, head in zip(weights, heads, strict=True))
        return [sum(rest, first)]

    runs: dict[str, Callable[[], list[Tensor]]] = {
        "hand": by_hand,
        "ours": lambda: [criterion(heads, target)],
    }
    check_equal({name: run() for name, run in runs.items()})
    hand, ours = (1e6 * time for time in bench.seconds(runs, rounds=21, calls=400 // count).values())
    return [str(count), f"{hand:.0f}", f"{ours:.0f}", f"{(ours - hand) / count:.1f}"]
