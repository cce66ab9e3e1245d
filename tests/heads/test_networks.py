"""Other people's networks with side heads. The manual's table is made of these cases."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, WithSideHeads, gather
from tests.heads.networks import NETWORKS, bert, segformer, sentences, vit
from tests.toys import trainer


def outputs_of(model, inputs, seed=0):
    torch.manual_seed(seed)
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs if isinstance(inputs, tuple) else [inputs])


@pytest.mark.parametrize("name", NETWORKS)
def test_it_trains_with_side_heads_and_keeps_its_own_outputs(name):
    case = NETWORKS[name]
    plain, (inputs, labels) = case.build(), case.batch()
    model = WithSideHeads(copy.deepcopy(plain), list(case.heads), 3, inputs, **case.options)
    outputs = outputs_of(model, inputs)
    assert {tap: head.shape[1:] for tap, head in outputs.items() if tap != "main"} == case.heads
    assert_close(gather(outputs["main"]), gather(outputs_of(plain, inputs)), rtol=0, atol=0)

    heads, run = copy.deepcopy(model.heads), trainer(num_sanity_val_steps=1)
    data = DataLoader([(inputs, labels)], batch_size=None, collate_fn=lambda batch: batch)
    run.fit(DeepSupervisionModule(DeepSupervisionLoss(case.terms()), model), data, data)
    assert not any(map(torch.equal, heads.parameters(), model.heads.parameters()))
    assert run.callback_metrics["val/loss"].isfinite()
    assert any("auxiliary_outputs/1/logits" in tag for tag in run.logger.curves) == ("DETR" in name)

    model.eval_heads = False
    plain.load_state_dict(model.strip().state_dict())
    assert_close(gather(outputs_of(model.eval(), inputs)), gather(outputs_of(plain.eval(), inputs)), rtol=0, atol=0)


def test_a_detector_without_its_side_heads_in_eval_mode_has_no_validation_loss():
    case = NETWORKS["torchvision Faster R-CNN"]
    (inputs, labels), run = case.batch(), trainer(num_sanity_val_steps=1)
    model = WithSideHeads(case.build(), list(case.heads), 3, inputs)
    data = DataLoader([(inputs, labels)], batch_size=None, collate_fn=lambda batch: batch)
    run.fit(DeepSupervisionModule(DeepSupervisionLoss(case.terms()), model), data, data)
    assert ("train/loss" in run.callback_metrics, "val/loss" in run.callback_metrics) == (True, False)


@pytest.mark.parametrize(("build", "tap"), [(vit, "vit.layers.0"), (segformer, "segformer.stages.0")])
def test_a_network_that_has_never_run_keeps_its_hidden_states(build, tap):
    plain, x = build(), torch.randn(2, 3, 16, 16)
    model = WithSideHeads(copy.deepcopy(plain), tap, 3, x)
    inputs = {"pixel_values": x, "output_hidden_states": True}
    for _ in range(2):
        expected = outputs_of(plain, inputs).hidden_states
        assert_close(outputs_of(model, inputs)["main"].hidden_states, expected, rtol=0, atol=0)


def test_hugging_faces_trainer_sees_the_networks_arguments_and_config(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    network, (inputs, labels) = bert("BertForSequenceClassification"), sentences()
    network.gradient_checkpointing_enable({"use_reentrant": False})
    model = WithSideHeads(network, "bert.encoder.layer.0", 3, inputs | {"labels": labels})
    data = [{key: x[i] for key, x in inputs.items()} | {"labels": labels[i], "text": "unused"} for i in range(2)]
    criterion, head = DeepSupervisionLoss(nn.CrossEntropyLoss()), copy.deepcopy(model.heads)
    options = {"max_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": True}
    run = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path, **options),
        train_dataset=data,
        compute_loss_func=lambda outputs, labels, num_items_in_batch: criterion(outputs, labels),
    )
    run.train()
    assert model.config is network.config
    assert not hasattr(WithSideHeads(nn.Sequential(nn.Linear(1, 1)), "0", 1, [1, 1]), "config")
    assert not any(map(torch.equal, head.parameters(), model.heads.parameters()))
    expected = network.eval()(**inputs, labels=labels).loss.item()
    assert run.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-2)
