"""Which GEMMs of a compiled program multiply FP8 operands. XLA widens the others without a word."""

import re
from collections.abc import Sequence

from fp8gate.stages.training.attach_jax.program.dataflow import is_narrow
from fp8gate.stages.training.attach_jax.program.gemms import Gemm
from fp8gate.validation.findings import Status

KEEP_CASTS = "--xla_allow_excess_precision=false"
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)
_TYPE = re.compile(r"\(?(\w+)\[")
_OPERAND = re.compile(r"%([\w.-]+)")
_LIBRARY_GEMM = re.compile(r'custom_call_target="__cu(blas|dnn)[^"]*(gemm|matmul|Dot)')


def hardware_outcome(hlo: str, gemms: Sequence[Gemm], xla_flags: str) -> tuple[Status, str]:
    """For a GPU's program, and the FP8 GEMMs of the step that it was compiled from."""
    real = fp8_gemms(hlo)
    message = f"the compiled program holds {real} FP8 GEMMs, for {len(gemms)} in the step"
    if real >= len(gemms):
        return Status.PASS, message
    dequantised = any(not is_narrow(each.dtype) for gemm in gemms for each in gemm.node.inputs)
    if dequantised and KEEP_CASTS not in xla_flags:
        doubt = "XLA may drop a cast that is undone before a wider GEMM, and then nothing is rounded to FP8"
        return Status.INCONCLUSIVE, f"{message}. {doubt}; add {KEEP_CASTS} to XLA_FLAGS"
    return Status.WARN, f"{message}: XLA widened the others, so the run counts as emulated"


def fp8_gemms(hlo: str) -> int:
    """In optimised HLO: the calls of cuBLASLt or hipBLASLt, and the products in Triton's and cuDNN's fusions."""
    instructions = _INSTRUCTION.findall(hlo)
    types = {name: match[1] for name, shape, *_ in instructions if (match := _TYPE.match(shape))}
    return sum(
        [types.get(name, "")[:2] for name in _OPERAND.findall(operands)[:2]] == ["f8", "f8"]
        for _, _, opcode, operands, rest in instructions
        if opcode in ("dot", "scaled-dot") or (opcode == "custom-call" and _LIBRARY_GEMM.search(rest))
    )
