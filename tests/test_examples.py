import runpy
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from deepsup import DeepSupervisionLoss, check
from deepsup.losses import BalancedBCE
from deepsup.recipes.edges import HED
from tests.toys import gradient_of


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")


def test_numpy_hed_trains_and_equals_balanced_bce(example):
    names = example("numpy_hed.py")
    assert names["trainer"].global_step == 16
    model, images, edges = HED("small", pretrained=False), torch.rand(2, 3, 24, 24), torch.rand(2, 1, 24, 24) > 0.9
    outputs = model(images)
    ours, numpy = (
        DeepSupervisionLoss(BalancedBCE(), main="fuse")(outputs, edges),
        names["criterion"](outputs, {"edges": edges}),
    )
    assert_close(numpy, ours)
    assert_close(gradient_of(numpy, model.parameters()), gradient_of(ours, model.parameters()))
    assert check(model, names["criterion"], images, {"edges": edges}).problems == []


def test_custom_functions_pass_the_check_and_learn(example, capsys):
    names = example("custom_functions.py")
    assert "No problems found." in capsys.readouterr().out
    outputs = names["module"].eval()(names["points"])
    assert (outputs["out"].argmax(1) == names["labels"]).float().mean() > 0.9
    assert outputs["diagnostics"]["index"].dtype == torch.int64
    (problem,) = check(names["module"], names["criterion"], names["points"], names["labels"]).problems
    assert "surrogate=[Sample]" in problem.fix


def test_the_monai_pipeline_scores_as_monais_own_loop(example):
    names = example("monai_pipeline.py")
    network, metric = names["network"].eval(), names["DiceMetric"](include_background=False)
    with torch.no_grad():
        for case in names["DataLoader"](names["val"]):
            logits = names["sliding_window_inference"](case["image"], names["PATCH"], 4, network)
            metric(logits.argmax(1, keepdim=True), case["label"])
    assert names["trainer"].callback_metrics["val/dice"] == pytest.approx(float(metric.aggregate()), abs=1e-5)
    assert metric.aggregate() > 0.8


def test_the_language_model_logs_each_blocks_perplexity(example, monkeypatch):
    letters = {letter: index for index, letter in enumerate("abcdefgh ")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE(letters, [])))
    tokenizer.save_pretrained("gpt")
    sizes = {"vocab_size": len(letters), "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained("gpt")
    Path("book.txt").write_text("abc defg h " * 30, encoding="utf-16")
    monkeypatch.setattr("sys.argv", ["", "book.txt", "--model=gpt", "--steps=4", "--length=8"])
    names = example("language_model.py")
    ids, labels = names["val"].dataset.tensors
    assert_close(ids[:, 1:], labels[:, :-1])
    logits = names["module"].model.gpt.eval()(ids).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).exp()
    logged = names["trainer"].callback_metrics
    assert_close(logged["val/perplexity/1"], expected.detach())
    assert logged["val/perplexity/0"] != logged["val/perplexity/1"]
