"""Which training head an eval-mode head stands for."""

import warnings
from functools import reduce

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from deepsup import Anneal, DeepSupervisionLoss, SupervisionError, SupervisionWarning, Term, gather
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
def test_a_head_gets_the_weight_and_target_of_training_or_it_is_said(tree, form, stated, is_given, masked, data):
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
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            result = in_eval(criterion, returned, {"targets": targets})
        except SupervisionError:
            result = None
    if stated and isinstance(returned, torch.Tensor):
        assert result is not None
        assert not said
    if result is not None and not said:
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
    ("options", "trained_on", "returned", "expected"),
    [
        ({"weights": [1, 2, 3], "main": "1"}, [head()] * 3, [head()] * 2, [1, 2]),
        ({"weights": [1, 2, 3]}, [head()] * 3, head(), [1]),
        ({"weights": [1, 2, 3]}, None, head(), [1]),
        ({"weights": {"out": 2}}, None, head(), [1]),
        ({"weights": {"0": 2, "3": 5}, "main": "-1"}, None, [head()] * 2, [2, 1]),
        ({"weights": [1, 0.4]}, [head(2), head(4)], head(2), [1]),
        ({"weights": [1, 2]}, {"a": head(), "b": head()}, {"c": head(), "d": head()}, [1, 2]),
    ],
    ids=["main in the middle", "a tie", "a list untrained", "a dict untrained", "past the end", "coarse", "renamed"],
)
def test_a_guess_that_matters_keeps_its_result_and_gets_one_warning(options, trained_on, returned, expected):
    criterion = DeepSupervisionLoss(mean, **options)
    if trained_on is not None:
        criterion(trained_on)
    with pytest.warns(SupervisionWarning, match=r"main=|weights=|heads=") as said:
        results = [in_eval(criterion, returned) for _ in range(2)]
    assert [list(result.weights.values()) for result in results] == [expected] * 2
    assert len(said) == 1


def test_a_guess_that_changes_nothing_gets_none():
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
    with pytest.warns(SupervisionWarning, match="one head or a stack"):
        assert list(in_eval(DeepSupervisionLoss(DiceCE(), stack_dim=1), stack, volume).losses) == ["main"]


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
    with pytest.warns(SupervisionWarning, match="leaves it out"):
        assert in_eval(rising, outputs).total == 1
    never = DeepSupervisionLoss(mean, weights={"main": 0, "tap": Anneal(1, 2)})
    never(outputs)
    with pytest.warns(SupervisionWarning, match="always 0"):
        in_eval(never, outputs["main"])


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
def test_what_only_eval_mode_returns_is_not_scored_in_silence(trained_on, returned):
    criterion, labels = DeepSupervisionLoss(nn.CrossEntropyLoss()), torch.tensor([0, 1])
    criterion(trained_on, labels)
    with pytest.warns(SupervisionWarning, match="which training did not"):
        in_eval(criterion, returned, labels)


def test_a_teacher_that_reads_fewer_outputs_is_said():
    def taught(teacher, **options):
        terms = [
            Term(mean),
            Term(lambda head, target: (head - target).mean(), target=teacher, rescale="none", name="kd", **options),
        ]
        criterion = DeepSupervisionLoss(terms, main="-1")
        criterion({"a": head(), "b": head()} if options.get("heads") else [head(), head()])
        return in_eval(criterion, head())

    with pytest.warns(SupervisionWarning, match="a sample of a bare tensor"):
        taught(lambda out, _: out[-1])
    assert list(taught(lambda out, _: out[-1], exclude="-1").losses) == ["1"]
    with pytest.raises(SupervisionError, match="failed in eval mode"), warnings.catch_warnings():  # noqa: PT012
        warnings.simplefilter("ignore")
        taught(lambda out, _: out["b"], heads="*")
