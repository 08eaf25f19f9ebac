"""Plans the order of a pass's tiles, which of them are split, and what is left to the background.

Times are counted in streamed blocks. The constants were measured on an H200.
"""

import math
import operator
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from attnbench.impls.tensorized.common.backward.variant import PassVariant
from attnbench.impls.tensorized.common.request import ListLengths, Request
from attnbench.impls.tensorized.runtime.params import divider

SECTION_BYTES = 12 * 2**20
"""The streamed rows that are worked on at a time, which must stay in L2. A fused pass writes too, and takes half."""
TAIL = 0.5
"""The last section gives each multiprocessor this share of the longest tile's work. A wider one would overflow L2."""
PAIRED_ROWS = 16384
"""Tiles that stream no more rows than this stay in L2 without pairs, and then end the launch more evenly."""
HEAD_START = 1.75
"""The waves of tiles whose rows are prepared before the first pass starts."""
CONVERTING_SHARE = 0.7
"""Helpers that fall behind still gain by converting dQ alone, if the products leave them this share of their time."""
HEAD_BY_HEAD_BYTES = 32 * 2**20
"""Taking a group's query heads one at a time gains if a head's rows are no more than this, and the group's no fewer."""
_TILE_COST, _COMBINE_COST, _PART_COST = 2.5, 3.0, 0.03
_UNEVEN = 1.5
"""Most packed tokens lie in sequences that are longer than the mean."""
_LEAST_PART_BLOCKS, _MOST_PARTS = 4, 32
_MOST_RESERVED_PARTS = 4096
"""At dim 128 these take 512 MB."""
_EVEN = 0.85
"""Tiles count as equally long if their mean is over this share of the longest."""
_FEW_LONG = 2.5
"""Tiles this much longer than the mean are few, such as those of global tokens."""


