"""What is stated is honoured or refused, and what can't be known is refused."""

import copy
import warnings
from collections import deque

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from deepsup import Breakdown, DeepSupervisionLoss, DeepSupervisionModule, SupervisionError, SupervisionWarning, Term
from deepsup.losses import BalancedBCE, DiceCE, ExternalLoss, HeatmapMSE
from deepsup.supervision._criterion import engine_of


def head(side=4, channels=1):
    return torch.randn(2, channels, side, side, requires_grad=True)


def mean(head, _):
    return head.mean()


def main_of(outputs, **options):
    predicted = DeepSupervisionModule(DeepSupervisionLoss(mean, **options), nn.Identity()).predict_step([outputs])
    return next(name for name, each in outputs.items() if each is predicted)


@pytest.mark.parametrize("name", ["aux", "aux1", "aux_logits", "side5", "side_2"])
@pytest.mark.parametrize("side", [2, 4])
def test_a_head_named_like_a_side_head_is_never_the_default_beside_another(name, side):
    assert main_of({name: head(side), "out": head(2)}) == "out"
    assert main_of({name: head(side), "out": head(2)}, main=name) == name


def test_the_finest_head_is_the_main_one_and_a_tie_leaves_none():
    assert main_of({"side1": head(4), "side2": head(2)}) == "side1"
    assert main_of({"out": head(2), "sidewalk": head(4)}) == "sidewalk"
    assert main_of({"fine": head(4), "main": head(2)}) == "main"
    with pytest.raises(SupervisionError, match=r"'coarse', 'refined' are equally fine.*main="):
        main_of({"coarse": head(), "refined": head()})


def test_side_weight_needs_no_main_head_where_each_task_has_a_finest():
    terms = [Term(mean, heads="seg/*", target="a"), Term(mean, heads="depth/*", target="b")]
    outputs = {"seg": [head(), head(2)], "depth": [head(), head(2)]}
    weights = DeepSupervisionLoss(terms, side_weight=0).breakdown(outputs, {"a": 0, "b": 0}).weights
    assert weights == {"seg/0": 1, "seg/1": 0, "depth/0": 1, "depth/1": 0}


def test_a_warning_made_an_error_is_raised_every_time():
    criterion = DeepSupervisionLoss(mean)
    for _ in range(2):
        with warnings.catch_warnings(), pytest.raises(SupervisionWarning):  # noqa: PT012
            warnings.simplefilter("error")
            criterion({"out": head(), "aux": head().detach()})


@pytest.mark.parametrize(
    ("target", "weight"),
    [
        (lambda _, t: t["depth"].log(), 1),
        (lambda out, t: t["depth"].to(out["seg"]).expand(len(out["seg"]), *out["seg"].shape[1:]), 1),
        (lambda out, _: out["labels"], 1),
        (lambda out, _: out["seg"], 0),
        (lambda out, t: torch.where(out["seg"].detach() > 0, t["depth"], 0), 0),
        (lambda out, _: torch.from_numpy(out["seg"].detach().numpy()), 0),
    ],
    ids=["labels", "only the heads' form", "labels handed through", "a head", "a mixture", "through NumPy"],
)
def test_side_weight_turns_a_teacher_off_and_no_task(target, weight):
    targets = {"seg": torch.rand(2, 1, 4, 4), "depth": torch.rand(2, 1, 4, 4)}
    terms = [Term(nn.L1Loss(), heads="seg", target="seg"), Term(nn.L1Loss(), heads="other", target=target)]
    outputs = {"seg": head(), "other": head(2), "labels": targets["depth"]}
    assert DeepSupervisionLoss(terms, side_weight=0).breakdown(outputs, targets).weights == {"seg": 1, "other": weight}


def test_a_teacher_on_the_main_head_is_a_side_term_unless_it_is_the_only_one():
    taught = Term(nn.L1Loss(), heads="out", target=lambda out, _: out["big"], name="distil")
    outputs, target = {"out": head(), "big": head()}, torch.rand(2, 1, 4, 4)
    both = DeepSupervisionLoss([taught, Term(nn.L1Loss(), heads="out")], side_weight=0)
    assert both.breakdown(outputs, target).weights == {"distil/out": 0, "out": 1}
    assert DeepSupervisionLoss(taught, side_weight=0).breakdown(outputs).weights == {"distil/out": 1}


