// The warps that bring queries, keys and values to shared memory. Each tensor has warps of its own.
//
// A block of keys or values comes by TMA, one box for each page, or row by row if the pages don't suit TMA. Values of
// which some are not in use are always gathered, with zeros in place of the unused rows.
#pragma once
#include "sm90_serving/gather.cuh"
#include "sm90_serving/problem.cuh"

// The first part of a split tile tells the merge where its rows' partial results will be.
DEVICE void list_split_rows(const Params& p, const Tile& tile) {
  if (tile.parts == 1 || tile.part || cluster_rank()) return;
  NO_UNROLL for (int index = fresh_lane(); index < tile.split_rows; index += 32)
    p.split_rows[tile.first_split_row + index] = {tile.row(p, index), tile.slot_of(index), index < tile.rows ? tile.parts : 0, tile.v_descale};
  __syncwarp();
  if (fresh_lane() == 0) add_release(merge_progress(p), tile.split_rows);
}

// Fills `to` with rows of the tile, without their first SKIPPED panels. Its last SPARE panels are left alone.
template <int SKIPPED = 0, int SPARE = 0, int PANELS, int PANEL_BYTES>
DEVICE void load_queries(const Params& p, const Tile& tile, int first_index, char (&to)[PANELS][PANEL_BYTES], Ring<1>& ring,
                         int rows = PANEL_BYTES / ROW_BYTES) {
  ring.wait_until_empty();
  NO_UNROLL for (int first = 0; first < rows; first += 32) {
    const int index = first_index + first + fresh_lane();
    const char* row = index < tile.rows ? p.q + tile.row(p, index).offset(p.q_strides) + SKIPPED * ROW_BYTES : nullptr;
    gather_rows<PANELS - SPARE>(shared_address(to) + first * ROW_BYTES, PANEL_BYTES, min(rows, 32), row, 2 * p.head_dim - SKIPPED * ROW_BYTES);
  }
  arrive_after_gathers(ring.full());
  ring.advance();
}

DEVICE u64 evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void tma_load(u32 to, const TensorMap& map, int column, Origin at, u32 barrier, u64 policy) {
#if CLUSTER > 1
  // The box goes to the same place in both blocks, and counts on the barrier of each.
  asm volatile(LOAD_BOX ".multicast::cluster.L2::cache_hint [%6], " BOX ", [%7], %9, %8;" ::BOX_OPERANDS, "r"(to), "r"(barrier), "l"(policy), "h"(short(0b11))
               : "memory");
#else
  asm volatile(LOAD_BOX ".L2::cache_hint [%6], " BOX ", [%7], %8;" ::BOX_OPERANDS, "r"(to), "r"(barrier), "l"(policy) : "memory");
#endif
}

// The cache of keys, or of values.
struct CacheTensor {
  const TensorMap& map;
  const char* const& data;
  const Strides& strides;
  const int& dim;
  const RowIndexing& indexing;
};

DEVICE CacheTensor keys_of(const Params& p) { return {p.k_map, p.k, p.k_strides, p.head_dim, p.k_indexing}; }
DEVICE CacheTensor values_of(const Params& p) { return {p.v_map, p.v, p.v_strides, p.value_dim, p.v_indexing}; }

DEVICE const int* table_entry(const Params& p, const Tile& tile, int key) {
  return p.block_table + i64(tile.batch) * p.table_width + p.by_page_size(key);
}

// The page that holds a key. Like the lengths, it must be clamped before it is used.
DEVICE int unchecked_page(const Params& p, const Tile& tile, int key) {
  const int* entry = p.block_table ? table_entry(p, tile, key) : p.cache_batch_idx + tile.batch;
  return p.block_table || p.cache_batch_idx ? __ldg(entry) : tile.batch;
}

DEVICE int clamp_page(const Params& p, int page) { return clamp(page, 0, p.cache_entries - 1); }

DEVICE int row_in_page(const Params& p, int key) { return key - p.by_page_size(key) * p.page_size; }

// Lane i looks up the page of a block's box i. Boxes after `last_row` get that row's page.
DEVICE int page_of_own_box(const Params& p, const Tile& tile, int key, int last_row = BLOCK_KEYS - 1) {
  return clamp_page(p, unchecked_page(p, tile, key + min(lane() * p.box_rows, last_row)));
}

// One lane calls `copy` with each box's first row in the block, and its place in the cache.
template <class Copy>
DEVICE void for_each_box(const Params& p, const Tile& tile, int key, int own_page, Copy copy) {
  const int head = uniform(tile.kv_head), row_in_first = uniform(row_in_page(p, key));
  int page = __shfl_sync(ALL_LANES, own_page, 0), first = row_in_first;
  NO_UNROLL for (int box = 1, row = 0; row < BLOCK_KEYS; ++box, row += p.box_rows) {
    const Origin at{first, head, page};
    // The next box's page is fetched before this one is issued, which hides the shuffle.
    page = __shfl_sync(ALL_LANES, own_page, box), first = first + p.box_rows < p.page_size ? first + p.box_rows : 0;
    if (elect_one()) copy(row, at);
  }
}

