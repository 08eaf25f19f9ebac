// Which rows a tile's number stands for.
//
// Tiles are numbered by sections of heads whose passing rows fit in L2. Within a section, keys go from the first to the
// last and queries from the last to the first, which under a causal mask is longest first.
#pragma once
#include "storage.cuh"

DEVICE const Side& held_side(const Params& p) { return HOLDS_KEYS ? p.k : p.q; }
DEVICE const Side& passing_side(const Params& p) { return HOLDS_KEYS ? p.q : p.k; }
DEVICE int held_heads(const Params& p) { return HOLDS_KEYS ? p.heads / p.heads_per_kv : p.heads; }
DEVICE u32 tile_count(const Params& p) { return u32(held_side(p).slots) * held_heads(p); }

// How far before and after its diagonal a held row meets passing rows.
DEVICE int reach_before(const Params& p) { return HOLDS_KEYS ? p.right : p.left; }
DEVICE int reach_after(const Params& p) { return HOLDS_KEYS ? p.left : p.right; }

// False for a spare slot between packed sequences.
DEVICE bool describe(Tile& tile, const Params& p, u32 number) {
  // A dense batch counts as more heads. The last section takes the remainder too: a wide one ends the launch evenly.
  const u32 heads = held_heads(p) * (PACKED ? 1 : p.batch), slots = held_side(p).slots / (PACKED ? 1 : p.batch);
  const u32 first_head = min(number / (p.section_heads * slots), heads / p.section_heads - 1) * p.section_heads;
  const u32 width = heads - first_head < 2u * p.section_heads ? heads - first_head : p.section_heads;
  number -= first_head * slots;
  const int slot = HOLDS_KEYS ? number / width : slots - 1 - number / width;
  const u32 batch_head = first_head + number % width;
  const int index = PACKED ? owner_of(held_side(p), p.batch, slot) : batch_head / held_heads(p);
  const int head = batch_head % held_heads(p);

  const Sequence held = sequence_of(held_side(p), index);
  const int row = (slot - (PACKED ? held.first_slot : 0)) * SLOT_ROWS;
  if (row < 0 || row >= held.length) return false;
  tile.held = origin_of(index, held.start, held.length, row, head);
  tile.rows = held.length - row;
  tile.grad_row = token_of(held_side(p), index, held, row) * held_heads(p) + head;

  const Sequence passing = sequence_of(passing_side(p), index);
  const int query_head = HOLDS_KEYS ? head * p.heads_per_kv : head;
  tile.passing = origin_of(index, passing.start, passing.length, 0, HOLDS_KEYS ? query_head : head / p.heads_per_kv);
  tile.passing_rows = passing.length;
  tile.strip = first_strip(p, query_head, HOLDS_KEYS ? passing.first_slot : held.first_slot + row / SLOT_ROWS);
  if constexpr (ALIBI) tile.slope_at = i64(index) * p.slopes_per_batch + query_head;

  // Rows that meet nothing still get one block, wholly masked. Blocks of queries follow the workspace's slots.
  const int diagonal = row + passing.length - held.length;
  const int first = max(diagonal - reach_before(p), 0);
  const int end = min(diagonal + SLOT_ROWS + reach_after(p), passing.length);
  const int begin = HOLDS_KEYS ? first / BLOCK_ROWS * BLOCK_ROWS : first;
  const int blocks = max((end - begin + BLOCK_ROWS - 1) / BLOCK_ROWS, 1);
  tile.diagonal = diagonal;
  tile.begin = begin;
  tile.end = begin + blocks * BLOCK_ROWS;
  tile.blocks = blocks * (HOLDS_KEYS ? p.heads_per_kv : 1);
  return true;
}

DEVICE u32 draw(const Params& p) { return gridDim.x + atomicAdd(p.tickets + (DQ ? 0 : DK ? 1 : 2), 1); }
