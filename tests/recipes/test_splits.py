"""Groups, the splits that a data set states, and the cases that a checkpoint keeps."""

import json
import random
import re
import shutil

import numpy as np
import pytest

from deepsup.recipes.classification import ClassificationData
from deepsup.recipes.detection import DetectionData
from deepsup.recipes.edges import EdgeData
from deepsup.recipes.keypoints import KeypointData
from deepsup.recipes.segmentation import SegmentationData
from tests.ranks import on_ranks
from tests.recipes.coco import coco_content
from tests.recipes.segmentation.layouts import classes, save, write
from tests.recipes.splits import files_of
from tests.toys import trainer

LINE = np.pad(np.full((1, 24), 255, np.uint8), [(8, 7), (0, 0)])


def picture(path, seed):
    save(path, classes(seed) * 100)


def paired(root, names):
    for name, seed in names.items():
        picture(root / f"images/{name}.png", seed)
        save(root / f"labels/{name}.png", LINE)


def class_folders(root, names):
    for name, seed in names.items():
        picture(root / f"{'ab'[sum(name.encode()) % 2]}/{name}.png", seed)
    write(root / "read me.md", "")


def table(root, names):
    for name, seed in names.items():
        picture(root / f"images/{name}.png", seed)
    write(root / "labels.csv", "file,label\n" + "".join(f"{name}.png,{sum(name.encode()) % 2}\n" for name in names))


def coco(root, names):
    content = coco_content(len(names))
    for image, annotation, (name, seed) in zip(content["images"], content["annotations"], names.items(), strict=True):
        picture(root / f"images/{name}.png", seed)
        image |= {"file_name": f"{name}.png", "width": 24, "height": 16}
        annotation |= {"bbox": [2, 2, 9, 9], "keypoints": [5, 6, 2, 0, 0, 0]}
    write(root / "labels.json", json.dumps(content))


def segmentation(root, **options):
    return SegmentationData(root, patch_size=(8, 8), **options)


def classification(root, **options):
    return ClassificationData(root, labels="labels.csv" if (root / "labels.csv").exists() else ".", **options)


RECIPES = [
    (paired, segmentation),
    (paired, EdgeData),
    (class_folders, classification),
    (table, classification),
    (coco, DetectionData),
    (coco, KeypointData),
]


def numbered(names):
    return {name: seed for seed, name in enumerate(names)}


def stems(data):
    return {split: [re.sub(r"^\w+/|\.png$", "", file) for file in files] for split, files in files_of(data).items()}


def restored(data, state):
    data.load_state_dict(state)
    return data


@pytest.mark.parametrize("seed", range(48))
def test_nothing_lies_on_two_sides_and_a_checkpoint_keeps_what_it_is_scored_on(tmp_path, seed):
    draw, (write_files, make) = random.Random(seed), RECIPES[seed % len(RECIPES)]
    form, group = draw.choice([("p{}/s{}", None), ("p{}/s{}", "folder"), ("p{}_s{}", r"p\d+"), ("p{}_s{}", None)])
    names = numbered(form.format(p, s) for p in range(draw.randint(9, 12)) for s in range(draw.randint(1, 3)))
    for name in draw.sample(sorted(names), 2):
        names[name] = draw.choice(list(names.values()))  # a copy
    folds = draw.randint(2, 5)
    options = {"group": group, "folds": folds, "fold": draw.randrange(folds), "verify": False}
    write_files(root := tmp_path / "data", names)
    if tested := draw.choice([[], [name for name in names if re.match(r"p3\D", name)]]):
        write(root / "test.txt", "\n".join(tested))

    before = stems(data := make(root, **options))
    assert sorted(before.get("test", [])) == tested
    sides = {split: {names[name] for name in found} for split, found in before.items()}
    if group is not None or "/" in form:
        sides = {split: each | {re.match(r"p\d+", name)[0] for name in before[split]} for split, each in sides.items()}
    assert sum(map(len, sides.values())) == len(set().union(*sides.values()))
    assert set(names.values()) - set().union(*sides.values()) == set()

    state, gone = data.state_dict(), draw.sample(before["train"], 2)
    shutil.rmtree(root)
    changed = {name: value for name, value in names.items() if name not in gone}
    write_files(root := tmp_path / draw.choice(["data", "moved"]), changed | {form.format(0, 9): 98, "a/new": 99})
    before["train"] = [name for name in before["train"] if name not in gone]
    assert stems(restored(make(root, **options), state)) == before


