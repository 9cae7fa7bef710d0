"""Faults to inject. Each overrides one method of a healthy part, so healthy code knows nothing of them."""
