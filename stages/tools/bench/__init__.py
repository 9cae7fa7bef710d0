"""Benchmarks of fp8gate's own kernels against their peers."""
