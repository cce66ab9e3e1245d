import pytest
import torch

from deepsup import Anneal, DeepSupervisionLoss, SupervisionError, Term


def head(side=4, grad=True):
    return torch.ones(1, 1, side, side, requires_grad=grad)


def mean(head, _):
    return head.mean()


def weights(outputs, spec, **options):
    return list(DeepSupervisionLoss(mean, weights=spec, **options).breakdown(outputs).weights.values())


def test_one_output_and_all_zeros():
    assert weights([head()], "nnunet") == weights(head(), "nnunet") == [1]
    with pytest.raises(SupervisionError, match="weight 0"):
        weights([head(), head()], [0, 0])


def test_nnunet():
    assert weights([head(2**i) for i in range(5, 0, -1)], "nnunet") == pytest.approx(
        [8 / 15, 4 / 15, 2 / 15, 1 / 15, 0]
    )


@pytest.mark.parametrize("grad", [True, False])
def test_a_wrong_count_gives_both_counts(grad):
    with pytest.raises(SupervisionError, match=r"2 weights for 3 heads \('0', '1', '2'\)"):
        weights([head(grad=grad)] * 3, [1, 2])
    with pytest.raises(SupervisionError, match="3 weights for 2 heads"):
        weights([head(grad=grad)] * 2, [1, 2, 3])


def test_each_form():
    stacks = [[head(2), head(8)], [head(4), head(8)]]
    assert weights(stacks, 0.5) == [0.5] * 4
    assert weights(stacks, "halving") == [0.25, 1, 0.5, 1]
    assert weights([head()] * 6, "monai") == [1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16]
    assert weights(stacks, [1, 2, 3, 4]) == weights(stacks, [[1, 2], [3, 4]]) == [1, 2, 3, 4]
    assert weights(stacks, torch.tensor([1.0, 2, 3, 4])) == [1, 2, 3, 4]
    assert weights(stacks, {"0/*": 0.5, "*/1": 3}) == weights(stacks, {0: 0.5, "*/-1": 3}) == [0.5, 1.5, 1, 3]
    assert weights(stacks, lambda heads: [0.5 ** (len(heads) - i) for i in range(1, 5)]) == [0.125, 0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([[1], [2, 3, 4]], "nested differently"),
        ({"2/*": 1}, "'2/\\*' in weights matches nothing. The heads are: '0/0'"),
        ("halved", "'halving'"),
        ([1, 1, 1, float("nan")], "finite"),
        (-1, "from 0 up"),
        (lambda heads: [1], "1 weights for 4 heads"),
    ],
)
def test_mistakes(spec, message):
    with pytest.raises(SupervisionError, match=message):
        weights([[head(), head()], [head(), head()]], spec)


def test_a_preset_may_not_silence_the_main_head():
    with pytest.raises(SupervisionError, match="main head '1' weight 0"):
        weights([head(2), head(4)], "nnunet")
    with pytest.raises(SupervisionError, match="main head '1' weight 0"):
        weights([head(), head()], "nnunet", main="-1")


def test_weights_move_in_training_and_stand_still_in_validation():
    criterion = DeepSupervisionLoss(mean, weights=[lambda progress: 1 + progress, Anneal(1, 0)])
    criterion.progress = 0.25
    assert criterion.breakdown([head(), head()]).weights == {"0": 1.25, "1": 0.75}
    with torch.no_grad():
        assert criterion.breakdown([head(), head()]).weights == {"0": 2, "1": 0}


@pytest.mark.parametrize("stale", [100.0, torch.nan])
@pytest.mark.parametrize("fade", [{"side_share": Anneal(1, 0, until=0.5)}, {"side_weight": Anneal(1, 0)}])
def test_a_faded_head_keeps_its_validation_curve_and_has_no_part_in_the_total(fade, stale):
    outputs = [torch.full((1, 1, size, size), value) for size, value in ((8, 3.0), (4, stale), (2, 5.0))]
    result = DeepSupervisionLoss(mean, weights=[1, 1, 0], **fade).breakdown(outputs)
    assert result.total == 3
    torch.testing.assert_close(result.losses, {"0": torch.tensor(3.0), "1": torch.tensor(stale)}, equal_nan=True)


def test_side_weight_spares_the_main_head():
    stacks = [[head(4), head(2)], [head(4), head(2)]]
    assert weights(stacks, "halving", main="-1/0", side_weight=0) == [0, 0, 1, 0]
    assert weights(stacks, "halving", main="-1", side_weight=0.5) == [0.5, 0.25, 1, 0.5]
    with pytest.raises(SupervisionError, match="main='-1'"):
        weights(stacks, "halving", side_weight=0)


def test_a_head_of_weight_0_is_not_scored_and_cannot_poison():
    calls, good, bad = [], head(), torch.full((1, 1, 2, 2), torch.nan, requires_grad=True)
    criterion = DeepSupervisionLoss(lambda head, _: calls.append(head) or head.mean(), weights=[1, 0])
    result = criterion.breakdown([good, bad])
    result.total.backward()
    assert (len(calls), result.total, list(result.losses)) == (1, 1, ["0"])
    assert torch.equal(bad.grad, torch.zeros_like(bad))


def test_the_parameters_of_an_idle_loss_get_a_zero_gradient():
    learned = torch.nn.Bilinear(4, 4, 1)
    DeepSupervisionLoss([Term(mean), Term(learned, weights=0, name="idle")])(head()).backward()
    assert not learned.weight.grad.any()


