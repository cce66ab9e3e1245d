import csv
import json
import sys

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from scipy import stats

from deepsup import DeepSupervisionLoss, DeepSupervisionModule
from deepsup.cli._data_identity import digests_of
from deepsup.cli._report import show_table
from deepsup.cli._scores import paired, unpaired
from deepsup.cli.compare import _compare
from deepsup.cli.compare._run_records import changes_to_scoring
from deepsup.cli.evaluate._cases import CaseScores
from tests.cli.commands import DISCS, command, scores_of, succeed
from tests.cli.made_up import write_data
from tests.toys import trainer


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_run(folder, score, seed=0, digest="same", tag="val/dice", **settings):
    config = OmegaConf.create({"seed": seed, "run_dir": str(folder), "data": {"root": f"/data/{folder.name}"}})
    for key, value in settings.items():
        OmegaConf.update(config, key.replace("__", "."), value)
    folder.mkdir(parents=True)
    OmegaConf.save(config, folder / "config.yaml")
    (folder / "scores.json").write_text(json.dumps({"val/loss": 1.0, tag: score}))
    (folder / "about.json").write_text(json.dumps({"seconds": 90, "digests": {"data.root": digest}}))


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def compare(*arguments):
        monkeypatch.setattr(sys, "argv", ["deepsup-compare", str(tmp_path), *arguments])
        _compare.main()
        return rows_of(tmp_path / "comparison.csv")

    return compare


@pytest.mark.parametrize("count", [2, 3, 5, 30, 400])
def test_the_intervals_are_scipys(count):
    ours, theirs = np.random.default_rng(count).normal([[0.3], [0]], [[1], [3]], (2, count))
    for (difference, margin), test in (
        (paired(ours - theirs), stats.ttest_rel(ours, theirs)),
        (unpaired(ours, [*theirs, 1]), stats.ttest_ind(ours, [*theirs, 1], equal_var=False)),
    ):
        assert (difference - margin, difference + margin) == pytest.approx(test.confidence_interval(), abs=1e-6)


def test_with_no_effect_one_comparison_in_twenty_claims_one():
    random = np.random.default_rng(0)
    scores = random.normal(size=(2000, 1, 3)) + 0.3 * random.normal(size=(2000, 2, 3))  # the seed moves both alike
    claims = [abs(difference) > margin for difference, margin in (paired(a - b) for a, b in scores)]
    assert 0.04 < np.mean(claims) < 0.06


def test_each_seeds_value_is_shown(tmp_path, compare, capsys):
    for number, (kind, seed, score) in enumerate([("a", 0, 0.51), ("a", 1, 0.62), ("b", 1, 0.73), ("b", 2, 0.84)]):
        write_run(tmp_path / str(number), score, seed, model__kind=kind)
    assert [[row[f"seed {n}"] for n in range(3)] for row in compare()] == [["0.51", "0.62", ""], ["", "0.73", "0.84"]]
    assert "model.kind=b 0.73 0.84" in " ".join(capsys.readouterr().out.split())
    assert "| model.kind=b |  | 0.73 | 0.84 |" in (tmp_path / "comparison.md").read_text()


def test_groups_are_paired_by_seed_and_fold_and_judged_in_words(tmp_path, compare):
    base = {(0, 0): 0.5, (1, 0): 0.7, (0, 1): 0.9}
    changes = {
        "a": [0, 0, 0],
        "b|*": [0.02, 0.021, 0.019],
        "c": [-0.02, -0.021, -0.019],
        "d": [0.02, -0.03, 0.04],
        "e": [0.3],
    }
    runs = [(name, *each) for name, by in changes.items() for each in reversed(list(zip(base, by, strict=False)))]
    for number, (name, (seed, fold), change) in enumerate(runs):
        write_run(tmp_path / str(number), base[seed, fold] + change, seed, model__kind=name, data__fold=fold)
    rows = compare()
    assert [(row["model.kind"], row["runs"], row["verdict"]) for row in rows] == [
        ("a", "3", "the baseline"),
        ("b|*", "3", "better"),
        ("c", "3", "worse"),
        ("d", "3", "not distinguishable"),
        ("e", "1", "one seed can't tell"),
    ]
    numbers = [float(rows[1][key]) for key in ("mean", "std", "low", "high", "seconds")]
    expected = np.array([*base.values()]) + changes["b|*"]
    assert numbers == pytest.approx(
        [expected.mean(), expected.std(ddof=1), *stats.ttest_1samp(changes["b|*"], 0).confidence_interval(), 90]
    )
    assert "| model.kind=b\\|\\* | 3 | 0.72 ± 0.2 | +0.02 (+0.018 to +0.022) | better | 1.5 |" in (
        tmp_path / "comparison.md"
    ).read_text("utf-8")
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert [row["verdict"] for row in compare("--mode", "min")][1:3] == ["worse", "better"]


def test_a_repeated_run_and_one_without_a_score_are_no_evidence(tmp_path, compare, capsys):
    for number, score in enumerate([0.5, 0.6, 0.6001, None]):
        write_run(tmp_path / str(number), score, optimizer__lr=min(number, 1))
    assert compare()[1]["verdict"] == "one seed can't tell"
    said = capsys.readouterr().out
    assert (f"seed and fold: {tmp_path / '2'}" in said, f"No finite val/dice: {tmp_path / '3'}" in said) == (True, True)


