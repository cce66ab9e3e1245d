"""A trained module from its checkpoint alone."""

import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ..heads._side_heads import WithSideHeads
from ..training._record import read_record
from . import _checkpoints
from ._build import build_module
from ._config import key_of, lay_over, typed_overrides


def restore(composed: DictConfig) -> tuple[Any, DictConfig, dict[str, Any]]:
    """The module in eval mode with all its heads on; its config, overridden; and what that took from the data."""
    if composed.ckpt_path is None:
        raise ValueError("Name the checkpoint: ckpt_path=<run_dir>/checkpoints/best.ckpt")
    path = Path(composed.ckpt_path).expanduser()
    checkpoint = _checkpoints.read(path)
    record = read_record(checkpoint)
    stored = record.get("config")
    if not stored:
        raise ValueError(
            f"{path} carries no config, as it was not written by deepsup-train. Load it in Python with "
            "YourModule.load_from_checkpoint."
        )
    # The other overrides are the command's own.
    overrides = [each for each in typed_overrides() if re.fullmatch(r"data|(?!trainer\.)\w+\..*", key_of(each))]
    config = lay_over(_not_pretrained(stored), composed, overrides)
    module = build_module(config)
    _checkpoints.load_into(module, checkpoint, path)
    for part in module.modules():
        if isinstance(part, WithSideHeads):
            part.eval_heads = True
    return module.eval(), config, record["from_data"]


def _not_pretrained(node: Any) -> Any:
    """The checkpoint has all the weights. Other networks keep the flag, which may also change what they compute."""
    if not isinstance(node, dict):
        return node
    node = {key: _not_pretrained(value) for key, value in node.items()}
    if node.get("pretrained") is True and str(node.get("_target_")).startswith(("deepsup.", "timm.")):
        node["pretrained"] = False
    return node
