"""What validation reports: which head, on which labels, and averaged over what."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import ClasswiseWrapper, MeanAbsoluteError, PearsonCorrCoef
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy, MulticlassJaccardIndex, MultilabelAccuracy

from deepsup import (
    Anneal,
    DeepSupervisionLoss,
    DeepSupervisionModule,
    SupervisionError,
    SupervisionWarning,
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


class OwnValidation(DeepSupervisionModule):
    def validation_step(self, batch, batch_idx):
        return super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("best_is", ["there", "gone", "unreadable", "behind a step of the user's"])
def test_a_resume_from_version_0_1_scores_its_best_anew(tmp_path, best_is):
    best_is_there, kind = best_is != "gone", OwnValidation if "user" in best_is else DeepSupervisionModule
    data = DataLoader(TensorDataset(pixels(8)[0], half_ignored()), 1)

    def fit(epochs, rate, resume=None):
        optimizer = lambda parameters: torch.optim.SGD(parameters, 0.1)  # noqa: E731
        module = regressor(
            loss=nn.CrossEntropyLoss(ignore_index=9), rescale="auto", optimizer=optimizer, module_class=kind
        )
        module.model.register_forward_hook(
            lambda _, __, heads: [rate * head for head in heads] if module.training else None
        )
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "best", "val/loss", enable_version_counter=False)
        stopper = pl.callbacks.EarlyStopping("val/loss", patience=9)
        run = trainer(max_epochs=epochs, callbacks=[saver, stopper], enable_checkpointing=True)
        run.fit(module, data, data, ckpt_path=resume)
        return run, saver, stopper

    run, saver, _ = fit(1, 1)
    best = saver.best_model_score.item()
    old = torch.load(saver.best_model_path)
    del old["deepsup"]["by_pixels"], old["deepsup"]["heads"]
    for state in old["callbacks"].values():  # a mean over samples, of which half are 0
        halved = {
            key: value / 2 for key, value in state.items() if key in ("best_model_score", "kth_value", "best_score")
        }
        state.update(
            halved, **{"best_k_models": {saver.best_model_path: torch.tensor(best / 2)}} if "kth_value" in state else {}
        )
    torch.save(old, tmp_path / "old.ckpt")
    if not best_is_there:
        (tmp_path / "best.ckpt").unlink()
    if best_is == "unreadable":
        torch.save(old | {"hyper_parameters": nn.Identity()}, tmp_path / "best.ckpt")

    is_exact = best_is in ("there", "gone")
    with nullcontext() if is_exact else pytest.warns(SupervisionWarning, match="by estimate"):
        run, saver, stopper = fit(2, -30, tmp_path / "old.ckpt")  # an epoch that makes it worse
    latest = run.callback_metrics["val/loss"].item()
    assert latest > best
    assert saver.best_model_score == stopper.best_score
    assert saver.best_model_score == pytest.approx(best if best_is_there else latest, rel=1e-5 if is_exact else 0.2)
    assert torch.load(tmp_path / "best.ckpt", weights_only=False)["global_step"] == (8 if best_is_there else 16)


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
    with pytest.warns(SupervisionWarning, match="not with labels"):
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

    with pytest.warns(SupervisionWarning, match="metrics_at='target'"):
        assert score() == 1
    assert score(metrics_at="head") == score(Own) == 1
    assert score(metrics_at="target") == score(Own, metrics_at="target") == score(rescale="output") == truth < 0.9
    assert score(rescale="crop") == score(rescale="crop", metrics_at="target")
    with pytest.raises(SupervisionError, match="can't undo the callable"):
        score(rescale=lambda target, size: target[:, 2::4, 2::4], metrics_at="target")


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
def test_metrics_leave_out_what_the_loss_ignores_or_say_so(void):
    labels = torch.randint(1, 3, (4, 4, 4))
    logits = F.one_hot(labels, 3).movedim(-1, 1).float()
    labels[:, 0] = void
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(ignore_index=void))
    metrics = {"accuracy": MulticlassAccuracy(3, average="micro"), "iou": MulticlassJaccardIndex(3)}
    scores = validate(identity(criterion, **metrics), logits, labels)
    assert (scores["val/accuracy"], scores["val/iou"], metrics["iou"].ignore_index) == (1, 1, None)
    depth = DeepSupervisionLoss(BalancedBCE(ignore_index=void))
    with pytest.warns(SupervisionWarning, match="'MeanAbsoluteError' may count it"):
        validate(
            identity(depth, mae=MeanAbsoluteError()),
            logits[:, :1],
            labels[:, None].float().clamp(max=max(void, 1)).where(labels[:, None] == void, 1),
        )


def test_binary_metrics_take_no_small_logit_for_a_probability_nor_the_reverse():
    def accuracy(*values):
        module = identity(DeepSupervisionLoss(nn.BCEWithLogitsLoss()), accuracy=BinaryAccuracy())
        head = torch.tensor(values)[:, None]
        return validate(module, head, (head > 0.15).float(), batch_size=1)["val/accuracy"]

    assert accuracy(-3.0, 0.2) == accuracy(0.1, 0.9) == 1
    with pytest.warns(SupervisionWarning, match="took them for probabilities"):
        accuracy(0.2, -3.0)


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
        ([Term(L1, target=0, weights={"coarse": 0.3})], "'refined' looks more like it"),
        ([Term(L1, heads="small", target=0), Term(L1, heads="coarse", target=1, weights=0.01)], "'small' looks more"),
        ([Term(L1, target=1, name="distil"), Term(L1, target=0)], "different targets"),
        ([Term(HeatmapMSE(), target=0, mask=lambda out, t: out["coarse"] > 0)], "mask= of head 'coarse'"),
        (
            [Term(L1, heads="coarse", target=lambda o, t: t[0].max(o["coarse"])), Term(L1, heads="small", target=1)],
            "not with labels",
        ),
    ],
)
def test_metrics_that_may_be_of_another_head_or_target_are_said(terms, message):
    module = DeepSupervisionModule(DeepSupervisionLoss(terms), Named(), metrics={"mae": MeanAbsoluteError()})
    with pytest.warns(SupervisionWarning, match=message):
        validate(module, *torch.randn(3, 2, 1, 4, 4))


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
    with pytest.warns(SupervisionWarning, match="ignore_index=255"):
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


def test_a_heavier_head_under_a_term_of_its_own_casts_doubt_on_the_main_one():
    class Refining(nn.Module):
        def forward(self, x):
            return {"coarse": x + 1, "refined": x}

    terms = [Term(nn.L1Loss(), heads="coarse", weights=[0.1]), Term(nn.MSELoss(), heads="refined")]
    module = DeepSupervisionModule(DeepSupervisionLoss(terms), Refining(), metrics=MeanAbsoluteError())
    with pytest.warns(SupervisionWarning, match="refined"):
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


def test_a_criterions_forward_that_calls_twice_or_needs_more_leaves_the_metrics_right():
    class Twice(DeepSupervisionLoss):
        def forward(self, outputs, targets):
            return super().forward(outputs, targets) + super().forward(outputs, targets + 1)

    class Scaled(DeepSupervisionLoss):
        def forward(self, outputs, targets, *, scale):
            return scale * super().forward(outputs, targets)

    x = torch.rand(4, 3)
    scores = validate(identity(Twice(nn.L1Loss()), e=MeanAbsoluteError()), x, x + 1)
    assert (scores["val/loss"], scores["val/e"]) == pytest.approx((3, 1))
    with pytest.warns(SupervisionWarning, match="leaves out Scaled.forward"):
        assert validate(identity(Scaled(nn.L1Loss())), x, x + 1)["val/loss"] == pytest.approx(1)


def test_a_last_batch_of_one_counts_once_where_heads_are_flattened():
    module = DeepSupervisionModule(
        DeepSupervisionLoss(lambda head, y: (head - y.flatten(0, 1)).abs().mean(), rescale="none"), nn.Flatten(0, 1)
    )
    y = torch.zeros(5, 7, 2).index_fill(0, torch.tensor(4), 10)
    assert validate(module, 0 * y, y)["val/loss"] == pytest.approx(2)
