"""Early exits by the clock: python -m benchmarks.exits CHECKPOINT [OTHER_CHECKPOINT ...]

The checkpoints are of ``experiment=classifier``. The first gets exits, and all run as plain networks too.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from hydra.utils import instantiate
from torch import Tensor

from deepsup import EarlyExit, load

from .measure import Bench, ms, table

BATCHES = {1: 1000, 128: 5120}  # a batch size, and how many test pictures are timed at it


@torch.no_grad()
def main(paths: Sequence[str]) -> None:
    torch.set_num_threads(1)
    bench, models = Bench(torch.device("cpu"), quick=False), [load(path).model for path in paths]
    config = torch.load(paths[0])["deepsup"]["config"]
    data = instantiate(config["data"], cache=False)
    images = torch.cat([batch for batch, _ in data.test_dataloader()])
    images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]  # they come by class
    exits = EarlyExit(models[0], [*config["model"]["taps"], "main"], images).calibrate(data.val_dataloader())
    networks = {"exits": exits} | {path: model.strip() for path, model in zip(paths, models, strict=True)}

    def run(network: Callable[[Tensor], object], part: Tensor, size: int) -> None:
        for batch in part.split(size):
            network(batch)

    def per_thousand(size: int) -> dict[str, float]:
        """The networks take turns on each part, so that a slow spell of the machine falls on all of them."""
        timed = images[: BATCHES[size]]
        parts = [
            bench.seconds({name: partial(run, network, part, size) for name, network in networks.items()}, 5)
            for part in timed.split(max(size, 20))
        ]
        return {name: 1000 * sum(part[name] for part in parts) / len(timed) for name in networks}

    times = [per_thousand(size) for size in BATCHES]
    rows = [[name, *(ms(column[name]) for column in times)] for name in networks]
    print(table("1,000 test pictures", ["network", *(f"batch {size}, ms" for size in BATCHES)], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
