"""Whole cases through a network: padding, sliding windows, and the files of a prediction."""
