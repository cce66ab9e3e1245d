import math

import pytest
import torch

from deepsup.recipes.segmentation import UNet


@pytest.mark.parametrize("size", [(16, 16), (13, 22), (1, 5), (9, 8, 11)])
def test_each_head_halves_the_size_before_it(size):
    heads = UNet(len(size), 2, 3, widths=(2, 3, 4, 5)).eval()(torch.rand(2, 2, *size))
    assert [head.shape for head in heads] == [(2, 3, *(math.ceil(n / 2**i) for n in size)) for i in range(3)]


def test_a_coarse_head_teaches_the_encoder_and_not_the_finer_decoder():
    net = UNet(2, 1, 2, widths=(2, 3, 4), depths=(1, 2, 1))
    net(torch.rand(2, 1, 8, 8))[1].square().sum().backward()
    idle = {".".join(name.split(".")[:2]) for name, weight in net.named_parameters() if weight.grad is None}
    assert idle == {"up.0", "decoder.0", "heads.0"}


def test_one_export_serves_every_batch_and_size():
    net = UNet(2, 3, 2, widths=(2, 3, 4)).eval()
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(net, (torch.rand(2, 3, 32, 32),), dynamic_shapes=[free]).module()
    images = torch.rand(3, 3, 21, 38)
    torch.testing.assert_close(exported(images), net(images))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spatial_dims": 1}, "spatial_dims"),
        ({"widths": [4]}, "two widths"),
        ({"depths": [1]}, r"depths \[1\]"),
    ],
)
def test_impossible_networks_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        UNet(**{"spatial_dims": 2, "in_channels": 1, "num_classes": 2, **options})
