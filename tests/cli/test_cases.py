"""The commands go by the cases that a run has stored."""

import csv
import json
import shutil

import pytest

from deepsup.cli._report import show_scores
from deepsup.recipes._data.files._images import image_size
from tests.cli.commands import ROOT, command, launched, load, scores_of, succeed
from tests.recipes.segmentation.layouts import classes, nnunet, save
from tests.recipes.test_splits import coco, numbered, paired
from tests.stored import folders

SMALL = (
    *("experiment=classifier", "data.root=data", "data.size=8", "trainer.max_epochs=1", "logger=none"),
    *("model.model.widths=[4,4]", "model.model.blocks=1", "model.taps=[layer1]", "trainer.accelerator=cpu"),
)
LAST = "ckpt_path=run/checkpoints/last.ckpt"
HELD_OUT = ["data/cat/04.png", "data/cat/09.png", "data/dog/14.png", "data/dog/19.png"]


def pets(root):
    for seed in range(20):
        save(root / f"data/{'cat' if seed < 10 else 'dog'}/{seed:02}.png", classes(seed) * 100)
    return root


@pytest.fixture
def folder(tmp_path):
    succeed(pets(tmp_path), "train", *SMALL, "run_dir=run")
    return tmp_path


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_after_a_deletion_every_command_goes_by_the_runs_own_cases(folder):
    cases = rows_of(folder / "run/cases.csv")
    assert [f"data/{row['name']}" for row in cases if row["split"] == "val"] == HELD_OUT
    assert not any(tag.startswith("test/") for tag in scores_of(folder / "run"))

    (folder / "data/cat/00.png").unlink()
    said = succeed(folder, "evaluate", LAST, "worst=1", "output=scores.json")
    assert "The val split has 4 samples" in said
    assert sorted(row["name"] for row in rows_of(folder / "scores-cases.csv")) == [str(folder / n) for n in HELD_OUT]

    for name in ("train", "evaluate"):
        refused = command(folder, name, LAST, "data.fold=0")
        assert (refused.code, "was trained on" in refused.err) == (1, True)
    resumed = command(folder, "train", LAST, "trainer.max_epochs=2")
    assert "1 cases are missing: cat/00.png" in resumed.ok + resumed.err
    assert rows_of(folder / "run/cases.csv") == cases[1:]

    succeed(folder, "train", *SMALL, "run_dir=later", "seed=1")
    refused = command(folder, "compare", "run", "later", "--same-data")
    assert "their val splits have other cases" in refused.err


def test_a_runs_table_of_cases_holds_the_split_fixed_for_the_next(folder):
    shutil.copy(folder / "run/cases.csv", folder / "data")
    (folder / "data/cat/00.png").unlink()
    succeed(folder, "train", *SMALL, "run_dir=later")
    assert rows_of(folder / "later/cases.csv") == rows_of(folder / "run/cases.csv")[1:]
    assert "one seed can't tell" in succeed(folder, "compare", "run", "later", "--same-data")


@pytest.mark.slow
def test_a_launched_rank_trains_on_the_first_ranks_cases(tmp_path):
    with launched(pets(tmp_path), ROOT / "tools/train.py", *SMALL, "trainer=ddp_cpu", "run_dir=run") as process:
        assert process.wait(240) == 0, process.output()
    assert sum(row["split"] == "val" for row in rows_of(tmp_path / "run/cases.csv")) == 4


def test_a_checkpoint_of_format_1_needs_a_stated_split_once_its_files_have_changed(tmp_path):
    folders.table(tmp_path / "data")
    checkpoint = (f"ckpt_path={ROOT}/tests/fixtures/f076781/classification.ckpt", "data.root=data")
    assert "trained on the cases of any other fold" in command(tmp_path, "evaluate", *checkpoint, "+data.fold=0").err
    table = tmp_path / "data/labels.csv"
    table.write_text("".join(line.rpartition(",")[0] + "\n" for line in table.read_text().splitlines()[:-1]))
    assert "can't be found again" in command(tmp_path, "evaluate", *checkpoint).err
    (tmp_path / "data/val.txt").write_text("3\n8\n")  # which that release passed over
    assert "can't be found again" in command(tmp_path, "evaluate", *checkpoint).err
    (tmp_path / "mine.csv").write_text("file,label\n3.bmp,owl\n8.bmp,dog\n")
    typed = f"data.val_labels={tmp_path}/mine.csv"
    assert "The val split has 2 samples" in succeed(tmp_path, "evaluate", *checkpoint, typed)
    (tmp_path / "data/val.txt").unlink()
    folders.table(tmp_path / "data")
    assert "had all of this val split for training" in command(tmp_path, "evaluate", *checkpoint, typed).err


def test_a_run_from_anothers_weights_holds_out_nothing_that_those_were_trained_on(folder):
    (folder / HELD_OUT[0]).unlink()
    assert "init_from=" in command(folder, "train", LAST, "trainer.max_epochs=2").err
    succeed(folder, "train", *SMALL, LAST.replace("ckpt_path", "init_from"), "run_dir=tuned")
    assert [f"data/{row['name']}" for row in rows_of(folder / "tuned/cases.csv") if row["split"] == "val"] == HELD_OUT[
        1:
    ]


def test_a_resume_from_format_1_stores_its_split_and_its_preparation(tmp_path):
    folders.volumes(tmp_path / "data")
    old = f"ckpt_path={ROOT}/tests/fixtures/f076781/segmentation-volumes-transform.ckpt"
    succeed(tmp_path, "train", old, "data.root=data", "trainer.max_epochs=21", "run_dir=run")
    for name in ("imagesTr", "labelsTr"):
        (tmp_path / f"data/{name}/scan_0.nii").unlink()
    succeed(tmp_path, "evaluate", LAST, "output=heads.json")
    assert json.loads((tmp_path / "heads.json").read_text())["0"]["dice"] == scores_of(tmp_path / "run")["val/dice"]
    reading = load(tmp_path / "run/checkpoints/last.ckpt")["deepsup_recipe"]["reading"]
    assert (reading["spacing"], reading["standardize"]) == (None, False)


@pytest.mark.parametrize(
    ("experiment", "write_files", "shown"),
    [
        ("experiment=unet3d", nnunet, r"2 × 8 × 12 × 8|1 × 2 × 3|200"),
        ("experiment=classifier", lambda root: pets(root.parent), "cat     50%|3 × 16 × 24"),
        ("experiment=grid_detector", lambda root: coco(root, numbered("abcde")), "ball    0%|cat     100%"),
        ("experiment=hourglass", lambda root: coco(root, numbered("abcde")), "nose    100%|tail    0%"),
        ("data.size=16", lambda root: paired(root, numbered("abcde")), "edge      6.25%|train   4       4"),
    ],
)
def test_check_shows_what_the_files_hold(tmp_path, experiment, write_files, shown):
    write_files(tmp_path / "data")
    said = command(tmp_path, "check", experiment, "data.root=data", "run_dir=look").out
    assert [text for text in shown.split("|") if text not in said] == []
    assert image_size(tmp_path / "look/samples.png") == (776, 1036)


def test_a_class_that_only_a_side_head_predicts_gets_no_row(capsys):
    tags = ["dice", "dice/1", "class_iou/road", "class_iou/road/1", "class_iou/2/1", "class_iou/1"]
    show_scores({f"val/{tag}": 0.5 for tag in tags})
    said = capsys.readouterr().out
    assert ("class road" in said, "class 1" in said, "2/1" in said) == (True, True, False)
