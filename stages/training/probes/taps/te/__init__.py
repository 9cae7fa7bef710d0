"""Transformer Engine's modules, checked at their GEMMs."""
