"""The path that all recipes share: a reader lists cases, `split` divides them, and checkpoints keep the result."""
