import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepsup.recipes.keypoints._heatmaps import draw_heatmaps, find_peaks
from deepsup.recipes.keypoints._window import Window


def test_a_heatmap_is_a_gaussian_and_an_unlabelled_one_is_zero():
    heatmaps = draw_heatmaps(torch.tensor([[2.5 / 8, 5.5 / 8], [math.nan, math.nan]]), 8, sigma=2)
    expected = [[math.exp(-((x - 2) ** 2 + (y - 5) ** 2) / 8) for x in range(8)] for y in range(8)]
    torch.testing.assert_close(heatmaps, torch.stack([torch.tensor(expected), torch.zeros(8, 8)]))


@given(st.floats(0.05, 0.95), st.floats(0.05, 0.95), st.floats(1, 4))
def test_a_peak_is_found_to_a_hundredth_of_a_cell(x, y, sigma):
    points = torch.tensor([[x, y]])
    found, _ = find_peaks(0.3 * draw_heatmaps(points, 32, sigma))
    torch.testing.assert_close(found, points, atol=0.01 / 32, rtol=0)


def test_a_peak_on_the_border_or_in_a_flat_map_is_a_cells_centre():
    heatmaps = torch.full((2, 4, 8), -1.0)
    heatmaps[0, 3, 7] = 0.5
    points, heights = find_peaks(heatmaps.bfloat16())
    assert points.tolist() == [[7.5 / 8, 3.5 / 4], [0.5 / 8, 0.5 / 4]]
    assert heights.tolist() == [0.5, -1]


@pytest.mark.parametrize("size", [32, 128])
def test_a_spot_and_its_label_move_together(size):
    spot = torch.tensor([[70.0, 45.0]])
    image = draw_heatmaps(spot / 160, 160, sigma=6)[:, :100]
    for _ in range(10):
        window = Window.around(0, 0, 160, 100).jittered(degrees=180, zoom=0.3, shift=0.1)
        seen, _ = find_peaks(window.cut(image, size))
        torch.testing.assert_close(window.to_image(seen), spot, atol=0.5, rtol=0)
        torch.testing.assert_close(window.to_image(window.from_image(spot)), spot)


def test_a_window_pads_with_black_and_does_not_stretch():
    image = torch.rand(3, 4, 8)
    expected = torch.nn.functional.pad(image, (0, 0, 2, 2))
    torch.testing.assert_close(Window.around(0, 0, 8, 4).cut(image, 8), expected)
