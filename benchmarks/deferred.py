"""Deferred heads: on a large vocabulary, in the language-model example, and with any other function."""

import runpy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deepsup import DeepSupervisionLoss, Deferred

from .measure import OURS, Bench, check_equal, mib, ratio, table

PLAIN, ONE = "plain torch", "plain torch, one head"
Steps = Mapping[str, Callable[[], Tensor]]


def tables(bench: Bench) -> Iterator[str]:
    rows = [*_vocabulary(bench), *_example(bench), *_upsampler(bench)]
    columns = "work", "way", "seconds", "against plain torch", "MiB", "against plain torch"
    yield table("Deferred heads, forward and backward", columns, rows)


def _measure(bench: Bench, work: str, model: nn.Module, steps: Steps, others: Steps) -> Iterator[list[str]]:
    """``steps`` must agree. The peak includes the parameters' gradients."""

    def run(step: Callable[[], Tensor]) -> list[Tensor]:
        torch.manual_seed(0)  # for dropout
        (loss := step()).backward()
        first = next(model.parameters()).grad
        model.zero_grad()
        assert first is not None
        return [loss.detach(), first]

    check_equal({name: run(step) for name, step in steps.items()}, 1e-3)
    runs = {name: partial(run, step) for name, step in {**steps, **others}.items()}
    peaks = {name: bench.peak(each) for name, each in runs.items()}
    times = bench.in_turns({name: partial(bench.time, each, 1) for name, each in runs.items()}, rounds=3)
    for name, seconds in times.items():
        yield [
            work,
            name,
            f"{seconds:.2f}",
            ratio(seconds, times[PLAIN]),
            mib(peaks[name]),
            ratio(peaks[name], peaks[PLAIN]),
        ]


def _gpt(bench: Bench, **sizes: int) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes |= {"vocab_size": 300, "n_embd": 24} if bench.quick else {}
    model: nn.Module = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    return model.to(bench.device)


def _vocabulary(bench: Bench) -> Iterator[list[str]]:
    gpt = _gpt(bench, vocab_size=50_000, n_embd=128, n_layer=4, n_head=4)
    ids, labels = torch.randint(gpt.config.vocab_size, (2, 8, *bench.size(128)), device=bench.device)
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(), class_dim=-1, main=-1)

    def states() -> list[Tensor]:
        return list(gpt.transformer(ids, output_hidden_states=True, use_cache=False).hidden_states[1:])

    def plain(x: Tensor) -> Tensor:
        return F.cross_entropy(gpt.lm_head(x).flatten(0, 1), labels.flatten())

    def chunked(x: Tensor) -> Tensor:
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(x.flatten(0, 1), gpt.lm_head.weight, labels.flatten(), options=options)

    def summed(loss: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.stack(list(map(loss, states()))).sum()

    def ours(repeats: int) -> Tensor:
        total: Tensor = criterion([Deferred(gpt.lm_head, x * 1) for x in states() * repeats], labels)
        return total

    steps = {
        PLAIN: partial(summed, plain),
        OURS: partial(ours, 1),
        "checkpointing": partial(summed, partial(checkpoint, plain, use_reentrant=False)),
        **({"linear_cross_entropy": partial(summed, chunked)} if hasattr(F, "linear_cross_entropy") else {}),
    }
    others: Steps = {ONE: lambda: plain(states()[-1]), f"{OURS}, twelve heads": partial(ours, 3)}
    return _measure(bench, "50,000 words, 1,024 tokens, four heads", gpt, steps, others)


def _example(bench: Bench) -> Iterator[list[str]]:
    """distilgpt2's sizes, with random weights."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "language_model.py"))
    model, criterion = example["EveryBlock"](_gpt(bench, n_layer=6)), example["make_criterion"]()
    ids, labels = torch.randint(model.gpt.config.vocab_size, (2, 4, *bench.size(128)), device=bench.device)

    def by_hand() -> Tensor:
        *sides, main = (F.cross_entropy(head().flatten(0, 1), labels.flatten()) for head in model(ids))
        return main + torch.stack(sides).mean()

    steps = {PLAIN: by_hand, OURS: lambda: criterion(model(ids), labels)}
    return _measure(bench, "distilgpt2, 512 tokens, six heads", model, steps, {})


def _upsampler(bench: Bench) -> Iterator[list[str]]:
    """A decoder that twelve stages share."""
    decoder = nn.Sequential(nn.Conv2d(32, 256, 1), nn.PixelShuffle(4), nn.GELU(), nn.Conv2d(16, 8, 3, padding=1))
    size = bench.size(64, 64)
    states = torch.randn(12, 2, 32, *size, device=bench.device).unbind()
    target = torch.randn(2, 8, *(4 * side for side in size), device=bench.device)
    decoder, criterion = decoder.to(bench.device), DeepSupervisionLoss(nn.L1Loss(), main=-1)
    steps = {
        PLAIN: lambda: torch.stack([F.l1_loss(decoder(x), target) for x in states]).sum(),
        OURS: lambda: criterion([Deferred(decoder, x) for x in states], target),
    }
    others = {ONE: lambda: F.l1_loss(decoder(states[0]), target)}
    return _measure(bench, "a shared decoder to 2×8×256², twelve heads", decoder, steps, others)
