"""Checks of a backend inside the real model."""