@pytest.mark.parametrize(("write_files", "make"), RECIPES)
def test_the_folds_of_every_recipe_cover_each_patient_once(tmp_path, write_files, make):
    write_files(tmp_path, names := numbered(f"p{patient}/s{slice}" for patient in range(6) for slice in range(2)))
    folds = [stems(make(tmp_path, fold=fold, folds=3))["val"] for fold in range(3)]
    assert sorted(name for fold in folds for name in fold) == sorted(names)
    assert [len({name[:2] for name in fold}) for fold in folds] == [2, 2, 2]


def test_too_few_groups_ask_what_belongs_together(tmp_path):
    paired(tmp_path, numbered(f"site{site}/p{p}/s{s}" for site in range(2) for p in range(3) for s in range(2)))
    with pytest.raises(ValueError, match=r"2 groups \(site0, site1\).*data\.group=case"):
        files_of(segmentation(tmp_path))
    assert stems(segmentation(tmp_path, group="folder"))["val"] == ["site1/p1/s0", "site1/p1/s1"]
    assert stems(segmentation(tmp_path, group="case"))["val"] == ["site0/p2/s0", "site1/p1/s1"]
    with pytest.raises(ValueError, match=r"data.group=patient gives no group for images/site0/p0/s0.png"):
        files_of(segmentation(tmp_path, group="patient"))


def test_blank_slices_do_not_make_all_patients_one(tmp_path):
    paired(tmp_path, {f"p{p}/{kind}": p * (kind == "organ") for p in range(1, 6) for kind in ("blank", "organ")})
    found = stems(segmentation(tmp_path))
    assert found == {"train": [f"p{p}/organ" for p in range(1, 5)], "val": ["p5/blank", "p5/organ"]}


