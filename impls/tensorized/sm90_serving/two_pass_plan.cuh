// Cuts the two passes of two_pass.cu into items of work. Every warp makes the same plan, with a lane for each sequence.
#pragma once
#include "common/products.cuh"
#include "sm90_serving/segments.cuh"

// What the softmax of a block of keys leaves in a warp's registers. TwoPassVariant counts the same bytes.
struct WarpWeights {
  uint4 weights[SCORES / 8][32];
  float2 sums[32];  // of each thread's own weights
  struct alignas(16) {
    RowPair factors, maxima;
  } quads[8];
};

struct BlockWeights {
  WarpWeights of[4];
};
static_assert(sizeof(BlockWeights) == BLOCK_WEIGHTS_BYTES);

constexpr int VALUE_PANELS = VALUE_DIM / PANEL_COLUMNS;

// One number counts a segment's runs that have ended, and those that have raised a row maximum. The last run often does,
// since many models give their first token a large score. Any other makes the weights of later runs stale.
enum RunCounts : u32 { ENDED = 1, LAST_RAISED = 1 << 10, OTHER_RAISED = 1 << 11, STALE = 1 << 21 };

// Each segment of each tile has these. They are zero before and after a launch.
struct SegmentCounters {
  u64 runs;                 // its RunCounts
  u32 parts[VALUE_PANELS];  // in a tile's first segment: how many have ended, for the slice that starts with each panel
};

// One segment of a tile. Its blocks of keys are numbered in the order in which they are taken, from the last key.
struct TileSegment : Tile {
  BlockWeights* weights;
  SegmentCounters* counters;  // of the tile's first segment
  int opening;                // every row has a key in this many blocks, if it has one at all
  int runs;                   // into how many the first pass cuts it

  DEVICE u64* run_counts() const { return &counters[part].runs; }
  DEVICE int key_of(int block) const { return last_key - block * BLOCK_KEYS; }
};

// Divides `number` by `count`, and returns the remainder.
DEVICE u32 split_off(u32& number, u32 count) {
  const u32 whole = number;
  number = small_quotient(whole, count);
  return whole - number * count;
}

// An item of the first pass is a run of a segment's blocks, and one of the second a slice of a segment's columns.
struct TwoPassPlan {
  const Params& p;
  Sequence sequence;
  int segments;                         // of each of its tiles
  int blocks, runs;                     // the most blocks that any of its segments has, and the runs of each
  u32 end_segment, end_block, end_run;  // of the batch's, it has those from the previous sequence's end to these
  u32 all_segments, all_runs;
  bool takes_batch;  // or else leaves it to latent.cu: see two_pass.py

  DEVICE explicit TwoPassPlan(const Params& p)
      : p(p), sequence(lane() < p.batch ? Sequence::read(p, lane()) : Sequence{}), segments(Segments(p, sequence).count) {
    const u32 row_tiles = sequence.row_tiles(p), own = row_tiles * p.kv_heads * segments;
    blocks = own ? divide_up(max(key_blocks(sequence), 1), segments) : 0;
    end_segment = sum_up_to_lane(own), end_block = sum_up_to_lane(own * blocks);
    const u32 longest = __reduce_max_sync(ALL_LANES, blocks), all_blocks = __reduce_add_sync(ALL_LANES, own * blocks);
    const u32 reads = __reduce_add_sync(ALL_LANES, p.kv_heads * segments * blocks);
    all_segments = __reduce_add_sync(ALL_LANES, own);
    // Without a second launch, only wrong arguments can overfill the workspace.
    const bool fits = all_segments <= p.all_slots / TILE_ROWS && all_blocks <= p.all_weights;
    takes_batch = fits && (!p.took_two_passes || TILE_COST * all_blocks + READ_COST * reads <= 10 * gridDim.x * longest);
    if (!takes_batch) return;

    // The runs are as short as they can be in one wave, so that no block has to load queries twice.
    NO_UNROLL for (u32 length = small_quotient(all_blocks, gridDim.x) + 1;; length += 1 + length / 16) {
      runs = small_quotient(blocks + length - 1, length), all_runs = __reduce_add_sync(ALL_LANES, own * runs);
      if (all_runs <= gridDim.x || length >= longest) break;
    }
    end_run = sum_up_to_lane(own * runs);
  }

