"""Heads that are not computed yet."""
