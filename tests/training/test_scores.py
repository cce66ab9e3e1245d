"""What validation reports: which head, on which labels, and averaged over what."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import ClasswiseWrapper, MeanAbsoluteError, PearsonCorrCoef
from torchmetrics.classification import (
    BinaryAccuracy,
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassJaccardIndex,
    MultilabelAccuracy,
)

from deepsup import (
    Anneal,
    DeepSupervisionLoss,
    DeepSupervisionModule,
    SupervisionError,
    Term,
    WithSideHeads,
)
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, HeatmapMSE
from tests.toys import Pyramid, loader, pixels, regressor, trainer


def validate(module, *tensors, batch_size=4):
    return trainer().validate(module, DataLoader(TensorDataset(*tensors), batch_size), verbose=False)[0]


def half_ignored():
    labels = torch.randint(2, (8, 8, 8), generator=torch.Generator().manual_seed(0))
    labels[::2], labels[1, :5] = 9, 9
    return labels


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(ignore_index=9),
        nn.CrossEntropyLoss(torch.tensor([1.0, 7]), ignore_index=9),
        DiceCE(ignore_index=9, class_weight=[1, 3]),
        DiceBCE(ignore_index=9),
        BalancedBCE(ignore_index=9),
        HeatmapMSE(),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_the_validation_loss_is_that_of_the_whole_split_for_any_batch_size(loss):
    x, labels = pixels(8)[0], half_ignored()
    mask = {"mask": lambda _, labels: labels != 9} if isinstance(loss, HeatmapMSE) else {}
    model = Pyramid(out=2 if isinstance(loss, nn.CrossEntropyLoss | DiceCE) else 1)
    module = DeepSupervisionModule(DeepSupervisionLoss(loss, weights="halving", **mask), model)
    with torch.no_grad():
        whole = module.criterion.breakdown(model(x), labels)
    expected = {"val/loss": whole.total.item()} | {f"head_loss/val/{k}": v.item() for k, v in whole.losses.items()}
    for batch_size in (1, 3, 8):
        assert validate(module, x, labels, batch_size=batch_size) == pytest.approx(expected, rel=1e-5)


def test_a_frozen_networks_own_output_stays_the_answer():
    network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).requires_grad_(False)
    model = WithSideHeads(network, ["0", "1"], 2, [1, 3], eval_heads=True)
    module = DeepSupervisionModule(
        DeepSupervisionLoss(nn.L1Loss(), exclude="main"), model, metrics={"mae": MeanAbsoluteError()}
    )
    x, y = torch.randn(8, 3), torch.randn(8, 2)
    data, run = DataLoader(TensorDataset(x, y), 4), trainer()
    run.fit(module, data, data)
    assert_close(run.callback_metrics["val/mae"], F.l1_loss(network(x), y))
    assert_close(torch.cat(run.predict(module, data)), network(x))


def test_metrics_compare_with_the_labels_and_never_with_a_teacher():
    taught = Term(nn.L1Loss(), heads=["1", "2"], target=lambda out, _: out[0], rescale="area", name="distil")
    criterion = DeepSupervisionLoss([taught, Term(nn.L1Loss(), heads=["0", "1"], rescale="area")])
    options = {"metrics": {"mae": MeanAbsoluteError()}, "metric_heads": "*", "metrics_at": "head"}
    module, (x, y) = DeepSupervisionModule(criterion, Pyramid(), **options), pixels(4)
    scores = validate(module, x, y)
    for i, head in enumerate(module(x)):
        assert scores[f"val/mae/{i}"] == pytest.approx(F.l1_loss(head, F.avg_pool2d(y, 2**i)).item())
    module.criterion = DeepSupervisionLoss(taught)
    with pytest.raises(SupervisionError, match=r"is no label.*metric_inputs"):
        validate(module, x, y)


def test_a_coarse_head_is_scored_where_metrics_at_says():
    labels = torch.zeros(1, 16, 16, dtype=torch.long)
    labels[:, 3:13, 3:13] = 1
    coarse = F.one_hot(labels[:, 2::4, 2::4]).movedim(-1, 1).float()
    truth = MulticlassJaccardIndex(2)(F.interpolate(coarse, 16, mode="bilinear"), labels).item()

    def score(kind=DeepSupervisionModule, rescale="auto", **options):
        criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(), rescale=rescale)
        module = kind(criterion, nn.Identity(), metrics={"iou": MulticlassJaccardIndex(2)}, **options)
        return validate(module, coarse, labels)["val/iou"]

    class Own(DeepSupervisionModule):
        def metric_inputs(self, head, target, batch):
            return head, target

    assert score(metrics_at="head") == score(Own, metrics_at="head") == 1
    assert score() == score(Own) == score(metrics_at=None) == score(rescale="output") == truth < 0.9
    assert score(rescale="crop") == score(rescale="crop", metrics_at="target")
    with pytest.raises(SupervisionError, match="can't undo the callable"):
        score(rescale=lambda target, size: target[:, 2::4, 2::4])
    assert score(rescale=lambda target, size: target[:, 2::4, 2::4], metrics_at="head") == 1


def test_at_the_targets_size_the_mask_is_too():
    valid = torch.rand(2, 1, 8, 8) > 0.5
    criterion = DeepSupervisionLoss(HeatmapMSE(), target=0, mask=1)
    module = DeepSupervisionModule(criterion, nn.Identity(), metrics={"mae": MeanAbsoluteError()}, metrics_at="target")
    target = torch.rand(2, 1, 8, 8) + 100 * ~valid
    assert validate(module, torch.zeros(2, 1, 2, 2), target, valid)["val/mae"] == pytest.approx(
        target[valid].mean().item()
    )


def test_a_main_weight_that_rises_from_0_gives_a_moving_validation_loss():
    model = WithSideHeads(nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 2, 1)), "0", 2, [1, 1, 8, 8])
    module, run = regressor(lambda: model, weights={"main": Anneal(0, 1)}), trainer()
    run.fit(module, loader(), loader())
    assert_close(run.callback_metrics["val/loss"], F.mse_loss(model.strip()(pixels()[0]), pixels()[1]))


@pytest.mark.parametrize("loss", [HeatmapMSE(), DiceCE()])
def test_the_sanity_check_reads_a_stack_and_says_nothing(loss):
    class Stacked(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).unflatten(1, (2, 3))

    seen = []
    module = DeepSupervisionModule(DeepSupervisionLoss(loss, stack_dim=1, main="-1"), Stacked(1, 6, 1))
    module.on_validation_end = lambda: seen.append({tag for tag in module.trainer.callback_metrics if "/val/" in tag})
    data = DataLoader(TensorDataset(torch.randn(4, 1, 16, 16), torch.rand(4, 3, 16, 16)), 2)
    trainer().fit(module, data, data)
    assert seen[0] == seen[1] == {"head_loss/val/0", "head_loss/val/1"}


def test_a_checkpoint_remembers_which_head_comes_alone(tmp_path):
    class CoarseFirst(Pyramid):
        def forward(self, x):
            return super().forward(x)[::-1] if self.training else super().forward(x)[0]

    run, module = trainer(), regressor(CoarseFirst, weights=[0.1, 0.2, 3])
    run.fit(module, loader(), loader())
    run.save_checkpoint(tmp_path / "a.ckpt")
    expected = 3 * F.mse_loss(module.eval()(pixels()[0]), pixels()[1]).item()
    fresh = regressor(CoarseFirst, weights=[0.1, 0.2, 3])
    (scores,) = trainer().validate(fresh, loader(), tmp_path / "a.ckpt", verbose=False, weights_only=True)
    assert math.isclose(scores["val/loss"], expected, rel_tol=1e-5)


def identity(criterion, **metrics):
    return DeepSupervisionModule(criterion, nn.Identity(), metrics=metrics)


@pytest.mark.parametrize("void", [255, -100, 0])
def test_metrics_leave_out_what_the_loss_ignores(void):
    labels = torch.randint(1, 3, (4, 4, 4))
    logits = F.one_hot(labels, 3).movedim(-1, 1).float()
    labels[:, 0] = void
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(ignore_index=void))
    metrics = {"accuracy": MulticlassAccuracy(3, average="micro"), "iou": MulticlassJaccardIndex(3)}
    scores = validate(identity(criterion, **metrics), logits, labels)
    assert (scores["val/accuracy"], scores["val/iou"], metrics["iou"].ignore_index) == (1, 1, None)
    edges = torch.ones(4, 1, 4, 4).masked_fill(labels[:, None] == void, void)
    module = identity(DeepSupervisionLoss(BalancedBCE(ignore_index=void)), mae=MeanAbsoluteError())
    assert validate(module, torch.full_like(edges, 3), edges)["val/mae"] == 2


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_each_metric_gets_its_own_form_by_the_loss_and_not_by_the_values(order):
    head, labels = torch.tensor([[-3.0, -2], [0.2, 0.3]])[order], torch.tensor([[0.0, 0], [1, 1]])[order]
    metrics = {"accuracy": BinaryAccuracy(), "mae": MeanAbsoluteError()}
    scores = validate(identity(DeepSupervisionLoss(nn.BCEWithLogitsLoss()), **metrics), head, labels, batch_size=1)
    assert (scores["val/accuracy"], scores["val/mae"]) == pytest.approx((1, F.l1_loss(head, labels).item()))
    scores = validate(identity(DeepSupervisionLoss(nn.BCELoss()), **metrics), head.sigmoid(), labels, batch_size=1)
    assert scores["val/accuracy"] == 1


def test_a_binary_metric_asks_for_metric_inputs_where_the_form_is_not_known():
    head, labels = torch.tensor([[-3.0], [0.2]]), torch.tensor([[0.0], [1]])
    unknown = DeepSupervisionLoss(lambda head, target: F.binary_cross_entropy_with_logits(head, target))
    assert validate(identity(unknown, mae=MeanAbsoluteError()), head, labels)["val/mae"] == pytest.approx(1.9)
    for criterion in (unknown, DeepSupervisionLoss(nn.MSELoss())):
        with pytest.raises(SupervisionError, match=r"takes probabilities.*metric_inputs"):
            validate(identity(criterion, accuracy=BinaryAccuracy()), head, labels)


def test_a_curve_gets_probabilities_from_logits_that_all_lie_in_0_to_1():
    logits, labels = torch.rand(16, 3), torch.arange(16) % 3
    scores = validate(identity(DeepSupervisionLoss(nn.CrossEntropyLoss()), auc=MulticlassAUROC(3)), logits, labels)
    assert scores["val/auc"] == pytest.approx(MulticlassAUROC(3)(logits.softmax(1), labels).item())


def test_a_name_in_metric_heads_must_come_and_a_wildcard_need_not():
    def scores(metric_heads):
        options = {"metrics": {"mae": MeanAbsoluteError()}, "metric_heads": metric_heads}
        return validate(regressor(module=options), *pixels(4))

    assert "val/mae/2" in scores(["2", "aux*"])
    with pytest.raises(SupervisionError, match="'aux' in metric_heads"):
        scores("aux")


def test_heads_with_time_first_count_by_their_samples():
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.L1Loss()), nn.Identity())
    module.model.register_forward_hook(lambda _, __, x: x.T)
    batches = [(torch.zeros(4, 2), torch.ones(2, 4)), (torch.zeros(1, 2), torch.full((2, 1), 6.0))]
    assert trainer().validate(module, DataLoader(batches, None), verbose=False)[0]["val/loss"] == 2


def test_a_teachers_weight_casts_no_doubt_on_the_main_head():
    terms = [
        Term(nn.L1Loss(), weights=[0.5, 0.3, 0.2]),
        Term(nn.L1Loss(), exclude="0", target=lambda o, _: o[0], name="kd"),
    ]
    module = DeepSupervisionModule(DeepSupervisionLoss(terms), Pyramid(), metrics={"mae": MeanAbsoluteError()})
    x, y = pixels(4)
    assert validate(module, x, y)["val/mae"] == pytest.approx(F.l1_loss(module(x)[0], y).item())


def test_packed_inputs_count_by_their_samples():
    class Pooling(nn.Module):
        def forward(self, points):
            return points[:1].expand(int(points[0]), 1)

    batches = [(torch.full((50, 1), 1.0), torch.zeros(1, 1)), (torch.full((3, 1), 3.0), torch.zeros(3, 1))]
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.L1Loss()), Pooling())
    assert trainer().validate(module, DataLoader(batches, None), verbose=False)[0]["val/loss"] == (1 + 3 * 3) / 4


class Named(nn.Module):
    def forward(self, x):
        return {"coarse": x, "refined": x + 1, "small": x[..., ::2, ::2]}


L1 = nn.L1Loss()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([Term(L1, target=1, name="distil"), Term(L1, target=0, name="labels")], "different targets"),
        ([Term(HeatmapMSE(), target=0, mask=lambda out, t: out["coarse"] > 0)], "mask= is made from the outputs"),
        ([Term(L1, heads="coarse", target=lambda o, t: t[0].max(o["coarse"]))], "is no label"),
    ],
)
def test_metrics_whose_labels_are_in_doubt_are_refused(terms, message):
    module = DeepSupervisionModule(DeepSupervisionLoss(terms, main="coarse"), Named(), metrics=MeanAbsoluteError())
    with pytest.raises(SupervisionError, match=message):
        validate(module, *torch.randn(3, 2, 1, 4, 4))


def test_metrics_take_the_labels_of_the_term_without_a_name():
    criterion = DeepSupervisionLoss([Term(L1, target=1, name="distil"), Term(L1, target=0)])
    x = torch.randn(2, 3)
    assert validate(identity(criterion, mae=MeanAbsoluteError()), x, x + 1, x + 5)["val/mae"] == pytest.approx(1)


def test_a_subclass_of_the_criterion_may_change_its_breakdown():
    class Scaled(DeepSupervisionLoss):
        def breakdown(self, outputs, targets=None):
            result = super().breakdown(outputs, targets)
            super().breakdown(-outputs, targets)
            result.total = result.total / 100
            return result

    labels = half_ignored()
    logits, loss = F.one_hot(labels % 9, 2).movedim(-1, 1).float(), nn.CrossEntropyLoss(ignore_index=9)
    scores = validate(identity(Scaled(loss), accuracy=MulticlassAccuracy(2)), logits, labels, batch_size=1)
    assert scores["val/accuracy"] == 1
    assert scores["val/loss"] == pytest.approx(loss(logits, labels).item() / 100 / 2)  # a mean over samples


def test_void_labels_stay_out_behind_an_override_a_later_term_or_a_wrapper():
    labels = torch.randint(3, (4, 4, 4))
    logits, accuracy = F.one_hot(labels, 3).movedim(-1, 1).float(), MulticlassAccuracy(3, average="micro")
    labels[:, :2] = 255

    class Squeezing(DeepSupervisionModule):
        def metric_inputs(self, head, target, batch):
            return head, target[:, 0]

    class Wrapping(nn.Sequential):
        def forward(self, head, target):
            return self[0](head, target)

    own = Squeezing(DeepSupervisionLoss(DiceCE(ignore_index=255)), nn.Identity(), metrics={"a": accuracy})
    assert validate(own, logits, labels[:, None])["val/a"] == 1
    entropy = nn.CrossEntropyLoss(ignore_index=255)
    later = DeepSupervisionLoss([Term(lambda head, _: head.mean()), Term(entropy, name="ce")])
    assert validate(identity(later, a=accuracy), logits, labels)["val/a"] == 1
    with pytest.raises(SupervisionError, match="ignore_index=255"):
        validate(identity(DeepSupervisionLoss(Wrapping(entropy)), a=accuracy), logits, labels)


def test_a_mask_of_rows_keeps_the_outputs_apart_and_one_on_a_later_term_is_not_the_metrics():
    head, valid = torch.tensor([[1.0, 2, 3], [9, 9, 9]]), torch.tensor([[True], [False]])
    masked = Term(HeatmapMSE(), target=0, mask=1, name="masked")
    scores = validate(identity(DeepSupervisionLoss(masked), e=MeanAbsoluteError(num_outputs=3)), head, 0 * head, valid)
    assert [scores[f"val/e_{i}"] for i in range(3)] == [1, 2, 3]
    both = DeepSupervisionLoss([Term(nn.L1Loss(), target=0), masked])
    assert validate(identity(both, e=MeanAbsoluteError()), head, 0 * head, valid)["val/e"] == 5.5
    assert validate(identity(DeepSupervisionLoss(masked), r=PearsonCorrCoef()), head, -head, valid)["val/r"] < -0.999


def test_a_class_that_only_a_later_term_leaves_out_still_counts():
    terms = [Term(nn.CrossEntropyLoss()), Term(nn.CrossEntropyLoss(ignore_index=0), name="foreground")]
    module = identity(DeepSupervisionLoss(terms), a=MulticlassAccuracy(2, average="micro"))
    assert validate(module, torch.tensor([[0.0, 5]] * 4), torch.tensor([0, 0, 0, 1]))["val/a"] == 0.25


def test_labels_that_metric_inputs_renumbers_are_not_taken_for_void():
    class Renumbering(DeepSupervisionModule):
        def metric_inputs(self, head, target, batch):
            return head[target != 0][:, 1:], target[target != 0] - 1

    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(ignore_index=0))
    module = Renumbering(criterion, nn.Identity(), metrics={"a": MulticlassAccuracy(2, average="micro")})
    scores = validate(module, torch.tensor([[0.0, 0, 5]] * 8), torch.tensor([0, 1, 2, 2, 1, 1, 1, 2]))
    assert scores["val/a"] == pytest.approx(3 / 7)


def test_a_wrapped_metric_gets_the_sigmoid_too():
    metric = ClasswiseWrapper(MultilabelAccuracy(2, average=None), labels=["a", "b"], prefix="of_")
    logits, labels = torch.tensor([[-3.0, 3], [0.2, 0.3]]), torch.tensor([[0.0, 1], [1, 1]])
    scores = validate(identity(DeepSupervisionLoss(nn.BCEWithLogitsLoss()), c=metric), logits, labels, batch_size=1)
    assert (scores["val/of_a"], scores["val/of_b"]) == (1, 1)


@pytest.mark.parametrize(
    ("input_of", "head_of"),
    [
        pytest.param(lambda n: (5, n, 1), lambda n: (n, 1), id="time first in"),
        pytest.param(lambda n: (n, 5), lambda n: (5, n, 3), id="time first out"),
        pytest.param(lambda n: (n, 5), lambda n: (5, n), id="a number for each time step"),
        pytest.param(lambda n: (5 * n, 3), lambda n: (n, 10), id="as many nodes as outputs"),
    ],
)
def test_each_sample_counts_once_on_whichever_axis(input_of, head_of):
    class Second(nn.Module):
        def forward(self, x, head):
            return head

    batches = [
        ((torch.zeros(input_of(n)), torch.zeros(head_of(n))), torch.full(head_of(n), v))
        for n, v in ((8, 0.0), (2, 10.0))
    ]
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.L1Loss()), Second())
    assert trainer().validate(module, DataLoader(batches, None), verbose=False)[0]["val/loss"] == pytest.approx(2)


def test_metrics_ask_for_main_where_named_heads_tie():
    class Refining(nn.Module):
        def forward(self, x):
            return {"coarse": x + 1, "refined": x}

    terms = [Term(nn.L1Loss(), heads="coarse", weights=[0.1]), Term(nn.MSELoss(), heads="refined")]
    module = DeepSupervisionModule(DeepSupervisionLoss(terms), Refining(), metrics=MeanAbsoluteError())
    with pytest.raises(SupervisionError, match="main="):
        validate(module, *torch.zeros(2, 2, 1, 4, 4))


@pytest.mark.parametrize(
    "pack",
    [
        pytest.param(lambda x: [x, x], id="a list of views"),
        pytest.param(lambda x: SimpleNamespace(x=x), id="an object"),
        pytest.param(lambda x: (torch.zeros(2, 9), x), id="edges first"),
        pytest.param(lambda x: (torch.zeros(()), x), id="a scalar first"),
    ],
)
def test_each_sample_counts_once_however_the_inputs_are_packed(pack):
    class Unpacking(nn.Module):
        def forward(self, first, x=None):
            return x if x is not None else first[0] if isinstance(first, list) else first.x

    batches = [(pack(torch.zeros(n, 2)), torch.full((n, 2), value)) for n, value in ((4, 0.0), (1, 10.0))]
    module = DeepSupervisionModule(DeepSupervisionLoss(nn.L1Loss()), Unpacking())
    scores = trainer().validate(module, DataLoader(batches, None, collate_fn=lambda batch: batch), verbose=False)
    assert scores[0]["val/loss"] == pytest.approx(2)


def test_validation_goes_through_a_criterions_own_forward_and_hooks():
    class OnLogs(DeepSupervisionLoss):
        def forward(self, outputs, targets):
            return super().forward(outputs, targets.log()) + 0.5

    x, hooked = torch.rand(4, 3), DeepSupervisionLoss(nn.L1Loss())
    hooked.register_forward_hook(lambda criterion, inputs, total: 3 * total)
    assert validate(identity(OnLogs(nn.L1Loss())), x, x.exp())["val/loss"] == pytest.approx(0.5)
    assert validate(identity(hooked), x, x + 1)["val/loss"] == pytest.approx(3)


def test_a_criterions_forward_that_calls_twice_leaves_the_metrics_right_and_one_that_needs_more_fails():
    class Twice(DeepSupervisionLoss):
        def forward(self, outputs, targets):
            return super().forward(outputs, targets) + super().forward(outputs, targets + 1)

    class Scaled(DeepSupervisionLoss):
        def forward(self, outputs, targets, *, scale):
            return scale * super().forward(outputs, targets)

    x = torch.rand(4, 3)
    scores = validate(identity(Twice(nn.L1Loss()), e=MeanAbsoluteError()), x, x + 1)
    assert (scores["val/loss"], scores["val/e"]) == pytest.approx((3, 1))
    with pytest.raises(TypeError, match="scale"):
        validate(identity(Scaled(nn.L1Loss())), x, x + 1)


def test_an_error_in_a_criterions_forward_ends_the_validation():
    class Failing(DeepSupervisionLoss):
        def forward(self, outputs, targets):
            raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        validate(identity(Failing(nn.L1Loss())), *torch.rand(2, 4, 3))


def test_a_last_batch_of_one_counts_once_where_heads_are_flattened():
    module = DeepSupervisionModule(
        DeepSupervisionLoss(lambda head, y: (head - y.flatten(0, 1)).abs().mean(), rescale="none"), nn.Flatten(0, 1)
    )
    y = torch.zeros(5, 7, 2).index_fill(0, torch.tensor(4), 10)
    assert validate(module, 0 * y, y)["val/loss"] == pytest.approx(2)
