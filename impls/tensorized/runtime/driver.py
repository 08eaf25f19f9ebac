"""The few CUDA driver calls that loading and launching need."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from attnbench.impls.tensorized.runtime.build import Variant, build


def checked(reply: tuple[Any, ...]) -> Any:
    """Returns the value in a driver call's reply, or raises its error."""
    if reply[0]:
        raise RuntimeError(f"tensorized: the CUDA driver reported {reply[0].name}")
    return reply[-1]


def version_problem() -> str | None:
    """Why NVRTC can't build for this driver, if it can't. A driver loads code of its own major version and earlier."""
    driver = checked(cu.cuDriverGetVersion()) // 1000
    remedy = f"pip install 'cuda-bindings[all]=={driver}.*'"
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        return f"tensorized found no NVRTC library: {remedy}"
    if major > driver:
        return f"NVRTC {major}.{minor} builds code that this CUDA {driver} driver can't load. Update it, or {remedy}"
    return None


@functools.cache
def primary_context(device_index: int) -> Any:
    """The context that torch uses too. It need not be current: a new thread starts with none."""
    if problem := version_problem():
        raise RuntimeError(problem)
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
def _load_module(variant: Variant, device_index: int) -> Any:
    """A module belongs to one device's context."""
    return checked(cu.cuModuleLoadData(build(variant).cubin))


@functools.cache
def load_kernel(variant: Variant, device_index: int, name: str) -> Any:
    """The device's context must be current."""
    kernel = checked(cu.cuModuleGetFunction(_load_module(variant, device_index), name.encode()))
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cu.cuFuncSetAttribute(kernel, limit, variant.shared_bytes))
    return kernel


@functools.cache
def libcuda() -> ctypes.CDLL:
    """The driver without cuda.bindings, whose conversions of arguments take as long as a short kernel."""
    return ctypes.CDLL("libcuda.so.1")


def is_capturing(device_index: int, stream: int) -> bool:
    if not stream:  # The default stream can't be captured.
        return False
    with in_context(device_index):
        return bool(checked(cu.cuStreamIsCapturing(stream)))


def encode_tensor_map(
    place: int, address: int, sizes: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]
) -> None:
    """Writes to `place` a description of 16-bit elements, innermost axis first, to be copied in swizzled boxes."""
    rank = len(sizes)
    # Not through cuda.bindings, whose own tensor maps lack the 64-byte alignment that this call asks for.
    status = libcuda().cuTensorMapEncodeTiled(
        ctypes.c_void_p(place),
        int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*sizes),
        (ctypes.c_uint64 * rank)(*byte_strides),
        (ctypes.c_uint32 * rank)(*box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        # The swizzle is as wide as a row of the box.
        int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B")),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked((cu.CUresult(status),))
