"""Which GEMMs of a compiled program multiply FP8 operands. XLA widens the others without a word."""

import re

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)
_TYPE = re.compile(r"\(?(\w+)\[")
_OPERAND = re.compile(r"%([\w.-]+)")
_LIBRARY_GEMM = re.compile(r'custom_call_target="__cu(blas|dnn)[^"]*(gemm|matmul|Dot)')


def fp8_gemms(hlo: str) -> int:
    """In optimised HLO: the calls of cuBLASLt or hipBLASLt, and the products in Triton's and cuDNN's fusions."""
    instructions = _INSTRUCTION.findall(hlo)
    types = {name: match[1] for name, shape, *_ in instructions if (match := _TYPE.match(shape))}
    return sum(
        [types.get(name, "")[:2] for name in _OPERAND.findall(operands)[:2]] == ["f8", "f8"]
        for _, _, opcode, operands, rest in instructions
        if opcode in ("dot", "scaled-dot") or (opcode == "custom-call" and _LIBRARY_GEMM.search(rest))
    )
