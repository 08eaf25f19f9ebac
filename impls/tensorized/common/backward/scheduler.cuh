// Which rows a tile's number stands for.
//
// Work is numbered by sections of heads whose streamed rows fit in L2. Within a section, keys go from the first to the
// last and queries from the last to the first, which under a causal mask is longest first.
//
// Tiles that run together should stream the same rows at the same time, or those fall out of L2. So under a causal mask
// a piece of work is a pair of tiles, a long and a short one, and all pairs take equally long. The long tile starts at
// the end that all tiles share, and the short one finishes there.
//
// So that the launch ends evenly, the last section may be wider, and the work from `first_split` on has `most_parts`
// numbers for each piece. A tile's blocks are dealt out to its parts in turn, and tensorized_combine adds their results.
#pragma once
#include "common/backward/tile.cuh"

DEVICE const SeqInfo& resident_side(const Params& p) { return KEYS_RESIDENT ? p.k : p.q; }
DEVICE const SeqInfo& streamed_side(const Params& p) { return KEYS_RESIDENT ? p.q : p.k; }

// The window around a resident row's diagonal, counted in streamed rows.
DEVICE int window_before(const Params& p) { return KEYS_RESIDENT ? p.right : p.left; }
DEVICE int window_after(const Params& p) { return KEYS_RESIDENT ? p.left : p.right; }

// Fills in all but the tile's blocks. Returns false for a spare slot between packed sequences, and for the missing
// partner of a middle tile.
DEVICE bool locate(Tile& tile, const Params& p, u32 number, bool is_partner) {
  // A dense batch counts as more heads.
  const Schedule& s = p.schedule;
  const u32 heads = p.grad_heads * (PACKED ? 1 : p.batch), slots = unit_slots<RESIDENT_ROWS>(resident_side(p));
  const u32 first_head = min(s.by_section_pieces(number) * s.section_heads, s.last_section);
  const u32 width = first_head == s.last_section ? heads - first_head : s.section_heads;
  number -= first_head * ((slots + s.paired) >> s.paired);
  const u32 rank = number / width;
  if (is_partner && 2 * rank + 1 == slots) return tile.unit = NO_UNIT, false;
  const int slot = KEYS_RESIDENT != is_partner ? rank : slots - 1 - rank;
  const u32 batch_head = first_head + number % width;
  const int index = PACKED ? owner_of<RESIDENT_ROWS>(resident_side(p), p.batch, slot) : batch_head / p.grad_heads;
  const int head = batch_head % p.grad_heads;
  tile.unit = batch_head;

  const Sequence resident = sequence_of<RESIDENT_ROWS>(resident_side(p), index);
  const int row = (slot - (PACKED ? resident.first_slot : 0)) * RESIDENT_ROWS;
  if (row < 0 || row >= resident.length) return false;
  tile.resident = origin_of(index, resident.start, resident.length, row, head);
  tile.row = row;
  tile.rows = resident.length - row;
  tile.grad_row = token_of(resident_side(p), index, resident, row) * p.grad_heads + head;

  const Sequence streamed = sequence_of(streamed_side(p), index);
  const int query_head = KEYS_RESIDENT ? head * p.group : head;
  tile.streamed = origin_of(index, streamed.start, streamed.length, 0, KEYS_RESIDENT ? query_head : head / p.group);
  tile.streamed_rows = streamed.length;
  tile.diagonal = row + streamed.length - resident.length;
  tile.strip = first_strip(p, query_head, KEYS_RESIDENT ? streamed.first_slot : resident.first_slot + row / SLOT_ROWS);
  if constexpr (ALIBI) tile.slope_at = i64(index) * p.slopes_per_batch + query_head;
  if constexpr (DROPOUT) tile.dropout_head = index * p.heads + query_head, tile.dropout_seed = *p.dropout_seed;
  return true;
}

// With `part_by_head`, all tiles are split, a part is one query head, and a section is one KV head. Its tiles' first
// parts are then taken first, so that only one query head's rows are wanted at a time.
DEVICE u32 in_order_of_parts(const Params& p, u32 number) {
  const Schedule& s = p.schedule;
  const u32 query_head = s.by_section_pieces(number), section = s.by_most_parts(query_head);
  const u32 piece = number - (query_head - section) * unit_slots<RESIDENT_ROWS>(resident_side(p));
  return (piece - section) * s.most_parts + query_head;
}

