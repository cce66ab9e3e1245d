"""Term(teacher=) and Distill, against distillation written out by hand."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from deepsup import (
    DeepSupervisionLoss,
    DeepSupervisionModule,
    SampleGradients,
    SupervisionError,
    Term,
    WithSideHeads,
    check,
)
from deepsup.losses import Distill
from tests.ranks import on_ranks
from tests.toys import gradient_of, trainer, weights_of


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
    run = trainer(max_epochs=2)
    run.fit(module, loader, loader)
    heads, scores = model.train()(x), run.callback_metrics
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


def test_check_finds_nothing_and_per_sample_norms_are_those_of_a_loop():
    model, x, y = classifier()
    assert check(model, distilling(), x, y).problems == []
    alone = [gradient_of(total_by_hand(model(x[[i]]), y[[i]]), model.parameters()) for i in range(len(x))]
    for mean_over in (None, "batch"):
        with SampleGradients(model, criterion := distilling(), norms=True, mean_over=mean_over) as samples:
            samples.backward(criterion(model(x), y))
        torch.testing.assert_close(samples.grad_norms, torch.stack(alone).norm(dim=1))


def one_step():
    model, x, y = classifier()
    module = DeepSupervisionModule(distilling(), model, optimizer=partial(torch.optim.SGD, lr=1), eval_heads=True)
    loader = DataLoader(TensorDataset(x, y), 4)
    (run := trainer()).fit(module, loader, loader)
    return weights_of(model), run.callback_metrics["val/loss"], total_by_hand(model(x), y).detach()


def test_two_ranks_take_the_step_of_the_whole_batch():
    model, x, y = classifier()
    expected = weights_of(model) - gradient_of(total_by_hand(model(x), y), model.parameters())
    for weights, validated, total in on_ranks(2, one_step):
        torch.testing.assert_close((weights, validated), (expected, total))


@pytest.mark.parametrize("loss", [Distill(), nn.MSELoss()])
def test_a_finer_teacher_is_pooled_and_gets_no_gradient(loss):
    student, teacher = (torch.randn(2, 3, side, side, requires_grad=True) for side in (4, 8))
    total = DeepSupervisionLoss(loss, teacher=-1)([student, teacher])
    formula = by_hand if isinstance(loss, Distill) else F.mse_loss
    torch.testing.assert_close(total, formula(student, F.avg_pool2d(teacher, 2)))
    assert torch.autograd.grad(total, teacher, allow_unused=True) == (None,)


def test_a_stack_teaches_itself_and_a_lone_head_has_no_teacher():
    stack, y = torch.randn(2, 3, 4, 5, 5, requires_grad=True), torch.randint(4, (2, 5, 5))
    terms = [Term(nn.CrossEntropyLoss(), stack_dim=1), Term(Distill(), stack_dim=1, teacher=0, weights=[0.5, 0.25])]
    criterion, (main, first, second) = DeepSupervisionLoss(terms, main=0), stack.unbind(1)
    labelled = sum(F.cross_entropy(head, y) for head in (main, first, second))
    for _ in ("before training", "after it"):
        torch.testing.assert_close(criterion(main.detach(), y), F.cross_entropy(main, y))
        torch.testing.assert_close(criterion(stack, y), labelled + by_hand(first, main) / 2 + by_hand(second, main) / 4)


def test_a_term_is_passed_over_where_its_teacher_is_absent():
    model, x, y = classifier()
    criterion, heads = distilling(), model(x)
    criterion(heads, y)
    with torch.no_grad():
        assert list(criterion.breakdown({"1": heads["1"], "3": heads["3"]}, y).losses) == ["1", "3"]
    module = DeepSupervisionModule(DeepSupervisionLoss(Distill(), teacher="main"), model.eval())
    assert module.validation_step((x, y), 0) is None


def test_metrics_get_the_batchs_labels_where_distillation_is_the_only_term():
    model, x, y = classifier()
    options = {"metrics": {"acc": MulticlassAccuracy(3, average="micro")}, "metric_heads": "1", "eval_heads": True}
    module = DeepSupervisionModule(DeepSupervisionLoss(Distill(), teacher="main"), model, **options)
    (scores,) = trainer().validate(module, DataLoader(TensorDataset(x, y), 8), verbose=False)
    for tag, head in (("val/acc", "main"), ("val/acc/1", "1")):
        assert scores[tag] == (model.train()(x)[head].argmax(1) == y).float().mean()


def test_a_mask_weighs_pixels_also_sample_by_sample():
    layer, x = nn.Conv1d(2, 3, 1), torch.randn(3, 2, 4)
    teacher, mask = torch.randn(3, 3, 4), torch.tensor([[1.0, 2, 0, 0], [0, 0, 0, 0], [1, 1, 1, 0.5]])
    costs = [by_hand(layer(x)[[b], :, i], teacher[[b], :, i]) * mask[b, i] for b in range(3) for i in range(4)]
    expected, teacher = sum(costs) / mask.sum(), teacher.masked_fill(mask[:, None] == 0, torch.nan)
    torch.testing.assert_close(Distill()(layer(x), teacher, mask), expected)
    assert Distill()(layer(x), teacher, mask * 0) == 0

    criterion = DeepSupervisionLoss(Distill(), target=0, mask=1)
    with SampleGradients(layer, criterion, mean_over="batch") as samples:
        samples.backward(criterion(layer(x), (teacher, mask)))
    torch.testing.assert_close(layer.weight.grad.flatten(), gradient_of(expected, [layer.weight]))


def test_one_channel_is_the_logit_of_a_sigmoid():
    student, teacher = torch.randn(2, 4, 1, 5)
    pair = (torch.distributions.Bernoulli(logits=logits / 2) for logits in (teacher, student))
    torch.testing.assert_close(Distill(2)(student, teacher), 4 * torch.distributions.kl_divergence(*pair).mean())


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (Distill(), {"teacher": "fuse"}, "'fuse' in teacher matches nothing"),
        (Distill(), {"teacher": "*"}, "must match one head"),
        (Distill(), {"teacher": "main", "heads": "main"}, "no student"),
        (Distill(), {"teacher": "main", "target": 0}, "beside target="),
        (Distill(), {}, "teacher='main'"),
        (nn.CrossEntropyLoss(), {"teacher": "main"}, r"losses\.Distill"),
    ],
)
def test_mistakes_name_their_fix(loss, options, message):
    model, x, y = classifier()
    with pytest.raises(SupervisionError, match=message):
        DeepSupervisionLoss(loss, **options)(model(x), y)
