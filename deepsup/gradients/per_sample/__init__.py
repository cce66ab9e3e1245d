"""Per-sample backward, gradient norms and clipping."""
