"""CUDA kernels for Hopper, and what compiles, configures and launches them."""
