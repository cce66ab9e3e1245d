"""Weighted losses into one scalar through a user's module, such as a scalarizer of TorchJD."""

from typing import Any

import torch
from torch import Tensor, nn

from .._preserve import preserved
from ._errors import SupervisionError, describe, listing
from ._nested import is_plain, map_tensors
from ._ranks import from_every_rank, mean_over_ranks

# What the slot of an idle head holds. At exactly 0, DWA's ratios and, in time, UW's factors turn NaN.
_IDLE = 1e-20
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Combiner(nn.Module):
    """Gives each head a fixed slot in the vector, and puts the module's loose attributes in the state dict."""

    _harmless: frozenset[str] = frozenset()  # the slots that were seen to do no harm when idle

    def __init__(self, combine: nn.Module) -> None:
        super().__init__()
        self._unregistered = [combine]  # the criterion owns it, under its public name
        self._slots: list[str] = []

    def forward(self, names: list[str], weighted: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The total, and its derivative by each of the weighted losses."""
        self._slots = self._slots or from_every_rank(names)[0]
        if late := [name for name in names if name not in self._slots]:
            raise SupervisionError(
                f"combine has slots for the heads of the first step ({listing(self._slots)}), but now "
                f"there is also {listing(late)}. Return the same heads in every training step."
            )
        idle = torch.full_like(next(iter(weighted.values())), _IDLE)
        local = torch.stack([weighted.get(name, idle) for name in self._slots])
        # Every rank combines the same values, so the module's state stays alike; gradients stay local.
        values = mean_over_ranks(local) + (local - local.detach())
        values = values if values.requires_grad else values.requires_grad_()
        if unseen := set(self._slots) - weighted.keys() - self._harmless:
            self._try_idle(values.detach(), [name in weighted for name in self._slots])
            self._harmless |= unseen
        total, slopes = self._with_slopes(values)
        return total, dict(zip(self._slots, slopes.unbind(), strict=True))

    def get_extra_state(self) -> dict[str, Any]:
        return {"slots": self._slots, "attributes": self._loose()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._slots = list(state["slots"])
        vars(self._unregistered[0]).update(state["attributes"])

    def _with_slopes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        total = self._call(values)
        return total, torch.autograd.grad(total, values, retain_graph=True)[0]

    def _try_idle(self, values: Tensor, active: list[bool]) -> None:
        """Refuse a module, such as a product, in which what an idle slot holds changes the other heads' gradients."""
        used, slopes = torch.tensor(active, device=values.device), []
        for idle in (_IDLE, 1e-4 * values[used].abs().min().item()):
            with preserved(*self._unregistered):
                slopes.append(self._with_slopes(values.masked_fill(~used, idle).requires_grad_())[1][used])
        if (slopes[0] - slopes[1]).norm() > 1e-2 * slopes[1].norm():
            idle_heads = [name for name, is_active in zip(self._slots, active, strict=True) if not is_active]
            raise SupervisionError(
                f"{listing(idle_heads)} has weight 0 or is absent, which under "
                f"combine={type(self._unregistered[0]).__name__} would scale the other heads' gradients too. "
                "Leave it out with exclude=, or give it a weight above 0."
            )

    def _loose(self) -> dict[str, Any]:
        """Private attributes of plain data: DWA keeps its history there, where ``state_dict`` misses it."""
        attributes = vars(self._unregistered[0]).items()
        return {k: v for k, v in attributes if k[0] == "_" and k not in _MODULE_INTERNALS and is_plain(v)}

    def _call(self, values: Tensor) -> Tensor:
        (combine,) = self._unregistered
        vars(combine).update(map_tensors(lambda tensor: tensor.to(values.device), self._loose()))
        try:
            total = combine(values)
        except (ValueError, RuntimeError) as error:
            raise SupervisionError(
                f"combine failed on the {len(values)} weighted losses of {listing(self._slots)}: {error} "
                f"Build it for {len(values)} values."
            ) from error
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise SupervisionError(f"combine must return a scalar tensor, but returned {describe(total)}.")
        return total.reshape(())
