"""Holding the samples and the FP8 state to the oracle."""
