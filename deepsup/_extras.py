"""Optional dependencies, imported where they are first needed."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import ``module``, or say in one line which extra brings it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This needs {package}. In the deepsup checkout, run: pip install '.[{extra}]'", name=package
        ) from None
