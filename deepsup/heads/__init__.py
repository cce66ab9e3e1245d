"""Heads put on a network, and taken off again."""
