// One warp of each persistent block decides which tile comes next.
//
// Tiles are numbered by sections of heads whose keys and values fit in L2, and within a section from the last rows
// to the first, which under a causal mask is longest first.
#pragma once
#include "sm90_forward/problem.cuh"

struct Sequence {
  int start_q, seq_q, start_k, seq_k;

  DEVICE u32 row_tiles() const { return (seq_q + TILE_ROWS - 1u) / TILE_ROWS; }
};

// Offsets come from device memory, unchecked: clamped, they can never lead outside the tensors.
DEVICE Sequence packed_sequence(const Params& p, int index) {
  const int start_q = min(max(p.cu_seqlens_q[index], 0), p.seq_q), start_k = min(max(p.cu_seqlens_k[index], 0), p.seq_k);
  return {start_q, min(max(p.cu_seqlens_q[index + 1], start_q), p.seq_q) - start_q,
          start_k, min(max(p.cu_seqlens_k[index + 1], start_k), p.seq_k) - start_k};
}

// Walks through packed sequences, 32 at a time. Tile numbers only grow, so it never turns back.
struct SequenceCursor {
  int index = 0;
  u32 first_tile = 0;

  DEVICE bool seek(const Params& p, u32 number) {
    while (index < p.batch) {
      const u32 end = sum_up_to_lane<u32>(index + lane() < p.batch ? packed_sequence(p, index + lane()).row_tiles() * p.heads : 0);
      const int passed = __popc(__ballot_sync(ALL_LANES, first_tile + end <= number));
      if (passed) first_tile += __shfl_sync(ALL_LANES, end, passed - 1);
      index += passed;
      if (passed < 32) return true;
    }
    return false;
  }
};

// Fills in the tile that has this number among `heads` heads of equal length: those of one packed sequence, or of a
// whole dense batch.
DEVICE void describe(Tile& tile, const Params& p, Sequence s, int batch, u32 heads, u32 number) {
  // The last section takes the remainder too: a wide one ends the launch evenly.
  const u32 section = min(max(p.section_keys / max(s.seq_k, 1), 1), heads / p.group) * p.group;
  const u32 first_head = min(number / (section * s.row_tiles()), heads / section - 1) * section;
  const u32 width = heads - first_head < 2 * section ? heads - first_head : section;
  number -= first_head * s.row_tiles();
  const int row = (s.row_tiles() - 1 - number / width) * TILE_ROWS;
  u32 head = first_head + number % width;
  if constexpr (!PACKED) batch = head / p.heads, head %= p.heads;

  // Rows that see no key still get one block, wholly masked.
  const int offset = s.seq_k - s.seq_q;
  const int first_seen = max(row + offset - p.left, 0);
  const int begin = first_seen - first_seen % (QUANTIZED ? BLOCK_KEYS : DROPOUT ? 16 : 1);
  const int end = min(min(row + TILE_ROWS, s.seq_q) + offset + p.right, s.seq_k);
  tile.blocks = max((end - begin + BLOCK_KEYS - 1) / BLOCK_KEYS, 1);
  tile.last_key = begin + (tile.blocks - 1) * BLOCK_KEYS;
  // The block that is taken first sets the row maxima, so under a window it should reach back to the first row's keys.
  if constexpr (LEFT_WINDOW && !QUANTIZED && !DROPOUT)
    tile.last_key = max(end - tile.blocks * BLOCK_KEYS, max(offset - p.left, 0)) + (tile.blocks - 1) * BLOCK_KEYS;
#if FLEX && SPARSE
  tile.blocks = listed_rows(p.flex.tiles.of(batch, head, row)) / BLOCK_KEYS, tile.last_key = (tile.blocks - 1) * BLOCK_KEYS;
#endif
  tile.diagonal = row + offset;
  tile.keys = s.seq_k;
  tile.rows = s.seq_q - row;
  tile.q = origin_of(batch, s.start_q, s.seq_q, row, head);
  tile.kv = origin_of(batch, s.start_k, s.seq_k, 0, head / p.group);
  const i64 earlier_rows = PACKED ? 0 : i64(batch) * p.seq_q;
  tile.out_row = (earlier_rows + s.start_q + row) * p.heads + head;
  tile.lse_row = earlier_rows * p.heads + i64(head) * p.seq_q + s.start_q + row;
  if constexpr (ALIBI) tile.slope = p.alibi_slopes[i64(batch) * p.slopes_per_batch + head] * 1.4426950408889634f;
  if constexpr (SINKS) tile.sink = p.sinks[head];
  if constexpr (DROPOUT) tile.row = row, tile.dropout = DropoutMask::of(*p.dropout_seed, batch * p.heads + head);
}

// The number of this block's tile in a round after the first.
DEVICE u32 next_tile(const Params& p, u32 round) {
  if (!p.tile_counter) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  return gridDim.x + uniform(lane() == 0 ? atomicAdd(p.tile_counter, 1) : 0);
}

DEVICE void schedule_tiles(const Params& p, TileQueue& queue) {
  SequenceCursor cursor;
  u32 round = 0;
  for (u32 number = blockIdx.x;; number = next_tile(p, ++round)) {
    const Sequence dense{0, p.seq_q, 0, p.seq_k};
    const bool found = PACKED ? cursor.seek(p, number) : number < dense.row_tiles() * p.batch * p.heads;
    if (lane() == 0) {
      Tile& tile = queue.tiles[round % TileQueue::LENGTH];
      if (!found) tile.blocks = 0;
      else if (PACKED) describe(tile, p, packed_sequence(p, cursor.index), cursor.index, p.heads, number - cursor.first_tile);
      else describe(tile, p, dense, 0, p.batch * p.heads, number);
      queue.publish(round);
    }
    __syncwarp();
    if (!found) break;
    queue.wait_until_asked_after(round);
  }
  // The last block to run out of tiles leaves both counters at zero.
  if (p.tile_counter && lane() == 0 && atomicInc(p.tile_counter + 1, gridDim.x - 1) == gridDim.x - 1) p.tile_counter[0] = 0;
}
