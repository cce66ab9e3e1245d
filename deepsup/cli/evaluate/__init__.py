"""``deepsup-evaluate``."""
