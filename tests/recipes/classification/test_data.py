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
    loaders = {split: getattr(data, f"{split}_dataloader")() for split in ("train", "val", "test")}
    return {
        split: {path.relative_to(data.root).as_posix(): data.class_names[label] for path, label in loader.dataset.items}
        for split, loader in loaders.items()
        if len(loader)
    }


def test_a_split_equals_torchvisions_image_folder(tmp_path):
    pictures(tmp_path, *(f"{split}/{kind}/{i}.png" for split in ("Train", "valid") for kind in "ba" for i in range(2)))
    steps = [transforms.ToTensor(), transforms.Resize(4), transforms.CenterCrop(4), transforms.Normalize(0.5, 0.25)]
    theirs = datasets.ImageFolder(tmp_path / "valid", transforms.Compose(steps))
    data = ClassificationData(tmp_path, size=4, mean=[0.5] * 3, std=[0.25] * 3, cache=True)
    assert (data.class_names, data.test_dataloader()) == (theirs.classes, [])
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
        (["1/0.png", "1.0/0.png"], ["1", "1.0"], ""),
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
    "by id, with a title": ("Labels of May,\n,\nImage ID,Label\n", '{0[0]},"{1}"\n', "utf-8"),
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
        ["images/3.png"],  # the fifth, once they are sorted by class
    )


def test_a_table_overrules_the_folders_and_the_test_folder_may_lack_a_class(tmp_path):
    pictures(tmp_path, *(f"train/a/{i}.png" for i in range(5)), "test/b/0.png")
    (tmp_path / "mine.csv").write_text("file,label\n" + "".join(f"train/a/{i}.png,{'ab'[i % 2]}\n" for i in range(5)))
    found = listed(ClassificationData(tmp_path, labels="mine.csv"))
    assert (found["train"]["train/a/1.png"], found["test"]) == ("b", {"test/b/0.png": "b"})


@pytest.mark.parametrize(
    ("files", "table", "message"),
    [
        (["train/a/0.png", "train/b/0.png", "val/B/0.png"], None, "val split has classes that training lacks: 'B'"),
        ([f"train/a/{i}.png" for i in range(5)], None, "only the class 'a'"),
        (["0.png"], None, "no class folders and no CSV"),
        (["a/0.png", "b/0.png"], "file,label\n", "both folders and t.csv"),
        ([f"seg_{split}/{kind}/0.png" for split in ("train", "test") for kind in "ab"], None, "look like splits"),
        ([f"seg_{split}/seg_{split}/a/0.png" for split in ("train", "test")], None, "look like splits"),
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
        ClassificationData(tmp_path).setup("fit")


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


def table(root, labels, *columns):
    pictures(root, *(f"{i:02}.png" for i in range(len(labels))))
    rows = zip(["file", *(f"{i:02}.png" for i in range(len(labels)))], ["label", *labels], *columns, strict=True)
    (root / "labels.csv").write_text("".join(",".join(row) + "\n" for row in rows), encoding="utf-8")
    return root


def test_labels_that_repeat_with_period_five_have_every_class_on_both_sides(tmp_path):
    found = listed(ClassificationData(table(tmp_path, "abcde" * 5)))
    assert (sorted(found["val"].values()), set(found["train"].values())) == (list("abcde"), set("abcde"))


@pytest.mark.parametrize("names", [("Cat", "cat"), ("1", "1.0")])
def test_two_spellings_in_a_table_are_refused(tmp_path, names):
    with pytest.raises(ValueError, match=f"'{names[0]}', '{names[1]}'. If they are one"):
        ClassificationData(table(tmp_path, names * 3)).setup("fit")


def test_a_name_in_a_table_has_one_unicode_form_and_single_spaces(tmp_path):
    labels = ["th\u00e9 vert", "the\u0301  vert", "th\u00e9\u00a0vert", "b"]
    assert ClassificationData(table(tmp_path, labels)).class_names == ["b", "th\u00e9 vert"]


def test_columns_state_the_split_and_the_groups(tmp_path):
    splits, people = ["Split", *["Train"] * 10, "TEST", "test"], ["Patient", *"0011223344", "5", "4"]
    found = listed(ClassificationData(table(tmp_path, "ab" * 6, splits, people), group="patient", folds=4))
    assert {split: sorted(files) for split, files in found.items()} == {
        "train": [f"0{i}.png" for i in range(6)],  # patient 4 is tested, and so not trained on
        "val": ["06.png", "07.png"],
        "test": ["10.png", "11.png"],
    }
    with pytest.raises(ValueError, match=r"holds later. Write train"):
        listed(ClassificationData(table(tmp_path, "ab", ["split", "train", "later"])))


def test_a_table_for_each_split_names_pictures_in_that_splits_folder(tmp_path):
    for split, count in {"train": 5, "test": 2}.items():
        pictures(tmp_path, *(f"{split}/{i}.png" for i in range(count)))
        (tmp_path / f"{split}.csv").write_text("id,label\n" + "".join(f"{i},{'ab'[i % 2]}\n" for i in range(count)))
    assert listed(ClassificationData(tmp_path))["test"] == {"test/0.png": "a", "test/1.png": "b"}


def test_cifars_test_files_may_have_the_names_of_training_files(tmp_path):
    pictures(tmp_path, *(f"{split}/{kind}/{i}.png" for split in ("train", "test") for kind in "ab" for i in range(5)))
    assert [len(files) for files in listed(ClassificationData(tmp_path)).values()] == [8, 2, 10]
    assert [len(files) for files in listed(ClassificationData(tmp_path, val_labels="test")).values()] == [10, 10]


@pytest.mark.parametrize("has_val", [True, False])
def test_tiny_imagenet_is_read_unchanged(tmp_path, has_val):
    pictures(tmp_path, *(f"train/{kind}/images/{kind}_{i}.JPEG" for kind in ("n01", "n02") for i in range(5)))
    pictures(tmp_path, "test/images/test_0.JPEG", *["val/images/val_0.JPEG", "val/images/val_1.JPEG"] * has_val)
    for name in ("wnids.txt", "words.txt", "train/n01/n01_boxes.txt"):
        (tmp_path / name).write_text("n01\n")
    if has_val:
        (tmp_path / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t1\t9\t9\nval_1.JPEG\tn01\t0\t1\t9\t9\n")
    found = listed(ClassificationData(tmp_path))
    assert (list(found), list(found["val"].values())) == (
        ["train", "val"],
        ["n02", "n01"] if has_val else ["n01", "n02"],
    )
