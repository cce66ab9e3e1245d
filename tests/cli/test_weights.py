"""Weights into a new run, and out of a finished one."""

import argparse
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from pytorch_lightning.utilities import AttributeDict
from torch import nn
from torch.testing import assert_close
from torchvision.models import resnet18, squeezenet1_1

import deepsup
from deepsup import DeepSupervisionLoss, DeepSupervisionModule, WithSideHeads
from deepsup.cli.train._weights import init_from
from tests.cli.commands import DISCS, ROOT, command, load, succeed
from tests.cli.test_deploy import SIDE_HEADS


def network(classes=3):
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Conv2d(4, classes, 1))


def module_of(model, class_weight=None):
    return DeepSupervisionModule(DeepSupervisionLoss(nn.CrossEntropyLoss(class_weight)), model)


def with_heads(model):
    return WithSideHeads(model, ["1"], 3, [1, 1, 8, 8])


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def with_objects(model):
    hyper = AttributeDict(args=argparse.Namespace(a=Path("x")), config=OmegaConf.create({"a": [1]}), mean=np.ones(3))
    return {"state_dict": prefixed("net.", model), "hyper_parameters": hyper, "best": np.float64(1), "tags": {1, 2}}


FILES = {
    "a state dict": lambda model: model.state_dict(),
    "DDP's, compiled": lambda model: prefixed("module._orig_mod.", model),
    "a training loop's": lambda model: {
        "epoch": 3,
        "optimizer": {"state": {0: torch.ones(4)}},
        "net": model.state_dict(),
    },
    "ours": lambda model: {"state_dict": module_of(model, torch.ones(3)).state_dict()},
    "ours, with side heads": lambda model: {"state_dict": module_of(with_heads(model)).state_dict()},
    "Lightning's, with objects": with_objects,
}


@pytest.mark.parametrize("has_heads", [False, True])
@pytest.mark.parametrize("kind", [*FILES, "safetensors", "torch's old format"])
def test_the_prefix_is_found(tmp_path, kind, has_heads):
    source, target, path = network(), network(), tmp_path / "weights"
    source(torch.randn(2, 1, 8, 8))
    if kind == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(source.state_dict(), path)
    else:
        torch.save(FILES.get(kind, with_objects)(source), path, _use_new_zipfile_serialization=kind in FILES)
    module = module_of(with_heads(target) if has_heads else target, torch.full((3,), 7.0))
    init_from(module, path)
    assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert module.criterion.terms[0].loss.weight.tolist() == [7, 7, 7]


def test_layers_of_another_shape_are_skipped_whole_and_listed(tmp_path):
    source, target = network(5), network()
    source[0] = nn.Conv2d(3, 4, 3)  # its bias would fit
    torch.save(source.state_dict(), tmp_path / "w.pt")
    fresh = target[0].bias.clone()
    lines = init_from(module_of(with_heads(target)), tmp_path / "w.pt")
    assert (target[0].bias.equal(fresh), target[2].weight.equal(source[2].weight)) == (True, True)
    assert lines[1:] == [
        "  Skipped, as their shape differs: model.model.0, model.model.3",
        "  Not in the file: model.heads.on_1.0",
    ]


def test_an_encoder_finds_its_place_and_another_network_does_not(tmp_path):
    smp = pytest.importorskip("segmentation_models_pytorch")
    source, target = resnet18(), smp.Unet("resnet18", encoder_weights=None)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    assert "Not in the network: fc" in init_from(module_of(target), tmp_path / "w.pt")[-1]
    assert_close(target.encoder.layer4.state_dict(), source.layer4.state_dict())
    for other in (
        squeezenet1_1(),
        nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)),
        smp.Unet("vgg11_bn", 5, None),
    ):
        with pytest.raises(ValueError, match=r"Nothing in .* fits"):
            init_from(module_of(other), tmp_path / "w.pt")


