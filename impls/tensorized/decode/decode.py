"""Chooses a variant of the decode kernel, and into how many parts the keys are split."""

import math
from dataclasses import dataclass, replace

from attnbench.impls.tensorized.common.kv_cache import CacheLayout
from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.decode.append import AppendVariant
from attnbench.impls.tensorized.runtime.build import Variant
from attnbench.impls.tensorized.runtime.gpu import EXAMPLES, GpuSpec
from attnbench.impls.tensorized.runtime.launch import COUNTERS, Launch
from attnbench.impls.tensorized.sm80.forward import tile_values
from attnbench.impls.tensorized.sm80.variant import PortableVariant, sample_request

MOST_QUERIES = 16
"""Calls with more queries go to a kernel that is built for arithmetic."""

_LEAST_SPLIT_KEYS = 128  # as in splits.cuh
_LONG_TILE_KEYS = 4096
_MOST_BALANCED_SEQUENCES = 512
"""Every block reads all lengths to balance them, which takes too long for more sequences."""


@dataclass(frozen=True, kw_only=True)
class DecodeVariant(PortableVariant):
    """The decode kernel has the portable kernel's switches, and its loop over keys."""

    source, entry = "decode/decode.cu", "tensorized_decode"

    @property
    def part_bytes(self) -> int:
        """The size of one row's partial result in merge.cuh."""
        return 4 * self.dim + 32

    @property
    def shared_bytes(self) -> int:
        """The warps' partial results overwrite the keys and values."""
        return max(super().shared_bytes, self.key_warps * self.tile_rows * self.part_bytes)


def serves(request: Request, gpu: GpuSpec) -> bool:
    if request.packed:
        return request.cache is not None and request.seq_q == request.batch
    return request.seq_q <= MOST_QUERIES and not request.options.dropout_p


def _suits_wide_blocks(request: Request, gpu: GpuSpec) -> bool:
    """One wide block for each multiprocessor reads as fast as two narrow ones, and leaves half as many parts to merge.

    In several waves, two narrow blocks hide each other's start and end. That matters little if all tiles are long,
    which the host knows only without a cache, and if the last wave has enough blocks to keep the memory busy.
    """
    tiles = request.batch * request.kv_heads
    is_long = request.cache is None and request.most_seen_keys >= _LONG_TILE_KEYS
    idle_in_last_wave = -tiles % gpu.multiprocessors
    return tiles <= gpu.multiprocessors or (is_long and 2 * idle_in_last_wave <= gpu.multiprocessors)


def choose_variant(request: Request, gpu: GpuSpec) -> DecodeVariant:
    dim, rows = 64 * -(-max(request.head_dim, request.value_dim) // 64), request.least_rows
    row_warps = 1 if rows <= 16 else 2 if rows <= 32 else 4
    tiling = DecodeVariant(
        dim=dim,
        row_warps=row_warps,
        key_warps=4 // row_warps,
        block_keys=128 if dim == 64 else 64,
        q_in_registers=dim <= 128,
        lazy_rescale=False,
    )
    wide = replace(tiling, key_warps=8, block_keys=128, stages=2)
    if dim == 128 and row_warps == 1 and _suits_wide_blocks(request, gpu) and wide.blocks_that_fit(gpu):
        return wide.specialise(request, gpu)
    deepest_first = (replace(tiling, stages=stages) for stages in (3, 2, 1))
    tiling = next(tiling for tiling in deepest_first if tiling.blocks_that_fit(gpu))
    return replace(tiling, resident=min(tiling.blocks_that_fit(gpu), 2)).specialise(request, gpu)


def prepare(r: Request, gpu: GpuSpec) -> Launch:
    variant, rows, num_splits = choose_variant(r, gpu), r.least_rows, r.options.num_splits
    tiles, tile_rows = r.kv_heads * -(-rows // variant.tile_rows), min(rows, variant.tile_rows)
    wanted = variant.resident * gpu.multiprocessors
    keys = r.most_seen_keys

    # One block merges a tile's parts, so past this many it reads more of them than of keys.
    worthwhile = math.isqrt(keys // tile_rows)
    balances = r.cache and r.cache.ragged and not num_splits and 1 < r.batch <= _MOST_BALANCED_SEQUENCES
    offered = num_splits or min(wanted // (tiles if balances else tiles * r.batch), worthwhile)
    most_splits = min(offered, keys // _LEAST_SPLIT_KEYS)
    # Each tile whose keys are split needs a counter.
    if most_splits <= 1 or tiles * r.batch > COUNTERS:
        return Launch(variant, r.device, tiles * r.batch, tile_values(r, variant))
    splits = most_splits * r.batch
    blocks = tiles * (min(splits, -(-wanted // tiles) + r.batch) if balances else splits)
    values = tile_values(r, variant, most_splits=most_splits, wanted_blocks=wanted if balances else 0)
    parts_bytes = blocks * tile_rows * variant.part_bytes
    return Launch(variant, r.device, blocks, values, counters=True, workspace_bytes=parts_bytes)


def covering_set() -> list[Variant]:
    """The usual tiling for every architecture, others with many features, and the kernel that appends."""
    usual = [choose_variant(sample_request(128, 1), gpu) for gpu in EXAMPLES.values()]
    shapes = ((64, 1), (128, 8), (192, 1), (256, 16))
    loaded = [choose_variant(sample_request(*shape, loaded=True), EXAMPLES["H100"]) for shape in shapes]
    packed = replace(sample_request(128, 64), batch=64, packed=True, cache=CacheLayout(page_size=16))
    loaded.append(choose_variant(packed, EXAMPLES["H100"]))
    return [*usual, *loaded, AppendVariant(architecture="sm_80"), AppendVariant(interleaved=False, quantizes=True)]
