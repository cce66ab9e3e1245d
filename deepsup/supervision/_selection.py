"""Where a criterion that version 0.1 pickled, as ``save_hyperparameters()`` does, looks for its layout."""

from ._layout import Layout

__all__ = ["Layout"]
