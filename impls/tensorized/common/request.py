"""Checks a call's arguments, and reduces them to what decides how a kernel is launched."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch

from attnbench.impls.tensorized.common.kv_cache import LATENT_DIMS, CacheLayout, read_cache
from attnbench.impls.tensorized.common.layouts import Layout

MAX_HEAD_DIM = 256
OPEN = 2**29
"""A window's open side. Sequences are shorter, so that sums of three positions fit in 32 bits."""
TENSORIZED, OFF, PORTABLE = "tensorized", "tensorized-off", "tensorized-portable"
_LARGEST_HINT = 128
_LOG2_E = math.log2(math.e)


class Mods(NamedTuple):
    """A call's traced mask and score functions: their CUDA code, and the numbers that it reads."""

    code: str = ""
    has_mask: bool = False
    has_score: bool = False
    integers: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()


class ListLengths(NamedTuple):
    """About how many tiles of queries a BlockMask shows each tile of keys to. Only the speed depends on these."""

    mean: float
    longest: float
    longest_pair: float
    """Of the first list with the last, the second with the last but one, and so on."""
    scattered: bool
    """Whether a list's tiles lie in many separate runs."""
    falling: bool
    """Whether no list is longer than the one before it."""


class Options(NamedTuple):
    """The arguments of a call that aren't tensors."""

    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, ...] = (-1, -1)
    softcap: float = 0.0
    dropout_p: float = 0.0
    return_lse: bool = False
    deterministic: bool = False
    impl: str = TENSORIZED
    """OFF keeps all of softmax on the vector units, and PORTABLE forces the sm_80 kernels."""
    cached: bool = False
    """Whether k and v are a KV cache, even if no other tensor says so."""
    appended: int = 0
    """How many keys of each sequence follow those that cache_seqlens counts."""
    max_seqlen_q: int = 0
    """The most queries that a packed sequence over a cache is said to have, or 0. One with more is still right."""
    num_splits: int = 0
    batch_invariant: bool = False
    mods: Mods | None = None
    list_lengths: ListLengths | None = None


def window_of(window_size: Any) -> tuple[int, int]:
    """Accepts two integers of any kind, as flash-attn does: tensors too, which are read on the host."""
    try:
        left, right = (side if isinstance(side, int | torch.SymInt) else operator.index(side) for side in window_size)
    except (TypeError, ValueError):
        raise ValueError(f"window_size must be two integers, not {window_size}") from None
    return cast(tuple[int, int], (left, right))


def as_query_hint(max_seqlen_q: Any) -> int:
    """Returns max_seqlen_q if it is a small integer, and otherwise 0.

    A large one says little, and a launch would be prepared anew for each such value. A tensor would have to be read
    from the device.
    """
    return max_seqlen_q if isinstance(max_seqlen_q, int) and 0 < max_seqlen_q <= _LARGEST_HINT else 0


@dataclass(frozen=True, kw_only=True)
class Request:
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    seq_q: int
    """With packed sequences, this and seq_k are the totals over all of them."""
    seq_k: int
    """With a cache, the most keys that a sequence can have."""
    bf16: bool = True
    packed: bool = False
    left: int = OPEN
    right: int = OPEN
    scale: float = 1.0
    alibi: bool = False
    slopes_per_batch: int = 0
    sinks: bool = False
    cache: CacheLayout | None = None
    options: Options = field(default_factory=Options)
    layouts: Mapping[str, Layout] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.layouts["q"].device

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def least_rows(self) -> int:
        """The fewest rows that one KV head of a sequence has, if it has any. Unless packed, every one has as many."""
        return self.group * (1 if self.packed else self.seq_q)

    @property
    def most_queries(self) -> int:
        """The most queries that a sequence is expected to have."""
        return min(self.options.max_seqlen_q or self.seq_q, self.seq_q)

    @property
    def has_equal_queries(self) -> bool:
        """Whether every sequence is expected to have `most_queries`."""
        return not self.packed or self.seq_q == self.batch * self.most_queries

    @property
    def most_seen_keys(self) -> int:
        """The most keys that a sequence's queries can see together."""
        return min(self.seq_k, self.left + self.seq_q)

    @property
    def empty(self) -> bool:
        """Whether there is no query or no key, and so nothing to launch."""
        return 0 in (self.batch, self.heads, self.seq_q, self.seq_k)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.heads, self.seq_q) if self.packed else (self.batch, self.heads, self.seq_q)

    @property
    def out_layout(self) -> Layout:
        q = self.layouts["q"]
        return q._replace(shape=(*q.shape[:-1], self.value_dim)).contiguous()

    def values(self) -> dict[str, Any]:
        """The members that the kernels' parameter structs have in common."""
        softcap, cache = self.options.softcap, self.cache or CacheLayout()
        numbers = {name: value for name, value in vars(self).items() if type(value) is int}
        return numbers | {
            "group": self.group,
            "dropout_threshold": int(self.options.dropout_p * 2**32),
            "keep_rate": 1 - self.options.dropout_p,
            # The scale and the cap are in log2 units, except that under a cap the scale is the factor inside tanh.
            "scale": self.scale / softcap if softcap else self.scale * _LOG2_E,
            "cap": softcap * _LOG2_E,
            "cache_entries": cache.entries,
            "page_size": cache.page_size,
            "table_width": cache.table_width,
            "appended": self.options.appended,
        }


