"""``PerSampleBackward`` and ``GradientLogger`` in a real Trainer, on a GroupNorm conv net with 32² inputs.

Launches, and clipping on transformers, are measured in bare loops.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from operator import truediv
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, GradientLogger, PerSampleBackward, SampleGradients
from deepsup.losses import DiceCE

from .counts import count
from .fitting import SGD, fit, gradient
from .measure import Bench, check_equal, mib, ms, ratio, table
from .networks import LANGUAGE_MODEL, TRANSFORMERS, Exits, transformer
from .per_sample_peers import PEERS, Step

PLAIN = "plain step"
MAX_NORM = 1.0
MODES: dict[str, Callable[[], list[pl.Callback]]] = {
    PLAIN: list,
    "per-sample backward": lambda: [PerSampleBackward()],
    "norms": lambda: [PerSampleBackward(norms=True)],
    "clipping": lambda: [PerSampleBackward(max_norm=MAX_NORM)],
}
OPACUS = ("Opacus", "Opacus, fast mode")


def tables(bench: Bench) -> Iterator[str]:
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's, on the first layer
    warnings.filterwarnings("ignore", "There is a performance drop")  # its vmap of attention
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that the contestants' gradients compare
        yield _against_peers(bench)
        yield _by_batch_size(bench)
        yield _launches(bench)
        yield _transformers(bench)
        yield _heavy_loss(bench)
        yield _logger(bench)


def _against_peers(bench: Bench) -> str:
    model, batch = Exits(), _batch(bench, 32)
    timers: dict[str, Callable[[], float]] = {}
    peaks: dict[str, int] = {}
    gradients: dict[str, list[Tensor]] = {}
    norms: dict[str, list[Tensor]] = {}
    for mode, make in MODES.items():
        name = mode if mode == PLAIN else f"{mode}: deepsup"
        module, callbacks = _module(deepcopy(model)), make()
        timers[name] = partial(fit, bench, module, batch, callbacks)
        peaks[name], gradients[name] = bench.peak(timers[name]), [gradient(module)]
        if mode == "norms":
            norms[name] = [vars(callbacks[0])["grad_norms"]]
        for peer, build in PEERS.items() if mode in ("norms", "clipping") else ():
            name, own = f"{mode}: {peer}", deepcopy(model).to(bench.device)
            step = build(own, *batch, MAX_NORM if mode == "clipping" else None)
            timers[name] = partial(bench.time, step, calls=1)
            peaks[name], gradients[name] = bench.peak(step), [gradient(own)]
            if (found := step()) is not None:
                norms[name] = [found]
    check_equal(norms, 1e-3)
    for clipped in (False, True):
        check_equal({k: v for k, v in gradients.items() if k.startswith("clipping") == clipped}, 1e-3)
    times = bench.in_turns(timers, rounds=5)
    rows = [[name, ms(time), ratio(time, times[PLAIN]), mib(peaks[name])] for name, time in times.items()]
    return table("Per-sample gradients, batch 32, four heads", ["work", "ms", "against a plain step", "MiB"], rows)


def _by_batch_size(bench: Bench) -> str:
    module, batches = _module(Exits()), [_batch(bench, size) for size in (16, 160)]
    rows = []
    for mode, make in MODES.items():
        timers = {str(i): partial(fit, bench, module, batch, make(), steps=1) for i, batch in enumerate(batches)}
        small, large = bench.in_turns(timers, rounds=3).values()
        rows.append([mode, ms(small), ms(large), ratio(large, small)])
    return table("Per-sample gradients by batch size", ["work", "batch 16, ms", "batch 160, ms", "growth"], rows)


def _bare_step(model: nn.Module, loss: nn.Module, batch: tuple[Tensor, Tensor], options: dict[str, Any] | None) -> Step:
    """As the peers' steps, with ``SampleGradients(**options)``. Without options it is a plain step."""
    criterion = DeepSupervisionLoss(loss, main="0" if isinstance(model, Exits) else None)
    optimizer = SGD(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        with nullcontext() if options is None else SampleGradients(model, criterion, **options) as samples:
            (samples.backward if samples else torch.autograd.backward)(criterion(model(batch[0]), batch[1]))
        optimizer.step()

    return step


def _launches(bench: Bench) -> str:
    """Of a step after the first, without the optimizer's."""
    sizes = (2, 4) if bench.quick else (8, 32, 128)
    modes: dict[str, Any] = dict(zip(MODES, [None, {}, {"norms": True}, {"max_norm": MAX_NORM}], strict=True))
    works = {
        "cross-entropy": nn.CrossEntropyLoss(),
        "dense cross-entropy": nn.CrossEntropyLoss(),
        "Dice + CE": DiceCE(),
    }
    counts: dict[tuple[str, str], list[int]] = {}
    for work, loss in works.items():
        model = Exits(dense=work != "cross-entropy")
        for size in sizes:
            batch = torch.rand(size, 3, 32, 32), torch.randint(10, (size, 32, 32) if model.dense else (size,))
            steps = {}
            for mode in list(modes)[:2] if model.dense else modes:
                steps[mode if mode == PLAIN else f"{mode}: deepsup"] = _bare_step(model, loss, batch, modes[mode])
                for peer in OPACUS if modes[mode] else ():
                    steps[f"{mode}: {peer}"] = PEERS[peer](deepcopy(model), *batch, modes[mode].get("max_norm"))
            for name, step in steps.items():
                step()
                counts.setdefault((work, name), []).append(count(step).launches - _launches_of_sgd(model))
    rows = [
        [*key, *map(str, own), ratio(max(map(truediv, own, counts[key[0], PLAIN])), 1)] for key, own in counts.items()
    ]
    columns = ["loss", "work", *(f"batch {size}" for size in sizes), "against a plain step, at most"]
    return table("Launches of per-sample gradients, four heads", columns, rows)


def _launches_of_sgd(model: nn.Module) -> int:
    weights = [nn.Parameter(torch.zeros(1)) for _ in model.parameters()]
    torch.cat([*weights]).sum().backward()
    optimizer = SGD(weights)
    return count(optimizer.step).launches + count(optimizer.zero_grad).launches


def _transformers(bench: Bench) -> str:
    """The first step tests the whole graph for mixed samples. Later ones hold whatever of that test they repeat."""
    size, depth, length, words, image_size = (2, 1, 8, 100, 32) if bench.quick else (8, 4, 128, 30_000, 224)
    ids, labels = torch.randint(1, words, (size, length + 1)), torch.randint(2, (size,))
    batches = {
        "timm's ViT": (torch.randn(size, 3, image_size, image_size), labels),
        LANGUAGE_MODEL: (ids[:, :-1], ids[:, 1:]),
    }
    rows = []
    for name in TRANSFORMERS:
        model = transformer(name, depth, words, image_size).to(bench.device)
        x, y = (each.to(bench.device) for each in batches.get(name, (ids[:, 1:], labels)))
        make = partial(_bare_step, model, nn.CrossEntropyLoss(), (x, y))
        steps = {PLAIN: make(None), "deepsup": make({"max_norm": MAX_NORM})}
        steps[PLAIN]()
        first, expected, cells = bench.time(partial(_seeded, steps["deepsup"]), 1), gradient(model), {}
        for peer in OPACUS:
            try:
                _seeded(step := PEERS[peer](own := deepcopy(model), x, y, MAX_NORM))
            except Exception:  # it has many ways to fail on a network that it doesn't take
                cells[peer] = "fails"
                continue
            if (gradient(own) - expected).norm() < 1e-3 * expected.norm():
                steps[peer] = step
            else:
                cells[peer] = "another gradient"
        times = bench.seconds(steps, rounds=5)
        cells |= {who: ratio(time, times[PLAIN]) for who, time in times.items()}
        rows.append(
            [name, ms(times[PLAIN]), cells["deepsup"], ratio(first, times[PLAIN]), *map(cells.__getitem__, OPACUS)]
        )
    columns = ["network", "plain step, ms", "deepsup", "deepsup, first step", *OPACUS]
    return table(f"Clipping on unchanged transformers against a plain step, batch {size}", columns, rows)


def _seeded(step: Step) -> None:
    """So that all contestants drop out alike."""
    torch.manual_seed(0)
    step()


def _affinity(head: Tensor, target: Tensor) -> Tensor:
    """Compares every pair of pixels, as affinity and contextual losses do: N² values for each image."""
    head, target = head.flatten(2), target.flatten(2)
    return F.mse_loss((head.mT @ head).sigmoid(), (target.mT @ target).sigmoid())


def _heavy_loss(bench: Bench) -> str:
    images = _batch(bench, 32)[0]
    batch = images, torch.randn(len(images), 10, *images.shape[2:], device=bench.device)
    module = DeepSupervisionModule(DeepSupervisionLoss(_affinity), Exits(dense=True), optimizer=SGD)
    modes: dict[str, list[pl.Callback]] = {PLAIN: [], "per-sample backward": [PerSampleBackward(mean_over="sample")]}
    fits = {mode: partial(fit, bench, module, batch, callbacks, steps=1) for mode, callbacks in modes.items()}
    measured = {mode: (bench.peak(run), gradient(module)) for mode, run in fits.items()}
    check_equal({mode: [found] for mode, (_, found) in measured.items()}, 1e-3)
    rows = [[mode, ms(time), mib(measured[mode][0])] for mode, time in bench.in_turns(fits, rounds=3).items()]
    return table("A heavy loss (all pairs of pixels), batch 32, four dense heads", ["work", "ms", "MiB"], rows)


def _logger(bench: Bench) -> str:
    module, batch = _module(Exits((32, 64, 64, 128, 128, 256))), _batch(bench, 32)
    idle, logged = "a step that it doesn't log", "a step that it logs"
    timers = {
        PLAIN: partial(fit, bench, module, batch, steps=3),
        idle: partial(fit, bench, module, batch, [GradientLogger()], steps=3),
        logged: partial(fit, bench, module, batch, [GradientLogger(every_n_steps=1)], steps=1),
    }
    times = bench.in_turns(timers, rounds=5)
    times["at its default: 49 of the first, 1 of the second"] = (49 * times[idle] + times[logged]) / 50
    rows = [[name, ms(time), ratio(time, times[PLAIN])] for name, time in times.items()]
    return table("`GradientLogger`, batch 32, six heads", ["work", "ms", "against a plain step"], rows)


def _module(model: nn.Module) -> DeepSupervisionModule:
    return DeepSupervisionModule(DeepSupervisionLoss(nn.CrossEntropyLoss(), main="-1"), model, optimizer=SGD)


def _batch(bench: Bench, size: int) -> tuple[Tensor, Tensor]:
    size = size // 16 if bench.quick else size
    return torch.rand(size, 3, *bench.size(32, 32), device=bench.device), torch.randint(
        10, (size,), device=bench.device
    )
