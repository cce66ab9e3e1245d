"""Evaluate, predict, export and check."""

import re
import shutil

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from PIL import Image
from torch.testing import assert_close

from deepsup import Deferred
from deepsup.cli.export._export import _paths
from tests.cli.commands import DISCS, ROOT, command, load, succeed

SIDE_HEADS = """
_target_: deepsup.WithSideHeads
model:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Conv2d, _args_: [1, 4, 3, 1, 1]}
    - {_target_: torch.nn.ReLU, inplace: true}
    - {_target_: torch.nn.Conv2d, _args_: [4, 2, 1]}
taps: ["1"]
out_channels: 2
example_input: [1, 1, 16, 16]
"""


def network_of(path):
    checkpoint = load(path)
    network = instantiate(checkpoint["deepsup"]["config"]["model"], _convert_="all").eval()
    network.load_state_dict({key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()})
    return network


def trained(folder, *arguments):
    """A checkpoint that has left its run's folder."""
    succeed(folder, "train", *arguments, "debug=quick", "test=false", "run_dir=run")
    shutil.move(folder / "run/checkpoints/last.ckpt", folder / "my model.ckpt")
    shutil.rmtree(folder / "run")
    return "ckpt_path=my model.ckpt"


def test_onnx_has_one_output_and_no_side_heads(tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    checkpoint = trained(tmp_path)
    network = network_of(tmp_path / "my model.ckpt")
    succeed(tmp_path, "export", checkpoint, "output=hed.onnx")
    session = runtime.InferenceSession(tmp_path / "hed.onnx")
    for shape in [(1, 3, 40, 56), (3, 3, 81, 33)]:
        x = torch.rand(shape)
        (found,) = session.run(None, {"input": x.numpy()})
        assert_close(torch.from_numpy(found), network(x)["fuse"], atol=1e-4, rtol=0)

    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/tapped.yaml").write_text(SIDE_HEADS)
    shutil.copytree(ROOT / "examples/own_project", tmp_path, dirs_exist_ok=True)
    checkpoint = trained(tmp_path, "--config-dir", "conf", "experiment=discs", "model=tapped")
    assert re.search(
        r"main +[\d.]+ +[\d.]+ +50 .*\n +1 +[\d.]+ +[\d.]+ +50 ", succeed(tmp_path, "evaluate", checkpoint)
    )
    succeed(tmp_path, "export", checkpoint)
    graph = onnx.load(tmp_path / "my model.onnx").graph
    assert [output.name for output in graph.output] == ["output"]
    assert sum(np.prod(weight.dims) for weight in graph.initializer) == (36 + 4) + (8 + 2)


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("discs")
    shutil.copy(ROOT / "examples/own_project/discs.py", folder)
    return folder, trained(folder, *DISCS)


def test_an_early_exit_leaves_the_later_layers_out(discs, monkeypatch):
    folder, checkpoint = discs
    monkeypatch.syspath_prepend(folder)
    succeed(folder, "export", checkpoint, "head=1", "output=exit.pt2")
    program, x = torch.export.load(folder / "exit.pt2"), torch.rand(5, 1, 21, 30)
    assert {key.split(".")[2] for key in program.state_dict} == {"fine", "coarse", "coarse_head"}
    assert_close(program.module()(x), network_of(folder / "my model.ckpt")(x)[1])


def make_the_network_depend_on_chance():
    import random

    import torch.nn.functional as F

    relu = F.relu
    F.relu = lambda x, inplace=False: relu(x) * (1 + random.random())


def test_an_export_that_disagrees_is_not_written(discs):
    folder, checkpoint = discs
    result = command(folder, "export", checkpoint, "output=wrong.pt2", prepare=make_the_network_depend_on_chance)
    assert (result.code, "differs from the original" in result.err) == (1, True)
    assert not (folder / "wrong.pt2").exists()


def test_predict_keeps_each_size_and_name_and_survives_a_bad_file(discs):
    folder, checkpoint = discs
    (folder / "in").mkdir()
    Image.new("L", (30, 21)).save(folder / "in/é a.PNG")
    Image.new("RGB", (9, 8)).save(folder / "in/twin.png")
    np.save(folder / "in/twin.npy", np.zeros((1, 5, 6)))
    (folder / "in/broken.png").write_text("no picture")
    (folder / "in/Thumbs.db").write_text("")
    result = command(folder, "predict", checkpoint, "input=in", "output=out")
    shapes = {path.name: np.load(path).shape for path in (folder / "out").iterdir()}
    assert shapes == {"é a.npy": (2, 21, 30), "twin.png.npy": (2, 8, 9), "twin.npy.npy": (2, 5, 6)}
    assert (result.code, "broken.png" in result.err) == (1, True)
    assert "overwrite=true" in command(folder, "predict", checkpoint, "input=in/twin.png", "output=out").err
    succeed(folder, "predict", checkpoint, "input=in/twin.png", "output=out", "overwrite=true")
    assert "overwrite" in command(folder, "predict", checkpoint, "input=in", "output=in").err


def test_check_exits_1_on_problems(tmp_path):
    result = command(tmp_path, "check", *DISCS, "+criterion.exclude=1")
    assert result.code == 1
    assert "no head reaches 'model.coarse_head.weight'" in result.out
    assert "No problems found." in succeed(tmp_path, "check")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["samples.png"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("experiment", sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml")))
def test_every_recipe_checks_trains_evaluates_and_predicts(tmp_path, experiment):
    small = [f"experiment={experiment}", "data.batch_size=2"]
    if experiment == "hed_bsds500":
        small += ["model.pretrained=false", "data.size=48", "module.thresholds=3"]
    assert "No problems found." in succeed(tmp_path, "check", *small)
    checkpoint = trained(tmp_path, *small)
    table = succeed(tmp_path, "evaluate", checkpoint, "trainer.limit_test_batches=1")
    for path, *_ in load(tmp_path / "my model.ckpt")["deepsup"]["layout"]["heads"]:
        head = "/".join(key for key, *_ in path)
        assert re.search(rf"\n +{head} +[\d.e-]+ +[\d.e-]+", table)
    if experiment == "unet3d":
        nibabel = pytest.importorskip("nibabel")
        nibabel.save(nibabel.Nifti1Image(np.random.rand(20, 21, 22), np.eye(4)), source := tmp_path / "case.nii.gz")
    else:
        Image.new("RGB", (50, 37)).save(source := tmp_path / "case.jpg")
    succeed(tmp_path, "predict", checkpoint, f"input={source}")
    assert [path.name.partition(".")[0] for path in (tmp_path / "predictions").iterdir()] == ["case"]


def test_odd_head_names_give_distinct_files_beside_the_checkpoint():
    config = OmegaConf.create({"ckpt_path": "run/best.ckpt", "output": None})
    heads = ["a b", "a_b", "a/b", "a.b", "../a", "a%2Fb", "узел"]
    files = {_paths(config, head)[0] for head in heads}
    assert len(files) == len(heads)
    assert {file.parent.name for file in files} == {"run"}


class Deferring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Conv2d(1, 4, 3, padding=1)
        self.fine, self.coarse = torch.nn.Conv2d(4, 2, 1), torch.nn.Conv2d(4, 2, 2, 2)

    def forward(self, x):
        features = self.body(x)
        return [Deferred(self.fine, features), Deferred(self.coarse, features)]


def test_a_deferred_head_is_exported_as_its_tensor(tmp_path):
    checkpoint = trained(tmp_path, *DISCS, f"model._target_={__name__}.Deferring", "~model.width")
    succeed(tmp_path, "export", checkpoint, *DISCS[:2], "head=1", "output=coarse.pt2")
    network, x = network_of(tmp_path / "my model.ckpt"), torch.rand(3, 1, 20, 12)
    assert_close(torch.export.load(tmp_path / "coarse.pt2").module()(x), network.coarse(network.body(x)))
