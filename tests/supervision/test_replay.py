"""Eval mode replays the last training step, or refuses."""

from functools import reduce
from itertools import product

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from deepsup import Anneal, DeepSupervisionLoss, DeepSupervisionModule, SupervisionError, Term, gather
from deepsup.losses import DiceCE, HeatmapMSE


def head(side=4, value=1.0):
    return torch.full((1, 1, side, side), float(value), requires_grad=True)


def mean(head, _):
    return head.mean()


def in_eval(criterion, outputs, targets=None):
    with torch.no_grad():
        return criterion.breakdown(outputs, targets)


# A network is a tree of lists and dicts whose leaves are the sides of its heads.
networks = st.recursive(
    st.sampled_from([1, 2, 4]),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=4) | st.dictionaries(st.sampled_from(["a", "b", "c"]), parts, min_size=1)
    ),
    max_leaves=7,
).filter(lambda tree: not isinstance(tree, int))


def items(tree):
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def paths(tree, path=()):
    if not isinstance(tree, list | dict):
        return [path]
    return [leaf for key, part in items(tree) for leaf in paths(part, (*path, key))]


def build(tree, leaf, path=()):
    if not isinstance(tree, list | dict):
        return leaf(path, tree)
    parts = {key: build(part, leaf, (*path, key)) for key, part in items(tree)}
    return parts if isinstance(tree, dict) else list(parts.values())


def spelled(tree, path, draw):
    """A pattern for the head, with each position counted from either end."""
    levels = []
    for key in path:
        levels.append(str(key - len(tree) if isinstance(key, int) and draw(st.booleans()) else key))
        tree = tree[key]
    return "/".join(levels)


def thinned(tree, main, draw):
    """What a network may return in eval mode: fewer keys, one end of a list, or one head for a container.

    It keeps the answer, and from a list that the answer is an end of, that end.
    """
    if not isinstance(tree, list | dict):
        return tree
    if main and draw(st.integers(0, 3)) == 0:
        return reduce(lambda part, key: part[key], main, tree)
    keys = [key for key, _ in items(tree)]
    if isinstance(tree, dict):
        keys = [key for key in draw(st.permutations(keys)) if (main and key == main[0]) or draw(st.booleans())] or keys
    else:
        count = draw(st.integers(1, len(keys)))
        starts = [i for i in range(len(keys) - count + 1) if not main or i <= main[0] < i + count]
        keys = keys[(start := draw(st.sampled_from(starts))) : start + count]
    parts = {key: thinned(tree[key], main[1:] if main and key == main[0] else None, draw) for key in keys}
    return parts if isinstance(tree, dict) else list(parts.values())


@settings(max_examples=1500)
@given(networks, st.sampled_from(["list", "dict"]), st.booleans(), st.booleans(), st.booleans(), st.data())
def test_a_head_gets_the_weight_and_target_of_training_or_is_refused(tree, form, stated, is_given, masked, data):
    """Each head, and its target and mask, hold its number, so that the loss shows what it was paired with."""
    order, draw = paths(tree), data.draw
    outputs = build(tree, lambda path, side: head(side, order.index(path)))
    targets = build(tree, lambda path, side: head(side, order.index(path)).detach())
    sides = [reduce(lambda part, key: part[key], path, tree) for path in order]
    main = draw(st.sampled_from(order)) if stated else order[sides.index(max(sides))]
    weights = [2.0 + i for i in range(len(order))]
    by_pattern = {spelled(tree, path, draw): weight for path, weight in zip(order, weights, strict=True)}

    def loss(head, target, mask=None):
        seen = {"target": target.mean()} if is_given else {}
        return head.mean(), seen | ({"mask": mask.mean()} if is_given and masked else {})

    criterion = DeepSupervisionLoss(
        loss,
        main=spelled(tree, main, draw) if stated else None,
        weights=weights if form == "list" else by_pattern,
        rescale="given" if is_given else "none",
        target="targets",
        mask="targets" if is_given and masked else None,
    )
    assert list(criterion.breakdown(outputs, {"targets": targets}).weights.values()) == weights
    returned = thinned(outputs, main, draw)
    try:
        result = in_eval(criterion, returned, {"targets": targets})
    except SupervisionError:
        assert not (stated and isinstance(returned, torch.Tensor))
    else:
        assert len(result.losses) == len(gather(returned))
        for name, number in result.losses.items():
            assert result.weights[name] == weights[int(number)]
            assert all(part == number for key, part in result.parts.items() if key.rpartition("/")[0] == name)


