import pytest
import torch
from scipy import ndimage
from torchvision.ops import masks_to_boxes

from deepsup.recipes._scenes import CLASSES, draw_scene


@pytest.fixture(scope="module")
def scenes():
    return [draw_scene(index, "train", 96) for index in range(80)]


def test_a_scene_depends_on_its_index_and_split_alone():
    first = draw_scene(3, "train", 32).image
    torch.manual_seed(1)
    state = torch.get_rng_state()
    assert torch.equal(draw_scene(3, "train", 32).image, first)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(draw_scene(3, "val", 32).image, first)
    assert not torch.equal(draw_scene(4, "train", 32).image, first)


@pytest.mark.parametrize("size", [16, 33])
def test_shapes_and_types_hold_with_and_without_objects(size):
    counts = set()
    for index in range(60):
        scene = draw_scene(index, "val", size)
        counts.add(len(scene.classes))
        assert (scene.image.shape, scene.image.dtype) == ((3, size, size), torch.float32)
        assert 0 <= scene.image.min() < scene.image.max() <= 1
        assert (scene.labels.shape, scene.labels.dtype) == ((size, size), torch.int64)
        assert (scene.edges.shape, scene.edges.dtype) == ((size, size), torch.bool)
        assert (scene.boxes.shape, scene.boxes.dtype) == ((len(scene.classes), 4), torch.float32)
        assert scene.classes.dtype == torch.int64
    assert counts == set(range(len(CLASSES) + 1))


def test_labels_boxes_and_keypoints_agree(scenes):
    for scene in scenes:
        assert (scene.classes + 1).tolist() == scene.labels.unique().tolist()[1:]
        assert scene.keypoints.isfinite().all(1).nonzero().flatten().tolist() == scene.classes.tolist()
        for kind, box in zip(scene.classes, scene.boxes, strict=True):
            mask = scene.labels == kind + 1
            assert torch.equal(box, masks_to_boxes(mask[None])[0] + torch.tensor([0, 0, 1, 1]))
            centroid = mask.nonzero().float().mean(0).flip(0) + 0.5
            assert torch.dist(centroid, scene.keypoints[kind]) < 0.6


def test_each_class_fills_its_disc_as_its_name_says():
    scene = next(s for s in (draw_scene(i, "train", 256) for i in range(50)) if len(s.classes) == 4)
    shares = {}
    for kind, name in enumerate(CLASSES):
        pixels = (scene.labels == kind + 1).nonzero().flip(1) + 0.5
        radius = (pixels - scene.keypoints[kind]).norm(dim=1).max()
        shares[name] = len(pixels) / radius.item() ** 2
    assert shares == pytest.approx({"circle": 3.14, "square": 2, "triangle": 1.3, "star": 1.47}, rel=0.07)


def test_edges_are_what_one_erosion_removes(scenes):
    for scene in scenes:
        shapes = scene.labels.numpy() > 0
        assert (scene.edges.numpy() == shapes & ~ndimage.binary_erosion(shapes)).all()


def test_shapes_stand_out_in_the_image_where_the_labels_say(scenes):
    for scene in scenes:
        bright = scene.image.amax(0) > 0.65
        blended = ndimage.binary_dilation(scene.edges.numpy(), iterations=2)
        assert torch.equal(bright[~blended], (scene.labels > 0)[~blended])


def test_a_size_too_small_for_shapes_is_refused():
    with pytest.raises(ValueError, match="at least 16 pixels, got 8"):
        draw_scene(0, "train", 8)
