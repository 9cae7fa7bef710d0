"""Commands outside the flow: benchmarks, capacity planning and the self-test."""
