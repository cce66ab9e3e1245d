"""Clocks, peak memory, the check that peers agree, and tables."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

OURS = "deepsup"
VERSUS = ("work", "deepsup, ms", "peers, ms", "speed-up", "deepsup, MiB", "peers, MiB", "memory")

Run = Callable[[], object]


@dataclass(frozen=True)
class Bench:
    device: torch.device
    quick: bool

    def size(self, *lengths: int) -> tuple[int, ...]:
        """A spatial size, shrunk for a quick run."""
        return tuple(16 if self.quick else length for length in lengths)

    def now(self) -> float:
        """Seconds. With one CPU thread it is the process's own time, which other programs disturb less."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        elif torch.get_num_threads() == 1:
            return time.process_time()
        return time.perf_counter()

    def seconds(self, runs: Mapping[str, Run], rounds: int = 7, calls: int = 1) -> dict[str, float]:
        """The median time of one call of each run, after a warm-up."""
        for run in runs.values():
            run()
        return self.in_turns({name: partial(self.time, run, calls) for name, run in runs.items()}, rounds)

    def in_turns(self, timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
        """The median of what each timer returns. They take turns, so that a slow spell hits all alike."""
        times: dict[str, list[float]] = {name: [] for name in timers}
        for _ in range(1 if self.quick else rounds):
            for name, timer in timers.items():
                times[name].append(timer())
        return {name: statistics.median(values) for name, values in times.items()}

    def peak(self, run: Run) -> int:
        """The most bytes of tensors that a call holds at once, beyond those that were there before."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            run()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return int(max(accumulate(event.nbytes() for event in events)))

    def time(self, run: Run, calls: int) -> float:
        """The mean seconds of a call."""
        start = self.now()
        for _ in range(calls):
            run()
        return (self.now() - start) / calls


def check_equal(results: Mapping[str, Sequence[Tensor]], tolerance: float = 1e-5) -> None:
    """Stop unless all results equal the first, to a share of each tensor's largest entry."""
    (first, expected), *others = results.items()
    for name, tensors in others:
        for ours, theirs in zip(expected, tensors, strict=True):
            error = ((ours - theirs).abs().max() / ours.abs().max()).item()
            if not error <= tolerance:
                raise SystemExit(f"{name} differs from {first} by {error:.1e}: their times don't compare.")


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def versus(work: str, times: Mapping[str, float], peaks: Mapping[str, int]) -> list[str]:
    """A row under the columns ``VERSUS``. Each ratio is against the peer that does best there."""
    peers = [name for name in times if name != OURS]
    return [
        work,
        ms(times[OURS]),
        ", ".join(f"{name} {ms(times[name])}" for name in peers),
        ratio(min(times[name] for name in peers), times[OURS]),
        mib(peaks[OURS]),
        ", ".join(mib(peaks[name]) for name in peers),
        ratio(peaks[OURS], min(peaks[name] for name in peers)),
    ]


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1}f}"


def mib(size: int) -> str:
    return f"{size / 2**20:.{0 if size >= 100 * 2**20 else 1}f}"


def ratio(value: float, base: float) -> str:
    return f"{value / base:.{2 if value < 3 * base else 1}f}×"
