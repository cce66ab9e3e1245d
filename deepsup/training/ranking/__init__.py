"""Ranking the training samples by their loss."""
