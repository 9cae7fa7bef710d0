"""Deciding when two pieces of work are the same, and keeping results for reuse."""
