"""The compile-time switches of the serving kernels, and the tuned choices among them."""

from dataclasses import dataclass, replace
from typing import ClassVar

from attnbench.impls.tensorized.common.features import ForwardFeatures
from attnbench.impls.tensorized.common.kv_cache import LATENT_DIMS, CacheLayout
from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.common.wgmma import PANEL_COLUMNS, forward_widths, wgmma_header
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.params import DIVIDER, F32, I32, POINTER, STRIDES, TENSOR_MAP, U32, c_struct

_SCHEDULE_BYTES = 1024
"""An upper bound on the size of Schedule in problem.cuh and of a kernel's barriers."""
SHORT_ROWS = 16  # as in problem.cuh
_LEAST_BOX_ROWS = 8
"""A TMA box starts at a multiple of the swizzle's eight rows."""

# The limits of batch-invariant mode, which segments.cuh describes.
MOST_SEGMENTS = 32
LEAST_SEGMENT_KEYS = 640
"""A tile has at most one segment for this many keys, rounded up."""
LATENT_SLOTS = 2048
"""The most slots that one KV head of a latent sequence takes, unless it has over half as many rows."""
HANDOVER_LEVELS = 3
"""How many sums of earlier segments a part can take along to another block: see handover.cuh."""

STRETCH_QUERIES = 128
"""With more queries than this, a sequence's tiles differ too much in length for stretches.cuh."""
_STRETCH_SEQUENCES = 128
"""Outside latent attention, plan.cuh plans stretches in one pass, with a thread for each sequence."""
_SMALL_BATCH_SEQUENCES = 32
"""small_batch.cuh has a lane for each sequence."""

PARAMS = c_struct(
    "Params",
    (TENSOR_MAP, "k_map v_map"),
    (POINTER, "q k v out lse alibi_slopes sinks k_descale v_descale"),
    (POINTER, "cu_seqlens_q cache_seqlens block_table cache_batch_idx cache_leftpad plans split_rows slots"),
    (POINTER, "stacks handovers counters"),
    (STRIDES, "q_strides k_strides v_strides out_strides"),
    (I32, "batch heads kv_heads group head_dim value_dim seq_q least_q most_q seq_k left right slopes_per_batch"),
    (I32, "cache_entries page_size table_width box_rows appended section_keys"),
    (I32, "own_plans optional_slots all_slots most_segments"),
    (F32, "scale cap"),
    (DIVIDER, "by_group by_page_size"),
    (c_struct("RowIndexing", (U32, "unit page row")), "k_indexing v_indexing"),
    (POINTER, "weights took_two_passes"),
    (I32, "all_weights"),
)


