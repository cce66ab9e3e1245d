"""One plan on all ranks, since losses sum over ranks, and a rank with other heads would wait for ever."""

from collections.abc import Callable

from .._errors import SupervisionError
from .._ranks import from_every_rank, ranks_agree
from ._plan import Plan


def agreed_plan(make_plan: Callable[[], Plan]) -> Plan:
    """Raise on every rank unless all have the same heads. Each may skip some, which the others then score alone."""
    failure, skipped = None, []
    try:
        plan = make_plan()
        view = ", ".join(sorted(repr(e.name) + ("" if e.weight else " (weight 0)") for e in plan.entries))
        skipped = sorted(entry.name for entry in plan.skipped())
    except SupervisionError as error:
        failure, view = error, str(error)
    if not ranks_agree(f"{view} without {skipped}"):
        views, skips = zip(*from_every_rank((view, skipped)), strict=True)
        if len(set(views)) > 1:
            found = "".join(f"\n  rank {rank}: {text}" for rank, text in enumerate(views))
            raise SupervisionError(
                f"The ranks returned different heads. Return the same heads on every rank in a step.{found}"
            )
        for entry in plan.entries:
            entry.is_local = any(entry.name in names for names in skips)
    if failure is not None:
        raise failure
    return plan
