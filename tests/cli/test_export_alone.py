"""An export and its JSON file are enough to use a network."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.cli.commands import DISCS, ROOT, command, succeed
from tests.cli.project import Files
from tests.cli.test_cases import SMALL, pets
from tests.cli.test_deploy import network_of, trained
from tests.recipes.segmentation.layouts import nnunet
from tests.recipes.test_splits import coco, numbered, paired


def test_the_example_gives_the_prediction_of_the_command(tmp_path):
    pytest.importorskip("onnxruntime")
    checkpoint = trained(pets(tmp_path), *SMALL, "data.mean=[0.1,0.5,0.3]", "data.std=[0.02,0.05,0.01]")
    succeed(tmp_path, "export", checkpoint, "output=best.onnx")
    script = (ROOT / "examples/classify.py").read_text("utf-8")
    script = f"import sys; sys.modules.update(deepsup=None, torch=None)\n{script}"
    (tmp_path / "in").mkdir()
    shapes = {"wide": (21, 40, 3), "tall": (7, 5, 3), "grey": (30, 19)}
    for name, shape in shapes.items():
        Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype="u1")).save(
            tmp_path / f"in/{name}.png"
        )
    succeed(tmp_path, "predict", checkpoint, "input=in")
    shares = set()
    for name in shapes:
        found = subprocess.check_output([sys.executable, "-c", script, "best.onnx", f"in/{name}.png"], cwd=tmp_path)
        expected = json.loads((tmp_path / f"predictions/{name}.json").read_text())
        assert json.loads(found) == [pytest.approx(each, abs=1.5e-4) for each in expected]
        shares.add(expected[0]["probability"])
    assert len(shares) == 3  # the network does look at its input


def annotated(root):
    coco(root, numbered("abcde"))


@pytest.mark.parametrize(
    ("options", "write_files", "names", "preparation"),
    [
        (["experiment=hourglass", "data.size=64"], annotated, ["nose", "tail"], {"resize": "pad", "size": 64}),
        (["experiment=grid_detector", "data.size=64"], annotated, ["ball", "cat"], {"resize": "stretch", "size": 64}),
        (["data.size=16"], lambda root: paired(root, numbered("abcde")), ["edge"], {"resize": None}),
        (
            [
                *("experiment=unet3d", "data.patch_size=[16,16,16]", "data.spacing=[1,1,2]", "data.mean=0.5"),
                *("data.std=2", "data.intensity_window=[0,300]", "data.class_names=[air,liver,tumour]"),
            ],
            nnunet,
            ["air", "liver", "tumour"],
            {"spacing": [1, 1, 2], "intensity_window": [0, 300], "standardize": False, "mean": [0.5], "std": [2]}
            | {"sliding_window": [16, 16, 16], "channels": [1, 1]},
        ),
    ],
)
def test_each_recipe_gives_its_names_and_preparation(tmp_path, options, write_files, names, preparation):
    write_files(tmp_path / "data")
    checkpoint = trained(tmp_path, *options, "data.root=data", "data.batch_size=2", "logger=none")
    succeed(tmp_path, "export", checkpoint, "format=weights")
    about = json.loads((tmp_path / "my model.pt.json").read_text())
    assert about["names"] == names
    assert {key: about["preparation"][key] for key in preparation} == preparation


class TwoInputs(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(1, 2, 1), nn.Linear(5, 2)

    def forward(self, image, facts):
        return {"main": self.conv(image) + self.linear(facts)[..., None, None], "=1+1": self.conv(image)}


class Pairs(Files):
    def train_dataloader(self):
        return DataLoader([((torch.rand(1, 8, 8), torch.rand(5)), torch.randint(2, (8, 8))) for _ in range(4)], 4)

    val_dataloader = train_dataloader


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    own = (f"model._target_={__name__}.TwoInputs", f"data._target_={__name__}.Pairs", "+data.root=null")
    return folder, trained(folder, *DISCS, *own, "logger=none")


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ([], [[4, 1, 8, 8], [4, 5]]),
        (["input_shape=[1,1,6,7]", "dynamic=false"], [[1, 1, 6, 7], [1, 5]]),
        (["input_shape=[[1,1,9,9],[1,5]]"], [[1, 1, 9, 9], [1, 5]]),
    ],
)
def test_two_inputs_are_exported_and_take_a_batch_of_one(two, options, shapes):
    runtime = pytest.importorskip("onnxruntime")
    folder, checkpoint = two
    assert "refused" not in succeed(folder, "export", checkpoint, "output=two", *options)
    inputs = [{"name": f"input_{i}", "shape": shape, "dtype": "float32"} for i, shape in enumerate(shapes)]
    assert json.loads((folder / "two.onnx.json").read_text()) == {"inputs": inputs, "dynamic": len(options) < 2}
    image, facts = torch.rand(1, 1, 6, 7), torch.rand(1, 5)
    expected = network_of(folder / "my model.ckpt")(image, facts)["main"]
    assert_close(torch.export.load(folder / "two.pt2").module()(image, facts), expected)
    feed = {"input_0": image.numpy(), "input_1": facts.numpy()}
    assert_close(torch.from_numpy(runtime.InferenceSession(folder / "two.onnx").run(None, feed)[0]), expected)


def test_too_few_shapes_are_refused(two):
    assert "takes 2 inputs" in command(two[0], "export", two[1], "input_shape=[[1,1,9,9]]").err


def test_a_head_named_like_a_formula_stays_text(two):
    succeed(two[0], "evaluate", two[1], "output=heads.csv")
    lines = (two[0] / "heads.csv").read_text("utf-8-sig").splitlines()
    assert [line.partition(",")[0] for line in lines] == ["head", "main", "'=1+1"]
