"""``deepsup-export format=weights``: a state dict for the plain network."""

from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from ..._extras import require
from ...heads.side_heads._side_heads import WithSideHeads
from ...training._module import trained_inputs
from ...training._packages import is_a
from .._paths import local
from .._report import say
from .._writing import replacing
from ._description import write_description


def export_weights(module: Any, composed: DictConfig) -> None:
    if composed.head is not None or composed.input_shape is not None or not composed.dynamic:
        raise ValueError("format=weights writes the whole network, so it takes no head, input_shape or dynamic.")
    checkpoint = local("ckpt_path", composed.ckpt_path)
    path = checkpoint.parent if composed.output is None else local("output", composed.output)
    path = path / checkpoint.stem if path.is_dir() else path
    if path.suffix.lower() in (".pt2", ".onnx", ".ckpt"):
        raise ValueError(f"format=weights does not go with a file named {path.name}. Name a .pt or .safetensors file.")
    if path.suffix.lower() not in (".pt", ".pth", ".bin", ".safetensors"):
        path = path.with_name(f"{path.name}.pt")
    if path.resolve() == checkpoint.resolve():
        raise ValueError(f"The weights would overwrite the checkpoint {path}. Choose another file with output=.")

    module.criterion = None
    has_own_tensors = any(not key.startswith("model.") for key in module.state_dict())
    network = _stripped(module if module.model is None or has_own_tensors else module.model)
    weights = network.state_dict()
    with replacing(path) as partial:
        if path.suffix.lower() == ".safetensors":  # tied weights under each of their names, for a strict load
            copies = {key: value.clone(memory_format=torch.contiguous_format) for key, value in weights.items()}
            require("safetensors.torch", "recipes").save_file(copies, partial)
        else:
            torch.save(weights, partial)
    say(f"Wrote {path}: the {len(weights)} tensors of {type(network).__name__}, for its load_state_dict.")
    write_description(path, module, trained_inputs(module) or [])


def _stripped(network: nn.Module) -> nn.Module:
    """The network without side heads, and without the wrapper of ``torch.compile``, which also changes the keys."""
    while isinstance(network, WithSideHeads) or is_a(network, "OptimizedModule"):
        network = network.strip() if isinstance(network, WithSideHeads) else next(network.children())
    for name, child in network.named_children():
        if (plain := _stripped(child)) is not child:
            network.register_module(name, plain)
    return network
