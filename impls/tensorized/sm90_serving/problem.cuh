// What the host asks for, and the tiles that it is cut into.
//
// The query heads that share a KV head share a tile: row r of a sequence is query r / group, of the group's head
// r % group. Keys are counted by their position in the sequence's cache, and blocks of keys start at multiples of
// BLOCK_KEYS. So a block is made of whole pages, and is the same block however the queries were chunked.
#pragma once
#include "common/indexing.cuh"
#include "sm90_serving/cluster.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

// A tile's keys may be split into parts, which different blocks of threads work on. A row's partial result takes one
// slot: its output before the division, and then its RowSums. results.cuh describes the format of FP16_SLOTS.
constexpr int SLOT_QUADS = SLOT_BYTES / sizeof(float4), SUMS_QUAD = VALUE_DIM / (FP16_SLOTS ? 8 : 4);

constexpr int SHORT_ROWS = 16;

// Whether the merge must add pairwise, because blocks may make some of the same sums: see segments.cuh.
constexpr bool PAIRWISE = INVARIANT && !LATENT;

// Whether one block may start a part and another resume it.
constexpr bool HANDOVERS = STRETCHES && INVARIANT;

// Whether the plan may give the halves of a tile's rows to two blocks.
constexpr bool HALVES = TALL_TILES && WARPGROUPS == 2;

// Every launch waits for the plan, so its divisions must be quick. Unlike __fdividef, this ignores denormals.
DEVICE float ratio(float dividend, float divisor) { return dividend * reciprocal(divisor); }

// It is exact for dividends under 2^20, and has a third of a division's instructions.
DEVICE u32 small_quotient(u32 dividend, u32 divisor) { return ratio(dividend + 0.5f, divisor); }

DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// An arrival doesn't wait for the warp's loads from shared memory, so without the fence a copy can overtake them.
template <class AnyRing>
DEVICE void release_after_loads(AnyRing& ring) {
  fence_proxy_async();
  __syncwarp();
  ring.release();
}

// Row r of page n starts `(n * page + r * row) * unit` bytes into the cache. No unit: that index doesn't fit in 32 bits.
struct RowIndexing {
  u32 unit, page, row;
};

struct BlockWeights;
struct SequencePlan;
struct SplitRow;

// Checked against variant.py. Optional arrays are null where absent.
struct Params {
  TensorMap k_map, v_map;
  const char *q, *k, *v;
  char* out;
  float* lse;
  const float *alibi_slopes, *sinks, *k_descale, *v_descale;
  const int *cu_seqlens_q, *cache_seqlens, *block_table, *cache_batch_idx, *cache_leftpad;
  SequencePlan* plans;
  SplitRow* split_rows;
  float4 *slots, *stacks, *handovers;  // see results.cuh, segment_sum.cuh and handover.cuh
  u32* counters;                       // see Counter
  Strides q_strides, k_strides, v_strides, out_strides;
  int batch, heads, kv_heads, group, head_dim, value_dim;
  int seq_q;        // of all sequences together, if they are packed
  int least_q, most_q;  // a sequence with fewer or more queries is left to another launch
  int seq_k;        // the most keys that a sequence can have
  int left, right;  // the window; an open side is longer than any sequence
  int slopes_per_batch;
  int cache_entries, page_size, table_width;  // an unpaged cache has one page for each sequence
  int box_rows;                               // how many keys one TMA copy takes
  int appended;                               // keys in the cache that cache_seqlens doesn't count yet
  int section_keys;                           // how many keys, over all heads, fit in L2 together
  int own_plans;                              // how far apart the blocks' copies of `plans` are; 0 if they share one
  int optional_slots;                         // for the splits that the plan is free to leave out
  int all_slots;                              // those, and the slots of tiles whose every segment is a part
  int most_segments;                          // of a tile, if INVARIANT
  float scale;          // for softcap, the factor inside tanh; otherwise in log2 units
  float cap;            // in log2 units
  Divider by_group, by_page_size;
  RowIndexing k_indexing, v_indexing;
  BlockWeights* weights;  // two_pass.cu's workspace
  bool* took_two_passes;  // what it tells latent.cu, if that is launched after it
  int all_weights;        // how many blocks' weights there is room for
};

