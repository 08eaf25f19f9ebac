// The warps that bring queries, keys and values to shared memory. Each tensor has a warp of its own.
//
// A block of keys comes by TMA, one box for each page, if all of it is in use. Otherwise, and for pages that don't
// suit TMA, it is gathered row by row with cp.async, which writes zeros in place of the rows that may not be read.
#pragma once
#include "common/wgmma.cuh"
#include "sm80/ampere.cuh"
#include "sm90_serving/problem.cuh"

// Copies up to 32 rows into swizzled panels. Lane i gives the address of row i, or null for zeros.
template <int PANELS>
DEVICE void gather_rows(u32 to, int panel_bytes, int rows, const char* own_row, int row_bytes) {
  const int column = lane() % 8 * 16;
  // Several rows' addresses are exchanged at once, so that their latencies overlap.
  constexpr int BATCH = PANELS > 2 ? 1 : 4;
  NO_UNROLL for (int done = 0; done < rows; done += 4 * BATCH) {
    const int first = done + lane() / 8;
    const char* from[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i)
      from[i] = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own_row), first + 4 * i));
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const u32 row = first + 4 * i, place = to + row * ROW_BYTES + (column ^ row % 8 * 16);
      UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        const int at = column + panel * ROW_BYTES;
        cp_async(place + panel * panel_bytes, from[i] + at, from[i] && at < row_bytes);
      }
    }
  }
}

// The warp's one arrival on `barrier` takes effect when all of its cp.async copies have landed.
DEVICE void arrive_after_gathers(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  __syncwarp();
  if (lane() == 0) barrier_arrive(barrier);
}

// A warp must not exit while its cp.async copies are in flight.
DEVICE void wait_for_gathers() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The first part of a split tile tells the merge where its rows' partial results will be.
DEVICE void list_split_rows(const Params& p, const Tile& tile) {
  if (tile.parts == 1 || tile.part) return;
  NO_UNROLL for (int index = fresh_lane(); index < tile.split_rows; index += 32)
    p.split_rows[tile.first_split_row + index] = {tile.row(p, index), tile.slot_of(index), index < tile.rows ? tile.parts : 0};
}

