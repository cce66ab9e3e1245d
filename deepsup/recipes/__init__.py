"""Ready-made tasks, each built on the public API alone."""
