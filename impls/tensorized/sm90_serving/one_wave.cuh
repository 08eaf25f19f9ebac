// Splits chunks that have fewer tiles than there are blocks, so that every part starts at once.
//
// Guided scheduling relies on later items to even out the earlier ones. A small batch has none, and one item more than
// there are blocks almost doubles its time. So each lane of a warp tries a limit on the length of a part, with or
// without halves, and the quickest choice whose items all find a block is taken. The numbers were tuned on small chunks.
#pragma once
#include "sm90_serving/sequence_plan.cuh"

// Segments leave too little choice, and a kernel with stretches plans its small batches by them.
constexpr bool ONE_WAVE = TALL_TILES && !LATENT && !INVARIANT && !STRETCHES;

// A sequence's tiles for one KV head, with lengths in blocks of keys.
struct ChunkTiles {
  int count;
  float longest, shortest;

  DEVICE ChunkTiles of_lane(int source) const {
    return {__shfl_sync(ALL_LANES, count, source), __shfl_sync(ALL_LANES, longest, source), __shfl_sync(ALL_LANES, shortest, source)};
  }
};

// The first `long_tiles` have `parts` parts. Under a causal mask the others may be so short that they need one less.
struct LimitedParts {
  int parts, long_tiles;
  float length;  // of the longest part

  DEVICE LimitedParts(const ChunkTiles& tiles, float limit) : parts(clamp(ceilf(ratio(tiles.longest, limit) - 0.01f), 1, 128)) {
    const float fraction = ratio(tiles.longest - (parts - 1) * limit, fmaxf(tiles.longest - tiles.shortest, 0.01f));
    long_tiles = parts > 1 ? clamp(ceilf(fminf(fraction, 1) * tiles.count), 1, tiles.count) : tiles.count;
    length = long_tiles < tiles.count ? limit : ceilf(ratio(tiles.longest, parts) - 0.01f);
  }
};

// The limit that this lane tries, if each block's share of the work is `share`. The last one splits nothing.
DEVICE float limit_to_try(u32 step, float share) {
  return step == 15 ? 1 << 24 : fmaxf(floorf(0.9f * share * exp2_approx(0.085f * step)), 2 + step);
}

// The whole warp calls this with its sequences, and it returns whether it has planned this lane's. It plans the chunks
// if the warp has them all, which take `all_work` on `blocks` blocks, and if several waves would be no quicker.
DEVICE bool fit_one_wave(SequencePlan& plan, const Params& p, const Costs& costs, u32 all_work, u32 blocks) {
  const bool is_chunk = costs.queue == 0 && costs.tiles;
  const u32 work = __reduce_add_sync(ALL_LANES, is_chunk ? u32(ceilf(costs.all_tiles)) : 0);
  const u32 all_tiles = __reduce_add_sync(ALL_LANES, is_chunk ? costs.tiles : 0);
  if (!work || work != all_work || all_tiles > blocks) return false;

  const ChunkTiles own{plan.sequence.row_tiles(p), costs.longest_tile - Costs::TILE, costs.shortest_tile() - Costs::TILE};
  const bool halved = HALVES && lane() >= 16;
  const float share = ratio(work, blocks), limit = limit_to_try(lane() % 16, halved ? 2 * share : share);
  u32 items = 0, split_items = 0;
  float longest = 0;
  NO_UNROLL for (u32 left = __ballot_sync(ALL_LANES, is_chunk); left; left &= left - 1) {
    const ChunkTiles tiles = own.of_lane(__ffs(left) - 1);
    const LimitedParts split(tiles, limit);
    const u32 count = (tiles.count * (split.parts - 1) + split.long_tiles) * p.kv_heads;
    items += count, split_items += split.parts > 1 ? count : 0, longest = fmaxf(longest, split.length);
  }
  const float merge = split_items ? Costs::merge(ratio(TILE_ROWS * split_items, cluster_count())) : 0;
  const float time = items << halved > blocks ? INF : longest * (halved ? Costs::HALF : 1) + merge;
  // A positive float orders as its bits do, and the low ones say whose it is.
  const u32 best = __reduce_min_sync(ALL_LANES, __float_as_uint(time) & ~31 | lane());
  const LimitedParts split(own, __shfl_sync(ALL_LANES, limit, best % 32));
  const float in_several_waves = share + 2 * costs.part() + 3;
  if (!is_chunk || __uint_as_float(best & ~31) > in_several_waves) return false;
  plan.halved = HALVES && best % 32 >= 16;
  plan.early_tiles = split.long_tiles * p.kv_heads, plan.early_parts = split.parts, plan.late_parts = max(split.parts - 1, 1);
  return true;
}