// The block table travels to L2 while the plan is made. Two neighbouring warps of each block take part.
DEVICE void prefetch_table(const Params& p, bool takes_part) {
  const i64 entry = 32 * (i64(threadIdx.x % 64) * gridDim.x + blockIdx.x);
  if (takes_part && entry < i64(p.batch) * p.table_width) prefetch_l2(p.block_table + entry);
}

// Planning takes several microseconds, in which HBM would be idle. So two other warps bring one head's block of keys
// and of values to L2. The blocks are spread evenly over a sequence, so that all of its parts gain.
DEVICE void prefetch_cache(const Params& p, int warp) {
  if (LATENT || !BY_TMA || warp >= 2) return;
  const bool keys = warp == 0;
  const u32 sequence = small_quotient(blockIdx.x, p.kv_heads), turn = small_quotient(sequence, p.batch);
  const u32 turns = max(small_quotient(gridDim.x, p.batch * p.kv_heads), 1);
  Tile tile;
  tile.batch = sequence - turn * p.batch, tile.kv_head = blockIdx.x - sequence * p.kv_heads;
  const Sequence s = Sequence::read(p, tile.batch);
  const int stride = max(u32(s.end_key - s.first_key) / BLOCK_KEYS / turns, 1);
  const int key = (s.end_key / BLOCK_KEYS - 1 - int(turn) * stride) * BLOCK_KEYS;
  if (uniform(key < s.first_key || !s.seq_q)) return;
  const int columns = (keys ? p.head_dim : p.value_dim) / (FP8_CACHE ? 2 : 1);
  for_each_box(p, tile, key, page_of_own_box(p, tile, key), [&](int, Origin at) {
    NO_UNROLL for (int column = 0; column < columns; column += PANEL_COLUMNS) tma_prefetch(keys ? p.k_map : p.v_map, column, at);
  });
}

template <int PANELS, int STAGES>
DEVICE void load_by_tma(const Params& p, const Tile& tile, CacheTensor cache, int key, u32 to, Ring<STAGES>& ring, int first_panel = 0) {
  // Only two_pass.cu loads a ragged latent block this way, which may reach past the table's end.
  // The table is read first, so that its latency passes while the buffer is still in use.
  const int own_page = page_of_own_box(p, tile, key, LATENT && !TWO_PASS ? BLOCK_KEYS - 1 : min(p.seq_k - key, BLOCK_KEYS) - 1);
  ring.wait_until_empty();
  if (elect_one()) barrier_expect(ring.full(), PANELS * BLOCK_KEYS * ROW_BYTES);
  // Keys that are marked to leave L2 first come from HBM a tenth faster.
  const u64 policy = uniform(tile.streams) ? evict_first() : evict_normal();
  for_each_box(p, tile, key, own_page, [&](int row, Origin at) {
    UNROLL for (int first = 0; first < PANELS; first += CLUSTER) {
      const int panel = first + cluster_rank();
      if (panel < PANELS) tma_load(to + (panel * BLOCK_KEYS + row) * ROW_BYTES, cache.map, (first_panel + panel) * PANEL_COLUMNS, at, ring.full(), policy);
    }
  });
}

// GATHER_WARPS warps share out a block's rows, 32 at a time.
constexpr int GATHER_STEP = 32 * GATHER_WARPS, GATHER_ROUNDS = BLOCK_KEYS / GATHER_STEP;
static_assert(BLOCK_KEYS % GATHER_STEP == 0);

DEVICE int row_bytes_of(CacheTensor cache) { return cache.dim * (FP8_CACHE ? 1 : 2); }

// Gathers whole blocks of a tile, from the last to the first.
struct BlockGather {
  const Params& p;
  const RowIndexing& indexing;
  const IndexedGather gather;
  const int* const table;
  const int warp;
  // This lane's row in each round. The table is read a block ahead, since the loader has no time to wait for it.
  u32 indices[GATHER_ROUNDS], next_pages[GATHER_ROUNDS], next_rows[GATHER_ROUNDS];

  DEVICE BlockGather(const Params& p, const Tile& tile, CacheTensor cache, int warp)
      : p(p), indexing(cache.indexing), gather(cache.data + tile.kv_head * cache.strides.head, indexing.unit, row_bytes_of(cache)),
        table(table_entry(p, tile, 0)), warp(warp) {
    if constexpr (!BY_TMA) look_up(tile.last_key);
  }