def test_an_argument_set_afterwards_is_honoured_or_refused():
    criterion, outputs = DeepSupervisionLoss(mean), [head(), head(2)]
    for owner, name in [
        (criterion, "weights"),
        (criterion, "main"),
        (criterion.terms[0], "heads"),
    ]:
        with pytest.raises(AttributeError, match=f"reads {name}= once"):
            setattr(owner, name, "0")
    with pytest.raises(AttributeError, match=r"terms\[0\]\.loss"):
        criterion.loss = nn.L1Loss()
    assert (criterion.main, criterion.weights, criterion.terms[0].heads) == (None, "equal", "**")
    criterion(outputs)
    criterion.terms[0].loss = lambda head, _: head.sum()
    assert_close(criterion(outputs), outputs[0].sum() + outputs[1].sum())
    criterion.side_weight = 0
    assert_close(criterion(outputs), outputs[0].sum())
    criterion.side_weight, criterion.combine = 1, nn.Linear(2, 1)
    assert_close(criterion(outputs), criterion.combine(torch.stack([each.sum() for each in outputs]))[0])
    criterion.combine = None
    criterion.terms.append(Term(mean, heads="1", name="again"))
    assert list(criterion.breakdown(outputs).losses) == ["0", "1", "again/1"]
    assert not criterion.state_dict()


def test_a_subclass_may_keep_an_argument_under_its_name():
    class Own(DeepSupervisionLoss):
        def __init__(self, weights):
            super().__init__(mean, weights=weights)
            self.weights = weights

    assert Own([1, 2]).weights == [1, 2]


def test_a_step_is_planned_anew_when_the_heads_change():
    criterion = DeepSupervisionLoss(mean, weights="halving")
    for sides, weights in [((4, 2), [1, 0.5]), ((4, 2), [1, 0.5]), ((2, 4), [0.5, 1]), ((2, 4, 8), [0.25, 0.5, 1])]:
        outputs = [head(side) for side in sides]
        assert_close(criterion(outputs), sum(w * h.mean() for w, h in zip(weights, outputs, strict=True)))


def test_a_breakdown_has_four_fields():
    assert Breakdown(torch.zeros(()), {}, {"a": 1.0}, {}).weights == {"a": 1.0}


def test_a_copy_has_no_listeners_and_one_scorer_excludes_another():
    criterion, heard = DeepSupervisionLoss(mean), []
    engine = engine_of(criterion)
    with engine.listening(heard.append), engine.scoring_with(lambda entries: ({}, None)):
        assert copy.deepcopy(criterion)(torch.ones(1, requires_grad=True)) == 1
        with pytest.raises(SupervisionError, match="already scored"), engine.scoring_with(print):
            pass
    criterion(head())
    assert heard == []


@pytest.mark.parametrize("kind", [DiceCE, BalancedBCE, HeatmapMSE])
def test_heads_of_one_size_share_a_prepared_target(kind, monkeypatch):
    prepared, stages = [], kind._stages
    monkeypatch.setattr(kind, "_stages", lambda *given: prepared.append(given[1].shape[-1]) or stages(*given))
    outputs = [[head(4, 2), head(2, 2)] for _ in range(3)]
    DeepSupervisionLoss(kind())(outputs, torch.rand(2, 2, 4, 4))
    assert prepared == [4, 2]


def test_limits_hold_for_stacks_and_empty_containers():
    with pytest.raises(SupervisionError, match="over 10,000 heads"):
        DeepSupervisionLoss(mean, stack_dim=0)(torch.zeros(1, 1, requires_grad=True).expand(10**6, 1))
    with pytest.raises(SupervisionError, match="over 10,000 heads"):
        DeepSupervisionLoss(mean, stack_dim=0)([torch.zeros(6000, 1, requires_grad=True)] * 2)
    with pytest.raises(SupervisionError, match="over 100,000 containers"):
        DeepSupervisionLoss(mean)([head(), *([] for _ in range(200_000))])


def test_a_product_refuses_a_head_of_weight_0_and_a_sum_does_not():
    scalarization = pytest.importorskip("torchjd.scalarization")
    outputs, target = [head(), head(), head()], torch.zeros(2, 1, 4, 4)
    with pytest.raises(SupervisionError, match=r"'2' has weight 0.*exclude="):
        DeepSupervisionLoss(nn.MSELoss(), weights=[1, 1, 0], combine=scalarization.GeometricMean())(outputs, target)
    excluded = DeepSupervisionLoss(nn.MSELoss(), exclude="2", combine=scalarization.GeometricMean())(outputs, target)
    assert_close(excluded, (outputs[0].square().mean() * outputs[1].square().mean()).sqrt())
    uncertainty = scalarization.UW(3)
    uncertainty.log_var.data[2] = -30  # as after a long run with that head idle
    assert DeepSupervisionLoss(nn.MSELoss(), weights=[1, 1, 0], combine=uncertainty)(outputs, target).isfinite()


def both_outputs(head, target):
    return (head["a"] * head["b"]).sum(), {"a": head["b"], "b": head["a"]}


