"""Stage 1: casts bit for bit, GEMMs element by element, and the same layers inside the real model."""
