import pytest
import torch
import torch.distributed as dist
from torchmetrics.detection import MeanAveragePrecision

from deepsup.recipes.detection import BoxMAP
from tests.ranks import on_ranks

pytest.importorskip("pycocotools")


def images(count, tied=False):
    torch.manual_seed(1)
    found, true = [], []
    for index in range(count):
        corners = torch.rand(index % 4, 2) / 2
        boxes, labels = torch.cat([corners, corners + 0.3], 1), torch.randint(2, (index % 4,))
        true.append({"boxes": boxes, "labels": labels, "iscrowd": (torch.rand(index % 4) < 0.2).long()})
        boxes = torch.cat([boxes + 0.08 * torch.rand_like(boxes), torch.tensor([[0.1, 0.1, 0.4, 0.4]])])
        scores = torch.ones(len(boxes)) if tied else torch.rand(len(boxes))
        found.append({"boxes": boxes, "labels": torch.cat([labels, torch.tensor([0])]), "scores": scores})
    return found, true


def scores_of(metric, found, true):
    if found:
        metric.update(found, true)
    scores = metric.compute()
    return {name: scores[name].item() for name in ("map", "map_50", "map_75")}


def scores_of_shares():
    shares = [[part[dist.get_rank() :: 2] for part in images(count, tied=True)] for count in (11, 2)]
    idle = [part * (dist.get_rank() == 0) for part in images(4, tied=True)]
    return [scores_of(BoxMAP(), *share) for share in (*shares, idle)]


def test_it_equals_torchmetrics():
    expected = scores_of(MeanAveragePrecision(), *images(11))
    assert 0 < expected["map_75"] < expected["map_50"] < 1
    assert scores_of(BoxMAP(), *images(11)) == expected


def test_two_ranks_equal_one_with_uneven_shares_and_tied_scores():
    expected = [scores_of(BoxMAP(), *images(count, tied=True)) for count in (11, 2, 4)]
    assert on_ranks(2, scores_of_shares) == [expected] * 2


def test_a_find_in_an_empty_image_is_false_and_no_finds_score_zero():
    one = {"boxes": torch.tensor([[0.0, 0, 1, 1]]), "labels": torch.tensor([0]), "scores": torch.tensor([0.5])}
    none = {key: values[:0] for key, values in one.items()}
    surer = {**one, "scores": torch.tensor([0.9])}
    assert scores_of(BoxMAP(), [one, surer], [one, none])["map"] == pytest.approx(0.5)
    assert scores_of(BoxMAP(), [none, none], [one, none])["map"] == 0


def test_more_objects_than_cocos_cap_can_all_be_found():
    corners = 10.0 * torch.cartesian_prod(torch.arange(12), torch.arange(12))
    true = {"boxes": torch.cat([corners, corners + 8], 1), "labels": torch.zeros(144, dtype=torch.int64)}
    scores = BoxMAP()([true | {"scores": torch.linspace(0.5, 1, 144)}], [true])
    assert scores == {"map": 1, "map_50": 1, "map_75": 1}
