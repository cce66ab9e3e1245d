"""A trained module from its checkpoint alone."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from hydra.errors import InstantiationException
from omegaconf import DictConfig, OmegaConf

from ..heads.side_heads._side_heads import WithSideHeads
from ..supervision._errors import SupervisionError, listing
from ..supervision._tree import Node
from ..supervision.planning._plan import Plan
from ..supervision.planning._select import one
from ..training._record import read_record
from . import _checkpoints
from ._build import build, build_module, unused_groups
from ._config import key_of, lay_over, typed_overrides
from ._paths import anchor_paths, local


def load(path: str | os.PathLike[str]) -> Any:
    """The module of a checkpoint of ``deepsup-train``, on the CPU and in eval mode.

    Its config names code to import and call, so a checkpoint needs the trust that code does.
    """
    file = local("The checkpoint", os.fspath(path))
    checkpoint, stored = _read(file)
    try:
        module = build_module(OmegaConf.create(stored))
    except (ImportError, InstantiationException) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if not isinstance(cause, ModuleNotFoundError):
            raise
        raise ModuleNotFoundError(
            f"{file} needs the module {cause.name!r}. Install it, or add its folder to sys.path.", name=cause.name
        ) from error
    _checkpoints.load_into(module, checkpoint, file)
    return module.eval()


class Restored(NamedTuple):
    module: Any  # in eval mode, with all its heads on
    data: Any
    config: DictConfig  # the checkpoint's, overridden
    record: dict[str, Any]


def restore(composed: DictConfig, *, with_data: bool = False) -> Restored:
    if composed.ckpt_path is None:
        raise ValueError("Name the checkpoint: ckpt_path=<run_dir>/checkpoints/best.ckpt")
    path = local("ckpt_path", composed.ckpt_path)
    checkpoint, stored = _read(path)
    # The other overrides are the command's own.
    overrides = [each for each in typed_overrides() if re.fullmatch(r"data|(?!trainer\.)\w+\..*", key_of(each))]
    config = lay_over(stored, composed, overrides)
    if any(key_of(each).startswith("module.") for each in overrides) and "module" in unused_groups(config):
        raise ValueError("This checkpoint's model is a module itself, so module. keys are not read. Use model. keys.")
    anchor_paths(config)
    data, module = build(config, checkpoint) if with_data else (None, build_module(config))
    _checkpoints.load_into(module, checkpoint, path)
    for part in module.modules():
        if isinstance(part, WithSideHeads):
            part.eval_heads = True
    return Restored(module.eval(), data, config, read_record(checkpoint))


def pick_head(plan: Plan, pattern: str | None) -> Node:
    """The head that a command's ``head=`` names, or else the main one."""
    if pattern is None:
        return plan.require_main()
    if absent := plan.lacks([pattern]):
        raise SupervisionError(
            f"head={pattern} means {listing(absent)}, which the network returns in training only. Add "
            "module.eval_heads=true, or the name of the submodule whose training flag decides."
        )
    return one(plan.selection.as_returned(), "head", pattern)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checkpoint and its config."""
    checkpoint = _checkpoints.read(path)
    if not (stored := read_record(checkpoint).get("config")):
        raise ValueError(
            f"{path} carries no config, as it was not written by deepsup-train. Load it in Python with "
            "YourModule.load_from_checkpoint."
        )
    return checkpoint, _not_pretrained(stored)


def _not_pretrained(node: Any) -> Any:
    """The checkpoint has all the weights. Other networks keep the flag, which may also change what they compute."""
    if not isinstance(node, dict):
        return node
    node = {key: _not_pretrained(value) for key, value in node.items()}
    if node.get("pretrained") is True and str(node.get("_target_")).startswith(("deepsup.", "timm.")):
        node["pretrained"] = False
    if "encoder_weights" in node and str(node.get("_target_")).startswith("segmentation_models_pytorch."):
        node["encoder_weights"] = None
    return node