LISTS = {
    "plain": ("test.txt", "{}\n", "utf-8"),
    "from Notepad": ("Test.TXT", "{}.PNG \r\n\r\n", "utf-16"),
    "paths and labels": ("test.txt", "/old/data/images/{0}.png /old/data/labels/{0}.png\n", "utf-8-sig"),
    "Windows' paths": ("test_list.txt", "images\\{}.png\r\n", "cp1252"),
    "VOC's place": ("ImageSets/Segmentation/test.txt", "{}\n", "utf-8"),
    "a table": ("test.csv", "0;{}.png\n", "cp1252"),
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_in_any_usual_form_holds_its_cases_out(tmp_path, form):
    name, line, encoding = LISTS[form]
    paired(tmp_path, numbered(["a", "b", "c", "d", "e", "forêt", "g"]))
    write(tmp_path / name, "")
    (tmp_path / name).write_bytes("".join(map(line.format, ["a", "forêt"])).encode(encoding))
    assert stems(segmentation(tmp_path)) == {"train": list("bcde"), "val": ["g"], "test": ["a", "forêt"]}


def test_a_list_of_unlabelled_images_or_of_all_cases_has_no_effect_and_a_missing_case_is_refused(tmp_path):
    paired(tmp_path, numbered("abcde"))
    write(tmp_path / "test.txt", "x\ny\n")
    write(tmp_path / "unlabelled/x.png", "")
    write(tmp_path / "val.txt", "\n".join("abcde"))
    assert stems(segmentation(tmp_path)) == {"train": list("abcd"), "val": ["e"]}
    write(tmp_path / "val.txt", "a\nx\n")
    with pytest.raises(FileNotFoundError, match=r"val\.txt names x"):
        files_of(segmentation(tmp_path))


@pytest.mark.parametrize(
    ("name", "text", "split"),
    [
        ("val.txt", "case_a\n", "validation"),
        ("meta.csv", "id,split\ncase_a,val\ncase_b,train\n", "validation"),
        ("test.txt", "case_a\n", "test"),
        ("test.txt", "test/a.png\n", "test"),
        ("meta.csv", "id,split\ncase_a,test\ncase_b,train\n", "test"),
    ],
)
def test_held_out_cases_under_other_names_are_not_trained_on(tmp_path, name, text, split):
    paired(tmp_path, numbered("abcde"))
    write(tmp_path / name, text)
    write(tmp_path / "case_atlas.png", "an image that the list does not name")
    with pytest.raises(ValueError, match=f"{name} states a {split} split, but names none of the cases"):
        files_of(segmentation(tmp_path))


def test_a_stated_fold_wins_over_a_list(tmp_path):
    paired(tmp_path, numbered("abcde"))
    write(tmp_path / "train.txt", "a\nb\n")
    write(tmp_path / "val.txt", "c\n")
    assert stems(segmentation(tmp_path)) == {"train": list("ab"), "val": ["c"]}
    assert stems(segmentation(tmp_path, fold=0)) == {"train": list("bcde"), "val": ["a"]}


def test_a_table_beside_masks_states_splits_and_groups(tmp_path):
    paired(tmp_path, numbered("0123456"))
    rows = zip(range(7), "6543210", ["test", *["train"] * 6], "pqqrrss", strict=True)
    write(tmp_path / "meta.csv", ",image,Split,who\n" + "".join("{},{}.png,{},{}\n".format(*row) for row in rows))
    assert stems(segmentation(tmp_path, group="who", folds=3)) == {
        "train": list("0123"),
        "val": list("45"),
        "test": ["6"],
    }


def test_nnunets_labelled_test_cases_are_the_test(tmp_path):
    for seed, name in enumerate([*(f"Tr/c{i}" for i in range(5)), "Ts/c5"]):
        picture(tmp_path / f"images{name}_0000.png", seed)
        save(tmp_path / f"labels{name}.png", LINE)
    assert files_of(segmentation(tmp_path))["test"] == ["imagesTs/c5_0000.png"]
    assert len(segmentation(None, val_root=tmp_path).val_dataloader()) == 5
    assert len(segmentation(tmp_path, test_root=tmp_path).test_dataloader()) == 1


def test_camvids_lists_beside_its_folders_raise_no_alarm(tmp_path, caplog):
    for split, seeds in {"train": [0, 1], "val": [2], "test": [3]}.items():
        for seed in seeds:
            picture(tmp_path / f"{split}/{seed}.png", seed)
            save(tmp_path / f"{split}annot/{seed}.png", LINE)
        lines = (f"/SegNet/CamVid/{split}/{seed}.png /SegNet/CamVid/{split}annot/{seed}.png\n" for seed in seeds)
        write(tmp_path / f"{split}.txt", "".join(lines))
    data = segmentation(tmp_path, images="*/*.png", labels="*annot/*.png")
    assert (stems(data), caplog.text) == ({"train": ["0", "1"], "val": ["2"], "test": ["3"]}, "")


@pytest.fixture
def state(tmp_path):
    """Of a run on ``tmp_path/data``, which held out e and j."""
    paired(tmp_path / "data", numbered("abcdefghij"))
    return segmentation(tmp_path / "data").state_dict()


@pytest.mark.parametrize("options", [{"fold": 0}, {"folds": 3}])
def test_another_fold_is_refused(tmp_path, state, options):
    with pytest.raises(ValueError, match=f"was trained on .* Leave data.{next(iter(options))} as in its run"):
        restored(segmentation(tmp_path / "data", **options), state).val_dataloader()
    assert stems(restored(segmentation(tmp_path / "data", fold=4), state))["val"] == ["e", "j"]


@pytest.mark.parametrize("kind", ["missing", "edited"])
def test_a_changed_held_out_case_is_named_and_refuses_a_resume(tmp_path, state, kind, caplog):
    save(tmp_path / "data/labels/e.png", LINE[::-1])
    for folder in ("images", "labels") if kind == "missing" else ():
        (tmp_path / f"data/{folder}/e.png").unlink()
    data = restored(segmentation(tmp_path / "data"), state)
    assert len(data.val_dataloader()) == 1 + (kind == "edited")
    assert f"1 cases are {kind}: images/e.png" in caplog.text
    with pytest.raises(ValueError, match=r"missing or edited \(images/e\.png\).*init_from="):
        data.setup("fit")


@pytest.mark.parametrize("keys", [("root", "test_root"), ("val_root",)])
def test_typed_data_is_scored_but_for_what_was_trained_on(tmp_path, state, keys):
    paired(tmp_path / "other", {"copy of a": 0, "copy of e": 4, "a": 77})
    roots = {"root": None, **{key: tmp_path / ("data" if key == "root" else "other") for key in keys}}
    data = restored(segmentation(roots.pop("root"), **roots), state)
    scored = (data.test_dataloader() if "root" in keys else data.val_dataloader()).dataset
    assert [scored.file_of(i).stem for i in range(len(scored))] == ["a", "copy of e"]


def test_a_resume_on_other_cases_is_refused(tmp_path, state):
    paired(tmp_path / "other", dict(zip("klmnopqrst", range(20, 30), strict=True)))
    data = restored(segmentation(tmp_path / "other"), state)
    assert len(data.val_dataloader()) == 2
    with pytest.raises(ValueError, match=r"other cases .* by data\.root.*init_from="):
        data.setup("fit")


def test_classes_keep_their_numbers_when_one_has_gone(tmp_path):
    for seed, kind in enumerate("abbbbbccccc"):
        picture(tmp_path / f"{kind}/{seed}.png", seed)
    state = ClassificationData(tmp_path).state_dict()
    shutil.rmtree(tmp_path / "a")
    ((_, labels),) = restored(ClassificationData(tmp_path), state).val_dataloader()
    assert labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("write_files", "make", "form"),
    [
        (paired, segmentation, "BraTS20_Training_{}/{}"),
        (table, classification, "{}/{}"),  # the patients 0 and 1 are named like the classes
        (coco, DetectionData, "{}_jpg.rf.{:032x}"),
    ],
)
def test_these_are_groups_too(tmp_path, write_files, make, form):
    write_files(tmp_path, numbered(form.format(group, each) for group in range(10) for each in range(3)))
    found = stems(make(tmp_path, fold=0))
    train, val = ({re.split(r"/|\.rf", name)[0] for name in found[split]} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (8, 2, set())


def test_a_class_is_never_held_out_whole(tmp_path):
    for seed in range(10):
        picture(tmp_path / f"{'abcde'[seed // 2]}/video{seed // 2}/{seed}.png", seed)
    with pytest.raises(ValueError, match="All cases of 'e' would be held out"):
        files_of(ClassificationData(tmp_path))


def test_a_runs_table_is_read_by_exact_names_and_new_cases_go_with_their_group(tmp_path):
    paired(tmp_path, numbered(["p1/a", "p1/b", "p2/b", "p2/new", "p3/new"]))
    rows = {"p1/a": "train", "p1/b": "train", "p2/a": "val", "p2/b": "val"}
    write(tmp_path / "cases.csv", "name,split,group\n" + "".join(f"images/{n}.png,{s},\n" for n, s in rows.items()))
    assert stems(segmentation(tmp_path)) == {"train": ["p1/a", "p1/b", "p3/new"], "val": ["p2/b", "p2/new"]}
    with pytest.raises(ValueError, match="states the split"):
        files_of(segmentation(tmp_path, fold=1))


def test_a_second_table_states_the_split_of_a_table_of_labels(tmp_path):
    table(tmp_path, numbered("abcdef"))
    write(
        tmp_path / "meta.csv", "file,split\n" + "".join(f"{n}.png,{'val' if n < 'c' else 'train'}\n" for n in "abcdef")
    )
    assert stems(ClassificationData(tmp_path))["val"] == ["a", "b"]


def test_other_slices_of_a_trained_patient_are_not_scored(tmp_path):
    paired(tmp_path / "data", numbered(f"p{patient}_a" for patient in range(5)))
    paired(tmp_path / "more", {"p0_b": 20, "p4_b": 21, "p7_b": 22})
    state = segmentation(tmp_path / "data", group=r"p\d").state_dict()
    data = restored(segmentation(tmp_path / "data", group=r"p\d", test_root=tmp_path / "more"), state)
    assert [data.test_dataloader().dataset.file_of(i).stem for i in range(2)] == ["p4_b", "p7_b"]


def files_read_in_setup(root):
    from deepsup.recipes._data import _base

    hashed, verified, data = [], [], ClassificationData(root)
    digests_of, data._verify = _base.digests_of, verified.append
    _base.digests_of = lambda case: hashed.append(case) or digests_of(case)
    data.trainer = trainer(devices=2, strategy="ddp")
    data.trainer.strategy.setup_environment()
    data.setup("fit")
    return len(hashed), len(verified), files_of(data)


@pytest.mark.slow
def test_one_rank_splits_and_each_file_is_verified_once(tmp_path):
    class_folders(tmp_path, numbered("abcdefghij"))
    expected = files_of(ClassificationData(tmp_path))
    assert on_ranks(2, files_read_in_setup, tmp_path) == [(10, 5, expected), (0, 5, expected)]
