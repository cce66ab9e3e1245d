import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from tests.cli.commands import DISCS, ROOT, command, load, succeed


def without_extras():
    sys.modules.update(dict.fromkeys(["timm", "monai", "nibabel", "matplotlib", "torchjd", "onnxruntime"]))


def test_the_default_run_needs_no_extra_and_says_what_it_did(tmp_path):
    result = command(tmp_path, "train", "debug=quick", prepare=without_extras)
    (folder,) = (tmp_path / "runs/default").iterdir()
    assert re.search(r"fuse \(main\) +\(8, 1, \d+, \d+\) +BalancedBCE +max +1", result.ok)
    assert "synthetic" in result.out
    assert re.search(r"loss +[\d.]+ +[\d.]+", result.out)
    assert f"{folder}/checkpoints/best.ckpt" in result.out
    assert result.out.rstrip().endswith(f"tensorboard --logdir {folder}")
    assert result.err == ""
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert OmegaConf.load(folder / "config.yaml").trainer.max_epochs == 1
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert {"train/loss", "val/loss", "test/loss", "head_loss/val/side1", "head_weight/fuse"} <= set(tags["scalars"])
    assert "side_outputs/0" in tags["images"]


@pytest.mark.parametrize("override", ["balance=dwa", "experiment=hed_bsds500"])
def test_a_missing_extra_gets_one_line(tmp_path, override):
    result = command(tmp_path, "train", override, prepare=without_extras)
    assert result.code == 1
    assert re.search(r"pip install '\.\[(balance|recipes)\]'", result.err.splitlines()[0])


@pytest.mark.parametrize(
    ("overrides", "columns", "checkpoint"),
    [
        ("trainer.limit_val_batches=0 scheduler=plateau", "test", "Last"),
        ("test=false scheduler=step optimizer=sgd callbacks=gradients logger=csv", "val", "Best"),
        ("trainer.max_steps=2 scheduler=one_cycle callbacks=per_sample", "val test", "Last"),
        ("trainer.check_val_every_n_epoch=9 scheduler=none logger=none balance=none", "val test", "Last"),
        ("trainer.fast_dev_run=true balance=anneal debug=anomaly", "val test", None),
        ("trainer.enable_checkpointing=false trainer.logger=false trainer.inference_mode=false", "val test", None),
        ("balance=uncertainty monitor=val/iou monitor_mode=max trainer.precision=bf16-mixed", "val test", "Best"),
        ("balance=dwa monitor=null criterion=cross_entropy", "val test", "Last"),
        ("debug=overfit", "val", "Last"),
    ],
)
def test_a_run_ends_cleanly_whatever_is_off(tmp_path, overrides, columns, checkpoint):
    out = succeed(tmp_path, "train", *DISCS, "trainer.max_epochs=1", *overrides.split())
    assert re.search(rf"score +{columns.replace(' ', ' +')} *\n", out)
    assert re.findall(r"(\w+) checkpoint \(", out) == [checkpoint] * bool(checkpoint)


def test_a_checkpoint_loads_weights_only_and_resumes_from_its_own_config(tmp_path):
    options = (*DISCS, "model.width=4", "+optimizer.betas=[0.8,0.9]", "scheduler=none", "seed=3")
    succeed(tmp_path, "train", *options, "trainer.max_epochs=3", "run_dir=whole")
    succeed(tmp_path, "train", *options, "trainer.max_epochs=1", "run_dir=part")
    shutil.move(tmp_path / "part", tmp_path / "moved")
    shutil.copy(ROOT / "examples/own_project/discs.py", tmp_path)
    succeed(tmp_path, "train", "ckpt_path=moved/checkpoints/last.ckpt", "trainer.max_epochs=2")
    succeed(tmp_path, "train", *DISCS, "ckpt_path=last", "run_dir=moved", "trainer.max_epochs=3")
    whole, resumed = (load(tmp_path / name / "checkpoints/last.ckpt") for name in ("whole", "moved"))
    assert resumed["global_step"] == 18
    assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)
    assert not (tmp_path / "part").exists()


