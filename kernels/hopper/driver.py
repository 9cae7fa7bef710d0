"""The few CUDA driver calls that load and launch a kernel. `ctypes` costs less per launch than any binding."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

HOPPER = (9, 0)
TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64

# Values of the driver's enumerations.
MAX_DYNAMIC_SHARED_BYTES = 8
PROGRAMMATIC_STREAM_SERIALISATION = 6
ELEMENT_TYPE_BY_SIZE = {1: 0, 2: 1}
SWIZZLE_128_BYTES = 3
L2_PROMOTION_256_BYTES = 3


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


OVERLAP_EARLIER_KERNEL = ctypes.pointer(LaunchAttribute(PROGRAMMATIC_STREAM_SERIALISATION, 0, (1,)))


def is_hopper(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    card = torch.cuda.get_device_properties(device)
    return (card.major, card.minor) == HOPPER


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'unknown error').decode()} (CUDA error {status})")


class Context:
    """Makes a device's primary context, which is torch's, current. Autograd's threads may start without one."""

    def __init__(self, device: int) -> None:
        handle, self._context = c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(handle), device)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), handle)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def context(device: int) -> Context:
    return Context(device)


class Kernel:
    """A kernel that takes one structure by value. Its context must be current whenever it is used.

    It may start before the stream's previous kernel ends, so it must wait for that before it touches memory.
    """

    def __init__(self, cubin: bytes, name: str, *, threads: int, shared_bytes: int) -> None:
        module, self._function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(self._function), module, name.encode())
        _call("cuFuncSetAttribute", self._function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        self._block = (c_uint * 3)(threads, 1, 1)
        self._shared_bytes = shared_bytes

    def launch(self, grid: tuple[int, int], argument: bytes, device: int) -> None:
        """On torch's current stream."""
        stream = torch._C._cuda_getCurrentRawStream(device)
        config = LaunchConfig((*grid, 1), self._block, self._shared_bytes, stream, OVERLAP_EARLIER_KERNEL, 1)
        _call("cuLaunchKernelEx", byref(config), self._function, byref(c_char_p(argument)), None)


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, shape: tuple[int, ...], pitch: int, element_bytes: int, box_rows: int) -> bytes:
    """Describes a row-major matrix to the copy engine, in swizzled boxes 128 bytes wide. `pitch` is in bytes.

    A map is a pure function of these numbers and owns no memory, so a cached one cannot go stale.
    """
    space = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
    start = ctypes.addressof(space) + -ctypes.addressof(space) % TENSOR_MAP_ALIGNMENT
    sides, pitches = (c_uint64 * 2)(shape[1], shape[0]), (c_uint64 * 1)(pitch)
    box, steps = (c_uint32 * 2)(128 // element_bytes, box_rows), (c_uint32 * 2)(1, 1)
    matrix = (ELEMENT_TYPE_BY_SIZE[element_bytes], 2, c_void_p(address), sides, pitches)
    _call(
        "cuTensorMapEncodeTiled", c_void_p(start), *matrix, box, steps, 0, SWIZZLE_128_BYTES, L2_PROMOTION_256_BYTES, 0
    )
    return ctypes.string_at(start, TENSOR_MAP_BYTES)
