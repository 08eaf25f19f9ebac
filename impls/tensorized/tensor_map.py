"""Describes tensors to the copy engine (TMA)."""

import ctypes
from collections.abc import Sequence

from attnbench.impls.tensorized.driver import encode_tensor_map
from attnbench.impls.tensorized.variant import PANEL_COLUMNS

MAP_BYTES = 128
_PACKED_ROWS = 2**30

# This bit of a map's second word lets the copy engine read anywhere in the first 128 KiB. Drivers set it also for
# strided tensors that are smaller, and NVIDIA's advice is to clear it (known issues of driver 595.71).
_SPREAD_BIT = 1 << 21
_SPREAD_BYTES = 128 * 1024


class TensorMap:
    """One tensor's description among the kernel's parameters."""

    def __init__(self, place: int, shape: Sequence[int], strides: Sequence[int], box_rows: int) -> None:
        *outer, rows, heads, dim = shape
        steps = [2 * stride if size > 1 else 16 for size, stride in zip(shape[:-1], strides[:-1], strict=True)]
        row_step, head_step = steps[-2:]
        if outer:
            sizes, steps = [dim, rows, heads, outer[0]], [row_step, head_step, steps[0]]
        else:
            # See origin_of() in cuda/hopper.cuh. The last axis steps back by wrapping around 2^64. An address moved
            # back instead would fault: for elements outside the tensor, the copy engine reads at that address.
            sizes = [dim, _PACKED_ROWS, heads, rows + 1, _PACKED_ROWS + 1]
            steps = [row_step, head_step, row_step, -row_step % (2**64 // _PACKED_ROWS)]
        self._geometry = sizes, steps, [PANEL_COLUMNS, box_rows, *[1] * (len(sizes) - 2)]
        span = 2 + 2 * sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self._is_small = span < _SPREAD_BYTES
        self._place = place
        self._words = (ctypes.c_uint64 * 2).from_address(place)
        self.address = 0

    def point_at(self, address: int) -> None:
        """The device's context must be current the first time."""
        # A map's first word is its address, and nothing else depends on that. The driver's call takes much longer.
        if self.address and self._words[0] == self.address:
            self._words[0] = address
        else:
            encode_tensor_map(self._place, address, *self._geometry)
            if self._is_small:
                self._words[1] &= ~_SPREAD_BIT
        self.address = address


class PlainAddress:
    """In a tensor map's place, for bytes that are copied as they lie."""

    def __init__(self, place: int) -> None:
        self._word = ctypes.c_uint64.from_address(place)
        self.address = 0

    def point_at(self, address: int) -> None:
        self._word.value = self.address = address
