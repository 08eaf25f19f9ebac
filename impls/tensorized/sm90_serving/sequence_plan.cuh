// What plan.cuh decides for each sequence, and the costs that it decides by.
#pragma once
#include "sm90_serving/segments.cuh"

// A sequence's tiles are numbered from 0. The first `early_tiles` have `early_parts` each, and the rest `late_parts`.
struct alignas(16) SequencePlan {
  Sequence sequence;
  int batch;
  u32 end_item[2];  // in each queue, its items are those from the previous sequence's end to this one
  u32 items;        // with stretches, these two count stretches and not items
  int early_tiles;
  short early_parts, late_parts;
  int first_slot, first_split_row;
  float first_cut, stretch;  // in blocks of keys: where its second stretch starts, and how far apart the later ones do
  bool crowded;              // whether many blocks stream decodes through L2, so that keys don't stay there
  bool halved;               // whether each part is two items, with half of the tile's rows each
  unsigned char wave_segments, segments;  // as in Segments, if parts are runs of them; or else 1
  int wave_tiles;

  // Gives every tile the same number of parts.
  DEVICE void split_all(int parts) { early_tiles = 0, early_parts = 1, late_parts = parts; }
};
static_assert(sizeof(SequencePlan) == 64 && sizeof(SplitRow) == 32, "serving.py reserves the workspace by these sizes");

DEVICE SequencePlan* plans_of(const Params& p) { return p.plans + blockIdx.x * p.own_plans; }

DEVICE void synchronize_planners() { asm volatile("bar.sync 4, 128;" ::: "memory"); }

// Chunks go to queue 0, and decodes to queue 1: see plan.cuh. A small batch has only queue 0.
DEVICE int queue_of(int row_tiles) { return !SMALL_BATCH && (!TALL_TILES || row_tiles == 1); }

// Times are counted in the time that the tensor cores take for one block of keys.
struct Costs {
  // A tile that shares its keys with no other waits for HBM, which takes this much longer than the products.
  // A cluster's tile has rows enough not to wait.
  static constexpr float HBM = CLUSTER > 1 ? 1 : 1.7f;
  // Starting and ending a tile. The latent kernel can't load its queries ahead, and a stretch's tiles are mostly split.
  static constexpr float TILE = LATENT ? 4 : STRETCHES ? 1.8f : 0.6f;
  // Half of a tile's rows have one consumer to themselves, and take this much of the tile's time.
  static constexpr float HALF = 0.8f;
  // Writing a full tile's partial results, and reading them back.
  static constexpr float MERGE = 10.f * TILE_ROWS / CLUSTER * VALUE_DIM / KEY_VALUE_BYTES;

  // What splitting adds to a launch of one wave, if each block leaves partial results for this many rows.
  static DEVICE float merge(float rows) { return 2.6f + 0.8f * MERGE / TILE_ROWS * rows; }

  int queue, tiles, tile_rows;
  float per_block, longest_tile, all_tiles;

  Costs() = default;

  DEVICE Costs(const Params& p, const Sequence& s, const Segments& segments) {
    const int row_tiles = s.row_tiles(p);
    tiles = row_tiles * p.kv_heads, tile_rows = min(s.rows(p), TILE_ROWS);
    queue = queue_of(row_tiles), per_block = queue ? HBM : 1;
    const float first = tile(p, s, 0), last = tile(p, s, row_tiles - 1);
    longest_tile = fmaxf(first, last), all_tiles = tiles * (first + last) / 2;
    if constexpr (LATENT && INVARIANT) {
      // Each further segment is a part, which must be started and written.
      const float more = (segments.count - 1) * (TILE + 1);
      longest_tile += more, all_tiles += tiles * more;
    }
  }

  DEVICE float tile(const Params& p, const Sequence& s, int row_tile) const {
    return s.seq_q ? s.blocks(p, row_tile).count * per_block + TILE : 0;
  }
  DEVICE float shortest_tile() const { return ratio(2 * all_tiles, tiles) - longest_tile; }
  DEVICE float part() const { return TILE + MERGE / TILE_ROWS * tile_rows; }
  // A shorter part has too few keys to be worth its fixed cost.
  DEVICE float shortest_part() const { return 1.5f + part(); }
};

// What a sequence's plan is made from. The padding puts neighbours in different banks of shared memory.
struct alignas(16) Workload {
  Sequence sequence;
  Segments segments;
  Costs costs;
  int batch;
  int padding[5];

  Workload() = default;

  // Past the batch's end, a sequence has no queries.
  DEVICE Workload(const Params& p, int batch)
      : sequence(batch < p.batch ? Sequence::read(p, batch) : Sequence{}),
        segments(INVARIANT ? Segments(p, sequence) : Segments()),
        costs(p, sequence, segments),
        batch(batch) {}
};
static_assert(sizeof(Workload) % 32 == 16);

DEVICE int limit_parts(float parts, float tile, float shortest) { return fmaxf(fminf(fminf(parts, ratio(tile, shortest)), 128), 1); }

// Whether to give the halves of each tile's rows to two blocks, if there are `blocks` blocks for each tile.
// A half is little quicker than the tile. But it needs no merge and changes no bits, so it pays where a tile has too
// few keys, or segments, for all of its blocks.
DEVICE bool halves_pay(const Costs& costs, int segments, float blocks) {
  if (!HALVES || costs.tile_rows <= 64 || blocks < 2) return false;
  const auto time = [&](float most) {
    const int parts = parts_of_runs(segments, limit_parts(most, costs.longest_tile, costs.shortest_part()));
    return ratio(costs.longest_tile, parts) + (parts > 1 ? Costs::merge(costs.tile_rows) : 0);
  };
  return Costs::HALF * time(blocks / 2) < time(blocks);
}
