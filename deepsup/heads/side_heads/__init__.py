"""Side heads for a network that has none."""
