"""Checks a call that may have a KV cache, and reduces it to what decides how a kernel is launched."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from attnbench.impls.tensorized.layouts import byte_strides
from attnbench.impls.tensorized.request import Call, Layout, Request, read_request

T = TypeVar("T")


class Cache(NamedTuple, Generic[T]):
    """The tensors that say where a cache's keys are, or their layouts. In the order of Params in cuda/tile.cuh."""

    cache_seqlens: T | None = None
    block_table: T | None = None
    cache_batch_idx: T | None = None
    cache_leftpad: T | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    request: Request
    """Its seq_k is the most keys that a sequence can have."""
    strides: tuple[int, ...] = (0,) * 9
    """In bytes, for the batch, row and head axes of q, k and v."""
    ragged: bool = False
    """Only the device knows how long each sequence is."""
    left_padded: bool = False
    cache_entries: int = 0
    page_size: int = 0
    """0 unless the cache is paged."""
    table_width: int = 0
    appended: int = 0
    """How many keys of each sequence follow those that cache_seqlens counts."""
    num_splits: int = 0
    tensorized: bool = True

    @property
    def group(self) -> int:
        return self.request.heads // self.request.kv_heads

    @property
    def rows(self) -> int:
        """Of one KV head."""
        return self.request.seq_q * self.group


def _check_cache(call: Call, cache: Cache[Layout]) -> None:
    if call.starts_q or call.starts_k:
        raise NotImplementedError("tensorized takes cu_seqlens or a KV cache, but not both")
    (q, _, _, device), k, v = call.q, call.k[0], call.v[0]
    if not len(q) == len(k) == len(v) == 4 or k[:2] != v[:2]:
        axes = "pages, page_size" if cache.block_table else "batch, room"
        shapes = f"q is {tuple(q)}, k is {tuple(k)} and v is {tuple(v)}"
        raise ValueError(f"q must be (batch, seq, heads, dim), and both caches ({axes}, kv_heads, dim), but {shapes}")
    for name, layout in zip(cache._fields, cache, strict=True):
        if layout is None:
            continue
        shape, _, dtype, place = layout
        rank, wanted = (2, f"({q[0]}, pages of a sequence)") if name == "block_table" else (1, f"({q[0]},)")
        if dtype != torch.int32 or len(shape) != rank or shape[0] != q[0]:
            raise ValueError(f"{name} must be int32 of shape {wanted}, not {dtype} of shape {tuple(shape)}")
        if place != device:
            raise ValueError(f"q is on {device}, but {name} is on {place}")
    if cache.block_table and cache.cache_batch_idx:
        raise NotImplementedError("tensorized takes block_table or cache_batch_idx, but not both")


def _as_batch(call: Call, cache: Cache[Layout]) -> Call:
    """The call, with the shapes that k and v would have if each sequence's keys were gathered."""
    entries, room = call.k[0][:2]
    batch = call.q[0][0] if cache.block_table or cache.cache_batch_idx else min(call.q[0][0], entries)
    keys = room * (cache.block_table[0][1] if cache.block_table else 1) if entries else 0
    k, v = (((batch, keys, *shape[2:]), *rest) for shape, *rest in (call.k, call.v))
    return call._replace(k=k, v=v)  # type: ignore[arg-type]


def read_job(call: Call, cache: Cache[Layout], *, appended: int, num_splits: int, tensorized: bool) -> Job:
    if any(cache):
        _check_cache(call, cache)
    return Job(
        request=read_request(_as_batch(call, cache) if any(cache) else call),
        strides=tuple(stride for layout in (call.q, call.k, call.v) for stride in byte_strides(layout)),
        ragged=bool(cache.cache_seqlens or cache.cache_leftpad),
        left_padded=bool(cache.cache_leftpad),
        cache_entries=call.k[0][0],
        page_size=call.k[0][1] if cache.block_table else 0,
        table_width=cache.block_table[0][1] if cache.block_table else 0,
        appended=appended,
        num_splits=num_splits,
        tensorized=tensorized,
    )
