"""What a new run takes from the pretrained network that its config names."""

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig

from ..._extras import require
from .._config import key_of, typed_overrides

_SMP = "segmentation_models_pytorch."


def settle_pretraining(config: DictConfig) -> None:
    """Fill in a recipe's ``data.mean`` and ``data.std``, unless they are stated, with the network's own."""
    nodes = list(_nodes(config.get("model")))
    for node in nodes:
        if str(node.get("_target_")).startswith(_SMP) and node.get("encoder_weights") is False:
            node.encoder_weights = None  # smp takes anything else for a wish for weights
    data, typed = config.get("data") or {}, set(map(key_of, typed_overrides()))
    is_open = all(data.get(key, 0) is None and f"data.{key}" not in typed for key in ("mean", "std"))
    if is_open and str(data.get("_target_")).startswith("deepsup.recipes."):
        for found in filter(None, map(_statistics, nodes)):
            config.data.mean, config.data.std = ([float(x) for x in found[key]] for key in ("mean", "std"))


def _statistics(node: DictConfig) -> dict[str, Any] | None:
    target, encoder = str(node.get("_target_")), str(node.get("encoder_name", "resnet34"))
    if target == "timm.create_model" and node.get("pretrained"):
        name = str(node.model_name)
    elif target.startswith(_SMP) and (weights := node.get("encoder_weights", "imagenet")):
        if not encoder.startswith("tu-"):
            return dict(require(f"{_SMP}encoders", "recipes").get_preprocessing_params(encoder, weights))
        name = encoder.removeprefix("tu-")
    else:
        return None
    models = require("timm.models", "recipes")
    source, name = models.parse_model_name(name)
    if source is not None:  # a hub's or a folder's, which only the model itself shows
        return dict(models.create_model(f"{source}:{name}").pretrained_cfg)
    found = models.get_pretrained_cfg(name)
    return None if found is None else vars(found)


def _nodes(node: Any) -> Iterator[DictConfig]:
    if isinstance(node, DictConfig):
        yield node
        for _, child in node.items_ex(resolve=False):
            yield from _nodes(child)
