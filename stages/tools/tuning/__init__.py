"""`fp8gate tune`: the search for the fastest settings that pass."""
