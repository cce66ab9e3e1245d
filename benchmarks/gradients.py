"""``PerSampleBackward`` and ``GradientLogger`` in a real Trainer, on a GroupNorm conv net with 32² inputs."""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, GradientLogger, PerSampleBackward

from .fitting import SGD, fit, gradient
from .measure import Bench, check_equal, mib, ms, ratio, table
from .networks import Exits
from .per_sample_peers import PEERS

PLAIN = "plain step"
MAX_NORM = 1.0
MODES: dict[str, Callable[[], list[pl.Callback]]] = {
    PLAIN: list,
    "per-sample backward": lambda: [PerSampleBackward()],
    "norms": lambda: [PerSampleBackward(norms=True)],
    "clipping": lambda: [PerSampleBackward(max_norm=MAX_NORM)],
}


def tables(bench: Bench) -> Iterator[str]:
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's, on the first layer
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that the contestants' gradients compare
        yield _against_peers(bench)
        yield _by_batch_size(bench)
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
