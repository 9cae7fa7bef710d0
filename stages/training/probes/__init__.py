"""Checks inside the real model, on its live tensors."""
