"""Each head's parameters and FLOPs, against networks that have that head alone."""

import pytest
import torch
from torch import nn

from deepsup.heads._flops import counting
from deepsup.heads.exits._costs import CostTracker


def flops_of(function, *inputs):
    with torch.no_grad(), counting() as counter:
        function(*inputs)
    return counter.get_total_flops()


def test_a_view_of_a_parameter_can_go_into_a_module():
    layer = nn.Linear(3, 2)
    assert flops_of(lambda: layer(layer.weight.expand(5, 2, 3))) == 2 * 10 * 3 * 2


def test_attention_is_counted():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    linear, attention = 5 * (4 * 8 * 8 + 2 * 8 * 16), 2 * 5 * 5 * 8
    assert flops_of(layer, torch.zeros(1, 5, 8)) == 2 * (linear + attention)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("stacked", [False, True])
def test_a_head_costs_what_it_depends_on(mode, stacked):
    first, second = (nn.Sequential(nn.Conv2d(n, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True)) for n in (1, 4))
    early, late, x = nn.Conv2d(4, 2, 1), nn.Conv2d(4, 2, 3, padding=1), torch.randn(1, 1, 6, 6)
    network = nn.ModuleList([first, second, early, late]).eval()
    with mode(), counting() as counter, CostTracker(network, counter) as tracker:
        features = first(x)
        deep = torch.zeros_like(side := early(features)).repeat(1, 2, 1, 1)
        deep[:] = second(features)
        heads = [side.type_as(deep), late(deep)]
        heads = list(enumerate(torch.stack(heads, 1).unbind(1))) if stacked else [(None, head) for head in heads]

    def alone(*layers):
        network = nn.Sequential(*layers)
        return sum(parameter.numel() for parameter in network.parameters()), flops_of(network, x)

    assert [tracker.cost_of([(head, index)]) for index, head in heads] == [
        alone(first, early),
        alone(first, second, late),
    ]
    assert tracker.cost_of((head, index) for index, head in heads).flops == counter.get_total_flops()
