"""``deepsup-export``."""
