"""The commands: train, check, evaluate, compare, predict and export."""