// They are zero before and after a launch.
// ITEMS_TAKEN is one counter for each queue of plan.cuh, and HANDED_OVER a flag for each handover.
// two_pass.cu has no handovers, and keeps its SegmentCounters in their place.
enum Counter { ITEMS_TAKEN, STRETCHES_TAKEN = 2, BLOCKS_FINISHED, ROWS_LISTED, PARTS_FINISHED, HANDED_OVER = 32, OF_SEGMENTS = 32 };

// Two counts that stay under 2^32 are summed as one number.
DEVICE u64 pair_of(u32 low, u32 high) { return u64(high) << 32 | low; }

// ROWS_LISTED and PARTS_FINISHED, as a pair. The merge waits for both.
DEVICE u64* merge_progress(const Params& p) { return reinterpret_cast<u64*>(p.counters + ROWS_LISTED); }

DEVICE u64 load_acquire(const u64* counter) {
  u64 count;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(counter) : "memory");
  return count;
}

DEVICE void add_release(u64* counter, u64 count) { asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(count) : "memory"); }

struct BlockRange {
  int first, count;
};

// Cuts blocks of keys into parts. The first ones are a block longer than the rest.
struct EqualParts {
  u32 each, longer;

  DEVICE EqualParts(u32 blocks, u32 parts) : each(blocks / parts), longer(blocks - each * parts) {}
  DEVICE int start_of(u32 part) const { return part * each + min(part, longer); }
};

struct alignas(16) Sequence {
  int start_q, seq_q;
  int first_key, end_key;  // no query sees a key outside this range, whose pages may be unwritten or freed

  // Lengths come from device memory, unchecked. Clamped, they can never lead outside the tensors.
  static DEVICE Sequence read(const Params& p, int batch) {
    int start_q = 0, seq_q = p.seq_q;
    if (p.cu_seqlens_q) {
      start_q = clamp(p.cu_seqlens_q[batch], 0, p.seq_q);
      seq_q = clamp(p.cu_seqlens_q[batch + 1], start_q, p.seq_q) - start_q;
      if (FP8_CACHE && (seq_q < p.least_q || seq_q > p.most_q)) seq_q = 0;
    }
    const int end = p.cache_seqlens ? min(clamp(p.cache_seqlens[batch], 0, p.seq_k) + p.appended, p.seq_k) : p.seq_k;
    const int padding = p.cache_leftpad ? clamp(p.cache_leftpad[batch], 0, end) : 0;
    return {start_q, seq_q, max(padding, end - seq_q - p.left), end};
  }

  DEVICE int diagonal() const { return end_key - seq_q; }
  DEVICE int key_blocks() const { return divide_up(end_key - first_key, BLOCK_KEYS); }
  DEVICE int rows(const Params& p) const { return seq_q * p.group; }
  DEVICE int row_tiles(const Params& p) const { return divide_up(rows(p), TILE_ROWS); }

  // The blocks of keys that any row of a tile sees.
  DEVICE BlockRange blocks(const Params& p, int row_tile) const {
    // A latent sequence must be cut at the same keys whether or not clusters share its tiles.
    constexpr int ROWS = LATENT && INVARIANT ? 128 : TILE_ROWS;
    const int first_row = u32(row_tile * TILE_ROWS) / ROWS * ROWS, last_row = first_row + min(rows(p) - first_row, ROWS) - 1;
    const int begin = max(diagonal() + int(p.by_group(first_row)) - p.left, first_key);
    const int end = min(diagonal() + int(p.by_group(last_row)) + p.right + 1, end_key);
    const int first = u32(begin) / BLOCK_KEYS;
    return {first, end > begin ? divide_up(end, BLOCK_KEYS) - first : 0};
  }
};

// A row of the query, the output and the LSE.
struct Row {
  int batch, token, head;  // if the sequences are packed, batch is 0 and the token is counted over all of them

  DEVICE i64 offset(const Strides& strides) const { return batch * strides.batch + token * strides.row + head * strides.head; }
};

// Says where to find the partial results of a row whose keys were split. They take consecutive slots.
struct alignas(16) SplitRow {
  Row row;
  int first_slot, parts;  // no parts: there is no such row
  float v_descale;
};

// Two tiles may share a part. One has its last keys and hands it over, in the middle of a segment. The other resumes it.
// It is all in one word, because the products leave little time for loads from shared memory.
struct HandoverRole {
  int bits;  // 0 for a whole part

