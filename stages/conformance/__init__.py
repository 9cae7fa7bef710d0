"""The conformance stage: casts bit for bit, GEMMs element by element, and a layer's life across steps."""

from fp8gate.stages.conformance.outcomes import as_report
from fp8gate.stages.conformance.reductions import check_reductions
from fp8gate.stages.conformance.suites import check_backend, save_layer

__all__ = ["as_report", "check_backend", "check_reductions", "save_layer"]
