# fp8gate's own training loop, on one device.
kind: torch
ranks: 1