// With pairs, the lowest bit of `number` chooses the tile. Returns false if there is nothing to do for this number.
DEVICE bool describe(Tile& tile, const Params& p, u32 number) {
  const Schedule& s = p.schedule;
  const u32 is_partner = number & s.paired;
  number >>= s.paired;
#if FLEX && SPARSE
  if (s.part_by_head) number = in_order_of_parts(p, number);
#endif
  tile.part = -1;
  if (number >= s.first_split) {
    const u32 piece = s.by_most_parts(number - s.first_split);
    tile.part = number - s.first_split + (piece * s.paired + is_partner) * s.most_parts;
    number = s.first_split + piece;
  }
  tile.row_step = KEYS_RESIDENT != is_partner ? -BLOCK_ROWS : BLOCK_ROWS;
  const bool exists = locate(tile, p, number, is_partner);
  asm volatile("" ::: "memory");  // The loader has too few registers to keep all that.

  // Rows with an empty window still get one block, wholly masked. Blocks of queries follow the workspace's slots.
  constexpr int ALIGNMENT = KEYS_RESIDENT ? BLOCK_ROWS : DROPOUT ? 16 : 1;
#if FLEX && SPARSE
  // The position of a tile that doesn't exist is whatever shared memory held, and must not be used as an index.
  const int begin = 0, end = exists ? listed_rows(p.flex.tiles.of(tile.resident.batch, tile.resident.head, tile.row)) : 0;
#else
  const int begin = max(tile.diagonal - window_before(p), 0) / ALIGNMENT * ALIGNMENT;
  const int end = min(tile.diagonal + RESIDENT_ROWS + window_after(p), tile.streamed_rows);
#endif
  const u32 head_blocks = max((end - begin + BLOCK_ROWS - 1) / BLOCK_ROWS, 1);
  const u32 group = KEYS_RESIDENT ? p.group : 1, blocks = head_blocks * group;
  tile.begin = begin, tile.span = head_blocks * BLOCK_ROWS;
  u32 part = 0, parts = exists;
  if (tile.part >= 0) {
    part = tile.part - s.by_most_parts(tile.part) * s.most_parts;
    parts *= min(max(s.by_least_part_blocks(blocks), 1u), s.most_parts);
    if (part == 0) p.split_tiles[s.by_most_parts(tile.part)] = {tile.grad_row, tile.rows, int(parts)};
    if (parts == 1) tile.part = -1;
  } else if (BACKGROUND && !exists && tile.unit < p.background_units) {
    atomicAdd(&p.progress[tile.unit].retired_strips, SLOT_STRIPS);
  }
  if (part >= parts) return false;
  tile.blocks = (blocks - part + parts - 1) / parts;
  tile.step = {int(parts / group * tile.row_step), int(parts % group)};
  tile.first = {int(part / group * tile.row_step), int(part % group)};
  asm volatile("" ::: "memory");

  // Under a sliding window, tiles end at different rows. Each starts a whole number of spans before the sequence's end,
  // and wraps around, so that neighbours still stream the same rows at the same time.
  const int last = tile.begin + tile.span - BLOCK_ROWS;
#if FLEX && SPARSE
  const int last_row = last_row_in_window(p.flex.tiles.of(tile.resident.batch, tile.resident.head, tile.row),
                                          tile.row ? p.flex.tiles.tile_step : 0, last, tile.streamed_rows);
#else
  const int last_row = last;
#endif
  const u32 after = KEYS_RESIDENT ? max(tile.streamed_rows - 1 - last_row, 0) / BLOCK_ROWS * BLOCK_ROWS : 0;
  const int start = tile.row_step > 0 ? tile.begin : last - (tile.span - after % tile.span) % tile.span;
  tile.first.row = tile.wrapped(start + tile.first.row);
  return true;
}

// The number that follows `number` for this block.
DEVICE u32 next_tile(const Params& p, u32 number) {
  if (~number & p.schedule.paired) return number + 1;
  return (p.schedule.blocks + atomicAdd(p.counters + (DQ ? 0 : DK ? 1 : 2), 1)) << p.schedule.paired;
}
