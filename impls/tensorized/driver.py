"""The few CUDA driver calls that loading and launching need."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from cuda.bindings import driver as cu

from attnbench.impls.tensorized.build import Buildable, build


class Launchable(Buildable, Protocol):
    @property
    def kernel(self) -> str:
        """The function's name."""

    @property
    def threads(self) -> int: ...


def checked(reply: tuple[Any, ...]) -> Any:
    """The value in a driver call's reply."""
    if reply[0]:
        raise RuntimeError(f"tensorized: the CUDA driver reported {reply[0].name}")
    return reply[-1]


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def require_hopper(device: torch.device, what: str) -> None:
    if not is_hopper(device):
        name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        raise NotImplementedError(f"tensorized's {what} needs an H100 or H200, but q is on {device}{name}")


@functools.cache
def primary_context(device_index: int) -> Any:
    """The context that torch uses too. It need not be current: a new thread starts with none."""
    checked(cu.cuInit(0))
    return checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(device_index))))


@contextlib.contextmanager
def in_context(device_index: int) -> Iterator[None]:
    checked(cu.cuCtxPushCurrent(primary_context(device_index)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@functools.cache
def _load_module(variant: Buildable, device_index: int) -> Any:
    """A module belongs to one device's context."""
    return checked(cu.cuModuleLoadData(build(variant).cubin))


@functools.cache
def load_kernel(variant: Buildable, device_index: int, name: str) -> Any:
    """The device's context must be current."""
    kernel = checked(cu.cuModuleGetFunction(_load_module(variant, device_index), name.encode()))
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cu.cuFuncSetAttribute(kernel, limit, variant.shared_bytes))
    return kernel


def current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)  # The public call costs more than a launch.


def start(variant: Launchable, device: torch.device, blocks: int, params: bytes) -> None:
    """Launches on the current stream."""
    arguments = ctypes.c_char_p(params)
    geometry = (blocks, 1, 1, variant.threads, 1, 1, variant.shared_bytes)
    with in_context(device.index):
        kernel = load_kernel(variant, device.index, variant.kernel)
        checked(cu.cuLaunchKernel(kernel, *geometry, current_stream(device.index), ctypes.addressof(arguments), 0))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class PreparedLaunch:
    """For one thread at a time. It goes around cuda.bindings, whose conversions take as long as a short kernel."""

    def __init__(self, variant: Launchable, device_index: int, blocks: int, params: int) -> None:
        """The device's context must be current."""
        self._index, self._context_address = device_index, int(primary_context(device_index))
        kernel = ctypes.c_void_p(int(load_kernel(variant, device_index, variant.kernel)))
        self._stream, self._current, self._params = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(params)
        geometry = (blocks, 1, 1, variant.threads, 1, 1, variant.shared_bytes)
        self._launch = functools.partial(
            _library().cuLaunchKernel, kernel, *geometry, self._stream, ctypes.pointer(self._params), None
        )
        self._find_context = functools.partial(_library().cuCtxGetCurrent, ctypes.pointer(self._current))

    def __call__(self, stream: int) -> None:
        self._stream.value = stream
        self._find_context()
        if self._current.value == self._context_address:
            status = self._launch()
        else:
            with in_context(self._index):
                status = self._launch()
        if status:
            checked((cu.CUresult(status),))


def encode_tensor_map(
    place: int, address: int, sizes: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]
) -> None:
    """Writes to `place` a description of 16-bit elements, innermost axis first, to be copied in swizzled boxes."""
    rank = len(sizes)
    # Not through cuda.bindings, whose own tensor maps lack the 64-byte alignment that this call asks for.
    status = _library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(place),
        int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*sizes),
        (ctypes.c_uint64 * rank)(*byte_strides),
        (ctypes.c_uint32 * rank)(*box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked((cu.CUresult(status),))
