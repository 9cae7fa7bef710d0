"""The checks, as plain functions from a config to findings, and the training loop that they share."""
