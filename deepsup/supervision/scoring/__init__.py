"""Each head's target, and its loss."""
