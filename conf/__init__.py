"""Hydra configs, installed as ``deepsup.conf``."""
