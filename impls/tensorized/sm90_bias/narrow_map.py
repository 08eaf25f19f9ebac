"""Tensor maps whose boxes are as narrow as a small head dim, and have the swizzle of that width."""

import ctypes

from cuda.bindings import driver as cu

from attnbench.impls.tensorized.common.layouts import Layout
from attnbench.impls.tensorized.runtime import driver
from attnbench.impls.tensorized.runtime.tensor_map import _SPREAD_BIT, TensorMap


class NarrowMap(TensorMap):
    def __init__(self, tensor: str, layout: Layout, box_rows: int, box_columns: int) -> None:
        super().__init__(tensor, layout, box_rows)
        self._geometry[2][0] = box_columns

    def encode(self, place: int, address: int) -> None:
        sizes, byte_strides, box = self._geometry
        rank = len(sizes)
        status = driver.libcuda().cuTensorMapEncodeTiled(
            ctypes.c_void_p(place),
            int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
            rank,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * rank)(*sizes),
            (ctypes.c_uint64 * rank)(*byte_strides),
            (ctypes.c_uint32 * rank)(*box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B")),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        driver.checked((cu.CUresult(status),))
        if self._is_small:
            ctypes.c_uint64.from_address(place + 8).value &= ~_SPREAD_BIT