def check_qkv(q: Layout, k: Layout, v: Layout, *, packed: bool, cached: bool = False) -> None:
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not len(q.shape) == len(k.shape) == len(v.shape) == (3 if packed else 4):
        wanted = "(total, heads, dim) with cu_seqlens" if packed else "(batch, seq, heads, dim)"
        raise ValueError(f"q, k and v must be {wanted}, but {shapes}")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    _check_devices({"q": q, "k": k, "v": v})
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise NotImplementedError(f"tensorized takes float16 and bfloat16, not {q.dtype}")
    (*batch, seq_q, heads, dim), (*kv_batch, seq_k, kv_heads, key_dim) = q.shape, k.shape
    if k.shape[:-1] != v.shape[:-1] or batch != kv_batch or dim != key_dim:
        raise ValueError(f"k must have q's batch and head dim, and v's length and heads, but {shapes}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v")
    for each in () if cached and (dim, v.shape[-1]) == LATENT_DIMS else (dim, v.shape[-1]):
        if not 0 < each <= MAX_HEAD_DIM:
            raise NotImplementedError(f"tensorized takes head dims from 1 to {MAX_HEAD_DIM}, not {each}")
    if max(seq_q, seq_k) >= OPEN or math.prod(q.shape[:-1]) >= 2**31:
        raise NotImplementedError(f"tensorized takes under 2^29 tokens, and 2^31 rows over all heads, but {shapes}")


def _check_devices(layouts: Mapping[str, Layout]) -> None:
    for name, layout in layouts.items():
        if layout.device != layouts["q"].device:
            raise ValueError(f"q is on {layouts['q'].device}, but {name} is on {layout.device}")


def _count_sequences(cu_q: Layout | None, cu_k: Layout | None) -> int:
    if cu_q is None or cu_k is None:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must be given together")
    for name, cu in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k)):
        if cu.dtype != torch.int32 or len(cu.shape) != 1 or cu.shape == (0,):
            raise ValueError(f"{name} must be int32 of shape (batch + 1,), not {cu.dtype} of shape {cu.shape}")
    if cu_q.shape != cu_k.shape:
        raise ValueError(f"cu_seqlens_q has {cu_q.shape[0]} entries, but cu_seqlens_k has {cu_k.shape[0]}")
    return cu_q.shape[0] - 1


def _slopes_per_batch(slopes: Layout, batch: int, heads: int) -> int:
    if slopes.dtype != torch.float32 or slopes.shape not in ((heads,), (batch, heads)):
        wanted = f"float32 of shape ({heads},) or ({batch}, {heads})"
        raise ValueError(f"alibi_slopes must be {wanted}, not {slopes.dtype} of shape {slopes.shape}")
    return heads if len(slopes.shape) == 2 else 0


def _window(options: Options, seq_k: int) -> tuple[int, int]:
    if len(options.window_size) != 2 or not all(isinstance(side, int) and side >= -1 for side in options.window_size):
        raise ValueError(f"window_size must be two integers, each -1 (open) or more, not {options.window_size}")
    left, right = (OPEN if side == -1 else min(side, OPEN) for side in options.window_size)
    return OPEN if left >= seq_k else left, 0 if options.causal else right


def _check_dropout(options: Options, cache: CacheLayout | None, seed: Layout | None) -> None:
    if not 0 <= options.dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {options.dropout_p}")
    if options.dropout_p and cache:
        raise NotImplementedError("tensorized takes no dropout_p with a KV cache")
    if options.dropout_p and not (seed and (seed.dtype, seed.shape) == (torch.int64, (1,))):
        raise ValueError("dropout_p needs a dropout_seed of one int64")


def read_request(layouts: Mapping[str, Layout], options: Options) -> Request:
    q, slopes = layouts["q"], layouts.get("alibi_slopes")
    cache, k, v = read_cache(layouts, assumed=options.cached)
    packed = "cu_seqlens_q" in layouts or "cu_seqlens_k" in layouts
    check_qkv(q, k, v, packed=packed, cached=cache is not None)
    _check_devices(layouts)
    (seq_q, heads, head_dim), (seq_k, kv_heads, _) = q.shape[-3:], k.shape[-3:]
    cu_q, cu_k = layouts.get("cu_seqlens_q"), layouts.get("cu_seqlens_q" if cache else "cu_seqlens_k")
    batch = _count_sequences(cu_q, cu_k) if packed else q.shape[0]
    scale = head_dim**-0.5 if options.softmax_scale is None else options.softmax_scale
    if not math.isfinite(scale):
        raise ValueError(f"softmax_scale must be finite, not {scale}")
    if not 0 <= options.softcap < math.inf:
        raise ValueError(f"softcap must be finite, and positive or 0 (none), not {options.softcap}")
    if (sinks := layouts.get("sinks")) and (sinks.dtype, sinks.shape) != (torch.float32, (heads,)):
        raise ValueError(f"sinks must be floats of shape ({heads},), not {sinks.dtype} of shape {sinks.shape}")
    _check_dropout(options, cache, layouts.get("dropout_seed"))
    left, right = _window(options, seq_k)
    return Request(
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=v.shape[-1],
        seq_q=seq_q,
        seq_k=seq_k,
        bf16=q.dtype == torch.bfloat16,
        packed=packed,
        left=left,
        right=right,
        scale=scale,
        alibi=slopes is not None,
        slopes_per_batch=_slopes_per_batch(slopes, batch, heads) if slopes else 0,
        sinks="sinks" in layouts,
        cache=cache,
        options=options,
        layouts=layouts,
    )