@given(st.integers(2, 5), st.integers(1, 5), st.sampled_from(["0", "-1"]), st.booleans(), st.booleans())
@example(4, 2, "-1", True, True)
def test_the_main_heads_end_of_a_list_needs_no_word(count, came, main, trained, is_given):
    heads, weights = [head(value=i) for i in range(count)], [0.1 * (i + 1) for i in range(count)]
    options = {"rescale": "given"} if is_given else {}
    criterion = DeepSupervisionLoss(nn.L1Loss() if is_given else mean, weights=weights, main=main, **options)
    targets = [each.detach() for each in heads] if is_given else None
    if trained:
        criterion(heads, targets)
    came = came if trained else 1
    part = slice(0, came) if main == "0" else slice(-came, None)
    result = in_eval(criterion, heads[part], targets)
    assert list(result.weights.values()) == weights[part]
    assert not is_given or result.total == 0


def test_tags_keep_the_names_that_came():
    criterion = DeepSupervisionLoss(mean, weights=[0.1, 0.2, 0.5, 1])
    heads = [head(side) for side in (1, 2, 4, 8)]
    criterion(heads)
    assert in_eval(criterion, heads[2:]).weights == {"0": 0.5, "1": 1}
    assert in_eval(criterion, heads[3:]).weights == {"0": 1}
    assert in_eval(criterion, heads[3]).weights == {"main": 1}


def test_given_targets_may_be_as_few_as_the_heads():
    heads = [head(value=i) for i in range(4)]
    criterion = DeepSupervisionLoss(nn.L1Loss(), rescale="given", main="-1")
    criterion(heads, heads)
    for returned, targets in [(heads[2:], heads[2:]), (heads[3], heads[3:]), (heads[3], heads[3]), (heads[3], heads)]:
        assert in_eval(criterion, returned, targets).total == 0


def test_a_longer_list_keeps_its_last_head_as_the_answer():
    criterion = DeepSupervisionLoss([Term(mean, weights={"0": 5}), Term(mean, heads="-1", name="last")], main="-1")
    criterion([head(), head()])
    assert in_eval(criterion, [head(), head(), head()]).weights == {"0": 5, "1": 1, "2": 1, "last/2": 1}


def test_a_bare_tensor_takes_the_term_of_the_default_main_head():
    criterion = DeepSupervisionLoss([Term(mean, heads="low", weights=9), Term(lambda h, _: h.sum(), heads="out")])
    criterion({"low": head(2), "out": head(4)})
    assert in_eval(criterion, head(4)).losses == {"main": 16}


@pytest.mark.parametrize(
    ("options", "trained_on", "returned"),
    [
        ({"weights": [1, 2, 3], "main": "1"}, [head()] * 3, [head()] * 2),
        ({"weights": [1, 2, 3]}, [head()] * 3, head()),
        ({"weights": [1, 2, 3]}, None, head()),
        ({"weights": {"out": 2}}, None, head()),
        ({"weights": {"0": 2, "3": 5}, "main": "-1"}, None, [head()] * 2),
        ({"weights": [1, 0.4]}, [head(2), head(4)], head(2)),
        ({"weights": [1, 2]}, {"a": head(), "b": head()}, {"c": head(), "d": head()}),
    ],
    ids=["main in the middle", "a tie", "a list untrained", "a dict untrained", "past the end", "coarse", "renamed"],
)
def test_what_would_be_a_guess_that_matters_is_refused(options, trained_on, returned):
    criterion = DeepSupervisionLoss(mean, **options)
    if trained_on is not None:
        criterion(trained_on)
    with pytest.raises(SupervisionError, match=r"main=|weights=|heads="):
        in_eval(criterion, returned)


def test_a_guess_that_changes_nothing_is_not_refused():
    for weights in ("halving", [2, 2, 2]):
        criterion = DeepSupervisionLoss(mean, weights=weights)
        criterion([head()] * 3)
        assert len(in_eval(criterion, [head()] * 2).losses) == 2
        assert len(in_eval(criterion, head()).losses) == 1
    assert in_eval(DeepSupervisionLoss(mean, weights={"aux_*": 0.3}), head()).weights == {"main": 1}


