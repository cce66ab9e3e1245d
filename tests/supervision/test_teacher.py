"""Term(teacher=) and Distill, against distillation written out by hand."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, Term, WithSideHeads
from deepsup.losses import Distill


def by_hand(student, teacher, temperature=3.0):
    gaps = F.kl_div(
        (student / temperature).log_softmax(1), (teacher.detach() / temperature).softmax(1), reduction="none"
    )
    return gaps.sum(1).mean() * temperature**2


def classifier(**options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3))
    return WithSideHeads(network, ["1", "3"], 3, [2, 5], **options), torch.randn(8, 5), torch.arange(8) % 3


def distilling(**options):
    terms = [Term(Distill(), teacher="main", weights=[0.2, 0.4]), Term(nn.CrossEntropyLoss(), weights=[1, 0.3, 0.3])]
    return DeepSupervisionLoss(terms, **options)


def total_by_hand(heads, y):
    main, first, second = heads.values()
    labelled = F.cross_entropy(main, y) + 0.3 * (F.cross_entropy(first, y) + F.cross_entropy(second, y))
    return labelled + 0.2 * by_hand(first, main) + 0.4 * by_hand(second, main)


@pytest.mark.parametrize("eval_heads", [False, True])
def test_validation_scores_the_heads_that_come_and_metrics_use_the_labels(eval_heads):
    model, x, y = classifier(eval_heads=eval_heads)
    module = DeepSupervisionModule(
        distilling(),
        model,
        metrics={"acc": MulticlassAccuracy(3, average="micro")},
        metric_heads="*" if eval_heads else None,
    )
    loader = DataLoader(TensorDataset(x, y), 4)
    trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, loader, loader)
    heads, scores = model.train()(x), trainer.callback_metrics
    expected = total_by_hand(heads, y) if eval_heads else F.cross_entropy(heads["main"], y)
    torch.testing.assert_close(scores["val/loss"], expected)
    for tag, head in {"val/acc": "main", **({"val/acc/1": "1", "val/acc/3": "3"} if eval_heads else {})}.items():
        assert scores[tag] == (heads[head].argmax(1) == y).float().mean()


def test_the_step_and_its_gradients_are_those_of_distillation_by_hand():
    model, x, y = classifier()
    criterion, parameters = distilling(), list(model.parameters())
    for _ in range(2):
        ours, theirs = criterion(model(x), y), total_by_hand(model(x), y)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters))
    assert list(criterion.breakdown(model(x), y).losses) == ["distill/1", "distill/3", "main", "1", "3"]


def test_side_weight_turns_distillation_off():
    model, x, y = classifier()
    torch.testing.assert_close(distilling(side_weight=0)(model(x), y), F.cross_entropy(model(x)["main"], y))
