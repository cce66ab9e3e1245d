"""``experiment=classifier`` through the commands, against ``EarlyExit`` and torch's own counts."""

import json

import pytest
import torch

from deepsup import EarlyExit, load
from deepsup.recipes.classification import ClassificationData, ClassificationModule
from tests.cli.commands import command
from tests.cli.made_up import write_data
from tests.heads.test_flops import flops_of

HEADS = ["layer1", "layer2.1", "layer3.0", "main"]
CHECKPOINT = "ckpt_path=run/checkpoints/last.ckpt"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    small = ("model.model.widths=[16,32,64]", "data.size=16", "data.cache=true", "trainer.max_epochs=2", "test=false")
    assert command(folder, "train", "experiment=classifier", "run_dir=run", *small).ok
    return folder


def test_evaluate_gives_each_heads_cost_and_what_early_exit_gives(folder):
    pytest.importorskip("matplotlib")
    out = command(folder, "evaluate", CHECKPOINT, "output=s.json", "plot=exits.png", "data.cache=false").ok
    heads, table = (json.loads((folder / name).read_text()) for name in ("s.json", "s-exits.json"))
    assert "The test split has 512 samples" in out
    assert (folder / "exits.png").read_bytes().startswith(b"\x89PNG")

    model, data = load(folder / "run/checkpoints/last.ckpt").model, ClassificationData(size=16, batch_size=512)
    plain, (images, labels) = model.strip(), next(iter(data.test_dataloader()))
    assert heads["main"]["parameters"] == sum(parameter.numel() for parameter in plain.parameters())
    assert heads["main"]["flops"] == flops_of(plain, images[:1]) == table["no exits"]["flops"]
    exits = EarlyExit(model, HEADS, images).calibrate(data.val_dataloader(), 0.02)
    assert heads["layer1"]["flops"] == exits.flops[0]
    logits, left = exits(images)
    row = table["0.02"]
    assert row["flops_share"] < 1
    assert row["flops"] == pytest.approx(torch.tensor(exits.flops).double()[left].mean().item())
    assert row["accuracy"] == (logits.argmax(1) == labels).double().mean()


class Staged(ClassificationData):
    """Has a validation split only after ``setup("fit")``."""

    def setup(self, stage):
        if stage == "fit":
            self.held_out = super().val_dataloader()

    def val_dataloader(self):
        return self.held_out


class Changing(ClassificationModule):
    def split_batch(self, batch):
        return batch[0].add_(0.5), batch.pop()

    def predict_step(self, batch, batch_idx):
        raise NotImplementedError


def test_other_peoples_loops_and_void_labels(folder):
    theirs = (f"data._target_={__name__}.Staged", f"module._target_={__name__}.Changing", "data.cache=false")
    void = "+criterion.loss_or_terms.0.loss.ignore_index=0"
    assert command(folder, "evaluate", CHECKPOINT, "output=t.json", *theirs, void).ok
    heads, table = (json.loads((folder / name).read_text()) for name in ("t.json", "t-exits.json"))
    images, labels = next(iter(ClassificationData(size=16, batch_size=512).test_dataloader()))
    found = load(folder / "run/checkpoints/last.ckpt").model.strip()(images + 0.5).argmax(1)
    expected = (found == labels)[labels != 0].double().mean().item()
    assert [heads["main"]["accuracy"], table["no exits"]["accuracy"]] == pytest.approx([expected] * 2)


def test_taps_are_listed_before_they_are_known(tmp_path):
    done = command(tmp_path, "check", "experiment=classifier", "model.taps=[nothing]", "list_taps=true")
    assert "layer2.1.conv2" in done.out


def test_exits_are_not_scored_where_they_were_calibrated(folder):
    out = command(folder, "evaluate", CHECKPOINT, "split=val", "trainer.limit_val_batches=1", "data.cache=false").ok
    assert "max_drop" not in out
    assert "tried on another" in out


@pytest.mark.slow_after_first
@pytest.mark.parametrize("choice", ["timm_with_heads model.model.model_name=test_resnet", "torchvision_with_heads"])
def test_other_networks_train_on_class_folders_and_predict(choice, tmp_path):
    pytest.importorskip(choice.partition("_")[0])
    root = write_data("classifier", tmp_path / "data")
    options = ("debug=quick", "run_dir=run", f"data.root={root}", *f"model={choice}".split())
    assert "accuracy/layer3" in command(tmp_path, "train", "experiment=classifier", *options).ok
    assert command(tmp_path, "predict", CHECKPOINT, f"input={root}/test/left", "output=out").ok
    image = ClassificationData(root).test_dataloader().dataset[0][0]
    expected = load(tmp_path / "run/checkpoints/last.ckpt").model.strip()(image[None])[0].softmax(0).tolist()
    found = {each["class"]: each["probability"] for each in json.loads((tmp_path / "out/0.json").read_text())}
    assert found == pytest.approx(dict(zip(["left", "right"], expected, strict=True)), abs=1e-4)
