import pytest
import torch
from torch import nn

from deepsup.recipes.edges import HED


def blind_to_direction(network):
    """With even, positive weights a network is a blur, and only geometry can move its response."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.constant_(layer.weight, 1 / layer.weight[0].numel())
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    network.backbone.mean.zero_()
    return network.eval()


def centre(plane):
    weights = plane / plane.sum()
    return [(weights.sum(1 - axis) * torch.arange(plane.shape[axis])).sum().item() for axis in (0, 1)]


@pytest.mark.parametrize("size", [(321, 481), (481, 321), (330, 340)])
@pytest.mark.parametrize(("backbone", "options"), [("small", {}), ("resnet18", {"stages": 4, "top_down": 2})])
@torch.no_grad()
def test_every_head_is_aligned_with_the_image(backbone, options, size):
    image = torch.zeros(1, 3, *size)
    image[..., 141:173, 151:183] = 1
    heads = blind_to_direction(HED(backbone, **options))(image)
    for name, head in heads.items():
        assert head.shape == (1, 1, *size)
        assert centre(head[0, 0]) == pytest.approx([156.5, 166.5], abs=1.01), name


@pytest.mark.parametrize(
    ("backbone", "options", "sides"),
    [
        ("torchvision/vgg16", {}, 5),
        ("resnet18", {"stages": 3, "top_down": 4}, 3),
        ("mobilenetv3_small_050", {"stages": 2}, 2),
        ("test_vit", {"backbone_options": {"dynamic_img_size": True}, "top_down": 4}, 3),
        (
            "swin_tiny_patch4_window7_224",
            {"stages": 1, "backbone_options": {"strict_img_size": False, "depths": [1] * 4}},
            1,
        ),
    ],
)
def test_a_backbone_takes_odd_sizes_and_trains_all_that_it_should(backbone, options, sides):
    network = HED(backbone, **options)
    heads = network(torch.rand(2, 3, 21, 35))
    assert list(heads) == [*(f"side{n + 1}" for n in range(sides)), "fuse"]
    assert {head.shape for head in heads.values()} == {(2, 1, 21, 35)}
    heads["fuse"].sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in network.parameters())


def test_fusion_starts_as_the_mean_and_building_leaves_batch_norm_untouched():
    network = HED()
    assert all(layer.training for layer in network.modules())
    assert not any(value for key, value in network.state_dict().items() if "num_batches" in key)
    *sides, fuse = network(torch.rand(2, 3, 16, 16)).values()
    torch.testing.assert_close(fuse, torch.stack(sides).mean(0))


def test_a_single_pixel_is_an_image():
    assert HED().eval()(torch.rand(1, 3, 1, 1))["fuse"].shape == (1, 1, 1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet81"}, "Unknown backbone 'resnet81'"),
        ({"pretrained": True}, "no pretrained weights"),
        ({"stages": 5}, "has 4 stages"),
        ({"stages": 0}, "at least 1"),
        ({"backbone": "test_resnet", "stages": 6}, "fewer than 6 stages"),
        ({"backbone": "vit_tiny_patch16_224", "backbone_options": {"depth": 3}}, "dynamic_img_size"),
        ({"backbone_options": {"depth": 1}}, "not from timm"),
        ({"top_down": -1}, "number of channels"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        HED(**options)
