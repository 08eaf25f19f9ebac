"""Which variant of the decode kernel serves a job, and into how many parts its keys are split."""

import math
from dataclasses import replace

from attnbench.impls.tensorized.counters import COUNTERS
from attnbench.impls.tensorized.decode.variant import DecodeVariant
from attnbench.impls.tensorized.portable import tuning as portable
from attnbench.impls.tensorized.portable.card import EXAMPLES, RESERVED_BYTES, Card
from attnbench.impls.tensorized.portable.job import Job
from attnbench.impls.tensorized.portable.launch import Grid
from attnbench.impls.tensorized.portable.variant import Variant

MOST_QUERIES = 16
"""More are left to a kernel that is built for arithmetic."""

_LEAST_SPLIT_KEYS = 128  # as in cuda/splits.cuh
_MOST_BALANCED_SEQUENCES = 512
"""Every block reads all lengths to balance them."""


def choose_tiling(job: Job, card: Card) -> DecodeVariant:
    dim = 64 * -(-job.request.head_dim // 64)
    row_warps = 1 if job.rows <= 16 else 2 if job.rows <= 32 else 4
    tiling = DecodeVariant(
        dim=dim,
        row_warps=row_warps,
        key_warps=4 // row_warps,
        block_keys=128 if dim == 64 else 64,
        q_in_registers=dim <= 128,
        lazy_rescale=False,
    )
    # One wide block for each multiprocessor reads as fast as two narrow ones, and leaves half as many parts to merge.
    wide = replace(tiling, key_warps=8, block_keys=128, stages=2)
    if dim == 128 and row_warps == 1 and wide.shared_bytes + RESERVED_BYTES <= card.shared_bytes:
        return wide
    deepest_first = (replace(tiling, stages=stages) for stages in (3, 2, 1))
    tiling = next(tiling for tiling in deepest_first if tiling.shared_bytes + RESERVED_BYTES <= card.shared_bytes)
    return replace(tiling, resident=min(card.shared_bytes // (tiling.shared_bytes + RESERVED_BYTES), 2))


def choose_grid(job: Job, card: Card, tiling: DecodeVariant | None = None, wanted: int = 0) -> Grid:
    request, variant = job.request, portable.with_features(tiling or choose_tiling(job, card), job, card)
    tiles, tile_rows = request.kv_heads * -(-job.rows // variant.tile_rows), min(job.rows, variant.tile_rows)
    wanted = wanted or variant.resident * card.multiprocessors
    keys = min(request.seq_k, request.left + request.seq_q)

    # One block merges a tile's parts, so past this many it reads more of them than of keys.
    worthwhile = math.isqrt(keys // tile_rows)
    balances = job.ragged and not job.num_splits and 1 < request.batch <= _MOST_BALANCED_SEQUENCES
    offered = job.num_splits or min(wanted // (tiles if balances else tiles * request.batch), worthwhile)
    most_splits = min(offered, keys // _LEAST_SPLIT_KEYS)
    # Each tile whose keys are split needs a counter.
    if most_splits <= 1 or tiles * request.batch > COUNTERS:
        return Grid(variant=variant, blocks=tiles * request.batch)
    splits = most_splits * request.batch
    blocks = tiles * (min(splits, -(-wanted // tiles) + request.batch) if balances else splits)
    return Grid(
        variant=variant,
        blocks=blocks,
        most_splits=most_splits,
        wanted_blocks=wanted if balances else 0,
        parts_bytes=blocks * tile_rows * variant.part_bytes,
    )


def decode_or_portable(job: Job, card: Card) -> Grid:
    few = job.request.seq_q <= MOST_QUERIES and not job.request.packed
    return choose_grid(job, card) if few else portable.choose_grid(job, card)


def covering_set() -> list[Variant]:
    """The usual tiling for every architecture, and others with many features."""
    usual = [choose_grid(portable.sample_job(128, 1), card) for card in EXAMPLES.values()]
    shapes = ((64, 1), (128, 8), (192, 1), (256, 16))
    loaded = [choose_grid(portable.sample_job(*shape, loaded=True), EXAMPLES["H100"]) for shape in shapes]
    return [grid.variant for grid in (*usual, *loaded)]
