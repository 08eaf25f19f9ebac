"""Describes tensors to the Tensor Memory Accelerator (TMA)."""

import ctypes

from attnbench.impls.tensorized.common.layouts import Layout
from attnbench.impls.tensorized.common.wgmma import PANEL_COLUMNS
from attnbench.impls.tensorized.runtime.driver import encode_tensor_map

_PACKED_ROWS = 2**30

# This bit of a map's second word lets the TMA unit read anywhere in the first 128 KiB. Drivers set it also for
# strided tensors that are smaller, and NVIDIA's advice is to clear it (known issues of driver 595.71).
_SPREAD_BIT = 1 << 21
_SPREAD_BYTES = 128 * 1024


class TensorMap:
    """The value of a tensor map among a launch's parameters: `tensor` is copied `box_rows` rows at a time."""

    def __init__(self, tensor: str, layout: Layout, box_rows: int, box_columns: int = PANEL_COLUMNS) -> None:
        self.tensor = tensor
        shape, strides = layout.shape, layout.strides
        *outer, rows, heads, dim = shape
        steps = [2 * stride if size > 1 else 16 for size, stride in zip(shape[:-1], strides[:-1], strict=True)]
        row_step, head_step = steps[-2:]
        if outer:
            sizes, steps = [dim, rows, heads, outer[0]], [row_step, head_step, steps[0]]
        else:
            # See origin_of() in common/hopper.cuh. The last axis steps back by wrapping around 2^64. An address moved
            # back instead would fault: for elements outside the tensor, the TMA unit reads at that address.
            sizes = [dim, _PACKED_ROWS, heads, rows + 1, _PACKED_ROWS + 1]
            steps = [row_step, head_step, row_step, -row_step % (2**64 // _PACKED_ROWS)]
        self._geometry = sizes, steps, [box_columns, box_rows, *[1] * (len(sizes) - 2)]
        span = 2 + 2 * sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self._is_small = span < _SPREAD_BYTES

    def encode(self, place: int, address: int) -> None:
        """Writes the map to host memory at `place`. The device's context must be current."""
        encode_tensor_map(place, address, *self._geometry)
        if self._is_small:
            ctypes.c_uint64.from_address(place + 8).value &= ~_SPREAD_BIT