// Fills `to` with rows of the tile, without their first SKIPPED panels.
template <int SKIPPED = 0, int PANELS, int PANEL_BYTES>
DEVICE void load_queries(const Params& p, const Tile& tile, int first_index, char (&to)[PANELS][PANEL_BYTES], Ring<1>& ring,
                         int rows = PANEL_BYTES / ROW_BYTES) {
  ring.wait_until_empty();
  NO_UNROLL for (int first = 0; first < rows; first += 32) {
    const int index = first_index + first + lane();
    const char* row = index < tile.rows ? p.q + tile.row(p, index).offset(p.q_strides) + SKIPPED * ROW_BYTES : nullptr;
    gather_rows<PANELS>(shared_address(to) + first * ROW_BYTES, PANEL_BYTES, min(rows, 32), row, 2 * p.head_dim - SKIPPED * ROW_BYTES);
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
  asm volatile(LOAD_BOX ".L2::cache_hint [%6], " BOX ", [%7], %8;" ::BOX_OPERANDS, "r"(to), "r"(barrier), "l"(policy) : "memory");
}

// The cache of keys, or of values.
struct CacheTensor {
  const TensorMap& map;
  const char* const& data;
  const Strides& strides;
  const int& dim;
};

DEVICE CacheTensor keys_of(const Params& p) { return {p.k_map, p.k, p.k_strides, p.head_dim}; }
DEVICE CacheTensor values_of(const Params& p) { return {p.v_map, p.v, p.v_strides, p.value_dim}; }

DEVICE const int* table_entry(const Params& p, const Tile& tile, int key) {
  return p.block_table + i64(tile.batch) * p.table_width + p.by_page_size(key);
}

// The page that holds a key. Like the lengths, it is clamped.
DEVICE int page_of(const Params& p, const Tile& tile, int key) {
  const int* entry = p.block_table ? table_entry(p, tile, key) : p.cache_batch_idx + tile.batch;
  return p.block_table || p.cache_batch_idx ? clamp(__ldg(entry), 0, p.cache_entries - 1) : tile.batch;
}

DEVICE int row_in_page(const Params& p, int key) { return key - p.by_page_size(key) * p.page_size; }

// Lane i looks up the page of a block's box i.
DEVICE int page_of_own_box(const Params& p, const Tile& tile, int key) {
  return page_of(p, tile, key + min(lane() * p.box_rows, BLOCK_KEYS - 1));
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

// Planning takes several microseconds, in which HBM would be idle. So two other warps bring one head's block of keys
// and of values to L2. The blocks are spread evenly over a sequence, so that all of its parts gain.
DEVICE void prefetch_cache(const Params& p, int warp) {
  if (LATENT || !p.box_rows || warp >= 2) return;
  const bool keys = warp == 0;
  const u32 sequence = blockIdx.x / p.kv_heads, turn = sequence / p.batch, turns = max(gridDim.x / (p.batch * p.kv_heads), 1);
  Tile tile;
  tile.batch = sequence % p.batch, tile.kv_head = blockIdx.x % p.kv_heads;
  const Sequence s = Sequence::read(p, tile.batch);
  const int stride = max(u32(s.end_key - s.first_key) / BLOCK_KEYS / turns, 1);
  const int key = (s.end_key / BLOCK_KEYS - 1 - int(turn) * stride) * BLOCK_KEYS;
  if (uniform(key < s.first_key || !s.seq_q)) return;
  const int columns = (keys ? p.head_dim : p.value_dim) / (FP8_CACHE ? 2 : 1);
  for_each_box(p, tile, key, page_of_own_box(p, tile, key), [&](int, Origin at) {
    NO_UNROLL for (int column = 0; column < columns; column += PANEL_COLUMNS) tma_prefetch(keys ? p.k_map : p.v_map, column, at);
  });
}

template <int STAGES, int PANELS>
DEVICE void load_by_tma(const Params& p, const Tile& tile, CacheTensor cache, int key, u32 to, Ring<STAGES>& ring) {
  // The table is read first, so that its latency passes while the buffer is still in use.
  const int own_page = page_of_own_box(p, tile, key);
  ring.wait_until_empty();
  if (elect_one()) barrier_expect(ring.full(), PANELS * BLOCK_KEYS * ROW_BYTES);
  // Keys that are marked to leave L2 first come from HBM a tenth faster.
  const u64 policy = uniform(tile.streams) ? evict_first() : evict_normal();
  for_each_box(p, tile, key, own_page, [&](int row, Origin at) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
      tma_load(to + (panel * BLOCK_KEYS + row) * ROW_BYTES, cache.map, panel * PANEL_COLUMNS, at, ring.full(), policy);
  });
}

// GATHER_WARPS warps share out the block's rows, 32 at a time.
template <int STAGES, int PANELS>
DEVICE void load_by_gather(const Params& p, const Tile& tile, CacheTensor cache, int key, u32 to, Ring<STAGES>& ring, int warp) {
  const auto page_if_used = [&](int row) {
    return row < BLOCK_KEYS && key + row >= tile.first_key && key + row < tile.end_key ? page_of(p, tile, key + row) : -1;
  };
  constexpr int STEP = 32 * GATHER_WARPS, GROUPS = (BLOCK_KEYS + STEP - 1) / STEP;
  int pages[GROUPS];
  UNROLL for (int group = 0; group < GROUPS; ++group) pages[group] = page_if_used(STEP * group + 32 * warp + lane());
  // With tiny pages, each block has its own lines of the table.
  if (p.block_table && 32 * lane() < BLOCK_KEYS) prefetch_l2(table_entry(p, tile, max(key - 2 * BLOCK_KEYS + 32 * lane(), 0)));
  ring.wait_until_empty();
  NO_UNROLL for (int first = 32 * warp; first < BLOCK_KEYS; first += STEP) {
    const Row row{pages[0], row_in_page(p, key + first + lane()), tile.kv_head};
    const char* from = pages[0] < 0 ? nullptr : cache.data + row.offset(cache.strides);
    UNROLL for (int group = 1; group < GROUPS; ++group) pages[group - 1] = pages[group];
    gather_rows<PANELS>(to + first * ROW_BYTES, BLOCK_KEYS * ROW_BYTES, min(BLOCK_KEYS - first, 32), from, cache.dim * (FP8_CACHE ? 1 : 2));
  }
  arrive_after_gathers(ring.full());
}

// The warp that `asks` tells the scheduler when to draw the next item.
template <int STAGES, int PANELS>
DEVICE void load_cache(const Params& p, Schedule& schedule, CacheTensor cache, char (&buffers)[STAGES][PANELS][BLOCK_KEYS * ROW_BYTES],
                       RingBarriers<STAGES>& barriers, bool asks, int warp = 0) {
  Ring<STAGES> ring(barriers);
  for_each_tile(schedule, [&](const Tile& tile) {
    int key = uniform(tile.last_key);
    NO_UNROLL for (int left = uniform(tile.blocks); left; --left, key -= BLOCK_KEYS, ring.advance()) {
      // Asking two blocks ahead hides the scheduler's latency. Asking sooner would balance the blocks worse.
      if (asks && left == min(tile.blocks, 2) && lane() == 0) barrier_arrive(shared_address(&schedule.wanted));
      const u32 to = shared_address(buffers) + ring.stage() * sizeof(buffers[0]);
      if (GATHER_WARPS == 1 && p.box_rows && uniform(key >= tile.first_key && key + BLOCK_KEYS <= tile.end_key)) load_by_tma<STAGES, PANELS>(p, tile, cache, key, to, ring);
      else load_by_gather<STAGES, PANELS>(p, tile, cache, key, to, ring, warp);
    }
  });
  wait_for_gathers();
}
