import pytest
import torch
import torch.nn.functional as F
from monai.metrics import compute_dice

from deepsup.recipes.segmentation import ForegroundDice


def one_hot(labels, classes=4):
    return F.one_hot(labels, classes).movedim(-1, 1).float()


@pytest.mark.parametrize("size", [(9, 8), (9, 8, 7)])
def test_equals_monai_over_unequal_batches(size):
    logits, labels = torch.randn(5, 4, *size), torch.randint(4, (5, *size))
    metric = ForegroundDice()
    metric.update(logits[:4], labels[:4])
    metric.update(logits[4:], labels[4:, None].float())
    predicted = logits.argmax(1)
    expected = compute_dice(one_hot(predicted), one_hot(labels), include_background=False).mean()
    torch.testing.assert_close(metric.compute(), expected)


def test_absent_classes_and_empty_cases_do_not_count_but_false_alarms_do():
    predicted = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 3]])
    labels = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
    assert ForegroundDice()(one_hot(predicted), labels) == pytest.approx((2 / 3 + 1 / 2) / 2)


def test_ignored_pixels_do_not_count():
    logits = one_hot(torch.tensor([[1, 1, 2, 0]]))
    assert ForegroundDice(ignore_index=255)(logits, torch.tensor([[1, 255, 255, 1]])) == pytest.approx(2 / 3)


def test_labels_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="Label 255 is not one of the 4 classes"):
        ForegroundDice().update(torch.rand(1, 4, 2), torch.tensor([[0, 255]]))
    with pytest.raises(ValueError, match="Enlarge a coarse head"):
        ForegroundDice().update(torch.rand(1, 4, 2), torch.zeros(1, 4))
    with pytest.raises(ValueError, match=r"got \(1, 4, 2\)"):
        ForegroundDice().update(torch.rand(1, 4, 2), torch.zeros(1, 4, 2))
