// Splits sequences that have fewer tiles than there are blocks, so that every part starts at once.
//
// Guided scheduling relies on later items to even out the earlier ones. A small batch has none, and one item more than
// there are blocks almost doubles its time. So each lane of a warp tries a limit on the length of a part, with or
// without halves, and the quickest choice is taken. The numbers were tuned on small chunks and speculation.
#pragma once
#include "sm90_serving/sequence_plan.cuh"

// Whether plan.cuh tries this for its chunks. A kernel with stretches uses those instead.
constexpr bool ONE_WAVE = TALL_TILES && !LATENT && !INVARIANT && !STRETCHES;

// A sequence's tiles for one KV head, with lengths in blocks of keys.
struct HeadTiles {
  int count, rows, segments;
  float longest, shortest;

  static DEVICE HeadTiles of(const Params& p, const Workload& load) {
    const Costs& costs = load.costs;
    return {load.sequence.row_tiles(p), costs.tile_rows, load.segments.of_any_tile(), costs.longest_tile - Costs::TILE,
            costs.shortest_tile() - Costs::TILE};
  }

  DEVICE HeadTiles of_lane(int source) const {
    return {__shfl_sync(ALL_LANES, count, source), __shfl_sync(ALL_LANES, rows, source), INVARIANT ? __shfl_sync(ALL_LANES, segments, source) : 1,
            __shfl_sync(ALL_LANES, longest, source), __shfl_sync(ALL_LANES, shortest, source)};
  }
};

// The first `long_tiles` have `parts` parts. Under a causal mask the others may be so short that they need one less.
struct LimitedParts {
  int parts, long_tiles;
  float length;  // of the longest part

  DEVICE LimitedParts(const HeadTiles& tiles, float limit) : long_tiles(tiles.count) {
    if constexpr (INVARIANT) {
      // A part is a run of segments, except in a short tile.
      const float segment = ratio(tiles.longest, tiles.segments);
      const u32 log_run = tiles.rows <= SHORT_ROWS ? 0 : 31 - __clz(clamp(ratio(limit + 0.5f, segment), 1, MOST_SEGMENTS));
      parts = (tiles.segments - 1 >> log_run) + 1, length = fminf(segment * (1 << log_run), tiles.longest);
    } else {
      parts = clamp(ceilf(ratio(tiles.longest, limit) - 0.01f), 1, 128);
      const float fraction = ratio(tiles.longest - (parts - 1) * limit, fmaxf(tiles.longest - tiles.shortest, 0.01f));
      if (parts > 1) long_tiles = clamp(ceilf(fminf(fraction, 1) * tiles.count), 1, tiles.count);
      length = long_tiles < tiles.count ? limit : ceilf(ratio(tiles.longest, parts) - 0.01f);
    }
  }
};

// The limit that this lane tries, if each block's share of the keys is `share`. The last one splits nothing.
DEVICE float limit_to_try(u32 step, float share) { return step == 15 ? 1 << 24 : fmaxf(floorf(share * exp2_approx(0.085f * step)), 1 + step); }

// What some sequences come to under a lane's choice.
struct alignas(16) WaveLoad {
  u32 items = 0, slots = 0;
  int most_parts = 1;
  float longest = 0;  // the time of any item

  static DEVICE WaveLoad of(const Params& p, const HeadTiles& tiles, float limit, bool halved) {
    const LimitedParts split(tiles, limit);
    const u32 parts = (tiles.count * (split.parts - 1) + split.long_tiles) * p.kv_heads;
    // In batch-invariant mode a short tile has its own slots, and is split whatever is chosen here.
    const bool needs_slots = split.parts > 1 && !(INVARIANT && tiles.rows <= SHORT_ROWS), has_halves = tiles.rows > 64;
    return {parts << (halved && has_halves), needs_slots ? parts * tiles.rows : 0, split.parts, split.length * (halved || !has_halves ? Costs::HALF : 1)};
  }

  DEVICE void add(const WaveLoad& other) {
    items += other.items, slots += other.slots, most_parts = max(most_parts, other.most_parts), longest = fmaxf(longest, other.longest);
  }

  DEVICE float time(const Params& p, u32 blocks) const {
    const float merge = slots ? Costs::merge(ratio(slots, cluster_count())) + 0.05f * most_parts : 0;
    return slots > p.optional_slots ? INF : ceilf(ratio(items - 0.5f, blocks)) * (longest + 2 * Costs::TILE) + merge;
  }
};

// Plans the sequences of the first `count` lanes for `blocks` blocks, and returns the time that they will take.
// One warp calls this, or else all four planners with the same sequences, and then they share the work through `of_warps`.
template <int WARPS = 1>
DEVICE float split_for_one_wave(SequencePlan& plan, const Params& p, const Workload& load, int count, u32 blocks, WaveLoad (*of_warps)[32] = nullptr) {
  const bool is_own = lane() < count && load.costs.tiles;
  const HeadTiles own = is_own ? HeadTiles::of(p, load) : HeadTiles{0, 0, 1};
  const float share = ratio(__reduce_add_sync(ALL_LANES, u32(is_own ? load.costs.all_tiles - load.costs.tiles * Costs::TILE : 0)), blocks);
  const bool halved = HALVES && lane() >= 16;
  const float limit = limit_to_try(lane() % 16, halved ? 2 * share : share);
  const int warp = WARPS > 1 ? uniform(threadIdx.x / 32) : 0;
  WaveLoad wave;
  NO_UNROLL for (int i = warp; i < count; i += WARPS) wave.add(WaveLoad::of(p, own.of_lane(i), limit, halved));
  if constexpr (WARPS > 1) {
    of_warps[warp][lane()] = wave;
    synchronize_planners();
    UNROLL for (int i = 1; i < WARPS; ++i) wave.add(of_warps[(warp + i) % WARPS][lane()]);
  }
  // A positive float orders as its bits do, and the low ones say whose it is.
  const u32 best = __reduce_min_sync(ALL_LANES, __float_as_uint(wave.time(p, blocks)) & ~31 | lane());
  const LimitedParts split(own, __shfl_sync(ALL_LANES, limit, best % 32));
  plan.halved = HALVES && best % 32 >= 16 && own.rows > 64;
  plan.early_tiles = split.long_tiles * p.kv_heads, plan.early_parts = split.parts, plan.late_parts = max(split.parts - 1, 1);
  return __uint_as_float(best & ~31);
}

// The whole warp calls this with its sorted sequences, and it returns whether it has planned this lane's. It plans the
// chunks if the warp has them all, which take `all_work` on `blocks` blocks, and if guided waves would be no quicker.
DEVICE bool fit_chunks_in_one_wave(SequencePlan& plan, const Params& p, const Workload& load, u32 all_work, u32 blocks) {
  const Costs& costs = load.costs;
  const bool is_chunk = costs.queue == 0 && costs.tiles;
  const u32 work = __reduce_add_sync(ALL_LANES, is_chunk ? u32(ceilf(costs.all_tiles)) : 0);
  const u32 all_tiles = __reduce_add_sync(ALL_LANES, is_chunk ? costs.tiles : 0);
  if (!work || work != all_work || all_tiles > blocks) return false;

  SequencePlan tried = plan;
  const float time = split_for_one_wave(tried, p, load, __popc(__ballot_sync(ALL_LANES, is_chunk)), blocks);
  if (!is_chunk || time > ratio(work, blocks) + 2 * costs.part() + 4.2f) return false;
  plan = tried;
  return true;
}
