import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from deepsup import SupervisionError, rescale

sizes = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=3).map(
    lambda pairs: tuple(zip(*pairs, strict=True))
)
dtypes = st.sampled_from(
    [
        torch.bool,
        torch.uint8,
        torch.uint16,
        torch.int16,
        torch.int64,
        torch.half,
        torch.bfloat16,
        torch.float,
        torch.double,
    ]
)


@given(sizes, dtypes, st.sampled_from([(), (2,), (2, 3)]), st.sampled_from(["nearest", "area", "max", "linear"]))
def test_every_mode_equals_torchs(shapes, dtype, leading, mode):
    old, new = shapes
    target = torch.randint(0, 5, (*leading, *old)).to(dtype)
    before, plain = target.clone(), target.double().reshape(-1, 1, *old)
    if mode == "max":
        expected = getattr(F, f"adaptive_max_pool{len(new)}d")(plain, new)
    else:
        names = {
            "nearest": "nearest-exact",
            "area": "area",
            "linear": ["linear", "bilinear", "trilinear"][len(new) - 1],
        }
        expected = F.interpolate(plain.float(), new, mode=names[mode]).double()
    result = rescale(target, new, mode)
    assert result.dtype == (dtype if mode in ("nearest", "max") or dtype.is_floating_point else torch.float)
    tolerance = 2e-2 if dtype in (torch.half, torch.bfloat16) else 1e-5
    torch.testing.assert_close(result.double(), expected.reshape(*leading, *new), atol=tolerance, rtol=0)
    assert torch.equal(target, before)


@given(sizes, st.sampled_from(["area", "max"]), st.sampled_from([2, -1, 255]))
def test_ignored_pixels_do_not_count(shapes, mode, ignore):
    old, new = shapes
    target = torch.tensor([0, 1, 3, ignore, ignore])[torch.randint(0, 5, old)]
    result = rescale(target, new, mode, ignore)
    for place in itertools.product(*map(range, new)):
        window = target[
            tuple(slice(i * n // m, math.ceil((i + 1) * n / m)) for i, n, m in zip(place, old, new, strict=True))
        ]
        kept = window[window != ignore].float()
        expected = ignore if not len(kept) else kept.mean() if mode == "area" else kept.max()
        assert float(result[place]) == pytest.approx(float(expected))


def test_linear_blends_labelled_pixels_only():
    assert rescale(torch.tensor([4.0, 255, 255, 255, 1, 3]), (3,), "linear", 255).tolist() == [4, 255, 2]


def test_labels_take_the_centred_sample():
    result = rescale(torch.arange(9), (3,))
    assert result.tolist() == [1, 4, 7]
    assert result.dtype == torch.int64


@pytest.mark.parametrize("mode", ["nearest", "max"])
def test_large_labels_stay_exact(mode):
    assert rescale(torch.full((7,), 2**60 + 1), (3,), mode).tolist() == [2**60 + 1] * 3


def test_one_pixel_survives_max():
    assert rescale(torch.eye(256).view(256, 16, 16), (2, 2), "max").sum((1, 2)).tolist() == [1] * 256


def test_an_ignore_index_outside_the_dtype_ignores_nothing():
    assert rescale(torch.tensor([156, 0], dtype=torch.uint8), (1,), "max", -100).tolist() == [156]


@pytest.mark.parametrize(
    ("size", "mode", "message"),
    [((2, 2), "cubic", "'nearest'"), ((0, 2), "max", "positive"), ((2, 2, 2), "max", "last axes"), (2, "max", "tuple")],
)
def test_bad_arguments(size, mode, message):
    with pytest.raises(SupervisionError, match=message):
        rescale(torch.zeros(4, 4), size, mode)
