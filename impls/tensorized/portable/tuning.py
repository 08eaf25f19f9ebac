"""Which variant of the portable kernel serves a job, and on what grid."""

from dataclasses import replace
from typing import TypeVar

from attnbench.impls.tensorized.portable.append import AppendVariant
from attnbench.impls.tensorized.portable.card import EXAMPLES, RESERVED_BYTES, Card
from attnbench.impls.tensorized.portable.job import Job
from attnbench.impls.tensorized.portable.launch import Grid
from attnbench.impls.tensorized.portable.variant import Variant
from attnbench.impls.tensorized.request import Request

V = TypeVar("V", bound=Variant)

_TILINGS = (
    Variant(dim=64, strips=2, stages=2, q_in_registers=True, resident=2),
    Variant(dim=96, strips=2, stages=2, resident=2),
    Variant(dim=128, strips=2, stages=2, resident=2),
    Variant(dim=192, resident=2),
    Variant(dim=256, resident=2),
)


def with_features(tiling: V, job: Job, card: Card) -> V:
    variant, paged = tiling.serving(job.request), job.page_size > 0
    starts_at_zero = not (variant.left_window or job.left_padded)
    return replace(
        variant,
        architecture=card.architecture,
        paged=paged,
        block_in_page=paged and starts_at_zero and job.page_size % tiling.block_keys == 0,
        row_sum=tiling.row_sum and job.tensorized,
    )


def choose_tiling(job: Job, card: Card) -> Variant:
    request = job.request
    tiling = next(tiling for tiling in _TILINGS if tiling.dim >= request.head_dim)
    crowded = tiling.resident * (tiling.shared_bytes + RESERVED_BYTES) > card.shared_bytes
    needs_registers = request.softcap > 0 or request.alibi or job.page_size > 0
    return replace(tiling, block_keys=32) if tiling.dim in (96, 128) and (crowded or needs_registers) else tiling


def choose_grid(job: Job, card: Card, tiling: Variant | None = None) -> Grid:
    request, variant = job.request, with_features(tiling or choose_tiling(job, card), job, card)
    if request.packed:
        return Grid(variant=variant, blocks=request.kv_heads * (job.rows // variant.tile_rows + request.batch))
    row_tiles, heads = -(-job.rows // variant.tile_rows), request.batch * request.kv_heads
    # A section's keys and values fit in L2, unless it would then be too narrow to end the launch evenly.
    in_l2 = card.l2_bytes // 4 // (4 * request.seq_k * request.head_dim)
    two_waves = -(-2 * variant.resident * card.multiprocessors // row_tiles)
    return Grid(variant=variant, blocks=row_tiles * heads, section=min(max(in_l2, two_waves), heads))


def sample_job(dim: int, seq_q: int, *, loaded: bool = False) -> Job:
    """A usual job, or one with the features that need the most registers."""
    request = Request(batch=1, heads=32, kv_heads=8, head_dim=dim, seq_q=seq_q, seq_k=8192)
    if not loaded:
        return Job(request=request)
    return Job(
        request=replace(request, bf16=False, left=99, softcap=9, alibi=True, scale=-1, return_lse=True), page_size=16
    )


def covering_set() -> list[Variant]:
    """Dims 64 and 128 for every architecture, and each tiling with many features."""
    usual = [choose_grid(sample_job(dim, 8192), card) for dim in (64, 128) for card in EXAMPLES.values()]
    loaded = [choose_grid(sample_job(tiling.dim, 8192, loaded=True), EXAMPLES["A100"]) for tiling in _TILINGS]
    return [*(grid.variant for grid in (*usual, *loaded)), AppendVariant()]
