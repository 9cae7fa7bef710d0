"""What a step computes, read from its jaxpr without running it."""
