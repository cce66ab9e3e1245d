"""What the commands tell a module."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..supervision._tree import Node
from ..supervision.planning._plan import Plan


class CommandOptions(NamedTuple):
    """What a command asks of a module, beyond its arguments.

    Attributes:
        carried: Further fields of each checkpoint's record.
        metric_heads: In place of the module's.
        pick: The head that ``predict_step`` returns.
        picks_any: That may be a side head.
    """

    carried: dict[str, Any] | None = None
    metric_heads: tuple[str, ...] | None = None
    pick: Callable[[Plan], Node] = Plan.require_main
    picks_any: bool = False
