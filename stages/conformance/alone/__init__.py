"""Checks of a cast, a GEMM or a layer by itself."""