def test_runs_with_other_seeds_are_compared_unpaired(tmp_path, compare):
    for seed, score in enumerate([0.5, 0.51, 0.8, 0.81]):
        write_run(tmp_path / str(seed), score, seed, optimizer__lr=seed // 2)
    assert compare()[1]["verdict"] == "better (unpaired)"


@pytest.mark.parametrize(
    "other", [{"digest": "other"}, {"data__val_labels": "b.csv"}, {"trainer__limit_val_batches": 2}]
)
def test_runs_scored_on_different_data_are_not_pooled(tmp_path, compare, other):
    write_run(tmp_path / "a", 0.5)
    write_run(tmp_path / "b", 0.6, seed=1, **other)
    with pytest.raises(SystemExit, match="scored on different data"):
        compare()
    assert [row["runs"] for row in compare("--same-data")] == ["1", "1"]


def test_a_run_without_its_digests_goes_by_its_paths_and_a_damaged_file_is_named(tmp_path, compare, capsys):
    for seed in range(4):
        write_run(tmp_path / str(seed), 0.5, seed, data__root="/data")
    (tmp_path / "0/about.json").unlink()
    (tmp_path / "1/scores.json").write_text('{"val/dice": 0.8}', encoding="utf-16")
    (tmp_path / "2/about.json").write_text("{")
    (row,) = compare()
    assert (row["runs"], float(row["mean"])) == ("3", pytest.approx(0.6))
    said = capsys.readouterr().out
    assert ("not checked, as it has no about.json" in said, "(about.json: " in said) == (True, True)


def test_one_run_without_digests_does_not_merge_the_others(tmp_path, compare):
    for seed, digest in enumerate("aabb"):
        write_run(tmp_path / str(seed), 0.5, seed, digest, data__root="/data")
    (tmp_path / "3/about.json").unlink()
    assert [row["runs"] for row in compare("--same-data")] == ["2", "1", "1"]


def test_a_run_that_is_scored_again_counts_once_and_only_as_it_was_trained(tmp_path, compare):
    def train(seed, *more):
        succeed(tmp_path, "train", *DISCS, "debug=quick", f"seed={seed}", *more)

    train(0, "run_dir=a")
    train(1, "run_dir=b")
    train(2, "run_dir=c", "ckpt_path=a/checkpoints/last.ckpt")
    assert [row["runs"] for row in compare()] == ["2"]
    before = scores_of(tmp_path / "b")
    train(1, "run_dir=b", "ckpt_path=last", "trainer.limit_val_batches=1")
    assert json.loads((tmp_path / "b/earlier-scores.json").read_text()) == before != scores_of(tmp_path / "b")
    assert [row["runs"] for row in compare()] == ["1"]
    assert "again with other 'trainer.limit_val_batches'" in (tmp_path / "comparison.md").read_text()


@pytest.mark.parametrize(
    ("group", "key", "limit", "counts"),
    [
        ("trainer", "max_epochs", None, True),
        ("data", "batch_size", None, False),
        ("data", "batch_size", 2, True),
        ("data", "size", None, True),
        ("optimizer", "lr", None, False),
    ],
)
def test_which_changes_make_a_second_scoring_another_result(group, key, limit, counts):
    def config(value):
        plain = {"data": {}, "optimizer": {}, "trainer": {"limit_val_batches": limit}}
        return plain | {group: plain[group] | {key: value}}

    assert changes_to_scoring({"config": config(4)}, config(1), {}) == [f"{group}.{key}"] * counts


def test_a_digest_sees_every_name_through_links_and_no_run(tmp_path):
    for number in range(1500):
        (tmp_path / f"{number}.png").touch()
    for name in ("val", "root/run"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "root/linked").symlink_to(tmp_path)
    config = OmegaConf.create({"data": {"root": str(tmp_path / "root")}})
    before = digests_of(config)
    for name in (".starts", "scores.json"):
        (tmp_path / "root/run" / name).touch()
    assert digests_of(config) == before
    (tmp_path / "val/new.png").touch()
    assert digests_of(config) != before


def test_equal_numbers_are_one_setting_and_equal_differences_no_evidence(tmp_path, compare):
    for number, (weight, score) in enumerate([(0, 0.5), (0.0, 0.7), (1, 0.6), (1.0, 0.8), (2, 0.5), (2, 0.7)]):
        write_run(tmp_path / str(number), score, number % 2, criterion__side_weight=weight)
    assert [row["verdict"] for row in compare()] == ["the baseline", "no spread to judge by", "identical"]


def test_identical_scores_under_detached_heads_are_explained(tmp_path, compare, capsys):
    for number, (weight, seed) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        write_run(tmp_path / str(number), 0.5 + seed / 10, seed, criterion__side_weight=weight, model__detach=True)
    compare()
    assert "set model.detach=false" in capsys.readouterr().out


@pytest.mark.parametrize(("columns", "tables"), [(None, 1), ("80", 2)])
def test_long_names_leave_room_for_scores_and_a_pipe_gets_one_table(monkeypatch, capsys, columns, tables):
    monkeypatch.setenv("COLUMNS", columns) if columns else monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr("rich._console", None)
    show_table(["group", *(f"score {i}" for i in range(6))], [["x" * 90, *["0.12345"] * 6]])
    shown = capsys.readouterr().out
    assert (shown.count("group"), shown.count("x"), shown.count("0.12345")) == (tables, 90 * tables, 6)
    assert max(map(len, shown.splitlines())) <= int(columns or 170)


def test_a_loss_over_other_heads_is_not_compared_and_many_keys_go_by_what_was_typed(tmp_path, compare):
    for name in "ab":
        write_run(tmp_path / name, 0.5, model={f"key{number}": name for number in range(20)})
        about = {"losses": [name], "overrides": ["experiment=mine", f"model={name}", f"run_dir={name}"]}
        (tmp_path / name / "about.json").write_text(json.dumps(about | {"digests": {"data.root": "same"}}))
    assert "choose a metric" in compare("--score", "val/loss")[1]["verdict"]
    assert "| model=b | 1 |" in (tmp_path / "comparison.md").read_text("utf-8")


def test_the_worst_cases_are_those_that_the_sampler_draws(tmp_path):
    module = DeepSupervisionModule(DeepSupervisionLoss(torch.nn.MSELoss()), torch.nn.Linear(1, 1))
    loader = torch.utils.data.DataLoader([(each, each) for each in torch.randn(9, 1)], 2, sampler=[7, 2, 5])
    trainer(callbacks=[cases := CaseScores()], logger=False).validate(module, loader, verbose=False)
    cases.report(1, tmp_path / "cases.csv")
    assert sorted(row["index"] for row in rows_of(tmp_path / "cases.csv")) == ["2", "5", "7"]


def test_it_neither_compares_two_kinds_of_loss_nor_guesses_a_direction(tmp_path, compare):
    for number in range(4):
        write_run(tmp_path / str(number), number, number % 2, tag="val/mine", criterion__side_weight=number // 2)
    assert "choose a metric" in compare("--score", "val/loss")[1]["verdict"]
    with pytest.raises(SystemExit, match="--mode"):
        compare()
    with pytest.raises(SystemExit, match="They have 'val/loss', 'val/mine'"):
        compare("--score", "val/min")


def test_a_sweep_ends_with_its_comparison_also_if_a_job_has_failed(tmp_path):
    result = command(
        tmp_path, "train", *DISCS, "debug=quick", "-m", "run_dir=sweep", "optimizer.lr=0.01,0.1,-1", "seed=0,1"
    )
    assert (result.code, result.out.count("Failed: "), "Invalid learning rate" in result.out) == (1, 2, True)
    rows = rows_of(tmp_path / "sweep/comparison.csv")
    scores = [scores_of(tmp_path / f"sweep/{job}")[rows[0]["score"]] for job in range(4)]
    assert [float(row["mean"]) for row in rows] == pytest.approx([np.mean(scores[:2]), np.mean(scores[2:])])
    assert int(float(rows[0]["parameters"])) > 0 <= float(rows[0]["seconds"])
    (tmp_path / "sweep/3/scores.json").unlink()
    assert "Unfinished: sweep/3" in succeed(tmp_path, "compare", "sweep")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("experiment", "score", "small"),
    [
        ("unet2d", "dice", ["model.widths=[4,8,8]"]),
        ("classifier", "accuracy", ["model.model.widths=[4,8,8]"]),
        ("grid_detector", "map", []),
        ("hourglass", "pixel_error", ["data.size=32", "model.stacks=1"]),
        (None, "relaxed_f", ["data.size=16"]),
    ],
)
def test_each_recipe_ranks_its_files_in_training_and_in_evaluation(tmp_path, experiment, score, small):
    write_data(experiment, tmp_path / "data")
    settings = [f"experiment={experiment}"] * bool(experiment) + [
        "debug=quick",
        "run_dir=run",
        "data.root=data",
        *small,
    ]
    trained = command(tmp_path, "train", *settings, "callbacks=ranking")
    assert ("samples.csv" in trained.ok, "can't draw" in trained.err) == (True, False)
    files = {row["name"] for row in rows_of(tmp_path / "run/samples.csv")}
    assert files
    assert all((tmp_path / name).is_file() for name in files)

    said = succeed(
        tmp_path, "evaluate", "ckpt_path=run/checkpoints/last.ckpt", "split=train", "worst=2", "output=heads.csv"
    )
    assert ("worst cases by loss" in said, f"by {score}:" in said) == (True, True)
    assert score != "accuracy" or said.count("The worst cases") == 1
    cases = rows_of(tmp_path / "heads-cases.csv")
    assert {row["name"] for row in cases} == files
    assert (losses := [float(row["loss"]) for row in cases]) == sorted(losses, reverse=True)
    if score in ("dice", "accuracy"):  # means over the cases
        whole = float(rows_of(tmp_path / "heads.csv")[0][score])
        assert np.mean([float(row[score]) for row in cases]) == pytest.approx(whole)
