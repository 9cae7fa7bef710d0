"""`fp8gate bench moe`."""
