"""The gradients outside the linear layers: of other modules, autograd functions and hooks."""