def test_a_plain_reload_is_told_how_to_place_a_named_main_head():
    with pytest.raises(SupervisionError, match=r"weights= as a dict.*checkpoint"):
        in_eval(DeepSupervisionLoss(mean, weights=[1, 2], main="fuse"), head())


def test_before_training_a_stack_is_what_the_loss_accepts():
    stack, target = torch.randn(2, 2, 3, 16, 16), torch.rand(2, 3, 16, 16)
    for loss in (HeatmapMSE(), nn.MSELoss()):
        criterion = DeepSupervisionLoss(loss, stack_dim=1, main="-1")
        assert list(in_eval(criterion, stack, target).losses) == ["0", "1"]
        assert list(in_eval(criterion, stack[:, 1], target).losses) == ["-1"]
    volume = torch.randint(2, (2, 3, 16, 16))
    assert list(in_eval(DeepSupervisionLoss(nn.CrossEntropyLoss(), stack_dim=1), stack, volume).losses) == ["main"]
    with pytest.raises(SupervisionError, match="one head or a stack"):
        in_eval(DeepSupervisionLoss(DiceCE(), stack_dim=1), stack, volume)


def test_a_stack_inside_a_container_may_come_as_one_head():
    stack, target = torch.randn(2, 3, 4, 8, 8, requires_grad=True), torch.randn(2, 4, 8, 8)
    criterion = DeepSupervisionLoss(nn.MSELoss(), stack_dim=1, main="seg/-1", weights=[1, 2, 3])
    criterion({"seg": stack}, target)
    assert_close(in_eval(criterion, {"seg": stack[:, 2]}, target).total, 3 * nn.MSELoss()(stack[:, 2], target))


def test_a_weight_that_starts_at_0_leaves_no_constant_loss():
    outputs = {"main": head(value=3), "tap": head()}
    rising = DeepSupervisionLoss(mean, weights={"main": Anneal(0, 2)})
    rising(outputs)
    assert in_eval(rising, outputs["main"]).total == 6
    assert in_eval(rising, outputs).total == 7
    never = DeepSupervisionLoss(mean, weights={"main": 0, "tap": Anneal(1, 2)})
    never(outputs)
    assert DeepSupervisionModule(never, nn.Identity()).validation_step((outputs["main"].detach(), None), 0) is None


def test_a_smaller_validation_image_leaves_the_main_head_what_it_is():
    criterion = DeepSupervisionLoss(mean, weights=[0.25, 0.5, 1])
    criterion([head(8), head(16), head(32)], torch.zeros(1, 1, 32, 32))
    assert in_eval(criterion, head(16), torch.zeros(1, 1, 16, 16)).weights == {"main": 1}


def test_patterns_that_count_from_the_main_heads_end_need_no_training_step():
    criterion = DeepSupervisionLoss(mean, weights={"-1": 4, "-2": 3, "-3": 2}, main="-1")
    assert in_eval(criterion, [head(), head()]).weights == {"0": 3, "1": 4}


LOGITS, FEATURES = torch.zeros(2, 3, requires_grad=True), torch.zeros(2, 9)


@pytest.mark.parametrize(
    ("trained_on", "returned"),
    [
        ({"out": LOGITS, "aux": LOGITS}, {"out": LOGITS, "probabilities": LOGITS}),
        (LOGITS, (LOGITS, LOGITS)),
        ([LOGITS, LOGITS], [LOGITS, FEATURES]),
    ],
)
def test_what_only_eval_mode_returns_is_refused(trained_on, returned):
    criterion, labels = DeepSupervisionLoss(nn.CrossEntropyLoss()), torch.tensor([0, 1])
    criterion(trained_on, labels)
    with pytest.raises(SupervisionError, match="which training did not"):
        in_eval(criterion, returned, labels)


def test_a_teacher_that_reads_fewer_outputs_is_refused():
    def taught(teacher, **options):
        terms = [
            Term(mean),
            Term(lambda head, target: (head - target).mean(), target=teacher, rescale="none", name="kd", **options),
        ]
        criterion = DeepSupervisionLoss(terms, main="-1")
        criterion({"a": head(), "b": head()} if options.get("heads") else [head(), head()])
        return in_eval(criterion, head())

    with pytest.raises(SupervisionError, match="a sample of a bare tensor"):
        taught(lambda out, _: out[-1])
    assert list(taught(lambda out, _: out[-1], exclude="-1").losses) == ["1"]
    with pytest.raises(SupervisionError, match="teacher="):
        taught(lambda out, _: out["b"], heads="*")


