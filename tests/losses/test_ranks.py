"""Real processes, with unequal batches and unequal counts of ignored pixels, equal one process."""

from functools import partial

import torch
import torch.distributed as dist

from deepsup.losses import DiceBCE, DiceCE
from tests.losses.formulas import KINDS, assert_same, by_formula, problem, value_and_gradient
from tests.ranks import on_ranks

SHARES = [slice(0, 3), slice(3, 4), slice(4, 5)]


def _problems():
    torch.manual_seed(1)
    for kind, (loss, channels) in KINDS.items():
        dice = [{}, {"batch_dice": True, "class_weight": torch.rand(channels) + 0.5}]
        for options in dice if loss in (DiceCE, DiceBCE) else [{}]:
            # Ever fewer pixels count, and none at all on the last rank.
            yield *problem(kind, 5, **options), torch.rand(5, 5, 4) < torch.linspace(1, 0, 5).view(5, 1, 1)


def _train_then_validate_alone():
    own = SHARES[dist.get_rank()]
    results = [value_and_gradient(loss, head[own], target[own], mask[own]) for loss, head, target, mask in _problems()]
    if dist.get_rank() != 0:
        return results, None
    with torch.no_grad():
        return results, [loss(head[own], target[own], mask[own]) for loss, head, target, mask in _problems()]


def test_ranks_equal_one_process_in_training_and_keep_to_themselves_outside_it():
    ranks = on_ranks(len(SHARES), _train_then_validate_alone)
    for index, (loss, *tensors) in enumerate(_problems()):
        value, gradient = value_and_gradient(partial(by_formula, loss), *tensors)
        values, gradients = zip(*(results[index] for results, _ in ranks), strict=True)
        assert_same(values, [value] * len(SHARES))
        assert_same([torch.cat(gradients) / len(SHARES)], [gradient])
        assert_same([ranks[0][1][index]], [by_formula(loss, *(tensor[SHARES[0]] for tensor in tensors))])


def _labels_or_probabilities():
    torch.manual_seed(1)
    loss, head, labels = problem("few classes", dice_weight=0)
    own = slice(dist.get_rank(), dist.get_rank() + 1)
    target = (labels == torch.arange(3).view(3, 1, 1)).float() if dist.get_rank() else labels
    return value_and_gradient(loss, head[own], target[own]), value_and_gradient(partial(by_formula, loss), head, labels)


def test_one_rank_may_have_labels_and_another_probabilities():
    for rank, ((value, gradient), (expected, whole)) in enumerate(on_ranks(2, _labels_or_probabilities)):
        assert_same([value, gradient[0] / 2], [expected, whole[rank]])
