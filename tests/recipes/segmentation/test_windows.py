import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import nibabel
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers.modeling_outputs import SemanticSegmenterOutput

from benchmarks.measure import Bench
from deepsup import DeepSupervisionLoss, SupervisionError, Term, gather
from deepsup.losses import DiceCE
from deepsup.recipes.segmentation import SegmentationModule, UNet
from deepsup.training._command_options import CommandOptions
from deepsup.training._module import set_command_options

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.shapes = function, []

    def forward(self, images, *more):
        self.shapes.append(tuple(images.shape))
        return self.function(images, *more)


def windowed(network, window, criterion=None, kind=SegmentationModule, dims=2, **options):
    network = network if isinstance(network, nn.Module) else Network(network)
    criterion = criterion or DeepSupervisionLoss(DiceCE())
    return kind(criterion, network, spatial_dims=len(window) if window else dims, window=window, **options).eval()


def pool(images, strides=2, ceil=False):
    return (F.avg_pool2d if images.ndim == 4 else F.avg_pool3d)(images, strides, ceil_mode=ceil)


def padded(images, strides):
    """With its edge, to multiples of the strides."""
    for axis, stride in enumerate(strides, 2):
        length = images.shape[axis]
        images = images.index_select(axis, torch.arange(math.ceil(length / stride) * stride).clamp_max(length - 1))
    return images


def fine_and_half(images):
    return {"out": images.sin(), "aux": pool(images.cos())}


def validate(module, images, labels):
    loader = DataLoader(list(zip(images, labels, strict=True)), batch_size=2)
    return pl.Trainer(**QUIET).validate(module, loader, verbose=False)[0]


@pytest.mark.parametrize(
    ("size", "window"),
    [((21, 13), (8, 16)), ((37, 40), (20, 12)), ((5, 19), (16, 16)), ((17, 9, 22), (8, 8, 12))],
)
@torch.no_grad()
def test_the_full_size_head_is_monais_and_all_have_the_networks_shapes(size, window):
    net, images = UNet(len(size), 1, 3, widths=(2, 3, 4, 5)), 30 * torch.randn(2, 1, *size)
    module = windowed(net, window)
    heads = module.infer(images)
    assert [head.shape for head in heads] == [head.shape for head in net(images)]
    sides = tuple(map(min, window, size))
    expected = sliding_window_inference(images, sides, 1, lambda x: net(x)[0], overlap=0.5, mode="gaussian")
    assert_close(heads[0], expected)
    assert_close(module.predict_step((images, None)), expected)


