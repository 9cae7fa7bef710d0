"""The links after the backward pass: what the optimiser is given, and what it does with it."""