def test_no_run_overwrites_another(tmp_path):
    succeed(tmp_path, "train", *DISCS, "trainer.max_epochs=2", "monitor=val/loss", "monitor_mode=max")
    (folder,) = (tmp_path / "runs/discs").iterdir()
    assert "holds a run already" in command(tmp_path, "train", *DISCS, f"run_dir={folder}").err
    succeed(tmp_path, "train", *DISCS, f"ckpt_path={folder}/checkpoints/best.ckpt", "trainer.max_epochs=3")
    assert load(folder / "checkpoints/last.ckpt")["global_step"] == 12
    out = succeed(tmp_path, "train", *DISCS, "ckpt_path=last", "trainer.max_epochs=4")
    assert len(list((tmp_path / "runs/discs").iterdir())) == 2
    assert f"{folder}/checkpoints" not in out


def test_a_moved_run_keeps_its_best_and_takes_a_new_optimizer_and_groups(tmp_path):
    succeed(tmp_path, "train", *DISCS, "trainer.max_epochs=2", "trainer.accumulate_grad_batches=2", "run_dir=old")
    shutil.move(tmp_path / "old", tmp_path / "new")
    changes = ("optimizer=sgd", "optimizer.lr=5", "scheduler=none", "trainer=default")
    succeed(tmp_path, "train", *DISCS[:2], "ckpt_path=new/checkpoints/last.ckpt", "trainer.max_epochs=3", *changes)
    best, last = (load(tmp_path / f"new/checkpoints/{name}.ckpt") for name in ("best", "last"))
    assert (best["global_step"], last["global_step"]) == (6, 9)
    (group,) = last["optimizer_states"][0]["param_groups"]
    assert (group["lr"], group["momentum"]) == (5, 0.9)


def test_text_stays_text_in_paths(tmp_path):
    name = "Zoë's [run] (a=1), 2 {x}"
    out = succeed(tmp_path, "train", *DISCS, "debug=quick", f"run_dir={name}")
    assert shlex.split(out.splitlines()[-1])[-1] == str(tmp_path / name)
    assert (tmp_path / name / "checkpoints/best.ckpt").exists()


SUBCLASS = """
import torch
from {package} import DeepSupervisionModule
from deepsup import DeepSupervisionLoss

class Own(DeepSupervisionModule):
    def __init__(self, width, optimizer):
        super().__init__(DeepSupervisionLoss(torch.nn.MSELoss()), optimizer=optimizer)
        self.save_hyperparameters()
        self.net = torch.nn.Linear(1, width)

    def forward(self, x):
        return {{"only": self.net(x)}}

class Data({lightning}.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(torch.ones(1), torch.ones(2))] * 4)
"""


@pytest.mark.parametrize(
    ("package", "lightning"), [("deepsup", "pytorch_lightning"), ("deepsup.lightning", "lightning")]
)
def test_a_subclass_plugs_in_under_either_package(tmp_path, package, lightning):
    (tmp_path / "own.py").write_text(f"import {lightning}" + SUBCLASS.format(package=package, lightning=lightning))
    for group, text in (("model", "_target_: own.Own\nwidth: 2"), ("data", "_target_: own.Data")):
        (tmp_path / "conf" / group).mkdir(parents=True)
        (tmp_path / "conf" / group / "own.yaml").write_text(text)
    out = succeed(tmp_path, "train", "--config-dir", "conf", "model=own", "data=own", "run_dir=run")
    assert "Own takes no 'criterion', 'scheduler'" in out
    assert load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 20


