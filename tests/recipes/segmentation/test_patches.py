import pytest
import torch

from deepsup.recipes.segmentation._patches import RandomPatches


def test_patches_are_every_crop_and_mirror_image_and_nothing_else():
    labels = torch.arange(12).view(3, 4)
    patches = RandomPatches([(labels[None].float(), labels)], (2, 3), flip_axes=[1])
    seen = set()
    for _ in range(150):
        image, cut = patches[0]
        assert torch.equal(image[0], cut.float())
        seen.add(str(cut))
    crops = [labels[top : top + 2, left : left + 3] for top in (0, 1) for left in (0, 1)]
    assert seen == {str(view) for crop in crops for view in (crop, crop.flip(1))}


@pytest.mark.parametrize(("ignore_index", "outside"), [(None, 0), (255, 255), (-1, -1)])
def test_a_small_case_is_kept_whole_and_padded(ignore_index, outside):
    case = torch.ones(2, 3, 9, 2), torch.ones(3, 9, 2, dtype=torch.int64)
    for _ in range(10):
        image, labels = RandomPatches([case], (4, 4, 4), ignore_index=ignore_index)[0]
        assert image.shape == (2, 4, 4, 4)
        assert image[0].sum() == 3 * 4 * 2
        assert torch.equal(labels, torch.where(image[0] == 1, 1, outside))


def test_a_third_of_the_patches_find_a_single_pixel():
    labels = torch.zeros(100, 100, dtype=torch.int64)
    labels[97, 40] = 1
    patches = RandomPatches([(labels[None].float(), labels)], (4, 4))
    assert sum(patches[0][1].sum() for _ in range(300)) / 300 == pytest.approx(1 / 3, abs=0.08)


@pytest.mark.parametrize("size", [(10, 16), (6, 12, 8)])
def test_warping_moves_image_and_labels_together_and_invents_no_label(size):
    labels = torch.zeros([3 * side for side in size], dtype=torch.int64)
    labels[:, ::8] = labels[:, 1::8] = labels[:, 2::8] = labels[:, 3::8] = 7
    patches = RandomPatches([(labels[None] / 7, labels)], size, warp=0.2)
    slanted = 0
    for _ in range(40):
        image, cut = patches[0]
        clear = (image[0] > 0.5) | (image[0] < 0.1)  # beyond the border, votes are for background
        assert torch.equal(cut[clear], 7 * (image[0] > 0.5)[clear])
        slanted += not torch.equal(cut[0], cut[-1])
    assert 8 <= slanted <= 24


def test_a_warp_of_almost_nothing_gives_the_case_back():
    labels = torch.randint(5, (4, 6, 5))
    image = torch.rand(2, 4, 6, 5)
    for _ in range(10):
        torch.testing.assert_close(
            RandomPatches([(image, labels)], (4, 6, 5), warp=1e-6)[0], (image, labels), atol=1e-4, rtol=0
        )
