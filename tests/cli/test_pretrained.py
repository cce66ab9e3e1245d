"""What a new run takes from the pretrained network in its config."""

import pytest
import timm
from omegaconf import OmegaConf

from deepsup.cli.train import _pretrained

IMAGENET = [0.485, 0.456, 0.406]
TIMM, SMP = {"_target_": "timm.create_model"}, {"_target_": "segmentation_models_pytorch.Unet"}


def settled(network, monkeypatch, typed=(), mean=None):
    monkeypatch.setattr(_pretrained, "typed_overrides", lambda: typed)
    data = {"_target_": "deepsup.recipes.classification.ClassificationData", "mean": mean, "std": mean}
    _pretrained.settle_pretraining(config := OmegaConf.create({"data": data, "model": {"model": network}}))
    return config


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet18.a1_in1k", "mobilevit_xxs"])
def test_a_timm_network_gets_its_own_statistics(name, monkeypatch):
    expected = timm.data.resolve_model_data_config(timm.create_model(name))
    for network in (TIMM | {"model_name": name, "pretrained": True}, SMP | {"encoder_name": f"tu-{name}"}):
        data = settled(network, monkeypatch).data
        assert (tuple(data.mean), tuple(data.std)) == (expected["mean"], expected["std"])


def test_what_is_stated_stays_and_an_untrained_network_changes_nothing(monkeypatch):
    vit = TIMM | {"model_name": "vit_tiny_patch16_224", "pretrained": True}
    assert settled(vit, monkeypatch, mean=IMAGENET).data.mean == IMAGENET
    assert settled(vit, monkeypatch, typed=["data.mean=null"]).data.mean is None
    assert settled(vit | {"pretrained": False}, monkeypatch).data.mean is None


def test_encoder_weights_false_loads_none(monkeypatch):
    config = settled(SMP | {"encoder_name": "tu-resnet18", "encoder_weights": False}, monkeypatch)
    assert (config.model.model.encoder_weights, config.data.mean) == (None, None)
