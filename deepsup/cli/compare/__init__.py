"""``deepsup-compare``."""
