"""``deepsup-train``, and ``deepsup-check``, which sets up the same run."""
