"""FSDP2 for a module that does not shard itself."""

from typing import Any

from torch import nn

_SMALLEST_UNIT = 1_000_000  # parameters; gathering less at a time costs more than it saves


def shard(module: Any) -> None:
    """Shard each large block of a ``Sequential`` or ``ModuleList`` by itself, and the rest as one."""
    from torch.distributed.fsdp import FSDPModule, fully_shard

    if isinstance(module, FSDPModule):
        return
    if any(True for _ in module.criterion.parameters()):
        raise ValueError(
            "The criterion has parameters, which FSDP would not gather when it runs. Use DDP (trainer=ddp), or "
            "shard the network yourself in configure_model."
        )
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()  # FSDP refuses channels-last weights
    mesh = module.device_mesh["data_parallel"]
    lists = [part for part in module.modules() if isinstance(part, nn.Sequential | nn.ModuleList)]
    blocks = [block for part in lists for block in part if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    for block in reversed(dict.fromkeys(blocks)):
        own = sum(p.numel() for p in block.parameters() if not hasattr(p, "placements"))
        if own >= _SMALLEST_UNIT:
            fully_shard(block, mesh=mesh)
    fully_shard(module, mesh=mesh)
