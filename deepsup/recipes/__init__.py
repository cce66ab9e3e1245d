"""Ready-made tasks: for each a network, its data and its score."""
