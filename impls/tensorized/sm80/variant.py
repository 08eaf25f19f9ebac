"""The compile-time switches of the forward kernels on mma.sync, and the tuned choices among them."""

from dataclasses import dataclass, replace
from typing import Self

from attnbench.impls.tensorized.common.features import ForwardFeatures
from attnbench.impls.tensorized.common.kv_cache import CacheLayout
from attnbench.impls.tensorized.common.request import Options, Request
from attnbench.impls.tensorized.runtime.gpu import EXAMPLES, RESERVED_BYTES, GpuSpec
from attnbench.impls.tensorized.runtime.params import DIVIDER, F32, I32, POINTER, STRIDES, U32, c_struct

PARAMS = c_struct(
    "Params",
    (POINTER, "q k v out lse alibi_slopes cu_seqlens_q cu_seqlens_k"),
    (POINTER, "cache_seqlens block_table cache_batch_idx cache_leftpad parts arrivals"),
    (STRIDES, "q_strides k_strides v_strides"),
    (I32, "batch kv_heads group head_dim value_dim seq_q seq_k left right slopes_per_batch"),
    (I32, "cache_entries page_size table_width"),
    (DIVIDER, "page_of"),
    (I32, "appended section most_splits wanted_blocks"),
    (F32, "scale cap"),
    (DIVIDER, "by_group by_row_tiles by_tiles by_splits"),
    (POINTER, "sinks dropout_seed"),
    (U32, "dropout_threshold"),
    (F32, "keep_rate"),
)


@dataclass(frozen=True, kw_only=True)
class PortableVariant(ForwardFeatures):
    source, entry, params = "sm80/forward.cu", "tensorized_portable", PARAMS

    # What it computes.
    dim: int
    """The head dimension, rounded up. The loads pad with zeros."""
    paged: bool = False
    block_in_page: bool = False
    """No block of keys crosses from one page into the next."""
    by_token: bool = False
    """Packed queries over a cache, each taken as a sequence by itself. Only the decode kernel does this."""

    # How it is tiled.
    row_warps: int = 4
    key_warps: int = 1
    """How many warps take the same rows, each with a share of every block of keys."""
    strips: int = 1
    """How many times 16 rows a warp takes."""
    block_keys: int = 64
    stages: int = 1
    q_in_registers: bool = False
    resident: int = 1
    """How many blocks a multiprocessor must have registers for."""
    lazy_rescale: bool = True

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    @property
    def tile_rows(self) -> int:
        return 16 * self.strips * self.row_warps

    @property
    def shared_bytes(self) -> int:
        return 128 * -(-self.dim // 64) * (self.tile_rows + 2 * self.stages * self.block_keys)

    def macros(self) -> dict[str, int]:
        return super().macros() | {"polynomial_every": 0}

    def blocks_that_fit(self, gpu: GpuSpec) -> int:
        """How many blocks a multiprocessor has shared memory for."""
        return gpu.shared_bytes // (self.shared_bytes + RESERVED_BYTES)

    def specialise(self, request: Request, gpu: GpuSpec) -> Self:
        variant, cache = self.for_request(request), request.cache or CacheLayout()
        starts_at_zero, paged = not (variant.left_window or cache.left_padded), cache.page_size > 0
        block_in_page = paged and starts_at_zero and cache.page_size % self.block_keys == 0
        by_token = request.packed and request.cache is not None
        return replace(
            variant, architecture=gpu.architecture, paged=paged, block_in_page=block_in_page, by_token=by_token
        )


_TILINGS = (
    PortableVariant(dim=64, strips=2, stages=2, q_in_registers=True, resident=2),
    PortableVariant(dim=96, strips=2, stages=2, resident=2),
    PortableVariant(dim=128, strips=2, stages=2, resident=2),
    PortableVariant(dim=192, resident=2),
    PortableVariant(dim=256, resident=2),
)


def choose_variant(request: Request, gpu: GpuSpec) -> PortableVariant:
    tiling = next(tiling for tiling in _TILINGS if tiling.dim >= max(request.head_dim, request.value_dim))
    if request.options.dropout_p:
        tiling = replace(tiling, strips=1)  # The generator needs the registers.
    needs_registers = request.options.softcap > 0 or request.alibi or (request.cache and request.cache.page_size)
    # For sm_100, the compiler runs out of registers at dim 128 even without those features.
    needs_registers = needs_registers or (tiling.dim == 128 and gpu.architecture == "sm_100")
    if tiling.dim in (96, 128) and (needs_registers or tiling.blocks_that_fit(gpu) < tiling.resident):
        tiling = replace(tiling, block_keys=32)
    return tiling.specialise(request, gpu)


def sample_request(dim: int, seq_q: int, *, loaded: bool = False) -> Request:
    """A usual request, or one with the features that need the most registers."""
    request = Request(batch=1, heads=32, kv_heads=8, head_dim=dim, value_dim=dim, seq_q=seq_q, seq_k=8192)
    options, cache = Options(softcap=9, return_lse=True), CacheLayout(page_size=16)
    many_features = replace(request, bf16=False, left=99, alibi=True, scale=-1, options=options, cache=cache)
    return many_features if loaded else request


def covering_set() -> list[PortableVariant]:
    """Dims 64 and 128 for every architecture, and each tiling with many features."""
    usual = [choose_variant(sample_request(dim, 8192), gpu) for dim in (64, 128) for gpu in EXAMPLES.values()]
    loaded = [choose_variant(sample_request(tiling.dim, 8192, loaded=True), EXAMPLES["A100"]) for tiling in _TILINGS]
    return [*usual, *loaded]
