"""Names and files of the user's mean what they say."""

import json

import pytest
from omegaconf import OmegaConf

from deepsup.cli._config import as_text, from_text, instantiate
from tests.cli.commands import command, load, succeed
from tests.cli.test_cases import SMALL, pets


@pytest.mark.parametrize("text", ["${x}", "a${", r"a\${x}", r"a\\${x}\b", "${oc.env:HOME}", "$${x}${y}"])
def test_text_comes_through_a_config_and_hydra_unchanged(text):
    config = OmegaConf.create({"text": as_text(text), "node": {"_target_": "builtins.dict", "names": ["${text}"]}})
    assert (config.text, from_text(as_text(text))) == (text, text)
    assert instantiate(config.node, _convert_="all") == {"names": [text]}


@pytest.mark.parametrize("name", ["name=../x", "name='a/../../x'", "++name=.."])
def test_a_name_that_leaves_runs_is_refused(tmp_path, name):
    result = command(tmp_path, "train", name)
    assert (result.code, "set run_dir=" in result.err, list(tmp_path.iterdir())) == (1, True, [])


def test_the_users_config_file_comes_before_ours(tmp_path):
    (tmp_path / "conf/optimizer").mkdir(parents=True)
    (tmp_path / "conf/optimizer/adamw.yaml").write_text("{_target_: torch.optim.SGD, _partial_: true, lr: 0.125}")
    succeed(tmp_path, "train", "--config-dir=conf", "debug=quick", "test=false", "logger=none", "run_dir=run")
    (group, *_) = load(tmp_path / "run/checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"]
    assert (group["initial_lr"], "nesterov" in group) == (0.125, True)


def test_names_with_a_dollar_and_a_brace_stay_text_in_every_command(tmp_path):
    names = ["${oc.env:HOME}", "dog${"]
    for old, new in zip(("cat", "dog"), names, strict=True):
        (pets(tmp_path) if old == "cat" else tmp_path).joinpath("data", old).rename(tmp_path / "data" / new)
    (tmp_path / "data").rename(tmp_path / "${seed}")
    small = [each for each in SMALL if each != "logger=none"]
    succeed(tmp_path, "train", *small, "data.root=${seed}", "name=a${b}", "run_dir=runs/${name}/${data.size}")
    last = "ckpt_path=runs/a${b}/8/checkpoints/last.ckpt"
    succeed(tmp_path, "train", last, "trainer.max_epochs=2")
    assert load(tmp_path / last.partition("=")[2])["global_step"] == 2

    (elsewhere := tmp_path / "elsewhere").mkdir()
    last = last.replace("=", "=../")
    assert f"data.root={tmp_path}/${{seed}}" in succeed(elsewhere, "evaluate", last, "output=${x.json")
    assert "accuracy" in json.loads((elsewhere / "${x.json").read_text())["main"]
    succeed(elsewhere, "predict", last, "input=../${seed}/dog${/10.png", "output=${out}")
    assert sorted(each["class"] for each in json.loads((elsewhere / "${out}/10.json").read_text())) == names