@pytest.mark.parametrize(
    ("spec", "main", "expected"),
    [
        ([3, 2, 1], "0", {"0": 3}),
        ([3, 2, 1], "-1", {"-1": 1}),
        ([3, 2, 1], "1", {"1": 2}),
        ([[6, 5], [4, 3]], "-1/0", {"-1/0": 4}),
        ({"fuse": 2, "side*": 0.1}, "fuse", {"fuse": 2}),
        ("nnunet", None, {"main": 1}),
    ],
)
def test_a_bare_tensor_in_eval_takes_the_weight_of_main(spec, main, expected):
    assert DeepSupervisionLoss(mean, weights=spec, main=main).breakdown(head(grad=False)).weights == expected


@pytest.mark.parametrize(
    ("spec", "main", "outputs", "expected"),
    [([3, 2], "fuse", {"side": head(), "fuse": head()}, {"fuse": 2}), ({"1": 2}, "-1", [head(), head()], {"1": 2})],
)
def test_what_only_training_can_tell_is_never_guessed(spec, main, outputs, expected):
    criterion = DeepSupervisionLoss(mean, weights=spec, main=main)
    with pytest.raises(SupervisionError):
        criterion(head(grad=False))
    criterion(outputs)
    assert criterion.breakdown(head(grad=False)).weights == expected


def test_fewer_named_heads_in_eval_keep_their_weights():
    criterion = DeepSupervisionLoss(mean, weights=[3, 2, 1])
    criterion({"a": head(), "b": head(), "c": head()})
    assert criterion.breakdown({"c": head(grad=False)}).weights == {"c": 1}


def test_a_bare_tensor_takes_the_term_of_main_or_asks_for_it():
    terms = [Term(mean, heads="seg"), Term(lambda head, _: head.sum(), heads="depth")]
    assert DeepSupervisionLoss(terms, main="depth")(head(grad=False)) == 16
    with pytest.raises(SupervisionError, match="main="):
        DeepSupervisionLoss(terms)(head(grad=False))
    with pytest.raises(SupervisionError, match="No term scores"):
        DeepSupervisionLoss(terms)({"other": head(grad=False)})


def test_a_pattern_weighs_leaves_and_containers_alike():
    assert weights({"out": head(), "aux_a": head(), "aux_b": [head(), head()]}, {"aux_*": 0.3}) == [1, 0.3, 0.3, 0.3]


def test_side_weight_switches_no_task_off():
    terms = [Term(mean, heads=f"{task}/*", target=task) for task in ("seg", "depth")] + [
        Term(mean, heads="aux", target="seg")
    ]
    criterion = DeepSupervisionLoss(terms)
    criterion.side_weight = 0
    outputs = {"seg": [head(4), head(2)], "depth": [head(4), head(2)], "aux": head(2)}
    result = criterion.breakdown(outputs, {"seg": None, "depth": None})
    assert [name for name, weight in result.weights.items() if weight] == ["seg/0", "depth/0"]


def test_a_list_of_one_in_eval_is_the_main_head():
    criterion = DeepSupervisionLoss(mean, weights={"0": 0.1, "1": 0.3}, main="-1")
    criterion([head(), head(), head()])
    assert criterion.breakdown([head(grad=False)]).weights == {"2": 1}


def test_side_share_keeps_the_proportions_in_each_task():
    def head(side):
        return torch.zeros(1, 2, side, side, requires_grad=True)

    terms = [
        Term(torch.nn.L1Loss(), heads="seg/*", target="seg", weights=[2, 3, 1]),
        Term(torch.nn.L1Loss(), heads="depth/*", target="depth", weights=[0.5, 7]),
        Term(torch.nn.L1Loss(), heads="depth/*", teacher="depth/0", weights=21),
    ]
    criterion = DeepSupervisionLoss(terms, main="seg/0", side_share=Anneal(2, 0, until=0.5), side_weight=0.5)
    outputs = {"seg": [head(8), head(4), head(2)], "depth": [head(8), head(4)]}
    targets = dict.fromkeys(outputs, torch.ones(1, 2, 8, 8))
    for criterion.progress, share in [(0, 1), (0.25, 0.5), (0.5, 0), (0.9, 0)]:
        sides = {"seg/1": 1.5, "seg/2": 0.5, "depth/1": 0.125, "distill/depth/1": 0.375}
        expected = {"seg/0": 2, "depth/0": 0.5} | {name: weight * share for name, weight in sides.items()}
        result = criterion.breakdown(outputs, targets)
        assert result.weights == pytest.approx(expected)
        assert result.losses.keys() == {name for name, weight in expected.items() if weight}


def test_side_share_does_not_silence_a_task_whose_main_head_has_no_weight():
    terms = [Term(mean, heads="a", target="a"), Term(mean, heads="b/*", target="b", weights=[0, 1])]
    outputs, targets = {"a": head(4), "b": [head(4), head(2)]}, dict.fromkeys("ab", torch.ones(1, 1, 4, 4))
    with pytest.raises(SupervisionError, match="turn off all of 'b/0', 'b/1'"):
        DeepSupervisionLoss(terms, main="a", side_share=1)(outputs, targets)


@pytest.mark.parametrize("until", [0, 1.5, "half"])
def test_a_fade_ends_within_the_run(until):
    with pytest.raises(SupervisionError, match="until is a share of the run"):
        Anneal(1, 0, until)