@dataclass(frozen=True, kw_only=True)
class ServingVariant(ForwardFeatures):
    source: ClassVar[str] = "sm90_serving/serving.cu"
    entry: ClassVar[str] = "tensorized_serving"
    params = PARAMS

    dim: int
    """The head dimension, rounded up to whole panels, like value_dim."""
    value_dim: int
    fp8_cache: bool = False
    descaled: bool = False
    short_tiles: bool = False
    """Whether sequences of up to SHORT_ROWS rows go to short_tile.cuh."""
    tall_tiles: bool = True
    """Whether longer ones go to wgmma, or else are cut into short tiles.

    A launch brings only a kernel's first 64 KB to L2, so unused code costs time.
    """
    invariant: bool = False
    """Whether a sequence gets the same bits in any batch: see segments.cuh."""
    stretches: bool = False
    """Whether a batch may be balanced as stretches.cuh describes."""
    small_batch: bool = False
    """Whether it has the short plan of small_batch.cuh."""
    two_pass: bool = False
    """Whether it is two_pass.cu."""
    by_tma: bool = True
    """Whether the cache's pages suit TMA. Otherwise their rows are gathered with cp.async."""
    unit_pages: bool = False
    """Whether each page holds one key."""

    # How it is tiled. The names mean what they do in sm90_forward/variant.py.
    warpgroups: int = 2
    block_keys: int = 128
    k_stages: int = 3
    v_stages: int = 2
    raw_stages: int = 0
    """The stages of each of K and V while they are still e4m3."""
    q_register_steps: int = 0
    early_exps: int = 0
    ones_panel: bool = False
    stack_panels: int = 0
    """Each consumer's shared memory for segment_sum.cuh, beside that of its queries."""
    gather_warps: int = 1
    """How many warps load each of K and V. More than one can only use cp.async, and take a warpgroup more."""
    producer_registers: int = 40
    cluster: int = 1
    """How many blocks share a tile: see cluster.cuh."""

    @property
    def threads(self) -> int:
        return 128 * (1 + (self.gather_warps > 1) + self.warpgroups + self.fp8_cache)

    @property
    def consumer_rows(self) -> int:
        return 64 * self.warpgroups * self.cluster

    @property
    def tile_rows(self) -> int:
        return self.consumer_rows if self.tall_tiles else SHORT_ROWS

    @property
    def fp16_slots(self) -> bool:
        """Whether partial results are kept in 16 bits: see results.cuh."""
        return self.bf16 and self.dim == LATENT_DIMS[0]

    @property
    def scaled_columns(self) -> int:
        """How many of its columns share a scale: those of a warp, or for invariant bits the fewest in any kernel."""
        if self.dim != LATENT_DIMS[0]:
            return self.value_dim
        return PANEL_COLUMNS if self.invariant else self.value_dim // 2

    @property
    def slot_bytes(self) -> int:
        """The size of one row's partial result, with its sums and scales, in whole sectors of 32 bytes."""
        scales = self.value_dim // self.scaled_columns if self.fp16_slots else 0
        return (2 if self.fp16_slots else 4) * self.value_dim + -(-(16 + 4 * scales) // 32) * 32

    @property
    def _level_bytes(self) -> int:
        return self.tile_rows * (4 * self.value_dim + 16)

    @property
    def stack_bytes(self) -> int:
        """The size of one block's stack in segment_sum.cuh."""
        return (MOST_SEGMENTS - 1).bit_length() * self._level_bytes

    @property
    def handover_bytes(self) -> int:
        """What one block passes on in handover.cuh: a stack, and each thread's outputs and eight other numbers."""
        return HANDOVER_LEVELS * self._level_bytes + self.tile_rows * (4 * self.value_dim + 64)

    @property
    def shared_bytes(self) -> int:
        key_panels, value_panels = self.dim // PANEL_COLUMNS, self.value_dim // PANEL_COLUMNS
        raw_panels = self.raw_stages * (-(-key_panels // 2) - (-value_panels // 2))
        cache_rows = self.block_keys * (self.k_stages * key_panels + self.v_stages * value_panels + raw_panels)
        ones_rows = self.block_keys * self.v_stages if self.ones_panel else 16
        rows = self.consumer_rows * (key_panels + self.stack_panels) + cache_rows + ones_rows
        has_row_sums = self.short_tiles or (self.invariant and 16 * self.q_register_steps == self.dim)
        return 128 * rows + 16 * self.consumer_rows * has_row_sums + _SCHEDULE_BYTES

    def _own_macros(self) -> dict[str, int]:
        # A block starts with 168 registers for each of three warpgroups, or 128 for each of four.
        spare = (504 if self.threads == 384 else 512) - self.producer_registers * (1 + (self.gather_warps > 1))
        consumer = min((spare - 64 * self.fp8_cache) // self.warpgroups // 8 * 8, 240)
        return {
            "consumer_warps": 4 * self.warpgroups,
            "consumer_registers": consumer,
            "dequantizer_registers": min(spare - consumer * self.warpgroups, 120),
            "key_value_bytes": self.block_keys * (self.dim + self.value_dim) * 2,
        }

    def macros(self) -> dict[str, int]:
        sizes = {"threads": self.threads, "tile_rows": self.tile_rows, "latent": self.dim == LATENT_DIMS[0]}
        sizes |= {"slot_bytes": self.slot_bytes, "fp16_slots": self.fp16_slots, "scaled_columns": self.scaled_columns}
        softmax = {"lazy_rescale": True, "polynomial_every": 0}
        limits = {"most_segments": MOST_SEGMENTS, "least_segment_keys": LEAST_SEGMENT_KEYS}
        limits |= {"latent_slots": LATENT_SLOTS, "stretch_queries": STRETCH_QUERIES}
        handovers = {"handover_levels": HANDOVER_LEVELS, "handover_bytes": self.handover_bytes}
        return super().macros() | sizes | softmax | limits | handovers | self._own_macros()

    def generated(self) -> dict[str, str]:
        widths = forward_widths(self.block_keys, self.value_dim, ones_panel=self.ones_panel)
        return {"generated/wgmma.cuh": wgmma_header(widths, bf16=self.bf16)}


@dataclass(frozen=True, kw_only=True)
class LatentVariant(ServingVariant):
    source, entry = "sm90_serving/latent.cu", "tensorized_latent"

    dim: int = LATENT_DIMS[0]
    value_dim: int = LATENT_DIMS[1]
    warpgroups: int = 1
    row_sum: bool = False
    producer_registers: int = 24
    consumer_registers: int = 160
    stretches: bool = True

    @property
    def handover_bytes(self) -> int:
        """The outputs of the block's 64 rows, and four numbers for each thread of the softmax."""
        return 64 * 4 * self.value_dim + 128 * 16

    @property
    def threads(self) -> int:
        return 512

    @property
    def shared_bytes(self) -> int:
        panels = self.dim // PANEL_COLUMNS
        return 128 * (self.k_stages * panels * self.block_keys + 64 * (panels + 1)) + 1536 + _SCHEDULE_BYTES

    def _own_macros(self) -> dict[str, int]:
        return {
            "consumer_warps": 12,
            "score_registers": 512 - self.producer_registers - 2 * self.consumer_registers,
            "key_value_bytes": self.block_keys * self.dim * 2,
        }

    def generated(self) -> dict[str, str]:
        return {"generated/wgmma.cuh": wgmma_header({self.block_keys, 128, PANEL_COLUMNS + 8}, bf16=self.bf16)}


@dataclass(frozen=True, kw_only=True)
class Fp8DecodeVariant(ServingVariant):
    source, entry = "sm90_serving/fp8_decode.cu", "tensorized_fp8_decode"

    fp8_cache: bool = True
    short_tiles: bool = True
    tall_tiles: bool = False
    consumer_warps: int = 8

    @property
    def threads(self) -> int:
        return 128 + 32 * self.consumer_warps

    @property
    def shared_bytes(self) -> int:
        cache = self.raw_stages * self.block_keys * 128 * (-(-self.dim // 128) - (-self.value_dim // 128))
        return cache + self.tile_rows * (2 * self.dim + self.consumer_warps * self.slot_bytes + 32) + _SCHEDULE_BYTES

    def _own_macros(self) -> dict[str, int]:
        return {"key_value_bytes": self.block_keys * (self.dim + self.value_dim)}


_TILINGS = (
    ServingVariant(dim=64, value_dim=64, k_stages=4, v_stages=4, q_register_steps=4, early_exps=64),
    ServingVariant(dim=128, value_dim=128, q_register_steps=8, early_exps=32, ones_panel=True),
    ServingVariant(dim=192, value_dim=128, block_keys=64, k_stages=4, v_stages=4, q_register_steps=12),
    ServingVariant(dim=192, value_dim=192, block_keys=64, k_stages=4, v_stages=3, q_register_steps=12),
    ServingVariant(dim=256, value_dim=256, block_keys=64, q_register_steps=4),
)
_THREE_CONSUMERS = replace(_TILINGS[0], warpgroups=3, producer_registers=32, q_register_steps=0, early_exps=8)
_FP8 = ServingVariant(dim=128, value_dim=128, fp8_cache=True, k_stages=2, raw_stages=2, block_keys=128)
_FP8_TILINGS = (
    replace(_FP8, dim=64, value_dim=64, raw_stages=4, q_register_steps=4),
    _FP8,
    replace(_FP8, dim=256, value_dim=256, block_keys=64, q_register_steps=8, warpgroups=1),
)
_FP8_DECODE_TILINGS = (
    Fp8DecodeVariant(dim=64, value_dim=64, raw_stages=5),
    Fp8DecodeVariant(dim=128, value_dim=128, raw_stages=4),
    Fp8DecodeVariant(dim=256, value_dim=256, block_keys=64, raw_stages=4, consumer_warps=4),
)
_LATENT = LatentVariant(block_keys=32, k_stages=4, q_register_steps=28)
_PAIRED_LATENT = replace(_LATENT, cluster=2)


def by_tma(r: Request) -> bool:
    return r.cache is None or r.cache.page_size % _LEAST_BOX_ROWS == 0


def is_invariant(r: Request) -> bool:
    """A caller who sets num_splits wants a split that doesn't depend on the batch either."""
    return bool(r.options.batch_invariant or r.options.num_splits)


def most_segments(r: Request) -> int:
    """The most that a tile has in batch-invariant mode."""
    return min(r.options.num_splits or MOST_SEGMENTS, MOST_SEGMENTS, -(-r.seq_k // LEAST_SEGMENT_KEYS))


def _may_stretch(r: Request, gpu: GpuSpec) -> bool:
    """The code for stretches slows a kernel's start, so it is left out where the queues balance the work well enough.

    They do in a large batch, and for the segments of a single sequence.
    """
    is_small = r.batch <= min(gpu.multiprocessors // r.kv_heads, _STRETCH_SEQUENCES)
    suits = is_small and (r.batch > 1 or not is_invariant(r))
    # Packed sequences of unequal lengths rarely have the same tiles, unless they are few.
    queries = r.most_queries if r.has_equal_queries else r.seq_q
    return suits and queries <= STRETCH_QUERIES and r.group * r.most_queries > SHORT_ROWS


def _is_small_batch(r: Request, gpu: GpuSpec) -> bool:
    """One wave of equal parts suits very few tiles of any length, and up to a tile for each block if all are short."""
    tiles = r.batch * -(-r.group * r.most_queries // 128) if r.has_equal_queries else r.batch + r.group * r.seq_q // 128
    tiles *= r.kv_heads
    keys_per_block = tiles * r.most_seen_keys / gpu.multiprocessors
    is_short = tiles <= gpu.multiprocessors and keys_per_block <= (4096 if tiles <= 32 else 2048)
    return r.batch <= _SMALL_BATCH_SEQUENCES and (tiles <= 16 or is_short)


def _suits_three_consumers(r: Request) -> bool:
    """Speculation has few tiles, so their padding counts. At dim 64 there are registers for tiles of 192 rows."""
    rows = r.group * r.most_queries
    pads_no_more = -rows % 192 <= -rows % 128
    return r.has_equal_queries and r.most_queries <= STRETCH_QUERIES and pads_no_more and not is_invariant(r)


def _kinds_of_tile(r: Request) -> tuple[bool, bool]:
    """Whether the call wants short tiles, and whether tall ones. Either kind is right for any sequence by itself."""
    # Padding can make packed lengths seem equal, and in batch-invariant mode a sequence must still get its own kind.
    fewest_rows = r.group * r.most_queries if r.has_equal_queries and not is_invariant(r) else r.least_rows
    # The same bits in any chunking, which num_splits promises, need the same arithmetic for tiles of any height.
    short = not r.options.num_splits and fewest_rows <= SHORT_ROWS
    return short, not short or r.group * r.most_queries > SHORT_ROWS


def choose_tilings(r: Request, gpu: GpuSpec) -> list[tuple[ServingVariant, range]]:
    """The kernels of a call, each with the numbers of queries that a sequence must have to be its work."""

    def narrowest(tilings: tuple[ServingVariant, ...]) -> ServingVariant:
        return next(each for each in tilings if each.dim >= r.head_dim and each.value_dim >= r.value_dim)

    every, (short, tall) = range(1, r.seq_q + 1), _kinds_of_tile(r)
    # If all tiles are short, the general plan's several parts for each block are better, but segments rule those out.
    small_batch = (tall or is_invariant(r)) and _is_small_batch(r, gpu)
    stretches = not small_batch and _may_stretch(r, gpu)
    # Batch-invariant stretches need handovers, which only latent attention and the tilings with short tiles have.
    plain_stretches = stretches and not is_invariant(r)
    if r.cache and r.cache.fp8:
        widening = replace(narrowest(_FP8_TILINGS), stretches=plain_stretches, small_batch=small_batch)
        decode = replace(narrowest(_FP8_DECODE_TILINGS), small_batch=small_batch and is_invariant(r))
        few = SHORT_ROWS // r.group
        if short and tall:
            return [(widening, every[few:]), (decode, every[:few])]
        return [(decode if short else widening, every)]
    # Clusters would take several KV heads in another order, and so give other rows the last wave's segments.
    rows = r.group if is_invariant(r) and r.kv_heads > 1 else r.least_rows
    tiling = narrowest((*_TILINGS, _LATENT if rows % _PAIRED_LATENT.tile_rows else _PAIRED_LATENT))
    if isinstance(tiling, LatentVariant):
        return [(tiling, every)]
    # Wider tilings have too few keys in a block to give each warp 16, and keep their one loader.
    if tiling not in _TILINGS[:2]:
        return [(replace(tiling, stretches=plain_stretches, small_batch=small_batch), every)]
    if r.options.batch_invariant and not r.options.num_splits:
        tiling = _for_segments(tiling)
    if tiling.dim == 64 and by_tma(r) and not small_batch and _suits_three_consumers(r):
        tiling = _THREE_CONSUMERS
    tiling = replace(tiling, short_tiles=short, tall_tiles=tall, stretches=stretches, small_batch=small_batch)
    return [(tiling if by_tma(r) else _for_gathering(tiling), every)]


def _for_gathering(tiling: ServingVariant) -> ServingVariant:
    """One warp can't keep enough cp.async copies in flight. Two for each tensor delay all consumers alike."""
    needs_registers = tiling.tall_tiles and tiling.dim == 128
    return replace(tiling, gather_warps=2, producer_registers=24 if needs_registers else 40)


def _for_segments(tiling: ServingVariant) -> ServingVariant:
    """Makes room for a whole segment's results, where the panels of ones have none to lend."""
    return tiling if tiling.ones_panel else replace(tiling, stack_panels=tiling.value_dim // PANEL_COLUMNS)


def _for_softcap(tiling: ServingVariant) -> ServingVariant:
    """With a tanh each, fewer exponentials overlap the product with V. The widest tiling needs Q's registers for it."""
    is_widest = tiling.dim == 256 and not tiling.fp8_cache
    steps = 0 if is_widest else tiling.q_register_steps
    return replace(tiling, early_exps=min(tiling.early_exps, 16), q_register_steps=steps)


def specialise(tiling: ServingVariant, r: Request) -> ServingVariant:
    variant, cache = (_for_softcap(tiling) if r.options.softcap else tiling).for_request(r), r.cache or CacheLayout()
    return replace(
        variant,
        # The kernel looks for cu_seqlens_q at run time, and its tensor maps describe pages.
        packed=False,
        left_window=variant.left_window or cache.left_padded,
        by_tma=by_tma(r),
        unit_pages=cache.page_size == 1,
        descaled=cache.descaled,
        invariant=is_invariant(r),
        any_scale=variant.any_scale or cache.descaled,
        ones_panel=variant.ones_panel and variant.row_sum,
    )


def covering_set() -> list[ServingVariant]:
    """The tilings as they are mostly used. The narrowest FP8 ones differ only in their sizes, and are left out."""
    fp8 = [replace(tiling, descaled=True, any_scale=True) for tiling in (*_FP8_TILINGS[1:], *_FP8_DECODE_TILINGS[1:])]
    mixed = replace(_TILINGS[1], short_tiles=True)
    decodes = replace(mixed, tall_tiles=False)
    stretched = replace(mixed, stretches=True)
    segmented = (*map(_for_segments, (mixed, decodes, stretched)), _TILINGS[4], _PAIRED_LATENT, fp8[0])
    invariant = [replace(each, invariant=True) for each in segmented]
    gathering = replace(_for_gathering(mixed), by_tma=False, unit_pages=True)
    others_stretched = [replace(each, stretches=True) for each in (gathering, _TILINGS[4], fp8[0])]
    latent = (_LATENT, _PAIRED_LATENT, replace(_PAIRED_LATENT, by_tma=False))
    plain = [*_TILINGS, mixed, decodes, stretched, gathering, *latent, *fp8]
    small = [replace(each, small_batch=True) for each in (mixed, *invariant[:2], _TILINGS[4])]
    capped = [replace(_for_softcap(each), softcap=True) for each in (_TILINGS[1], _TILINGS[4])]
    return [*plain, *others_stretched, *invariant, *small, *capped, replace(_THREE_CONSUMERS, stretches=True)]
