import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import binary_dilation
from skimage.morphology import thin as reference_thin

from deepsup.recipes.edges._thinning import suppress, thin


@given(st.integers(0, 999), st.integers(1, 24), st.integers(1, 24), st.floats(0, 1), st.booleans())
def test_thinning_equals_scikit_image(seed, height, width, density, blobs):
    noise = np.random.default_rng(seed).random((height, width))
    mask = binary_dilation(noise < density / 10, iterations=2) if blobs else noise < density
    before = mask.copy()
    assert np.array_equal(thin(mask), reference_thin(mask.copy()))  # 0.24 thins in place
    assert np.array_equal(mask, before)


@pytest.mark.parametrize("degrees", [0, 20, 45, 90, 120, 135])
def test_suppression_keeps_the_crest_of_a_ridge(degrees):
    y, x = torch.meshgrid(torch.arange(-30.0, 31), torch.arange(-30.0, 31), indexing="ij")
    distance = (x * math.cos(math.radians(degrees)) + y * math.sin(math.radians(degrees))).abs()
    kept = suppress(torch.exp(-(distance**2) / 8))[10:-10, 10:-10] > 0.1
    distance = distance[10:-10, 10:-10]
    assert kept[distance < 0.45].all()
    assert not kept[distance > 0.75].any()


def test_suppression_fades_towards_the_frame():
    assert suppress(torch.ones(20, 20))[10, :7].tolist() == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1, 1])
