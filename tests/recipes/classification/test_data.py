"""Class folders and CSV files, as people really have them."""

import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision import datasets, transforms

from deepsup.recipes.classification import ClassificationData


def pictures(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((12, 8), 60).convert("RGB").save(root / name, "PNG")


def listed(data):
    """Each split's files, from the root, with their classes."""
    splits = {split: getattr(data, f"{split}_dataloader")().dataset.items for split in ("train", "val", "test")}
    return {
        split: {path.relative_to(data.root).as_posix(): data.class_names[label] for path, label in items}
        for split, items in splits.items()
    }


def test_a_split_equals_torchvisions_image_folder(tmp_path):
    pictures(tmp_path, *(f"{split}/{kind}/{i}.png" for split in ("Train", "valid") for kind in "ba" for i in range(2)))
    steps = [transforms.ToTensor(), transforms.Resize(4), transforms.CenterCrop(4), transforms.Normalize(0.5, 0.25)]
    theirs = datasets.ImageFolder(tmp_path / "valid", transforms.Compose(steps))
    data = ClassificationData(tmp_path, size=4, mean=[0.5] * 3, std=[0.25] * 3, cache=True)
    assert (data.class_names, data.tests_on_val) == (theirs.classes, True)
    assert_close(next(iter(data.val_dataloader())), torch.utils.data.default_collate(list(theirs)))


def test_bare_class_folders_hold_out_every_fifth_and_skip_what_is_hidden(tmp_path):
    pictures(tmp_path, "2/a.JPG", "2/deep/b.png", "10/c.png", "10/d.png", "10/e.png")
    pictures(tmp_path, "2/._a.JPG", "2/.ipynb_checkpoints/a.png", "__MACOSX/2/a.png", ".git/a.png", "2/notes.txt")
    data = ClassificationData(tmp_path)
    assert data.class_names == ["2", "10"]
    assert listed(data)["train"] == {"10/c.png": "10", "10/d.png": "10", "10/e.png": "10", "2/a.JPG": "2"}
    assert listed(data)["val"] == {"2/deep/b.png": "2"}


@pytest.mark.parametrize(
    ("files", "classes", "remark"),
    [
        (["cat/0.png", "dog/0.png", "val/cat/0.png"], ["cat", "dog"], ""),
        (["cat/0.png", "dog/0.png", "test/0.png"], ["cat", "dog"], "named like a split"),
        (["cat/0.png", "dog/0.png", "eel/0.gif"], ["cat", "dog"], "eel, which has no file"),
        (["valid/0.png", "invalid/0.png"], ["invalid", "valid"], ""),
        (["1/0.png", "1.0/0.png"], ["1", "1.0"], "differ only in"),
    ],
)
def test_which_folders_are_classes(files, classes, remark, tmp_path, caplog):
    pictures(tmp_path, *files)
    assert ClassificationData(tmp_path).class_names == classes
    assert remark in caplog.text if remark else not caplog.text


ROWS = [(f"{i}.png", label) for i, label in enumerate(["café, noir", "NA", "NA", "café, noir", "NA"])]
TABLES = {
    "plain": ("file,label\n", 'images/{},"{}"\n', "utf-8"),
    "from Excel": ("Filename;Class\r\n", "images\\{};{}\r\n;\r\n", "cp1252"),
    "with Excel's hint": ("sep=;\n", "{};{}\n", "utf-8"),
    "with a mark": ("file\tlabel\n", "{}\t{}\n", "utf-16"),
    "no header": ("", '{}, "{}"\n', "utf-8-sig"),
    "from pandas": (",label,path\n", '0,"{1}",/home/someone/set/images/{0}\n', "utf-8"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_in_any_usual_form(form, tmp_path):
    header, row, encoding = TABLES[form]
    pictures(tmp_path, *(f"images/{name}" for name, _ in ROWS))
    (tmp_path / "labels.csv").write_bytes((header + "".join(row.format(*each) for each in ROWS[::-1])).encode(encoding))
    found = listed(ClassificationData(tmp_path))
    assert (found["train"] | found["val"], list(found["val"])) == (
        {f"images/{f}": c for f, c in ROWS},
        ["images/4.png"],
    )


def test_a_table_overrules_the_folders_and_the_test_folder_may_lack_a_class(tmp_path):
    pictures(tmp_path, *(f"train/a/{i}.png" for i in range(5)), "test/b/0.png")
    (tmp_path / "mine.csv").write_text("file,label\n" + "".join(f"train/a/{i}.png,{'ab'[i % 2]}\n" for i in range(5)))
    found = listed(ClassificationData(tmp_path, labels="mine.csv"))
    assert (found["train"]["train/a/1.png"], found["test"]) == ("b", {"test/b/0.png": "b"})


@pytest.mark.parametrize(
    ("files", "table", "message"),
    [
        (["train/a/0.png", "train/b/0.png", "val/B/0.png"], None, r"val has classes that training lacks: \['B'\]"),
        (["train/a/0.png"], None, "only the class 'a'"),
        (["0.png"], None, "no class folders and no CSV"),
        (["a/0.png", "b/0.png"], "file,label\n", "both folders and t.csv"),
        ([f"seg_{split}/{kind}/0.png" for split in ("train", "test") for kind in "ab"], None, "look like splits"),
        (["0.png", "1.png"], 'file,label\n0.png,"a\n1.png,b\n', "line 3 needs one file and one label"),
        (["0.png"], "id,score\n0.png,1\n", "needs the columns 'file' and 'label'"),
        (["0.png"], "file,label\n0.png,\n", "line 2 needs one file and one label"),
        (["0.png"], "file,label\n0.png,a, b\n", "line 2 needs one file and one label"),
        (["0.png"], "file,label\n0.png,a\n0.png,b\n", "line 3 gives .* a second label"),
        (["0.png"], "file,label\n0.png,a\n1.png,b\n", "names the image 1.png, which is not in"),
    ],
)
def test_bad_data_is_named(files, table, message, tmp_path):
    pictures(tmp_path, *files)
    if table is not None:
        (tmp_path / "t.csv").write_text(table)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ClassificationData(tmp_path).train_dataloader()


def test_training_moves_and_mirrors_and_no_batch_holds_one_picture(tmp_path):
    pictures(tmp_path, *(f"{'ab'[i % 2]}/{i}.png" for i in range(6)))
    still = ClassificationData(tmp_path, size=8, shift=0, flip=False, batch_size=2).train_dataloader()
    assert [len(labels) for _, labels in still] == [2, 2]
    image, moved = still.dataset[0][0], ClassificationData(tmp_path, size=8).train_dataloader().dataset
    centres = [side[:, y : y + 6, x : x + 6] for side in (image, image.flip(-1)) for y in range(3) for x in range(3)]
    seen = [
        [torch.equal(moved_one[:, 1:7, 1:7], c) for c in centres] for moved_one in (moved[0][0] for _ in range(200))
    ]
    assert torch.tensor(seen).any(0).all()
    assert torch.tensor(seen).any(1).all()