@pytest.fixture(scope="module")
def bad_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    good = ROOT / "tests/fixtures/format-1.ckpt"
    (folder / "cut.ckpt").write_bytes(good.read_bytes()[:5000])
    (folder / "text.ckpt").write_text("hello")
    shutil.copy(good, folder / "good.ckpt")
    checkpoint = load(good)
    checkpoint["deepsup"]["format"] = 99
    torch.save(checkpoint, folder / "newer.ckpt")
    torch.save({"state_dict": {}, "hyper_parameters": {"root": Path("x")}}, folder / "objects.ckpt")
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train optimizer.rate=1", "optimizer.rate"),
        ("train experiment=unet", "unet2d"),
        ("train trainer.max_epoch=1", "nearest are 'max_epochs'"),
        ("train trainer.precision=17", "17"),
        ("train optimizer.lr=-1", "learning rate"),
        ("train monitor=val/sharpness", "monitor_mode=max"),
        ("train experiment=hourglass data.root=nowhere", "FileNotFoundError"),
        ("evaluate ckpt_path=good.ckpt data.num_classes=9", "trained with num_classes=5"),
        ("evaluate ckpt_path=good.ckpt criterion.main=9", "'9' in main"),
        ("export ckpt_path=good.ckpt modle.widths=1", "no key 'modle.widths'"),
        ("evaluate ckpt_path=good.ckpt heads=9", "is none of the heads"),
        ("train data.root=nowhere", "nowhere"),
        ("train model._target_=missing.Net", "No module named 'missing'"),
        ("train criterion.main=fused", "'fused'"),
        ("train balance=fade criterion.side_share=2", "criterion.side_share.start=2"),
        ("train balance=anneal criterion.side_weight=0.5", "criterion.side_weight.start=0.5"),
        ("train balance=fade +balance.until=0.2", "under criterion.side_share"),
        ("train ckpt_path=absent.ckpt", "no checkpoint at"),
        ("train ckpt_path=last name=never", "found no checkpoint"),
        ("train ckpt_path=cut.ckpt", "cut short"),
        ("train ckpt_path=text.ckpt", "is no checkpoint"),
        ("train ckpt_path=objects.ckpt", "weights-only"),
        ("train ckpt_path=newer.ckpt", "format 99"),
        ("train ckpt_path=good.ckpt model.widths=[3,3]", "init_from="),
        ("evaluate ckpt_path=good.ckpt model.widths=[3,3]", "another model"),
        ("train ckpt_path=good.ckpt sed=1", "sed"),
        ("evaluate", "ckpt_path="),
        ("evaluate ckpt_path=good.ckpt split=dev", "no split 'dev'"),
        ("predict ckpt_path=good.ckpt input=nowhere", "no file or folder"),
        ("export ckpt_path=good.ckpt head=9", "The heads are"),
    ],
)
def test_a_mistake_ends_in_a_short_message(bad_files, arguments, message):
    result = command(bad_files, *arguments.split())
    assert result.code == 1
    assert message in result.err
    assert "Traceback" not in result.err
    assert len(result.err.splitlines()) < 20


def ask_for_the_traceback():
    os.environ["HYDRA_FULL_ERROR"] = "1"


def test_the_traceback_comes_on_request(tmp_path):
    assert "Traceback" in command(tmp_path, "train", "ckpt_path=absent", prepare=ask_for_the_traceback).err


def test_help_lists_experiments_and_overrides(tmp_path):
    out = succeed(tmp_path, "train", "--help")
    assert "experiment: classifier, grid_detector, hed_bsds500, hourglass, smp_unet, unet2d, unet3d" in out
    assert "trainer.max_epochs" in out


def test_the_stored_checkpoint_of_format_1_loads_and_resumes(tmp_path):
    stored = ROOT / "tests/fixtures/format-1.ckpt"
    assert load(stored)["deepsup"]["format"] == 1
    assert re.search(r"0 +[\d.]+ +[\d.]+", succeed(tmp_path, "evaluate", f"ckpt_path={stored}"))
    succeed(tmp_path, "train", f"ckpt_path={stored}", "trainer.max_epochs=2", "run_dir=on")
    resumed = load(tmp_path / "on/checkpoints/last.ckpt")
    assert resumed["global_step"] == 2 * load(stored)["global_step"]
    assert resumed["optimizer_states"][0]["state"][0]["step"] == resumed["global_step"]
