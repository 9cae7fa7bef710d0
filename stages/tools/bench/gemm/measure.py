"""Measures the error and speed of `block_scaled_mm` and of cuBLAS on one case."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fp8gate.kernels.gemm import block_scaled_mm, gemm_path
from fp8gate.kernels.hopper.launch import Launch
from fp8gate.kernels.quantise import Quantised
from fp8gate.kernels.recipes import WHOLE
from fp8gate.stages.throughput.timing import seconds_per_call
from fp8gate.stages.tools.bench.gemm.cases import Case, Errors, cast, exact_product

LAYOUTS = {"128x128": 128, "1x128": 1}
"""Named by b's blocks, and giving their rows. a's blocks are always one row."""
BLOCK = 128
FRONTIER_BLOCKS = (128, 256, 512, 1024)

FAST = "cuBLAS fast"
DEFAULT = "cuBLAS default"
BF16 = "BF16"
ROW_MAJOR = "fp8gate 128x128, row-major descales"

LAUNCHES_PER_ROUND = 10
MOST_FRONTIER_ROUNDS = 10
"""The frontier has twenty contenders, and is read for its shape rather than its last digit."""


def ours(layout: str) -> str:
    return f"fp8gate {layout}"


def block_scaled_peer(layout: str) -> str:
    return f"cuBLAS {layout}"


@dataclass(frozen=True, kw_only=True)
class Measurement:
    case: Case
    contender: str
    seconds: float
    speed: float | None
    """As a multiple of cuBLAS with fast accumulation, in the same rounds; None where that cannot run."""
    errors: Errors
    multiples: Errors
    """The errors over the yardstick's."""


@dataclass(frozen=True, kw_only=True)
class FrontierPoint:
    layout: str
    block_k: int
    interval: int
    quantisation_error: float
    """RMS, of the exact product of the quantised inputs against that of the inputs."""
    measurement: Measurement


@dataclass(frozen=True, kw_only=True)
class Comparison:
    case: Case
    path: str
    """Which path `block_scaled_mm` took."""
    measurements: dict[str, Measurement]
    absent: dict[str, str]
    """The peers that could not run, and why."""


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Tensor]
    reference: Tensor


def compare(case: Case, device: torch.device, rounds: int) -> Comparison:
    """The kernel in both layouts, beside every peer that this device has."""
    x, y = case.draw(device)
    a = cast(x, 1, BLOCK)
    contenders, peers = {}, {}
    for layout, block_rows in LAYOUTS.items():
        b = cast(y, block_rows, BLOCK)
        reference = exact_product(a, b)
        contenders[ours(layout)] = Contender(partial(block_scaled_mm, *_tensors(a, b)), reference)
        peers[block_scaled_peer(layout)] = Contender(partial(_cublas, a, b), reference)
        if block_rows > 1:
            row_major = Quantised(a.data, a.descale.contiguous())
            contenders[ROW_MAJOR] = Contender(partial(block_scaled_mm, *_tensors(row_major, b)), reference)
    absent = {}
    if device.type == "cuda":
        x16, y16 = x.bfloat16(), y.bfloat16()
        peers |= _per_tensor_peers(x, y)
        peers[BF16] = Contender(partial(torch.mm, x16, y16.T), x16.double() @ y16.double().T)
        for name, peer in peers.items():
            try:
                peer.call()
                contenders[name] = peer
            except (RuntimeError, ValueError) as error:
                absent[name] = str(error).partition("\n")[0]
    measurements = _measure(case, contenders, device, rounds)
    return Comparison(case=case, path=gemm_path(*_tensors(a, b)), measurements=measurements, absent=absent)


def frontier(case: Case, device: torch.device, rounds: int) -> Iterator[FrontierPoint]:
    """The Hopper kernel at every block length and promotion interval."""
    x, y = case.draw(device)
    unquantised = x.double() @ y.double().T
    contenders, settings = {FAST: _per_tensor_peers(x, y)[FAST]}, {}
    for block_k in FRONTIER_BLOCKS:
        a = cast(x, 1, block_k)
        for layout, block_rows in LAYOUTS.items():
            b = cast(y, block_rows, block_k)
            tensors, reference = _tensors(a, b), exact_product(a, b)
            loss = Errors.of(reference, unquantised).rms
            for interval in (each for each in FRONTIER_BLOCKS if each <= block_k):
                name = f"fp8gate {block_rows}x{block_k}, promoted every {interval}"
                contenders[name] = Contender(partial(Launch(*tensors, interval=interval), *tensors), reference)
                settings[name] = (layout, block_k, interval, loss)
    measurements = _measure(case, contenders, device, min(rounds, MOST_FRONTIER_ROUNDS))
    for name, (layout, block_k, interval, loss) in settings.items():
        yield FrontierPoint(
            layout=layout, block_k=block_k, interval=interval, quantisation_error=loss, measurement=measurements[name]
        )


def _measure(
    case: Case, contenders: Mapping[str, Contender], device: torch.device, rounds: int
) -> dict[str, Measurement]:
    calls = {name: each.call for name, each in contenders.items()}
    seconds = seconds_per_call(
        calls, device, rounds=rounds, launches=LAUNCHES_PER_ROUND if device.type == "cuda" else 1
    )
    measurements = {}
    for name, each in contenders.items():
        errors = Errors.of(each.call(), each.reference)
        measurements[name] = Measurement(
            case=case,
            contender=name,
            seconds=seconds[name],
            speed=seconds[FAST] / seconds[name] if FAST in seconds else None,
            errors=errors,
            multiples=errors.over(Errors.of_yardstick(each.reference)),
        )
    return measurements


def _per_tensor_peers(x: Tensor, y: Tensor) -> dict[str, Contender]:
    a, b = cast(x, WHOLE, WHOLE), cast(y, WHOLE, WHOLE)
    reference = exact_product(a, b)
    return {name: Contender(partial(_cublas, a, b, fast=name == FAST), reference) for name in (FAST, DEFAULT)}


def _cublas(a: Quantised, b: Quantised, *, fast: bool = False) -> Tensor:
    return torch._scaled_mm(a.data, b.data.T, a.descale, b.descale.T, out_dtype=torch.bfloat16, use_fast_accum=fast)


def _tensors(a: Quantised, b: Quantised) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return a.data, a.descale, b.data, b.descale
