"""``load_from_checkpoint`` can't rebuild what a config built, and says what can."""

from collections.abc import Callable
from functools import wraps
from typing import Any

_ELSE = "For another, pass every argument that the module was built from: criterion=, model=, metrics= and so on."


class LoadWithHint:
    """Lightning's method, with a hint in its errors. A descriptor, so that it still refuses a call on an instance."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner: Any = owner

    def __get__(self, instance: Any, cls: type) -> Callable[..., Any]:
        method = super(self._owner, cls if instance is None else instance).load_from_checkpoint  # type: ignore[misc]

        @wraps(method)
        def load_from_checkpoint(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except (TypeError, RuntimeError) as error:
                if "missing" in str(error).lower() or "state_dict" in str(error):
                    error.args = (f"{error}\nFor a checkpoint of deepsup-train, use deepsup.load(path). {_ELSE}",)
                raise

        return load_from_checkpoint