def count_slots(request: Request, length: int, rows: int) -> int:
    """See sequence_of() in problem.cuh."""
    return length // rows + request.batch if request.packed else request.batch * -(-length // rows)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The fields that scheduler.cuh reads have the same names there. A piece of work is a tile, or a pair of them."""

    processors: int
    persistent: bool
    heads: int
    """Of the resident side. A dense batch counts as more heads."""
    head_tiles: int
    mean_blocks: float
    paired: bool
    section_heads: int
    last_section: int
    split_pieces: int
    most_parts: int
    least_part_blocks: int
    part_by_head: bool

    @property
    def head_pieces(self) -> int:
        return -(-self.head_tiles // (1 + self.paired))

    @property
    def first_split(self) -> int:
        return self.heads * self.head_pieces - self.split_pieces

    @property
    def split_tiles(self) -> int:
        return self.split_pieces * (1 + self.paired)

    @property
    def blocks(self) -> int:
        parts = self.first_split + self.split_pieces * self.most_parts
        return min(parts, self.processors) if self.persistent else parts

    def values(self) -> dict[str, Any]:
        return vars(self) | {
            "blocks": self.blocks,
            "numbers": (self.first_split + self.split_pieces * self.most_parts) * (1 + self.paired),
            "first_split": self.first_split,
            "by_section_pieces": divider(self.section_heads * self.head_pieces),
            "by_most_parts": divider(self.most_parts),
            "by_least_part_blocks": divider(self.least_part_blocks),
        }


def _sample_blocks(r: Request, variant: PassVariant) -> list[int]:
    """The blocks of up to 64 evenly spaced tiles of one head. Packed sequences are taken to have the mean length."""
    queries, keys = (-(-length // r.batch) if r.packed else length for length in (r.seq_q, r.seq_k))
    resident, streamed, before, after, group = (
        (keys, queries, r.right, r.left, r.group) if variant.keys_resident else (queries, keys, r.left, r.right, 1)
    )
    rows = variant.resident_rows
    diagonals = range(streamed - resident, streamed, rows * -(-resident // (64 * rows)))
    spans = (min(diagonal + rows + after, streamed) - max(diagonal - before, 0) for diagonal in diagonals)
    return [max(-(-span // variant.block_rows), 1) * group for span in spans]


def _best_parts(pieces: int, longest: int, processors: int, *, equal: bool, tiles_each: int = 1) -> int:
    """Into how many parts to split pieces whose lengths are `equal` or fall evenly from `longest` to nothing."""

    def time(parts: int) -> float:
        count, length = pieces * parts, longest / parts
        if equal:
            busy = -(-count // processors) * (length + tiles_each * _TILE_COST)
        else:
            # Taken longest first, every two waves leave the processors level. The rest shows as a ragged end.
            rest = count % (2 * processors)
            ragged = length * rest / count * (1 - rest / (2 * processors))
            busy = count / processors * length / 2 + ragged + max(count / processors, 1) * _TILE_COST
        return busy + (parts > 1) * (_COMBINE_COST + count * tiles_each * _PART_COST)

    most = min(max(longest // (tiles_each * _LEAST_PART_BLOCKS), 1), _MOST_PARTS)
    return min(range(1, most + 1), key=time)


class _Tiles(NamedTuple):
    """A pass's tiles. Lengths are in blocks."""

    total: int
    mean: float
    longest: int
    longest_pair: int


class _Splitting(NamedTuple):
    """How many of the last pieces are split, and into how many parts at most."""

    pieces: int
    parts: int
    least_blocks: int = _LEAST_PART_BLOCKS
    tail_tiles: int = 0
    """The last section has at least this many tiles."""
    paired: bool = False
    by_head: bool = False


def _measure_tiles(r: Request, variant: PassVariant, count: int, lengths: ListLengths | None) -> _Tiles:
    if lengths:
        mean, longest, longest_pair = (each * r.group * variant.slot_rows / variant.block_rows for each in lengths[:3])
        return _Tiles(count, mean, math.ceil(longest), math.ceil(longest_pair))
    blocks = _sample_blocks(r, variant)
    if "key_lists" in r.layouts:
        # A BlockMask's tiles are then taken to be as uneven as causal ones, but in no order that pairs could use.
        return _Tiles(count, max(blocks) / 2, max(blocks), 2 * max(blocks))
    return _Tiles(count, statistics.fmean(blocks), max(blocks), max(map(operator.add, blocks, reversed(blocks))))


def _split_ordered(tiles: _Tiles, variant: PassVariant, heads: int, processors: int) -> _Splitting:
    """For tiles whose lengths are equal, or fall from the first to the last."""
    count, mean, longest, longest_pair = tiles
    if mean > _EVEN * longest:
        return _Splitting(count % processors, _best_parts(count % processors, longest, processors, equal=True))
    needs_pairs = longest * variant.block_rows > PAIRED_ROWS or (count < 4 * processors and longest >= 32)
    if variant.persistent and 2 * mean > 0.9 * longest_pair and needs_pairs:
        pairs = heads * ((count // heads + 1) // 2) % processors
        return _Splitting(pairs, _best_parts(pairs, longest_pair, processors, equal=True, tiles_each=2), paired=True)
    tail_tiles = math.ceil(TAIL * processors * longest / mean)
    parts = _best_parts(count, longest, processors, equal=False) if count < 4 * tail_tiles else 1
    return _Splitting(count, parts, tail_tiles=tail_tiles)


def _split_unordered(tiles: _Tiles, group: int, processors: int) -> _Splitting:
    """For a BlockMask's tiles, of which a long one may come at any place."""
    count, mean, longest, _ = tiles
    share = count * mean / processors
    if longest > share:
        # Only the long tiles are split, but every tile's parts have room in the workspace.
        least_blocks = max(int(share / 5), 2 * _LEAST_PART_BLOCKS)
        parts = min(longest // least_blocks, _MOST_PARTS, max(group, _MOST_RESERVED_PARTS // count))
        return _Splitting(count, parts, least_blocks, math.ceil(TAIL * processors * longest / max(parts, 1) / mean))
    if longest > _FEW_LONG * mean:
        # A wide last section lets them start early.
        return _Splitting(0, 1, tail_tiles=math.ceil(processors * longest / mean))
    return _Splitting(processors // 2, 3 if mean >= 4 * _LEAST_PART_BLOCKS else 1)


def plan_schedule(r: Request, variant: PassVariant, processors: int) -> Schedule:
    sequences = 1 if r.packed else r.batch
    heads = sequences * (r.kv_heads if variant.keys_resident else r.heads)
    resident_rows, streamed_rows = (r.seq_k, r.seq_q) if variant.keys_resident else (r.seq_q, r.seq_k)
    head_tiles = count_slots(r, resident_rows, variant.resident_rows) // sequences
    lengths = r.options.list_lengths if variant.keys_resident else None
    tiles = _measure_tiles(r, variant, heads * head_tiles, lengths)

    # Resident keys stream a whole group's queries, and a group of resident queries shares its keys.
    head_bytes = streamed_rows * (2 * (r.head_dim + r.value_dim) + 4 * r.head_dim * variant.fused)
    fit = max(SECTION_BYTES // (1 + variant.fused) // (head_bytes * (r.group if variant.keys_resident else 1)), 1)
    section = min(fit * (1 if variant.keys_resident else r.group), heads)

    if r.packed:
        # Only the device knows the lengths, so the last tiles are split if they turn out to be long.
        least_blocks = max(int(tiles.total * tiles.mean / processors / 16), 16)
        parts = min(streamed_rows * r.group // (64 * least_blocks), 4)
        split = _Splitting(min(tiles.total, 2 * processors), parts, least_blocks)
    elif lengths and lengths.scattered and r.group > 1 and head_bytes <= HEAD_BY_HEAD_BYTES <= r.group * head_bytes:
        # Scattered lists can't keep in step, so all rows that the running tiles may want must fit in L2.
        split, section = _Splitting(tiles.total, r.group, least_blocks=1, by_head=True), 1
    elif lengths and tiles.longest > (_FEW_LONG if lengths.falling else 1 / _EVEN) * tiles.mean:
        split = _split_unordered(tiles, r.group, processors)
    else:
        split = _split_ordered(tiles, variant, heads, processors)
    return Schedule(
        processors=processors,
        persistent=variant.persistent,
        heads=heads,
        head_tiles=head_tiles,
        mean_blocks=tiles.mean * (_UNEVEN if r.packed else 1),
        paired=split.paired,
        section_heads=section,
        last_section=max(heads - max(-(-split.tail_tiles // head_tiles), section), 0) // section * section,
        split_pieces=split.pieces * (split.parts > 1),
        most_parts=max(split.parts, 1),
        least_part_blocks=split.least_blocks,
        part_by_head=split.by_head,
    )


def plan_background(r: Request, variant: PassVariant, schedule: Schedule) -> dict[str, int]:
    """The members of Params that background.cuh explains. `variant` is the first pass, whose heads are the units."""
    units, section = schedule.heads, schedule.section_heads
    slots = r.group * count_slots(r, r.seq_q, variant.slot_rows) // (1 if r.packed else r.batch)
    products_rows = schedule.head_tiles * (schedule.mean_blocks + _TILE_COST) * variant.block_rows
    # Helpers that can't keep up would stall the products. Those that can still need a head start.
    keeps_up = 0 < slots * variant.helper_rows <= products_rows
    converts = variant.fused and 0 < CONVERTING_SHARE * slots * variant.helper_rows <= products_rows
    wave = schedule.processors / schedule.head_pieces
    head_start = math.ceil(HEAD_START * wave / section) * section
    unsplit = min(schedule.first_split // (schedule.head_pieces * section) * section, schedule.last_section)
    return {
        "units": units,
        "prepared_units": head_start if keeps_up and head_start <= schedule.last_section else units,
        "background_units": unsplit if converts else 0,
        "lookahead_units": math.ceil(wave) + section,
    }
