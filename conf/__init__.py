"""Hydra groups and their typed schema."""
