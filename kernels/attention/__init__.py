"""FP8 attention: an emulation, and the bounds that any implementation is held to."""
