import pytest
from torch import nn
from torchmetrics import MeanAbsoluteError

from deepsup import DeepSupervisionLoss
from deepsup.recipes.keypoints import KeypointError, KeypointModule


class OtherInputs(KeypointModule):
    def metric_inputs(self, head, target, batch):
        return head, target


@pytest.mark.parametrize(
    ("kind", "given", "names"),
    [
        (KeypointModule, {"mae": MeanAbsoluteError()}, {"mae", "KeypointError"}),
        (KeypointModule, {"strict": KeypointError(0.01)}, {"strict"}),
        (OtherInputs, {"mae": MeanAbsoluteError()}, {"mae"}),
    ],
)
def test_a_recipes_score_joins_the_users_unless_it_would_clash(kind, given, names):
    module = kind(DeepSupervisionLoss(nn.MSELoss()), nn.Identity(), keypoint_names=["a"], metrics=given)
    assert set(module.configure_metrics("val")) == names
