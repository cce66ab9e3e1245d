"""The commands: train, check, evaluate, predict and export."""
