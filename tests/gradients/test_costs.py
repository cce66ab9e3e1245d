"""What per-sample gradients launch, and that published transformers take the fast way."""

import pytest
import torch
from torch import nn

from benchmarks.counts import count
from benchmarks.networks import TRANSFORMERS, Exits, transformer
from deepsup import DeepSupervisionLoss, SampleGradients
from deepsup.losses import DiceCE
from tests.gradients.test_norms import assert_exact


def launches(model, loss, size, **options):
    """Of a second step, which has no graph to test."""
    x, y = torch.rand(size, 3, 8, 8), torch.randint(10, (size, 8, 8) if model.dense else (size,))
    criterion = DeepSupervisionLoss(loss, main="0")

    def step():
        model.zero_grad()
        if not options:
            return criterion(model(x), y).backward()
        with SampleGradients(model, criterion, **options) as samples:
            return samples.backward(criterion(model(x), y))

    step()
    return count(step).launches


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), DiceCE()], ids=["cross-entropy", "Dice + CE"])
@pytest.mark.parametrize("size", [2, 16])
def test_per_sample_backward_launches_at_most_half_more_than_a_plain_step(loss, size):
    model = Exits((8, 16, 24, 32), dense=True)
    assert launches(model, loss, size, norms=False) <= 1.5 * launches(model, loss, size)


@pytest.mark.parametrize("options", [{"norms": True}, {"max_norm": 1.0}])
def test_the_launches_of_norms_do_not_grow_with_the_batch(options):
    model, loss = Exits((8, 16, 24, 32)), nn.CrossEntropyLoss()
    assert launches(model, loss, 2, **options) == launches(model, loss, 16, **options)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_every_parameter_of_a_transformer_has_a_rule(name):
    pytest.importorskip("timm")
    pytest.importorskip("transformers")
    x = torch.randn(3, 3, 32, 32).double() if "ViT" in name else torch.randint(1, 20, (3, 5))
    assert assert_exact(transformer(name, depth=1, words=20, image_size=32).double(), x) == []