  // Each slice reads all of its segment's weights, so slices have one panel only if there are blocks for all of them.
  DEVICE u32 log_panels() const { return all_segments * VALUE_PANELS > gridDim.x; }
  DEVICE u32 slices() const { return VALUE_PANELS >> log_panels(); }
  DEVICE u32 items() const { return all_runs + all_segments * slices(); }

  // How many blocks of keys the sequence's tiles see together.
  static DEVICE int key_blocks(const Sequence& s) { return divide_up(s.end_key, BLOCK_KEYS) - u32(s.first_key) / BLOCK_KEYS; }

  template <class Number>
  static DEVICE Number of_sequence(int batch, Number own) { return __shfl_sync(ALL_LANES, own, batch); }

  // Returns the item's segment, and sets `index` to its run or its slice. Neighbouring items take the same keys.
  // All first slices come before the others, so that any stale weights are made again side by side.
  DEVICE TileSegment describe(u32 item, u32& index) const {
    const bool is_run = item < all_runs;
    u32 number = is_run ? item : item - all_runs;
    index = 0;
    if (!is_run && number >= all_segments) number -= all_segments, index = 1 + split_off(number, slices() - 1);
    const u32 end = is_run ? end_run : end_segment;
    const int batch = __popc(__ballot_sync(ALL_LANES, end <= number));
    const Sequence s{of_sequence(batch, sequence.start_q), of_sequence(batch, sequence.seq_q), of_sequence(batch, sequence.first_key),
                     of_sequence(batch, sequence.end_key)};
    const u32 tiles = s.row_tiles(p) * p.kv_heads;

    TileSegment segment{};
    segment.parts = of_sequence(batch, segments), segment.runs = of_sequence(batch, runs);
    number -= of_sequence(batch, end) - tiles * segment.parts * (is_run ? segment.runs : 1);
    u32 tile = split_off(number, tiles);
    if (is_run) index = split_off(number, segment.runs);
    segment.part = number;

    // The workspace and the counters have a tile's segments side by side.
    const u32 from_end = (tiles - tile) * segment.parts, first_segment = of_sequence(batch, end_segment) - from_end;
    segment.first_slot = first_segment * TILE_ROWS, segment.counters = counters_of(p) + first_segment;
    segment.weights = p.weights + (of_sequence(batch, end_block) - (from_end - segment.part) * of_sequence(batch, blocks));
    segment.batch = batch, segment.kv_head = split_off(tile, p.kv_heads);
    place(segment, s, tile);
    return segment;
  }

  static DEVICE SegmentCounters* counters_of(const Params& p) { return reinterpret_cast<SegmentCounters*>(p.counters + OF_SEGMENTS); }

  DEVICE void place(TileSegment& segment, const Sequence& s, u32 row_tile) const {
    segment.start_q = s.start_q, segment.diagonal = s.diagonal(), segment.first_key = s.first_key, segment.end_key = s.end_key;
    segment.first_row = row_tile * TILE_ROWS, segment.rows = min(s.rows(p) - segment.first_row, TILE_ROWS);
    const BlockRange all = s.blocks(p, row_tile);
    const EqualParts parts(all.count, segment.parts);
    const int first = all.first + parts.start_of(segment.part), end = all.first + parts.start_of(segment.part + 1);
    segment.blocks = end - first, segment.last_key = (end - 1) * BLOCK_KEYS;
    segment.opening = max(end - (segment.diagonal_of(p, 0) + p.right) / BLOCK_KEYS, 1);
    segment.read_descales(p);
  }
};