def test_decoded_boxes_beside_the_heads_are_refused_until_infer_drops_them():
    levels, decoded = [torch.ones(1, 3, side, side, 6, requires_grad=True) for side in (8, 4, 2)], torch.ones(1, 252, 6)
    criterion = DeepSupervisionLoss(mean)
    criterion(levels)
    with pytest.raises(SupervisionError, match=r"\(1, 252, 6\) as '0'.*heads=.*main=.*infer"):
        in_eval(criterion, (decoded, levels))
    assert in_eval(criterion, levels).total == 3


def test_an_extra_output_that_the_terms_leave_out_is_passed_over():
    criterion, labels = DeepSupervisionLoss(nn.CrossEntropyLoss(), heads=["out", "aux"]), torch.tensor([0, 1])
    criterion({"out": LOGITS, "aux": LOGITS}, labels)
    assert list(in_eval(criterion, {"features": FEATURES, "out": LOGITS}, labels).losses) == ["out"]


def by_count(heads):
    return [len(heads) + i for i in range(4)]


@pytest.mark.parametrize(
    ("weights", "finest_first"), [("nnunet", True), *product(["monai", "halving", by_count], [True, False])]
)
def test_fewer_heads_keep_the_weights_that_a_preset_or_a_callable_gave_them(weights, finest_first):
    heads, part = [head(side) for side in (8, 4, 2, 1)], slice(0, 2) if finest_first else slice(2, 4)
    heads, criterion = heads if finest_first else heads[::-1], DeepSupervisionLoss(mean, weights=weights)
    trained = list(criterion.breakdown(heads).weights.values())
    assert list(in_eval(criterion, heads[part]).weights.values()) == trained[part]
    alone = in_eval(criterion, heads[0 if finest_first else -1]).weights
    assert alone == {"main": trained[0 if finest_first else -1] if callable(weights) else 1}


def test_after_a_plain_reload_a_lone_head_needs_its_position():
    criterion, heads = DeepSupervisionLoss(mean, weights=[0.2, 0.5, 1]), [head(1), head(2), head(4)]
    criterion(heads)
    assert in_eval(criterion, heads[-1]).weights == {"main": 1}
    (reloaded := DeepSupervisionLoss(mean, weights=[0.2, 0.5, 1])).load_state_dict(criterion.state_dict())
    with pytest.raises(SupervisionError, match="give main= as the lone head"):
        in_eval(reloaded, heads[-1])
    assert in_eval(DeepSupervisionLoss(mean, weights=[0.2, 0.5, 1], main="-1"), heads[-1]).weights == {"-1": 1}


def test_a_longer_list_is_refused_a_list_of_weights():
    criterion = DeepSupervisionLoss(mean, weights=[1, 2], main="-1")
    criterion([head(), head()])
    with pytest.raises(SupervisionError, match="2 weights for 3 heads"):
        in_eval(criterion, [head()] * 3)


def test_a_head_that_only_an_earlier_step_had_is_no_extra():
    criterion = DeepSupervisionLoss(mean)
    criterion({"main": head(), "a": head()})
    criterion({"main": head(), "b": head()})
    assert set(in_eval(criterion, {"main": head(), "a": head(), "b": head()}).losses) == {"main", "a", "b"}


def test_a_loss_of_the_whole_output_gets_the_tensor_that_replaces_it():
    criterion = DeepSupervisionLoss(
        lambda output, _: sum(map(torch.mean, gather(output).values())), heads=".", weights=2
    )
    criterion([head(), head()])
    assert (in_eval(criterion, head()).total, in_eval(criterion, [head()]).total) == (2, 2)


def test_a_lone_main_head_that_no_term_scores_is_refused():
    criterion = DeepSupervisionLoss(mean, exclude="main")
    criterion({"main": head(), "tap": head()})
    with pytest.raises(SupervisionError, match="eval_heads=True"):
        in_eval(criterion, head())


def test_given_targets_go_by_size_before_training():
    criterion, targets = DeepSupervisionLoss(nn.L1Loss(), rescale="given"), [head(2, 5), head(4, 7)]
    assert in_eval(criterion, head(4, 7), targets).total == 0
    with pytest.raises(SupervisionError, match="main="):
        in_eval(criterion, head(4), [head(4), head(4)])
