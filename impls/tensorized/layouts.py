"""Which tensors the kernels can read where they lie."""

import torch
from torch import Tensor

from attnbench.impls.tensorized.request import Layout, layout_of


def byte_strides(layout: Layout) -> tuple[int, ...]:
    """Of the batch, row and head axes. Packed sequences have no batch axis."""
    return (0, *(2 * stride for stride in layout[1]))[-4:-1]


def has_aligned_rows(layout: Layout) -> bool:
    """Whether every row can be read in chunks of 16 bytes, if the first can."""
    shape, strides, _, _ = layout
    return strides[-1] == 1 and all(size == 1 or step % 8 == 0 for size, step in zip(shape, strides[:-1], strict=False))


def is_aligned(tensor: Tensor) -> bool:
    return has_aligned_rows(layout_of(tensor)) and tensor.data_ptr() % 16 == 0


def is_addressable(layout: Layout) -> bool:
    """Whether the copy engine can follow these strides too."""
    shape, strides, _, _ = layout
    in_range = all(size <= 1 or 0 < step < 2**39 for size, step in zip(shape, strides, strict=True))
    return in_range and has_aligned_rows(layout)


def addressable(tensor: Tensor) -> Tensor:
    """The tensor itself if the copy engine can read it, or else a copy."""
    if is_addressable(layout_of(tensor)) and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def aligned(tensor: Tensor) -> Tensor:
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)
