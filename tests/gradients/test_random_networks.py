"""Per-sample norms against a loop over samples, on networks that are put together at random."""

import random

import pytest
import torch
from torch.testing import assert_close

from tests.gradients.pieces import FAST, LONGEST, MIXING, SLOW, WORDS, Network
from tests.gradients.test_norms import norms_of
from tests.toys import gradient_of

PIECES = [*FAST, *SLOW, *MIXING]


def check(seed, autocast=False):
    """Each piece takes its turn to be among those drawn. Steps of other lengths reuse what the first has found."""
    draw = random.Random(seed)
    names = [PIECES[seed % len(PIECES)], *draw.choices(draw.choice([[*FAST], PIECES]), k=draw.randint(0, 3))]
    draw.shuffle(names)
    torch.manual_seed(seed)
    model, batch = Network(names, is_tied=draw.random() < 0.5), draw.randint(1, 5)
    model.to(torch.float32 if autocast else torch.float64)
    tolerance = {"rtol": 3e-2, "atol": 1e-3} if autocast else {}
    for length in draw.choices([1, 2, batch, batch + 1, LONGEST] if batch > 1 else [2, LONGEST], k=3):
        ids = torch.randint(draw.choice([3, WORDS]), (batch, length))
        with torch.autocast("cpu", enabled=autocast):
            found, slow, losses = norms_of(model, ids, clips=draw.random() < 0.5)
        expected = torch.stack([gradient_of(loss, model.parameters()).norm() for loss in losses])
        assert_close(found, expected, **tolerance, msg=lambda message: f"{names}: {message}")
        if batch > 1:  # else the slow way is one pass
            assert_no_needless_slow(slow, names)


def assert_no_needless_slow(slow, names):
    """After the last piece that mixes samples, only pieces without a rule are slow."""
    start = max((i + 1 for i, name in enumerate(names) if name in MIXING), default=0)
    owners = {int(name.split(".")[1]) for name in slow if name != "words.weight"}
    assert {i for i in owners if i >= start} == {i for i in range(start, len(names)) if names[i] in SLOW}, names
    assert start or "words.weight" not in slow, names


@pytest.mark.parametrize("seed", range(2 * len(PIECES)))
def test_norms_equal_a_loop_over_samples(seed):
    check(seed)


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")  # torch's RMS norm
@pytest.mark.parametrize("seed", range(0, len(FAST), 3))
def test_also_under_autocast(seed):
    check(seed, autocast=True)
