"""Arms that the user's own trainer runs. Nothing here imports torch."""
