"""Describes tensors to the copy engine (TMA)."""

from collections.abc import Sequence

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from attnbench.impls.tensorized.driver import checked, encode_tensor_map
from attnbench.impls.tensorized.request import Layout, layout_of
from attnbench.impls.tensorized.variant import PANEL_COLUMNS

MAP_BYTES = 128


def is_addressable(layout: Layout) -> bool:
    """Whether the copy engine can follow these strides."""
    shape, strides, _, _ = layout
    outer = [stride for size, stride in zip(shape[:-1], strides[:-1], strict=True) if size > 1]
    return strides[-1] == 1 and all(0 < stride < 2**39 and stride % 8 == 0 for stride in outer)


def addressable(tensor: Tensor) -> Tensor:
    """The tensor itself if the copy engine can read it, or else a copy."""
    if is_addressable(layout_of(tensor)) and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class TensorMap:
    """One tensor's description among the kernel's parameters."""

    def __init__(self, place: int, shape: Sequence[int], strides: Sequence[int], box_rows: int) -> None:
        *outer, rows, heads, dim = shape
        steps = [2 * stride if size > 1 else 16 for size, stride in zip(shape[:-1], strides[:-1], strict=True)]
        row_step, head_step = steps[-2:]
        # See Params in cuda/problem.cuh: a packed tensor's row and end coordinates add up to `rows` too much.
        batches, batch_step, self._bias = (outer[0], steps[0], 0) if outer else (rows + 1, row_step, rows * row_step)
        self._geometry = (dim, rows, heads, batches), (row_step, head_step, batch_step), (PANEL_COLUMNS, box_rows, 1, 1)
        self._place = place
        self._map = cu.CUtensorMap(_ptr=place)
        self.address = 0

    def point_at(self, address: int) -> None:
        if address <= self._bias:
            raise NotImplementedError("tensorized can't take packed sequences that are larger than their own address")
        if self.address:
            checked(cu.cuTensorMapReplaceAddress(self._map, address - self._bias))
        else:
            encode_tensor_map(self._place, address - self._bias, *self._geometry)
        self.address = address
