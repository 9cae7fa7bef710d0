"""Judging existing logs, for `compare` and `inspect`."""
