import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics import MetricCollection

from deepsup.recipes._scenes import draw_scene
from deepsup.recipes.edges import BoundaryF, RelaxedF, _metric
from deepsup.recipes.edges._bsds import read_boundaries
from tests.ranks import on_ranks


def lines(strengths):
    """A 300×400 map, where the tolerance is 3.75 pixels, with a line 100 long in each given column."""
    plane = torch.zeros(300, 400)
    for column, strength in strengths.items():
        plane[100:200, column] = strength
    return plane


def people(*columns):
    return torch.stack([lines(dict.fromkeys(own, 1)) for own in columns]).bool()


def score(metric, maps, boundaries):
    metric.update(maps, boundaries)
    result = metric.compute()
    return {key: value.item() for key, value in result.items()} if isinstance(result, dict) else result.item()


def noisy_scenes(count):
    edges = [draw_scene(index, "test", 48).edges for index in range(count)]
    noise = torch.rand(count, 48, 48, generator=torch.Generator().manual_seed(0))
    return [(e + n) / 2 for e, n in zip(edges, noise, strict=True)], [e[None] for e in edges]


@pytest.mark.parametrize(
    ("predicted", "marked", "precision", "recall"),
    [
        ([53], [[50]], 1, 1),
        ([54], [[50]], 0, 0),
        ([49, 51], [[50]], 1 / 2, 1),  # one to one
        ([50], [[49, 51]], 1, 1 / 2),
        ([50], [[49], [51], [90]], 1, 2 / 3),  # recall sums over people
        ([50, 90], [[50], [90]], 1, 1),  # any person can make a pixel right
        ([], [[50]], 0, 0),
        ([50], [[]], 0, 0),
    ],
)
def test_the_rules_of_the_benchmark(predicted, marked, precision, recall):
    metric = BoundaryF(thresholds=1, nms=False)
    scores = score(metric, [lines(dict.fromkeys(predicted, 0.5))], [people(*marked)])
    assert [axis.item() for axis in metric.curve()] == pytest.approx([precision, recall])
    assert scores["ods"] == pytest.approx(2 * precision * recall / (precision + recall or 1))


def test_the_three_summaries_of_a_curve_worked_by_hand():
    maps = [lines({50: 0.9, 90: 0.6}), lines({50: 0.3})]
    scores = score(BoundaryF(thresholds=3, nms=False), maps, [people([50])] * 2)
    # (precision, recall) is (2/3, 1), (1/2, 1/2), (1, 1/2). The curve spans 51 points of recall.
    assert scores == pytest.approx({"ods": 0.8, "ois": 1, "ap": 0.51 * (1 / 2 + 2 / 3) / 2})


def test_ods_looks_between_thresholds():
    marked = people(range(10, 50, 10))
    plane = lines({10: 0.9} | dict.fromkeys(range(20, 170, 10), 0.4))
    # The ends are (1/4, 1) and (1, 1/4), both with F = 0.4.
    assert score(BoundaryF(2, nms=False), [plane], [marked])["ods"] == pytest.approx(5 / 8, abs=1e-3)


def test_suppression_finds_the_crest_of_a_lopsided_ridge():
    ridge = lines({49: 0.5, 50: 0.9, 51: 0.5} | {52 + step: 0.48 - 0.015 * step for step in range(14)})
    metrics = MetricCollection({"on": BoundaryF(3), "off": BoundaryF(3, nms=False)})
    metrics.update([ridge], [people([50])])
    metrics.update([ridge], [people([50])])
    assert metrics["on"].curve()[1][0] == 1
    assert metrics["off"].curve()[1][0] < 0.2


def test_batching_forward_and_reset_do_not_change_the_score():
    maps, boundaries = noisy_scenes(3)
    metric = BoundaryF(9)
    whole = score(metric, maps, boundaries)
    metric.reset()
    first = metric(maps[:1], boundaries[:1])
    assert first["ods"].item() == score(BoundaryF(9), maps[:1], boundaries[:1])["ods"] != whole["ods"]
    score(metric, maps[1:2], boundaries[1:2])
    assert score(metric, maps[2:], boundaries[2:]) == whole


def own_share(count):
    maps, boundaries = noisy_scenes(count)
    mine = slice(torch.distributed.get_rank(), None, 2) if torch.distributed.is_initialized() else slice(None)
    exact = BoundaryF(9)
    scores = [score(metric, maps[mine], boundaries[mine]) for metric in (exact, RelaxedF())]
    return scores, [axis.tolist() for axis in exact.curve()]


def uneven_shares():
    return [own_share(3), own_share(1)]


def test_two_ranks_equal_one_even_when_one_has_no_image():
    assert on_ranks(2, uneven_shares) == [uneven_shares()] * 2


def test_several_processes_equal_one(monkeypatch):
    alone, pools, start = score(BoundaryF(9), *noisy_scenes(3)), [], _metric.ProcessPoolExecutor
    monkeypatch.setattr(_metric, "_WORTH_PROCESSES", 0)
    monkeypatch.setattr(_metric, "ProcessPoolExecutor", lambda workers: pools.append(workers) or start(workers))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert score(BoundaryF(9), *noisy_scenes(3)) == alone
    assert pools == [2]


@pytest.mark.parametrize(("predicted", "expected"), [([48, 52], 1), ([53, 90], 2 / 3), ([54], 0)])
def test_the_relaxed_score_lets_any_near_pixel_match(predicted, expected):
    plane = lines(dict.fromkeys(predicted, 1))
    assert score(RelaxedF(1), [plane * 1.0], [people([50])]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("maps", "message"),
    [
        ([], "0 maps and 1 sets"),
        ([torch.zeros(1, 8, 9)], r"\(1, 8, 9\) and \(2, 8, 9\)"),
        ([torch.zeros(9, 8)], r"\(9, 8\) and \(2, 8, 9\)"),
        ([torch.full((8, 9), -2.0)], "sigmoid"),
        ([torch.full((8, 9), 255, dtype=torch.uint8)], "by 255"),
        ([torch.full((8, 9), torch.nan)], "nan"),
    ],
)
def test_a_bad_map_is_explained(maps, message):
    with pytest.raises(ValueError, match=message):
        BoundaryF().update(maps, [torch.zeros(2, 8, 9, dtype=torch.bool)])


@pytest.mark.data
def test_it_agrees_with_the_official_benchmark(real_data):
    bench = real_data / "bsds500-bench"
    files = sorted((bench / "predictions").glob("*.png"))
    maps = [torch.tensor(np.array(Image.open(file))) / 255 for file in files]
    boundaries = [read_boundaries(bench / "groundTruth" / f"{file.stem}.mat") for file in files]
    official = np.loadtxt(bench / "expected/eval_bdry.txt")
    scores = score(BoundaryF(thresholds=5, nms=False), maps, boundaries)
    assert scores == pytest.approx({"ods": official[3], "ois": official[6], "ap": official[7]}, abs=0.002)
