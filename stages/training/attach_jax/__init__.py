"""`attach_jax`: the checks of `attach`, around a JAX training step. Nothing else in fp8gate imports JAX."""
