"""The commands, on heads that come in training only, and on inputs that come by name."""

import re
import shlex

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import deepsup
from tests.cli.commands import command, load, succeed

STACKED = f"""
data: {{_target_: tests.cli.project.Splitting, batch_size: 4, count: 16}}
model: {{_target_: {__name__}.Stacked}}
criterion:
  _target_: deepsup.DeepSupervisionLoss
  loss_or_terms: {{_target_: deepsup.losses.DiceCE}}
  stack_dim: 1
  main: 0
"""

SENTENCES = f"""
data: {{_target_: {__name__}.Sentences}}
model: {{_target_: {__name__}.Reader}}
criterion:
  _target_: deepsup.DeepSupervisionLoss
  loss_or_terms:
    - {{_target_: deepsup.Term, loss: {{_target_: torch.nn.CrossEntropyLoss}}}}
    - {{_target_: deepsup.Term, loss: {{_target_: deepsup.losses.Distill, temperature: 2}}, teacher: -1}}
  main: -1
"""


class Stacked(nn.Module):
    """As MONAI's DynUNet, whose import would take each command seconds."""

    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Conv2d(1, 2, 1), nn.Conv2d(1, 2, 1)

    def forward(self, x):
        return torch.stack([self.main(x), self.side(x)], 1) if self.training else self.main(x)


class Sentences(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader([({"mask": torch.arange(5) <= i, "ids": torch.randint(9, (5,))}, i % 3) for i in range(4)], 2)

    val_dataloader = train_dataloader


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 3), nn.Linear(3, 3)

    def forward(self, ids, mask=None):
        early = (self.embed(ids) * mask[..., None]).sum(1)
        return [early, self.head(early)]


class Decoding(Stacked):
    """It returns more in eval mode than in training."""

    def forward(self, x):
        heads = [self.main(x), self.side(x)]
        return heads if self.training else [*heads, self.side(x).flatten(2)]


def configured(folder, config):
    groups = OmegaConf.create(config)
    for group, node in groups.items():
        (folder / "conf" / group).mkdir(parents=True)
        OmegaConf.save(node, folder / "conf" / group / "own.yaml")
    return "--config-dir=conf", *(f"{group}=own" for group in groups)


def trained(folder, config):
    succeed(folder, "train", *configured(folder, config), "debug=quick", "run_dir=run")
    return "ckpt_path=run/checkpoints/last.ckpt", deepsup.load(folder / "run/checkpoints/last.ckpt").model


def test_eval_heads_can_be_given_for_a_checkpoint_that_was_trained_without(tmp_path):
    checkpoint, network = trained(tmp_path, STACKED)
    x = torch.rand(1, 1, 8, 8)
    np.save(tmp_path / "x.npy", x[0].numpy())
    side = network.side(x).detach()
    for name, *arguments in [("evaluate", "heads=1"), ("export", "head=-1")]:
        refused = command(tmp_path, name, checkpoint, *arguments)
        assert refused.code
        assert "module.eval_heads=true" in refused.err

    succeed(tmp_path, "evaluate", checkpoint, "module.eval_heads=true", "output=scores.csv")
    assert [line.split(",")[0] for line in (tmp_path / "scores.csv").read_text().split()[1:]] == ["'0", "'1"]
    succeed(tmp_path, "predict", checkpoint, "module.eval_heads=true", "head=1", "input=x.npy")
    assert_close(torch.from_numpy(np.load(tmp_path / "predictions/x.npy")), side[0])
    succeed(tmp_path, "export", checkpoint, "module.eval_heads=true", "head=1", "output=side.pt2")
    assert_close(torch.export.load(tmp_path / "side.pt2").module()(x), side)


def test_a_refusal_at_the_first_validation_keeps_the_trained_weights(tmp_path):
    config = STACKED.replace("  stack_dim: 1\n", "")
    options = *configured(tmp_path, config.replace(".Stacked", ".Decoding")), "trainer.max_epochs=2", "scheduler=none"
    refused = command(tmp_path, "train", *options, "trainer.num_sanity_val_steps=0", "run_dir=run")
    assert "which training did not" in refused.err
    assert load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] > 0

    offer = command(tmp_path, "train", *options, "+criterion.heads=[0,1]", "run_dir=run", "ckpt_path=last").err
    (line,) = re.findall(r"^  deepsup-train (.*init_from=.*)", offer, re.MULTILINE)
    succeed(tmp_path, "train", *shlex.split(line), "optimizer.lr=0", "run_dir=next")
    assert_close(*(load(tmp_path / run / "checkpoints/last.ckpt")["state_dict"] for run in ("next", "run")))


def test_the_export_of_dynunets_side_head_is_checked_at_other_sizes(tmp_path):
    pytest.importorskip("monai")
    sizes = "kernel_size: [3, 3, 3], strides: [1, 2, 2], upsample_kernel_size: [2, 2], filters: [2, 2, 2]"
    dynunet = f"monai.networks.nets.DynUNet, spatial_dims: 2, in_channels: 1, out_channels: 2, {sizes}"
    checkpoint, _ = trained(tmp_path, STACKED.replace(f"{__name__}.Stacked", f"{dynunet}, deep_supervision: true"))
    said = succeed(tmp_path, "export", checkpoint, "module.eval_heads=true", "head=1", "output=side.pt2")
    assert said.count("agrees with the original") >= 3


def test_an_export_takes_a_mapping_by_its_keys_at_any_length(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    checkpoint, network = trained(tmp_path, SENTENCES)
    succeed(tmp_path, "export", checkpoint, "output=reader")
    inputs = {"ids": torch.randint(9, (3, 7)), "mask": torch.rand(3, 7) > 0.5}
    assert_close(torch.export.load(tmp_path / "reader.pt2").module()(**inputs), network(**inputs)[-1])
    (found,) = runtime.InferenceSession(tmp_path / "reader.onnx").run(None, {k: x.numpy() for k, x in inputs.items()})
    assert_close(torch.from_numpy(found), network(**inputs)[-1])
