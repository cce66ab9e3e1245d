import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepsup import DeepSupervisionLoss, SupervisionError
from deepsup.recipes.detection import GridLoss
from deepsup.recipes.detection._grid import find_objects

CLASSES = 3


def objects(boxes=(), labels=(), **more):
    columns = {"labels": labels, **more}
    return {
        "boxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
        **{key: torch.tensor(values, dtype=torch.int64) for key, values in columns.items()},
    }


def overlaps(a, b):
    """IoU and GIoU."""

    def area(x1, y1, x2, y2):
        return max(0, x2 - x1) * max(0, y2 - y1)

    both = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    hull = area(*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:]))
    either = area(*a) + area(*b) - both
    return both / either, both / either - (hull - either) / hull


def naive_loss(grid, target):
    _, rows, columns = grid.shape
    homes = {}
    pairs = zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True)
    for box, label in sorted(pairs, key=lambda pair: (pair[0][2] - pair[0][0]) * (pair[0][3] - pair[0][1])):
        homes[int((box[1] + box[3]) / 2 * rows), int((box[0] + box[2]) / 2 * columns)] = box, label
    total = 0.0
    for row in range(rows):
        for column in range(columns):
            cell = grid[:, row, column]
            proposals = cell[CLASSES:].sigmoid().view(-1, 5).tolist()
            wanted = [0.0] * len(proposals)
            if (row, column) in homes:
                box, label = homes[row, column]
                fits = []
                for x, y, w, h, _ in proposals:
                    x, y, w, h = (column + x) / columns, (row + y) / rows, w**2, h**2
                    fits.append(overlaps((x - w / 2, y - h / 2, x + w / 2, y + h / 2), box))
                best = max(range(len(fits)), key=lambda i: fits[i][0])
                wanted[best] = fits[best][0]
                total += 5 * (1 - fits[best][1]) - cell[:CLASSES].log_softmax(0)[label].item()
            for (*_, p), t in zip(proposals, wanted, strict=True):
                total -= t * math.log(p) + (1 - t) * math.log(1 - p)
    return total


@given(st.integers(0, 8), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4))
def test_it_equals_a_loop_over_cells(count, boxes, rows, columns):
    torch.manual_seed(count)
    grid = torch.randn(CLASSES + 5 * boxes, rows, columns)
    corners = torch.rand(count, 2, 2).sort(1).values.flatten(1)
    target = {"boxes": corners, "labels": torch.randint(CLASSES, (count,))}
    assert GridLoss(CLASSES)(grid[None], target)[0].item() == pytest.approx(naive_loss(grid, target), rel=1e-4)


def test_a_grid_that_minimises_the_loss_decodes_to_the_boxes():
    target = objects([[0.1, 0.2, 0.5, 0.5], [0.6, 0.5, 0.9, 1.0]], [2, 0])
    grid = (0.1 * torch.randn(1, CLASSES + 10, 3, 4)).requires_grad_()
    optimizer = torch.optim.Adam([grid], lr=0.3)
    for _ in range(150):
        optimizer.zero_grad()
        GridLoss(CLASSES)(grid, target)[0].backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.97
    found = find_objects(grid[0].detach(), CLASSES, min_score=0.5)
    order = found["labels"].argsort(descending=True)
    assert found["labels"][order].tolist() == [2, 0]
    torch.testing.assert_close(found["boxes"][order], target["boxes"], atol=0.01, rtol=0)


def test_only_the_best_of_overlapping_boxes_of_a_class_is_kept():
    grid = torch.zeros(CLASSES + 10, 1, 1)
    grid[1], grid[CLASSES + 4], grid[CLASSES + 9] = 20, 0, math.log(3)
    found = find_objects(grid, CLASSES, min_score=0.1)
    assert (found["labels"].tolist(), found["scores"].tolist()) == ([1], pytest.approx([0.75]))


def test_cells_in_a_crowd_are_left_alone():
    grid = torch.zeros(1, CLASSES + 5, 2, 2, requires_grad=True)
    GridLoss(CLASSES)(grid, objects([[0, 0, 1, 0.5]], [1], iscrowd=[1]))[0].backward()
    assert grid.grad.abs().sum(1).tolist() == [[[0, 0], [0.5, 0.5]]]


def test_a_per_sample_term_takes_the_mean_over_a_ragged_list():
    grids = torch.randn(2, CLASSES + 10, 3, 3)
    targets = [objects(), objects([[0.1, 0.2, 0.5, 0.5]], [1])]
    total = DeepSupervisionLoss(GridLoss(CLASSES), per_sample=True)(grids, targets)
    assert total.item() == pytest.approx(sum(map(naive_loss, grids, targets)) / 2, rel=1e-5)
    with pytest.raises(SupervisionError, match="per_sample=True"):
        DeepSupervisionLoss(GridLoss(CLASSES))(grids, targets)


@pytest.mark.parametrize(
    ("channels", "target", "message"),
    [
        (14, objects(), r"3 \+ 5·num_boxes channels, but this one has 14"),
        (13, objects([[10, 10, 50, 50]], [0]), "Divide pixels"),
        (13, objects([[0.5, 0.5, 0.2, 0.2]], [0]), "x1, y1, x2, y2"),
        (13, objects([[0, 0, 1, 1]], [3]), "with label 3"),
    ],
)
def test_mistakes_are_named(channels, target, message):
    with pytest.raises(ValueError, match=message):
        GridLoss(CLASSES)(torch.zeros(1, channels, 7, 7), target)
