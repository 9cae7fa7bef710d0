"""A second run of a step, which returns samples of its casts and GEMMs."""