  // Keys outside the table stand for its last one.
  DEVICE void look_up(int key) {
    UNROLL for (int round = 0; round < GATHER_ROUNDS; ++round) {
      const u32 own = min(u32(key + GATHER_STEP * round + 32 * warp + IndexedGather::own_row()), p.seq_k - 1u);
      next_pages[round] = __ldg(indexed(table, UNIT_PAGES ? own : p.by_page_size(own), sizeof(int)));
      if constexpr (!UNIT_PAGES) next_rows[round] = row_in_page(p, own);
    }
  }

  DEVICE void advance_to(int key) {
    UNROLL for (int round = 0; round < GATHER_ROUNDS; ++round) {
      const u32 page = min(next_pages[round], p.cache_entries - 1u);
      indices[round] = UNIT_PAGES ? page : page * indexing.page + next_rows[round] * indexing.row;
    }
    look_up(key - BLOCK_KEYS);
  }

  template <int PANELS, int STAGES>
  DEVICE void load(u32 to, Ring<STAGES>& ring) const {
    ring.wait_until_empty();
    UNROLL for (int round = 0; round < GATHER_ROUNDS; ++round)
      gather.copy<PANELS>(to + (GATHER_STEP * round + 32 * warp) * ROW_BYTES, BLOCK_KEYS * ROW_BYTES, indices[round]);
    arrive_after_gathers(ring.full());
  }
};

DEVICE bool is_used(const Tile& tile, int key) { return key >= tile.first_key && key < tile.end_key; }

// It suits any block and any strides.
template <int PANELS, int STAGES>
DEVICE void load_used_rows(const Params& p, const Tile& tile, CacheTensor cache, int key, u32 to, Ring<STAGES>& ring, int warp, int first_panel = 0) {
  key += fresh_lane();
  int pages[GATHER_ROUNDS];
  UNROLL for (int round = 0; round < GATHER_ROUNDS; ++round) {
    const int own = key + GATHER_STEP * round + 32 * warp;
    pages[round] = is_used(tile, own) ? unchecked_page(p, tile, own) : 0;
  }
  ring.wait_until_empty();
  NO_UNROLL for (int first = 32 * warp; first < BLOCK_KEYS; first += GATHER_STEP) {
    const Row row{clamp_page(p, pages[0]), row_in_page(p, key + first), tile.kv_head};
    const char* from = is_used(tile, key + first) ? cache.data + row.offset(cache.strides) + first_panel * ROW_BYTES : nullptr;
    UNROLL for (int round = 1; round < GATHER_ROUNDS; ++round) pages[round - 1] = pages[round];
    gather_rows<PANELS>(to + first * ROW_BYTES, BLOCK_KEYS * ROW_BYTES, 32, from, row_bytes_of(cache) - first_panel * ROW_BYTES);
    if constexpr (GATHER_ROUNDS == 1) break;
  }
  arrive_after_gathers(ring.full());
}

// A stage's last SPARE panels are left alone.
template <int SPARE = 0, int STAGES, int STAGE_PANELS>
DEVICE void load_cache(const Params& p, Schedule& schedule, CacheTensor cache, char (&buffers)[STAGES][STAGE_PANELS][BLOCK_KEYS * ROW_BYTES],
                       RingBarriers<STAGES>& barriers, bool of_keys, int warp = 0) {
  constexpr int PANELS = STAGE_PANELS - SPARE;
  Ring<STAGES> ring(barriers);
  if constexpr (LATENT && BY_TMA) prefetch_map(cache.map);
  for_each_tile(schedule, [&](const Tile& tile) {
    int key = uniform(tile.last_key);
    BlockGather gather(p, tile, cache, warp);
    NO_UNROLL for (int left = uniform(tile.blocks); left; --left, key -= BLOCK_KEYS, ring.advance()) {
      // Asking for the next tile two blocks ahead hides the scheduler's latency. Asking sooner would balance the blocks worse.
      if (of_keys && warp == 0 && left == min(tile.blocks, 2) && fresh_lane() == 0) barrier_arrive(shared_address(&schedule.wanted));
      const u32 to = shared_address(buffers) + ring.stage() * sizeof(buffers[0]);
      // The mask replaces the scores of unused keys, but a weight of zero would not hide a NaN among the values.
      const bool is_whole = (of_keys && !LATENT) || uniform(key >= tile.first_key && key + BLOCK_KEYS <= tile.end_key);
      if constexpr (!BY_TMA) gather.advance_to(key);
      if (BY_TMA && is_whole) load_by_tma<PANELS>(p, tile, cache, key, to, ring);
      else if (is_whole && cache.indexing.unit) gather.load<PANELS>(to, ring);
      else load_used_rows<PANELS>(p, tile, cache, key, to, ring, warp);
    }
  });
  wait_for_gathers();
}
