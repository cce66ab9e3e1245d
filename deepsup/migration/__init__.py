"""All that opens what earlier releases stored: checkpoints of format 1, and pickled objects."""
