import pytest
import torch

from deepsup.recipes.keypoints import StackedHourglass


@pytest.fixture
def network():
    network = StackedHourglass(3, stacks=2, widths=(4, 4))
    for stack in network.stacks:  # heads start at zero, which would hide every path through them
        for parameter in stack.heads.parameters():
            torch.nn.init.normal_(parameter)
    return network


def test_the_default_has_four_stacks_of_five_scales():
    outputs = StackedHourglass(2).eval()(torch.rand(1, 3, 64, 96))
    expected = [(1, 2, 32 // 2**scale, 48 // 2**scale) for scale in range(5)]
    assert [[head.shape for head in stack] for stack in outputs] == [expected] * 4


def test_a_stack_is_fed_the_prediction_and_the_features_of_the_one_before(network):
    network(torch.rand(2, 3, 16, 16))[1][0].square().sum().backward(retain_graph=True)
    assert network.stacks[0].heads[1].weight.grad.any()
    network.zero_grad()
    torch.nn.init.zeros_(network.feedback[0].weight)
    network(torch.rand(2, 3, 16, 16))[1][0].square().sum().backward()
    assert network.stacks[0].up[0].branch[0].weight.grad.any()


def test_it_exports_for_any_batch_and_size(network):
    free = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        network.eval(), (torch.rand(2, 3, 32, 32),), dynamic_shapes=({0: free, 2: free, 3: free},)
    )
    images = torch.rand(3, 3, 45, 70)
    torch.testing.assert_close(program.module()(images), network(images))


def test_it_needs_a_stack():
    with pytest.raises(ValueError, match="stacks=0"):
        StackedHourglass(3, stacks=0)
