"""Hugging Face's text models, as a plain loop calls them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, EarlyExit, SupervisionError, WithSideHeads, gather
from deepsup.losses import Distill
from tests.heads.networks import bert, gpt2, hugging_face

TAP = "bert.encoder.layer.0"
IDS = torch.tensor([[5, 6, 7, 2], [8, 3, 4, 2]])
TEXT = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
LABELS = torch.tensor([0, 2])


def classifier():
    return WithSideHeads(bert("BertForSequenceClassification"), TAP, 3, TEXT)


def test_distilling_over_tokens_is_refused_and_the_advice_gives_the_classes_divergence():
    outputs = WithSideHeads(bert("BertForTokenClassification"), TAP, 3, TEXT)(**TEXT)
    criterion = DeepSupervisionLoss(Distill(temperature=1), teacher="main/logits")
    with pytest.raises(SupervisionError, match=r"takes its axis 1 .* seem to be on the last axis"):
        criterion(outputs, IDS % 3)
    loss = criterion({name: head.movedim(-1, 1) for name, head in gather(outputs).items()}, IDS % 3)
    student, teacher = (x.flatten(0, 1).log_softmax(1) for x in (outputs[TAP], outputs["main"].logits))
    assert_close(loss, F.kl_div(student, teacher, reduction="batchmean", log_target=True))


def test_a_decoder_that_reads_the_encoders_tokens_leaves_their_padding_out():
    sizes = {f"{part}_{key}": 2 for part in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    network = hugging_face("BartForSequenceClassification", "BartConfig", vocab_size=20, d_model=8, **sizes)
    model = WithSideHeads(network, tap := "model.decoder.layers.0", 3, TEXT, eval_heads=True).eval()
    padded = model(input_ids=F.pad(IDS, (0, 3), value=1), attention_mask=F.pad(TEXT["attention_mask"], (0, 3)))
    assert_close(padded[tap], model(**TEXT)[tap])
    own = [model(**TEXT, decoder_input_ids=IDS)[tap]]
    longer = F.pad(IDS, (0, 3), value=1)
    assert_close([model(input_ids=longer, attention_mask=longer != 1, decoder_input_ids=longer)[tap]], own)


def test_a_decoders_first_token_counts_though_it_is_the_pad_token():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    network = transformers.T5ForSequenceClassification(transformers.T5Config(decoder_start_token_id=0, **sizes))
    text = {"input_ids": (ids := torch.tensor([[5, 6, 7, 1], [8, 3, 4, 1]])), "attention_mask": torch.ones_like(ids)}
    model = WithSideHeads(network, tap := "transformer.decoder.block.0:0", 3, text, eval_heads=True).eval()
    assert_close(model(**text, decoder_input_ids=network._shift_right(ids))[tap], model(**text)[tap])


def test_without_a_mask_the_last_token_is_the_one_that_the_network_reads():
    network = gpt2()
    network.config.pad_token_id = 1
    model = WithSideHeads(network, tap := "transformer.h.0", 3, IDS, pool="last", eval_heads=True).eval()
    assert_close(model(F.pad(IDS, (0, 3), value=1))[tap], model(IDS)[tap])


def test_a_weight_under_main_counts_in_a_validation_before_any_training():
    criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(), weights={"main/logits": 2})
    with torch.no_grad():
        output = classifier().eval()(**TEXT)
        step = criterion.breakdown(output, LABELS)
    assert list(step.losses) == ["main/logits"]
    assert_close(step.total, 2 * F.cross_entropy(output.logits, LABELS))


@pytest.mark.parametrize(
    ("more", "name"), [({"labels": LABELS}, "main/loss"), ({"output_hidden_states": True}, "main/hidden_states")]
)
def test_what_comes_beside_the_logits_is_refused(more, name):
    def anything(head, _):
        return head.mean()

    outputs = classifier()(**TEXT, **more)
    with pytest.raises(SupervisionError, match=f"{name}.*exclude="):
        DeepSupervisionLoss(anything, main="main/logits")(outputs, LABELS)
    assert list(DeepSupervisionLoss(anything, exclude=name).breakdown(outputs, LABELS).losses) == ["main/logits", TAP]
    assert len(DeepSupervisionLoss(anything, heads=["main/**", TAP], main=TAP).breakdown(outputs, LABELS).losses) > 1


def test_calibration_refuses_an_input_that_the_example_lacked_and_skips_other_columns():
    exits = EarlyExit(classifier(), [TAP, "main/logits"], TEXT)
    exits.calibrate([TEXT | {"labels": LABELS, "row": LABELS}])
    EarlyExit(classifier(), [TAP, "main/logits"], batch := TEXT | {"labels": LABELS}).calibrate([batch])
    with pytest.raises(SupervisionError, match="token_type_ids"):
        exits.calibrate([TEXT | {"labels": LABELS, "token_type_ids": IDS % 2}])
