"""`serve` and `bisect`: many commits, with one flow for each."""
