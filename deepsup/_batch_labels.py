"""The labels among a batch's items, for whatever needs one tensor."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def labels_among(targets: Any) -> Any:
    """The one tensor, or the one that has more axes than the others, such as an index. Else ``targets`` as they are.

    Under the key "label", it may have as many axes as the others, unless those are maps too.
    """
    if not isinstance(targets, Mapping | list | tuple):
        return targets
    items = targets.items() if isinstance(targets, Mapping) else enumerate(targets)
    tensors = {key: value for key, value in items if isinstance(value, Tensor)}
    if (labels := tensors.get("label")) is not None:
        other_maps = [other for key, other in tensors.items() if key != "label" and other.ndim > 2]
        return targets if any(other.shape[-2:] == labels.shape[-2:] for other in other_maps) else labels
    maps = [tensor for tensor in tensors.values() if len(tensors) == 1 or tensor.ndim > 2]
    return maps[0] if len(maps) == 1 else targets
