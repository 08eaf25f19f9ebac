"""Adds new keys and values to a cache, in place."""

import struct
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from attnbench.impls.tensorized.driver import start
from attnbench.impls.tensorized.layouts import aligned, byte_strides, is_aligned
from attnbench.impls.tensorized.portable.card import card_of
from attnbench.impls.tensorized.portable.job import Cache, Job
from attnbench.impls.tensorized.portable.variant import Variant
from attnbench.impls.tensorized.request import layout_of

_PARAMS = struct.Struct("2Q6q2Q6q3Q7i0Q")  # Append in cuda/append.cu


@dataclass(frozen=True, kw_only=True)
class AppendVariant(Variant):
    main: ClassVar[str] = "append.cu"
    kernel: ClassVar[str] = "tensorized_append"
    dim: int = 0


def append(job: Job, new: tuple[Tensor, Tensor], caches: tuple[Tensor, Tensor], cache: Cache[Tensor]) -> None:
    """The cache's own tensors must be contiguous."""
    r, device = job.request, caches[0].device
    shape = (r.batch, job.appended, r.kv_heads, r.head_dim)
    for name, rows, kept in zip("kv", new, caches, strict=True):
        if (rows.shape, rows.dtype, rows.device) != (shape, kept.dtype, device):
            given = f"{rows.dtype} of shape {tuple(rows.shape)} on {rows.device}"
            raise ValueError(f"{name} must be {kept.dtype} of shape {shape} on {device}, not {given}")
        if not is_aligned(kept):
            raise NotImplementedError(
                f"tensorized appends only to contiguous rows at multiples of 16 bytes: {name}_cache"
            )
    if 0 in (*shape, r.seq_k):
        return
    sources = [aligned(rows) for rows in new]
    copies = [
        field
        for rows, kept in zip(sources, caches, strict=True)
        for field in (rows.data_ptr(), kept.data_ptr(), *byte_strides(layout_of(rows)), *byte_strides(layout_of(kept)))
    ]
    places = [0 if tensor is None else tensor.data_ptr() for tensor in cache[:3]]
    sizes = (*shape[1:], r.seq_k, job.cache_entries, job.page_size, job.table_width)
    variant = AppendVariant(architecture=card_of(device).architecture)
    start(variant, device, r.batch * job.appended, _PARAMS.pack(*copies, *places, *sizes))
