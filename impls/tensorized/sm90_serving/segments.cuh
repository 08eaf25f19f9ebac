// The same bits for a sequence in any batch, although the batch decides how far its keys are split.
//
// A tile's keys are cut into segments by its sequence's own lengths. Each segment has a softmax of its own, and the
// segments' results are summed pairwise: 0 with 1, 2 with 3, then these two sums, and so on. A part is an aligned run
// of 1, 2, 4 or more segments. Its block makes the sums within the run, and the merge makes the others. So the
// additions are the same for every split.
//
// Two kinds of tile have a part for each segment. A short tile's results are so small that this costs little. A latent
// tile has too few registers to load an earlier sum quickly, so runs would gain less than they cost in balance.
// The merge then makes all of its sums, and adds the segments one after the other.
#pragma once
#include "sm90_serving/problem.cuh"

// The fewest parts with which `tiles` tiles leave few blocks idle, in up to four waves.
DEVICE u32 parts_for_whole_waves(u32 tiles) {
  u32 blocks = cluster_count();
  NO_UNROLL while (blocks < 4 * cluster_count() && 8 * small_quotient(blocks, tiles) * tiles < 7 * blocks) blocks += cluster_count();
  return max(small_quotient(blocks, tiles), 1);
}

// How many segments a sequence's tiles have. Each cut costs time in a large batch, and too few leave blocks idle in a
// small one, so the lengths here were tuned on both.
// The arithmetic must be exact, because two variants of the kernel may round floats differently.
struct Segments {
  int count = 1;
  // A sequence that fills the GPU by itself starts with whole waves of tiles. They need fewer segments than the rest.
  int wave_tiles = 0, wave_count = 1;
  bool summed = false;  // whether a part may have several

  Segments() = default;

  DEVICE Segments(const Params& p, const Sequence& s) {
    const u32 rows = max(s.rows(p), 1), keys = s.end_key - s.first_key, tiles = s.row_tiles(p) * p.kv_heads;
    if (TALL_TILES && rows > 64 && tiles >= cluster_count()) wave_tiles = tiles / cluster_count() * cluster_count();
    const u32 last_wave = max(tiles - wave_tiles, 1);
    if constexpr (LATENT) count = count_latent(rows, keys, last_wave);
    else if (TALL_TILES && rows > SHORT_ROWS) cut_tall(p, s, last_wave);
    else count = count_short(rows * p.kv_heads, keys);
    count = clamp(count, 1, p.most_segments), wave_count = min(wave_count, count);
  }

  // Every tile can have this many parts.
  DEVICE int of_any_tile() const { return wave_tiles ? wave_count : count; }

  // A part's fixed cost grows with its rows, and counts twice as much beside the quicker reads of an FP8 cache.
  // So a sequence with more work, which fills the GPU sooner too, gets longer segments.
  static DEVICE int count_short(u32 all_rows, u32 keys) {
    constexpr u32 LONGEST = 2048;
    const u32 counted_keys = min(keys, LONGEST * MOST_SEGMENTS);
    const u32 length = min(LEAST_SEGMENT_KEYS + counted_keys * min(all_rows, 4096) / (FP8_CACHE ? 256 : 512), LONGEST);
    return small_quotient(counted_keys + length / 2, length);
  }

  // More rows fill the GPU with fewer segments, and cost more to merge. serving.py reserves slots by the same limits.
  DEVICE int count_latent(u32 rows, u32 keys, u32 last_wave) const {
    const u32 to_fill = small_quotient(cluster_count(), last_wave);
    if (wave_tiles) return min(divide_up(keys, 4096), to_fill);
    const u32 length = rows <= 64 ? min(48 * max(rows, 16), 1664 + 8 * rows) : 2688 + 4 * min(rows, 512);
    const u32 room = small_quotient(LATENT_SLOTS, rows > 64 ? divide_up(rows, 64) * 64 : rows);
    return min(divide_up(keys, length), max(room, min(to_fill, 2)));
  }

  DEVICE void cut_tall(const Params& p, const Sequence& s, u32 last_wave) {
    // The tiles in between have at most two blocks less, so every segment has several.
    const u32 row_tiles = s.row_tiles(p), keys = BLOCK_KEYS * min(s.blocks(p, 0).count, s.blocks(p, row_tiles - 1).count);
    // Speculation comes in batches, so the more tiles a sequence has, the fewer cuts it needs. A chunk often comes alone.
    const u32 length = s.seq_q <= STRETCH_QUERIES ? clamp(190 * last_wave, 1100, 2200) : 1500;
    // A cut costs little if the tile has half of the rows, or if only a last wave makes it.
    // Otherwise segments are longer where there are many, since more of their sums then go through L2.
    u32 most = max(min(keys / length, 4), keys / (length + 300));
    if (s.rows(p) <= 64) most = keys / LEAST_SEGMENT_KEYS;
    if (wave_tiles) most = keys / 1024;
    // A power of two can be shared out evenly in the most ways.
    const u32 by_length = 1u << 31 - __clz(max(most, 1));
    // A few waves of long tiles are hard to balance against other sequences, unless they can be halved.
    const int least = wave_tiles < 4 * cluster_count() && keys >= 3000 ? 2 : 1;
    if (wave_tiles) wave_count = least;
    count = max(min(parts_for_whole_waves(last_wave), by_length), least), summed = true;
    // Very long segments are hard to balance too. With twice as many, runs of two still make the parts that fill the GPU.
    NO_UNROLL while (!wave_tiles && keys > 5000 * count && 2 * count <= MOST_SEGMENTS) count *= 2;
  }
};

// The most parts, up to `limit`, that runs can make of `count` segments.
DEVICE int parts_of_runs(int count, int limit) {
  if constexpr (!INVARIANT) return limit;
  NO_UNROLL while (count > limit) count = (count + 1) / 2;
  return count;
}

// The length of the runs that make `parts` parts of `count` segments.
DEVICE u32 run_length(u32 count, u32 parts) { return 1u << 32 - __clz(small_quotient(count - 1, parts)); }

// Walks a tile's blocks of keys from the last to the first. Outside batch-invariant mode, they are one segment.
// A tile that shares its part has only some of the part's segments, and only a piece of the one that is cut.
struct BlockCursor {
  int key, final_key;  // where this block starts, and where the tile's final one does
  u32 segment;         // its number in the part
  int ending_key;      // a segment is ended by the next one's first block, or else by the final one
  bool starts_segment, is_first = true;

  DEVICE BlockCursor(const Tile& tile, HandoverRole role)
      : key(uniform(tile.last_key)), final_key(key - (uniform(tile.blocks) - 1) * BLOCK_KEYS), segment(role.resumes() ? role.segment() : 0),
        ending_key(find_ending(tile)), starts_segment(!role.resumes()) {}

  DEVICE bool is_final() const { return key == final_key; }
  DEVICE bool ends_segment() const { return key == ending_key; }
  DEVICE void advance() { key -= BLOCK_KEYS, is_first = false, starts_segment = ends_segment() && ending_key != final_key; }
  DEVICE void next_segment(const Tile& tile) { ++segment, ending_key = find_ending(tile); }

  // Cuts are counted in units of 1 / MOST_SEGMENTS blocks, and rounded down.
  DEVICE int find_ending(const Tile& tile) const {
    const u32 step = INVARIANT ? uniform(tile.segment_step) : 0;
    if (!step) return final_key;
    const int blocks = (uniform(tile.segment_start) + (segment + 1) * step) / MOST_SEGMENTS;
    return max(uniform(tile.last_key) - blocks * BLOCK_KEYS, final_key);
  }
};