@pytest.mark.parametrize(
    ("loss", "options", "outputs", "target", "fix"),
    [
        (nn.MSELoss(), {}, head(), {"depth": 1, "valid": 2}, "one of 'depth', 'valid' with target="),
        (HeatmapMSE(), {}, head(), {"depth": 1, "valid": 2}, "one of 'depth', 'valid' with target="),
        (lambda h, t: (h - t).sum(), {}, head(), {"depth": 1, "valid": 2}, "one of 'depth', 'valid' with target="),
        (nn.MSELoss(), {"stack_dim": 0}, head().expand(3, -1, -1, -1, -1), torch.ones(3, 2, 1, 4, 4), "one copy"),
        (HeatmapMSE(), {"stack_dim": 0}, head().expand(2, -1, -1, -1, -1), torch.ones(2, 2, 1, 4, 4), "one copy"),
        (nn.CrossEntropyLoss(), {}, head(5)[:, 0, :3], torch.zeros(2, 3).long(), "class_dim=-1"),
        (DiceCE(), {"rescale": "none"}, head(5)[:, 0, :3], torch.zeros(2, 3).long(), "class_dim=-1"),
        (nn.CrossEntropyLoss(), {}, [head(4, 3)], torch.zeros(2, 4, 4), r"target\.long\(\)"),
        (nn.CrossEntropyLoss(), {}, head(4, 3), torch.zeros(2, 1, 4, 4), r"squeeze\(1\)"),
        (ExternalLoss(both_outputs), {}, {"a": head(), "b": head()}, None, r"heads='\.'"),
    ],
)
def test_messages_name_the_right_fix(loss, options, outputs, target, fix):
    with pytest.raises(SupervisionError, match=fix):
        DeepSupervisionLoss(loss, **options)(outputs, target)


def test_side_weight_knows_the_main_heads_labels_behind_a_callable():
    outputs, targets = {"out": head(), "aux": head()}, {"y": torch.rand(2, 1, 4, 4)}

    def weights(main_target, target):
        terms = [Term(nn.L1Loss(), heads="out", target=main_target), Term(nn.L1Loss(), heads="aux", target=target)]
        return DeepSupervisionLoss(terms, side_weight=0).breakdown(outputs, targets).weights

    assert (
        weights("y", lambda _, t: t["y"]) == weights(lambda _, t: t["y"], lambda _, t: t["y"]) == {"out": 1, "aux": 0}
    )
    with pytest.raises(SupervisionError, match="main head's labels"):
        weights("y", lambda _, t: t["y"].round())


def test_telling_a_teacher_draws_no_random_number_and_keeps_eval_mode_apart():
    def target(outputs, labels):
        return outputs.get("big", labels) + 0 * torch.rand(())

    terms = [Term(nn.L1Loss(), heads="out"), Term(nn.L1Loss(), heads="small", target=target)]
    criterion, labels = DeepSupervisionLoss(terms, main="out", side_weight=0), torch.rand(2, 1, 4, 4)
    outputs = {"out": head(), "small": head(), "big": head()}
    with torch.no_grad(), pytest.raises(SupervisionError, match="main head's labels"):
        criterion({"out": head(), "small": head()}, labels)
    state = torch.get_rng_state()
    assert criterion.breakdown(outputs, labels).weights == {"out": 1, "small": 0}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_tie_in_a_second_task_is_refused():
    terms = [Term(mean, heads="seg", target="a"), Term(mean, heads="depth/*", target="b")]
    with pytest.raises(SupervisionError, match="'depth/0', 'depth/1' tie"):
        DeepSupervisionLoss(terms, side_weight=0)({"seg": head(), "depth": [head(2), head(2)]}, {"a": 0, "b": 0})


@pytest.mark.parametrize("pack", [reversed, deque, lambda heads: dict(enumerate(heads)).values()])
def test_heads_in_a_container_that_is_not_walked_are_refused(pack):
    with pytest.raises(SupervisionError, match="at 'aux'"):
        DeepSupervisionLoss(mean)({"out": head(), "aux": pack([head()])})


def test_a_loss_that_edits_its_target_is_refused():
    with pytest.raises(SupervisionError, match="changes its target in place"):
        DeepSupervisionLoss(lambda head, target: (head - target.mul_(2)).mean())(head(), torch.ones(2, 1, 4, 4))


def test_it_runs_under_activation_checkpointing():
    criterion, x, labels = DeepSupervisionLoss(nn.CrossEntropyLoss()), head(4, 2), torch.randint(2, (2, 4, 4))
    checkpoint(criterion, x, labels, use_reentrant=False).backward()
    assert_close(x.grad, torch.autograd.grad(criterion(x, labels), x)[0])
