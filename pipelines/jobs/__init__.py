"""The functions that a worker process runs."""
