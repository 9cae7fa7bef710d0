"""`fp8gate bench step`."""