@pytest.mark.parametrize("size", [(44, 32), (41, 35), (17, 30)])
def test_coarse_heads_are_monais_on_the_padded_input_cropped_back(size):
    def centred(x):
        return x - x.mean((2, 3), keepdim=True)

    images = torch.randn(1, 2, *size)
    heads = windowed(lambda x: [x, centred(pool(x)), centred(pool(x, 4))], (16, 16)).infer(images)
    for head, stride in zip(heads[1:], (2, 4), strict=True):
        small = pool(padded(images, (4, 4)), stride)
        expected = sliding_window_inference(small, 16 // stride, 1, centred, overlap=0.5, mode="gaussian")
        assert_close(head, expected[..., : math.ceil(size[0] / stride), : math.ceil(size[1] / stride)])


AXES = st.tuples(st.integers(8, 45), st.sampled_from([8, 12, 16, 24]), st.sampled_from([1, 2, 4]))


@given(st.lists(AXES, min_size=2, max_size=3), st.integers(1, 3))
def test_a_pointwise_network_gives_what_it_gives_without_windows(axes, samples):
    def network(x):
        deep = x[(..., *(slice(None, None, stride) for stride in strides))]
        return {"out": x.sin(), "aux": pool(x, ceil=True), "deep": [deep], "fine": x.repeat_interleave(2, -1)}

    size, window, strides = zip(*axes, strict=True)
    images = torch.randn(samples, 2, *size)
    assert_close(windowed(network, window).infer(images), network(images))


@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize(("window", "strides"), [((13, 21), (2, 4)), ((12, 18), (3, 2)), ((44, 43), (2, 8))])
def test_strides_need_not_divide_the_window_or_each_other(window, strides, ceil):
    images = torch.randn(1, 2, 47, 58)
    found = windowed(lambda x: [x, *(pool(x, stride, ceil) for stride in strides)], window).infer(images)
    assert_close(found, [images, *(pool(padded(images, (stride, stride)), stride) for stride in strides)])


def test_strides_that_never_line_up_in_a_window_are_refused():
    with pytest.raises(SupervisionError, match=r"only every \[40, 40\] pixels.*Make the window a multiple"):
        windowed(lambda x: [pool(x, 5), pool(x, 8, True)], (20, 20)).infer(torch.randn(1, 2, 47, 58))


@pytest.mark.parametrize("resizes", [False, True])
def test_a_network_of_one_input_size_gets_padded_windows(resizes):
    def network(x):
        if resizes:
            x = F.interpolate(x, (8, 8))
        elif x.shape[2:] != (8, 8):
            raise torch.jit.Error("Another size.")
        return [x, x[..., ::4, ::2]]

    images = torch.randn(2, 2, 9, 23)
    assert_close(windowed(network, (8, 8)).infer(images), [images, images[..., ::4, ::2]])


def test_heads_that_line_up_share_their_windows():
    module = windowed(fine_and_half, (8, 8))
    module.infer(torch.randn(1, 2, 16, 16))
    assert sum(shape[0] for shape in module.model.shapes) == 3 * 3


class Pair(NamedTuple):
    fine: Any
    coarse: Any


@dataclass(frozen=True)
class Record:
    maps: Any
    note: Any


def test_containers_keep_their_kinds():
    def network(x):
        return Record([Pair(x, (pool(x), None)), SemanticSegmenterOutput(logits=pool(x, 4)), x[:, 0]], "text")

    images = torch.randn(1, 2, 20, 16)
    found = windowed(network, (8, 8)).infer(images)
    assert_close(gather(found), gather(network(images)))
    assert (found.note, found.maps[0].coarse[1]) == ("text", None)
    assert found.maps[1].logits is found.maps[1]["logits"]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_stack_of_as_many_heads_as_windows_is_blended_and_predicts_one(dim):
    def network(x):
        return torch.stack([x * factor for factor in (1, 2, 3, 4)], dim)

    images = torch.randn(2, 4, 20, 17)
    module = windowed(network, (8, 8), DeepSupervisionLoss(DiceCE(), stack_dim=dim, main="2"))
    assert_close(module.infer(images), network(images))
    assert_close(module.predict_step((images, None)), 3 * images)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_half_precision_is_summed_in_float32(dtype):
    net, images = nn.Conv2d(1, 3, 1), 1000 * torch.randn(1, 1, 30, 30)
    with torch.autocast("cpu", dtype):
        assert_close(windowed(net, (8, 8)).infer(images), net(images).float())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_monais_tensors_keep_their_affine_and_maps_their_memory_layout(layout):
    images = MetaTensor(torch.randn(1, 2, 20, 20), affine=torch.diag(torch.tensor([2.0, 3, 4, 1])))
    found = windowed(lambda x: x.contiguous(memory_format=layout), (8, 8)).infer(images)
    assert_close(found.affine, images.affine)
    assert_close(found.as_tensor(), images.as_tensor())
    assert found.is_contiguous(memory_format=layout)


def test_maps_stay_on_their_device_and_are_never_read():
    """A meta tensor has no values to read, and can't be added to one on the CPU."""
    images = torch.empty(1, 2, 21, 16, device="meta")
    module = windowed(fine_and_half, (8, 8))
    for head in (*module.infer(images).values(), module.predict_step((images, None))):
        assert head.is_meta


def with_class_logits(x):
    return {"kind": x.mean((2, 3)), **fine_and_half(x), "labels": x.argmax(1), "nothing": None}


def test_validation_beside_unscored_outputs_is_as_without_windows():
    images, labels = torch.randn(3, 3, 22, 18), torch.randint(3, (3, 22, 18))
    criterion = partial(DeepSupervisionLoss, DiceCE(), heads=["out", "aux"])
    whole, by_windows = (
        validate(windowed(with_class_logits, window, criterion(), metric_heads="*"), images, labels)
        for window in (None, (8, 8))
    )
    assert "val/dice/aux" in whole
    assert by_windows == pytest.approx(whole)


@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize(("stride", "side"), [(8, 16), (8, 44), (6, 30)])
def test_a_coarse_head_meets_the_labels_at_its_stride(stride, side, ceil):
    ramp = torch.arange(45.0).expand(1, 1, 8, 45)
    module = windowed(lambda x: pool(x, (1, stride), ceil), (8, side))
    head, _ = module.metric_inputs(module.infer(ramp), None, (ramp, ramp[:, 0]))
    assert head.shape == ramp.shape
    assert_close(head[..., 4:36], ramp[..., 4:36])


def test_the_network_sees_only_the_windows_size():
    module = windowed(lambda x: [x, pool(x, 4), x.mean((2, 3, 4), keepdim=True)], (8, 8, 8))
    module.infer(torch.randn(1, 1, 23, 23, 23))
    assert {shape[2:] for shape in module.model.shapes} == {(8, 8, 8)}
    assert max(shape[0] for shape in module.model.shapes) == 4


@pytest.mark.parametrize(("classes", "at_once"), [(2, 2), (32, 4)])
def test_prediction_takes_more_windows_at_once_where_the_logits_are_larger(classes, at_once):
    module = windowed(torch.sin, (8, 8))
    module.predict_step((torch.randn(1, classes, 36, 36), None))
    assert max(shape[0] for shape in module.model.shapes) == at_once


def test_class_logits_are_refused_only_where_they_are_read():
    images, labels = torch.randn(2, 3, 21, 18), torch.randint(3, (2, 21, 18))
    by_kind = Term(nn.CrossEntropyLoss(), heads="kind", target=lambda outputs, targets: targets[:, 0, 0])
    module = windowed(with_class_logits, (8, 8), DeepSupervisionLoss([Term(DiceCE(), heads="out"), by_kind]))
    assert_close(module.predict_step((images, None)), images.sin())
    with pytest.raises(SupervisionError, match=r"output 'kind' .* differs from window to window.*window=null"):
        validate(module, images, labels)
    with pytest.raises(SupervisionError, match=r"output 'labels' .* torch\.int64 can't be blended"):
        module.infer(images)["labels"].tolist()


def test_what_all_windows_of_a_sample_agree_on_is_kept():
    def network(x):
        return [x, x[:, 1:, 0, 0], torch.tensor(0.5), 7, float(x.sum())]

    images = torch.randn(2, 3, 12, 12)
    images[:, 1:] = torch.randn(2, 2, 1, 1)
    assert_close(windowed(network, (8, 8)).infer(images), [*network(images)[:-1], None])


def test_outputs_that_change_between_windows_are_named():
    images = torch.randn(1, 4, 16, 16)
    with pytest.raises(SupervisionError, match="output '1' is there in some windows only"):
        windowed(lambda x: [x, x] if len(x) == 4 else [x], (8, 8)).infer(images)
    with pytest.raises(SupervisionError, match=r"output '1' .* its shape changes"):
        windowed(lambda x: [x, x[:, : len(x)]], (8, 8)).infer(images)[1].sum()


@pytest.mark.parametrize(
    "strideless",
    [lambda x: x[..., 1:-1, 1:-1], lambda x: x.mean((2, 3), keepdim=True), lambda x: pool(x, 16, True)],
    ids=["cropped", "pooled", "stride 14 or 16"],
)
def test_a_map_without_one_stride_is_refused_where_it_is_read(strideless):
    def module(**heads):
        criterion = DeepSupervisionLoss(DiceCE(), **heads)
        return windowed(lambda x: {"out": x, "odd": strideless(x)}, (56, 56), criterion)

    images, labels = torch.randn(2, 2, 60, 130), torch.randint(2, (2, 60, 130))
    whole = validate(windowed(lambda x: {"out": x}, None), images, labels)
    assert validate(module(heads="out"), images, labels) == pytest.approx(whole)
    message = r"shows no single stride.*larger multiple.*window=null"
    with pytest.raises(SupervisionError, match=f"output 'odd' .* {message}"):
        validate(module(), images, labels)
    with pytest.raises(SupervisionError, match=message):
        module(main="odd").predict_step((images, None)).argmax(1)


def test_inputs_that_windows_cannot_cover_are_refused():
    module, small, large = windowed(torch.add, (8, 8)), torch.randn(1, 2, 8, 5), torch.randn(1, 2, 9, 5)
    assert_close(module.infer(small, small), 2 * small)
    with pytest.raises(SupervisionError, match="slides over one input"):
        module.infer(large, large)
    with pytest.raises(SupervisionError, match=r"2 spatial axes, but got the shape \(1, 1, 2, 9, 5\)"):
        module.infer(large[None])


def test_a_subclass_predicts_with_its_own_infer_and_split_batch():
    class Centred(SegmentationModule):
        def split_batch(self, batch):
            return (scan := batch.pop("scan")) - scan.mean(), None

    class Summed(SegmentationModule):
        def infer(self, images):
            return super().infer(images)["out"].cumsum(-1)

    images = torch.randn(1, 2, 20, 20)
    found = windowed(fine_and_half, (8, 8), kind=Centred).predict_step({"scan": images})
    assert_close(found, (images - images.mean()).sin())
    assert_close(windowed(fine_and_half, (8, 8), kind=Summed).predict_step((images, None)), images.sin().cumsum(-1))


@pytest.mark.parametrize("classes", [3, 300])
def test_the_head_that_is_asked_for_is_enlarged_to_the_labels(classes, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(22, 30, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    layer = partial(F.conv2d, weight=F.normalize(torch.randn(classes, 3, 1, 1)))
    module = windowed(lambda x: [layer(x), layer(pool(x) - 0.5)], (8, 8))
    set_command_options(module, CommandOptions(pick=lambda plan: plan.selection.heads()[1]))
    logits = module(torch.from_numpy(pixels).movedim(-1, 0)[None] / 255)[1]
    expected = F.interpolate(logits, (22, 30), mode="bilinear")[0].argmax(0)
    np.testing.assert_array_equal(Image.open(module.predict_file(tmp_path / "in.png", tmp_path / "out")), expected)


def test_a_head_that_is_no_map_gives_no_labels(pictures, tmp_path):
    module = windowed(with_class_logits, (8, 8), DeepSupervisionLoss(DiceCE(), main="kind"))
    with pytest.raises(SupervisionError, match=r"has the shape \(1, 3\). Name a map with head="):
        module.predict_file(pictures / "images/0.png", tmp_path / "out")


@pytest.mark.parametrize(("size", "window"), [((384, 384), (64, 64)), ((96, 80, 80), (32, 32, 32))])
@torch.no_grad()
def test_the_default_unet_predicts_in_under_twice_the_logits(size, window):
    module = windowed(UNet(len(size), 1, 14), window)
    images = torch.randn(1, 1, *size)
    peak = Bench(torch.device("cpu"), quick=True).peak(lambda: module.predict_step((images, None)))
    assert peak < 2 * 14 * images.nbytes


@pytest.mark.parametrize("classes", [2, 14])
def test_predicting_a_file_holds_under_twice_the_logits(classes, tmp_path):
    voxels = np.random.default_rng(0).normal(size=(48, 47, 40)).astype(np.float32)
    nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(tmp_path / "scan.nii")
    layer = nn.Conv3d(1, classes, 1)
    module = windowed(
        lambda x: [layer(x), layer(-x), layer(pool(x))], (16, 16, 16), DeepSupervisionLoss(DiceCE(), main="0")
    )
    peak = Bench(torch.device("cpu"), quick=True).peak(
        lambda: module.predict_file(tmp_path / "scan.nii", tmp_path / "a")
    )
    # The profiler does not see the scan, which NumPy holds.
    assert classes * voxels.nbytes < peak < 2 * classes * voxels.nbytes - voxels.nbytes / 4
