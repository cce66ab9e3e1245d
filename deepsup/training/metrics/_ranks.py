"""Metrics over ranks that saw different numbers of batches, or none."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..._lightning_private import reductions_of
from ...supervision._nested import map_tensors
from ...supervision._ranks import from_every_rank


def merge_by_hand(metrics: MetricCollection) -> None:
    """Give every rank's metrics the state of all ranks, and turn their own exchange off.

    That exchange goes tensor by tensor, so it hangs or aborts where lists differ in length or one is empty.
    """
    members = [part for metric in metrics.values() for part in metric.modules() if isinstance(part, Metric)]
    members = [member for member in members if member.sync_on_compute]
    ranks = from_every_rank([map_tensors(Tensor.cpu, member.metric_state) for member in members])
    for member, states in zip(members, zip(*ranks, strict=True), strict=True):
        for name, reduce in reductions_of(member).items():
            values: list[Any] = map_tensors(lambda t, to=member.device: t.to(to), [state[name] for state in states])  # type: ignore[misc]
            merged = torch.stack(values) if isinstance(values[0], Tensor) else [x for value in values for x in value]
            setattr(member, name, reduce(merged) if reduce is not None and len(merged) else merged)
        member.distributed_available_fn = lambda: False