def test_two_copies_in_a_file_are_said(tmp_path):
    torch.save({"net": network().state_dict(), "average": network().state_dict()}, tmp_path / "w.pt")
    assert "'average.' as 'model.' fits as well" in init_from(module_of(network()), tmp_path / "w.pt")[-1]


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_in_a_file_runs_and_what_is_no_weights_is_named(tmp_path):
    path = tmp_path / "w.pt"
    torch.save({"state_dict": network().state_dict(), "extra": Touching(tmp_path / "ran")}, path)
    init_from(module_of(network()), path)
    assert not (tmp_path / "ran").exists()
    for content in (path.read_bytes()[:900], b"", b"hello", pickle.dumps([1]), b"12345678{"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short or holds no weights"):
            init_from(module_of(network()), path)
    torch.save(network(), path)
    with pytest.raises(ValueError, match="whole pickled network"):
        init_from(module_of(network()), path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    (folder / "conf/model").mkdir(parents=True)
    (folder / "conf/model/tapped.yaml").write_text(SIDE_HEADS)
    options = (f"hydra.searchpath=[file://{folder}/conf]", "model=tapped", "criterion.main=main", "debug=quick")
    succeed(folder, "train", *DISCS, *options, "run_dir=tapped")
    succeed(folder, "train", *DISCS, "debug=quick", "run_dir=plain")
    return folder


def test_a_new_run_starts_from_the_weights_alone_and_only_once(folder):
    options = (*DISCS, "init_from=plain/checkpoints/last.ckpt", "+model.classes=3", "module.metrics=null", "seed=1")
    options += ("optimizer.lr=0", "trainer.max_epochs=1", "run_dir=tuned", "ckpt_path=last")
    assert "differs: model.fine_head, model.coarse_head" in succeed(folder, "train", *options)
    source, tuned = (load(folder / name / "checkpoints/last.ckpt") for name in ("plain", "tuned"))
    assert tuned["global_step"] == tuned["optimizer_states"][0]["state"][0]["step"] == 6
    assert tuned["state_dict"]["model.fine.0.weight"].equal(source["state_dict"]["model.fine.0.weight"])
    assert "is not read now" in succeed(folder, "train", *options)


def test_load_gives_the_module_and_lightnings_method_points_to_it(folder, monkeypatch):
    path = folder / "plain/checkpoints/best.ckpt"
    monkeypatch.delitem(sys.modules, "discs", raising=False)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "own_project" not in entry])
    with pytest.raises(ModuleNotFoundError, match=r"needs the module 'discs'.*sys\.path"):
        deepsup.load(path)
    monkeypatch.syspath_prepend(ROOT / "examples/own_project")
    module = deepsup.load(str(path))
    assert not any(part.training for part in module.modules())
    assert_close(module.state_dict(), load(path)["state_dict"])
    assert module.predict_step(torch.zeros(1, 1, 16, 16)).shape == (1, 2, 16, 16)
    with pytest.raises(TypeError, match=r"deepsup\.load\(path\)"):
        DeepSupervisionModule.load_from_checkpoint(path)
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        module.load_from_checkpoint(path)


STRICTLY = """
import sys, torch
sys.modules["deepsup"] = None
net = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, 1, 1), torch.nn.ReLU(), torch.nn.Conv2d(4, 2, 1))
net.load_state_dict(torch.load("tapped/checkpoints/best.pt", weights_only=True), strict=True)
torch.save(net(torch.ones(1, 1, 8, 8)).detach(), "answer.pt")
"""


def test_exported_weights_load_strictly_without_deepsup(folder):
    checkpoint = "ckpt_path=tapped/checkpoints/best.ckpt"
    succeed(folder, "export", checkpoint, "format=weights")
    subprocess.run([sys.executable, "-c", STRICTLY], cwd=folder, check=True)
    module = deepsup.load(folder / "tapped/checkpoints/best.ckpt")
    assert_close(load(folder / "answer.pt"), module(torch.ones(1, 1, 8, 8)).detach())
    succeed(folder, "export", checkpoint, "format=weights", "output=w.safetensors")
    stored = pytest.importorskip("safetensors.torch").load_file(folder / "w.safetensors")
    assert_close(stored, dict(module.model.strip().state_dict()))
    for mistake in ("format=weights head=1", "format=weights output=a.onnx", "format=onnx output=a.pt2", "format=h5"):
        assert "format" in command(folder, "export", checkpoint, *mistake.split()).err


def test_predict_takes_a_side_head(folder):
    x = torch.rand(1, 16, 16)
    np.save(folder / "x.npy", x.numpy())
    options = ("ckpt_path=tapped/checkpoints/best.ckpt", "input=x.npy")
    succeed(folder, "predict", *options, "head=1", "output=side")
    module = deepsup.load(folder / "tapped/checkpoints/best.ckpt")
    module.model.eval_heads = True
    assert_close(torch.from_numpy(np.load(folder / "side/x.npy")), module(x[None])["1"][0].detach())
    assert "The heads are" in command(folder, "predict", *options, "head=nine", "output=none").err


def test_a_recipe_predicts_with_a_side_head_at_the_inputs_size(tmp_path):
    Image.effect_noise((40, 24), 90).save(tmp_path / "a.png")
    checkpoint = f"ckpt_path={ROOT}/tests/fixtures/format-1.ckpt"
    for head in ("null", "0", "1"):
        succeed(tmp_path, "predict", checkpoint, "input=a.png", f"head={head}", f"output=head{head}")
    default, main, side = (np.array(Image.open(tmp_path / f"head{head}/a.png")) for head in ("null", 0, 1))
    assert (side.shape, np.array_equal(default, main), np.array_equal(main, side)) == ((24, 40), True, False)


def test_a_network_inside_torch_compile_is_loaded(tmp_path):
    source, target = network(), network()
    torch.save(source.state_dict(), tmp_path / "w.pt")
    init_from(module_of(torch.compile(target)), tmp_path / "w.pt")
    assert_close(target.state_dict(), source.state_dict())
