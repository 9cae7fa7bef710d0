"""Stage 3: spikes, divergence, long runs and the stress ladder."""
