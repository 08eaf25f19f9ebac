// Which part of which sequence's keys a block of threads takes.
//
// Only the device knows the lengths, so every warp works the plan out for itself. Each sequence is split in
// proportion to its keys, into p.wanted_blocks thread blocks in all, or one for each tile if that is more.
// If p.wanted_blocks is 0, every sequence is offered p.most_splits.
#pragma once
#include "sm80/tile.cuh"

// A shorter split would cost more to merge than it saves.
constexpr int LEAST_SPLIT_KEYS = 128;

struct Split {
  int batch, index, count;  // index >= count: a spare block, with nothing to do
};

DEVICE int seen_keys(const Params& p, const Sequence& s) { return min(s.seq_k, p.left + s.seq_q); }
DEVICE int useful_splits(int keys, int offered) { return max(min(keys / LEAST_SPLIT_KEYS, offered), 1); }

// How many splits a sequence is offered.
struct SplitRule {
  float per_key;
  bool rounds_up = false;

  DEVICE int offer(int keys) const { return keys * per_key + (rounds_up ? 0.99f : 0.01f); }
};

// Rounding down can leave one sequence's splits almost twice as long as the others'. So where there are few sequences,
// each lane tries rounding up from a slightly lower rate, and the highest rate whose splits all run at once is taken.
// Lane i has the keys of sequence i.
DEVICE SplitRule even_out(const Params& p, SplitRule rule, int own_keys, int tiles) {
  const SplitRule tried{rule.per_key * (1 - 0.01f * lane()), true};
  int splits = 0;
  _Pragma("unroll 4") for (int batch = 0; batch < p.batch; ++batch) splits += max(tried.offer(__shfl_sync(ALL_LANES, own_keys, batch)), 1);
  const u32 fitting = __ballot_sync(ALL_LANES, splits * tiles <= p.wanted_blocks);
  return fitting ? SplitRule{__shfl_sync(ALL_LANES, tried.per_key, __ffs(fitting) - 1), true} : rule;
}

// `number` counts the splits of all sequences, and each has `tiles` tiles. The count may be more than is useful.
DEVICE Split find_split(const Params& p, int number, int tiles) {
  if (__builtin_expect(!p.wanted_blocks, 1)) {
    const int batch = p.by_splits(number);
    return {batch, number - batch * p.most_splits, p.most_splits};
  }
  u64 all_keys = 0;
  for (int batch = lane(); batch < p.batch; batch += 32) all_keys += seen_keys(p, Sequence::at(p, batch));
  const int own_keys = all_keys;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) all_keys += __shfl_xor_sync(ALL_LANES, all_keys, distance);

  SplitRule rule{p.wanted_blocks / (float(all_keys + 1) * tiles)};
  if (p.batch <= 32 && 2 * p.batch * tiles <= p.wanted_blocks) rule = even_out(p, rule, own_keys, tiles);

  for (int first = 0; first < p.batch; first += 32) {
    const int keys = first + lane() < p.batch ? seen_keys(p, Sequence::at(p, first + lane())) : -1;
    const int count = keys < 0 ? 0 : useful_splits(keys, min(rule.offer(keys), p.most_splits));
    const int end = sum_up_to_lane(count);
    const int passed = __popc(__ballot_sync(ALL_LANES, end <= number));
    if (passed < 32)
      return {first + passed, number - __shfl_sync(ALL_LANES, end - count, passed), __shfl_sync(ALL_LANES, count, passed)};
    number -= __shfl_sync(ALL_LANES, end, 31);
  }
  return {0, 1, 1};
}

// Narrows a tile to its split's share of the blocks of keys.
DEVICE void narrow(const Params& p, Tile& tile, Split split) {
  const int blocks = tile.key_blocks();
  const int each = split.count == p.most_splits ? p.by_splits(blocks) : u32(blocks) / split.count;
  const int longer = blocks - each * split.count;
  tile.first_key += (split.index * each + min(split.index, longer)) * BLOCK_KEYS;
  tile.end_key = clamp(tile.end_key, tile.first_key, tile.first_key + (each + (split.index < longer)) * BLOCK_KEYS);
}
