"""The one list of the stages. Each has a package of its name under `fp8gate.stages`."""

CONFORMANCE = "conformance"
CONVERGENCE = "convergence"
STABILITY = "stability"
THROUGHPUT = "throughput"
SERVING = "serving"

STAGES = (CONFORMANCE, CONVERGENCE, STABILITY, THROUGHPUT)
"""Those that every profile runs."""
ALL_STAGES = (*STAGES, SERVING)
"""In the order in which a flow runs them."""
TRAINING_STAGES = frozenset((CONVERGENCE, STABILITY))
