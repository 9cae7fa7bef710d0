"""`fp8gate bench gemm`."""