  static DEVICE HandoverRole of(bool resumes, u32 segment, u32 handover) { return {int(1 + resumes + 4 * (segment + MOST_SEGMENTS * handover))}; }
  DEVICE bool hands_over() const { return bits & 1; }
  DEVICE bool resumes() const { return bits & 2; }
  DEVICE u32 segment() const { return u32(bits) / 4 % MOST_SEGMENTS; }
  DEVICE u32 handover() const { return u32(bits) / 4 / MOST_SEGMENTS * CLUSTER + cluster_rank(); }
};

// One item of work: up to TILE_ROWS rows of one KV head, and one part of their keys. The last block is taken first.
struct alignas(16) Tile {
  int blocks;    // 0: there is no more work
  int last_key;  // where the last block starts
  int first_key, end_key;
  int diagonal;  // the key on the diagonal of the sequence's first query
  int first_row, rows;
  int batch, start_q, kv_head;
  int part, parts;
  int first_slot, first_split_row, split_rows;
  float scale, v_descale;
  int segment_step, segment_start;  // see BlockCursor; no step: the part is one segment
  bool paired;                      // whether it takes all of the consumers
  bool streams;                     // whether its keys are marked to leave L2 first
  HandoverRole role;

  DEVICE bool is_segmented() const { return INVARIANT && uniform(segment_step); }
  DEVICE HandoverRole own_role() const { return {HANDOVERS ? uniform(role.bits) : 0}; }
  DEVICE int slot_of(int index) const { return first_slot + index * parts + part; }

  DEVICE void read_descales(const Params& p) {
    if constexpr (!DESCALED) return;
    const auto descale = [&](const float* factors) { return factors ? factors[i64(batch) * p.kv_heads + kv_head] : 1; };
    scale = p.scale * descale(p.k_descale), v_descale = descale(p.v_descale);
  }

  // Rows past the end stand for the last one.
  DEVICE int row_number(int index) const { return first_row + min(index, rows - 1); }
  DEVICE int diagonal_of(const Params& p, int index) const { return diagonal + p.by_group(row_number(index)); }

  DEVICE Row row(const Params& p, int index) const {
    const int number = row_number(index), query = p.by_group(number);
    return {p.cu_seqlens_q ? 0 : batch, start_q + query, (kv_head - query) * p.group + number};
  }
};

// Where there are fewer items than blocks, evenly spaced draws get an item, and the others none. Left to the first
// blocks to draw, the items can take a third longer, probably because those blocks share a few GPCs' bandwidth.
struct Spread {
  static constexpr u32 NO_ITEM = 1u << 31;

  u32 items;  // 0: every draw is an item's number

  static DEVICE Spread of(u32 all_items) { return {all_items < cluster_count() ? all_items : 0}; }
  DEVICE u32 draws(u32 all_items) const { return items ? cluster_count() : all_items; }

  DEVICE u32 item_of(u32 drawn) const {
    if (!items) return drawn;
    const u32 item = small_quotient(drawn * items, cluster_count());
    return (drawn + 1) * items >= (item + 1) * cluster_count() ? item : NO_ITEM;
  }
};

// What the planner and the scheduler share with the other warps of their block.
struct Schedule {
  static constexpr int STAGES = 4;
  Tile tiles[STAGES];
  RingBarriers<STAGES> ring;
  u64 wanted;  // the loader of keys arrives here when it is about to need the next tile
  Broadcast draws;
  int first_queue;
  int first_batch;  // the first sequence of the first item
  u32 first_item;
  Spread spread;
  u32 width;                      // the tiles of each sequence, if the batch is cut into stretches; or else 0
  int all_parts, all_split_rows;  // over all tiles that are split
  int most_parts;                 // of any tile
  bool rehearses;                 // see finish.cuh
  int own_parts;                  // how many of those parts this block took

  DEVICE void init(int reader_warps) {
    ring.init(reader_warps);
    barrier_init(shared_address(&wanted), 1);
    draws.init();
    own_parts = 0;
  }
};

// Only the first block of a cluster draws, and `Schedule::draws` tells the other.
DEVICE u32 draw_item(const Params& p, int counter) { return cluster_rank() ? 0 : atomicAdd(p.counters + counter, 1); }

// Calls `work` with each of the block's tiles in turn. Every warp that reads tiles must do so.
template <class Work>
DEVICE void for_each_tile(Schedule& schedule, Work work) {
  for (Ring<Schedule::STAGES> ring(schedule.ring);; __syncwarp(), ring.release()) {
    ring.wait_until_full();
    const Tile& tile = schedule.tiles[ring.stage()];
    if (!uniform(tile.blocks)) return;
    work(tile);
  }
}
