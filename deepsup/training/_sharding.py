"""FSDP2 for a module that does not shard itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from ..supervision._nested import map_tensors
from ..supervision.deferred._head import Deferred, call_of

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
    module.register_forward_pre_hook(_FirstRanksBuffers())


@contextmanager
def gathered_once(module: nn.Module) -> Iterator[None]:
    """Inside, a module from :func:`shard` keeps what it gathers, so ranks may call it unequally often."""
    from torch.distributed.fsdp import FSDPModule

    # The outermost unit keeps its weights in any case.
    blocks = [part for part in module.modules() if isinstance(part, FSDPModule) and part is not module]
    for block in blocks:
        block.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for block in blocks:
            block.set_reshard_after_forward(True, recurse=False)
            block.reshard()


def computed_on_all_ranks(outputs: Any) -> Any:
    """A deferred head may have to gather its weights, which a rank with nothing to score would not join."""
    return map_tensors(lambda head: head if call_of(head).projection() else head(), outputs, Deferred)


class _FirstRanksBuffers:
    """After training, gives all ranks rank 0's buffers, as DDP does: those are the ones that a checkpoint holds."""

    _may_differ = False

    def __call__(self, module: Any, inputs: Any) -> None:
        if self._may_differ and not module.trainer.training:
            for buffer in module.buffers():
                dist.broadcast(first := buffer.contiguous(), src=0)
                buffer.copy_(first)
        self._may_differ = module.trainer.training
