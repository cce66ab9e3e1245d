"""Per-sample and per-head gradients, in plain PyTorch."""
