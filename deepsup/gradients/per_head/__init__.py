"""Each head's own gradient."""
