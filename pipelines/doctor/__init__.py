"""What this machine can run, for `fp8gate doctor`."""
