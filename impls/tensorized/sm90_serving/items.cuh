// Works out which rows and keys an item of work has, from its sequence's plan.
#pragma once
#include "sm90_serving/plan.cuh"

// An item's number, as the plans count. With stretches that is its stretch, and `sibling` says which tile it takes.
struct Item {
  u32 number, sibling = 0, width;  // as in Stretches

  DEVICE Item(u32 drawn, u32 stretch_width) : number(drawn), width(STRETCHES ? stretch_width : 0) {
    if (!width) return;
    number = small_quotient(drawn, width), sibling = drawn - number * width;
    // A block may wait only for items that were drawn before its own, since only those surely have a running block.
    // For the blocks that are left over, the number wraps round and belongs to no sequence.
    if constexpr (HANDOVERS) number = small_quotient(cluster_count(), width) - 1 - number;
  }
  DEVICE u32 index_in(const SequencePlan& plan, int queue) const {
    return number - ((queue ? plan.end_item[1] : plan.end_item[0]) - plan.items);
  }
};

// Sets the tile's part and slots, and returns its number in its sequence. `index` is the item's number in that
// sequence, or with stretches its part. Neighbouring items take the same keys, for other heads and rows, since those
// lie together in memory.
DEVICE u32 place_part(Tile& tile, const Params& p, const SequencePlan& plan, Item item, u32 index) {
  const u32 early_items = plan.early_tiles * plan.early_parts;
  const bool late = index >= early_items;
  u32 number = item.sibling;
  if (!item.width) {
    const u32 count = late ? plan.sequence.row_tiles(p) * p.kv_heads - plan.early_tiles : plan.early_tiles;
    if (late) index -= early_items;
    number = index % count, index /= count;
  }
  const u32 skipped = late && plan.early_parts > 1 ? plan.early_tiles : 0;
  tile.part = index;
  tile.parts = late ? plan.late_parts : plan.early_parts;
  tile.split_rows = min(plan.sequence.rows(p), TILE_ROWS);
  tile.first_slot = plan.first_slot + (skipped * plan.early_parts + number * tile.parts) * tile.split_rows;
  tile.first_split_row = plan.first_split_row + (skipped + number) * tile.split_rows;
  return late ? plan.early_tiles + number : number;
}

// How many of each head's row tiles are taken one head at a time. The rest are taken across the section's `heads`.
DEVICE u32 row_tiles_by_head(const SequencePlan& plan, u32 row_tiles, u32 first_head, u32 heads) {
  if (!plan.crowded) return 0;
  // If only the last wave's tiles have enough segments for late_parts parts, they must stay last in the order.
  const bool keeps_last_wave = INVARIANT && GUIDED && plan.wave_tiles && plan.late_parts > plan.wave_segments;
  return keeps_last_wave ? min(small_quotient(max(plan.wave_tiles - int(first_head * row_tiles), 0), heads), row_tiles) : row_tiles;
}

// Tiles are numbered by sections of heads whose keys and values fit in L2, and within a section from the last rows
// to the first, which under a causal mask is longest first. The last section takes the remaining heads too.
// A crowded plan takes one head at a time, but may leave the last wave's tiles in their places.
// Returns the tile's number in a plan that is not crowded.
DEVICE u32 place_rows(Tile& tile, const Params& p, const SequencePlan& plan, Item item, u32 number) {
  const Sequence& s = plan.sequence;
  const u32 row_tiles = s.row_tiles(p), heads = p.kv_heads;
  tile.kv_head = number, tile.first_row = 0, tile.rows = s.rows(p);
  if (__builtin_expect(row_tiles == 1, !TALL_TILES)) return number;
  u32 from_last;
  if (!TALL_TILES || (SMALL_BATCH && !INVARIANT) || item.width) {
    // All tiles of a stretch or a small batch run at once, and a sequence rarely has several short tiles.
    // In batch-invariant mode a tile's number decides its segments, so a small batch must keep the usual order.
    from_last = small_quotient(number, heads), tile.kv_head = number - from_last * heads;
  } else {
    const u32 section = clamp(u32(p.section_keys) / max(s.end_key - s.first_key, 1), 1, heads);
    const u32 place = number / row_tiles, first_head = min(place / section, heads / section - 1) * section;
    const u32 width = heads - first_head < 2 * section ? heads - first_head : section, in_section = number - first_head * row_tiles;
    const u32 by_head = row_tiles_by_head(plan, row_tiles, first_head, width);
    const bool is_by_head = in_section < by_head * width;
    const u32 outer = in_section / (is_by_head ? by_head : width), inner = in_section - outer * (is_by_head ? by_head : width);
    from_last = is_by_head ? inner : outer, tile.kv_head = first_head + (is_by_head ? outer : inner);
    number = first_head * (row_tiles - 1) + from_last * width + tile.kv_head;
  }
  tile.first_row = (row_tiles - 1 - from_last) * TILE_ROWS;
  tile.rows = min(s.rows(p) - tile.first_row, TILE_ROWS);
  return number;
}

// The part is a run of the tile's `segments`, which are counted from the last key.
DEVICE BlockRange place_run(Tile& tile, BlockRange all, u32 segments) {
  const u32 run = run_length(segments, tile.parts), first = tile.part * run;
  const u32 step = (all.count * MOST_SEGMENTS + segments - 1) / segments;
  const int before = first * step / MOST_SEGMENTS, end = min(first + run, segments) * step / MOST_SEGMENTS;
  tile.segment_step = step, tile.segment_start = first * step % MOST_SEGMENTS;
  return {all.first + all.count - end, end - before};
}

// The part is one of equally long ones, or lies in one stretch.
DEVICE BlockRange place_share(const Tile& tile, const SequencePlan& plan, BlockRange all) {
  const EqualParts equal(all.count, tile.parts);
  const auto start_of = [&](int part) -> int {
    if (!STRETCHES || INVARIANT || !plan.stretch || part == 0 || part == tile.parts) return equal.start_of(part);
    return clamp(start_of_stretch(plan, part), 0, all.count);
  };
  return {all.first + start_of(tile.part), start_of(tile.part + 1) - start_of(tile.part)};
}

// The parts of a sequence that an item has: one, unless stretches are cut within parts.
struct ItemParts {
  Cut from, to;

  DEVICE explicit ItemParts(u32 index) { from.part = index, to.part = index + 1; }

  DEVICE ItemParts(const SequencePlan& plan, u32 index) : ItemParts(index) {
    // The loop keeps this code once, for both ends.
    if (HANDOVERS && plan.stretch) NO_UNROLL for (int i = 0; i < 2; ++i) from = to, to = Cut(plan, index + i);
  }
  DEVICE bool is_empty() const { return from.part >= to.part + (to.blocks > 0); }
  DEVICE void drop_first() { ++from.part, from.blocks = 0; }
};

// Narrows the first of `parts` to the blocks that lie in the item's stretch.
DEVICE BlockRange place_cut(Tile& tile, BlockRange part, Item item, const ItemParts& parts) {
  const bool resumes = parts.from.part == parts.to.part;
  tile.role = {};
  if (!resumes && !parts.from.blocks) return part;
  // Keys are taken from the last to the first, so the tile that hands over has the part's last `given` blocks.
  int given = max(part.count - max(resumes ? parts.to.blocks : parts.from.blocks, 2), 1);
  u32 segment = 0;
  if (const u32 step = LATENT ? 0 : tile.segment_step) {
    segment = ((given + 1) * MOST_SEGMENTS - 1 - tile.segment_start) / step;
    // A segment's first block also ends the segment before, so it can't end the tile too.
    given = max(given, (tile.segment_start + segment * step) / MOST_SEGMENTS + (segment ? 2 : 1));
    if (resumes) tile.segment_start -= given * MOST_SEGMENTS;
  }
  tile.role = HandoverRole::of(resumes, segment, (item.number + resumes) * item.width + item.sibling);
  if (resumes) return {part.first, part.count - given};
  // It has no results for the merge.
  tile.parts = 1;
  return {part.first + part.count - given, given};
}

// A part without keys still gets one block, wholly masked.
DEVICE void place_keys(Tile& tile, const Params& p, const SequencePlan& plan, u32 number, Item item, const ItemParts& parts) {
  const Sequence& s = plan.sequence;
  const BlockRange all = s.blocks(p, u32(tile.first_row) / TILE_ROWS);
  const u32 segments = !INVARIANT || !GUIDED ? 1 : number < plan.wave_tiles ? plan.wave_segments : plan.segments;
  if constexpr (INVARIANT) tile.segment_step = 0;
  const BlockRange part = segments > 1 ? place_run(tile, all, segments) : place_share(tile, plan, all);
  const auto [first, count] = HANDOVERS ? place_cut(tile, part, item, parts) : part;
  tile.blocks = max(count, 1);
  tile.last_key = count ? (first + count - 1) * BLOCK_KEYS : 0;
  tile.first_key = s.first_key;
  tile.end_key = count ? s.end_key : 0;
}

// Narrows the tile to one half of its rows, over the same keys. In a sequence's last tile, the second may have none.
DEVICE void place_half(Tile& tile, bool second) {
  const int skipped = second ? tile.split_rows / 2 : 0;
  tile.split_rows = (tile.split_rows + second) / 2;
  tile.first_row += skipped, tile.rows = clamp(tile.rows - skipped, 0, tile.split_rows);
  tile.first_slot += skipped * tile.parts, tile.first_split_row += skipped;
}

// Describes the item's tile for the first of `parts`.
DEVICE void describe(Tile& tile, const Params& p, const SequencePlan& plan, int queue, Item item, const ItemParts& parts) {
  const int batch = plan.batch;
  const Sequence& s = plan.sequence;
  tile.batch = batch, tile.start_q = s.start_q, tile.diagonal = s.diagonal();
  const bool halved = HALVES && plan.halved;
  // The two halves of a part are neighbouring items.
  const u32 index = parts.from.part, half = (item.width ? item.sibling : index) % 2;
  item.sibling >>= halved;
  const u32 number = place_part(tile, p, plan, item, index >> (halved && !item.width));
  place_keys(tile, p, plan, place_rows(tile, p, plan, item, number), item, parts);
  if (halved) place_half(tile, half);

  // Tiles that read the same keys at the same time take all consumers. One with fewer rows would otherwise get so
  // far ahead that the keys came from HBM twice.
  const bool in_stretch = item.width > 1;
  const bool in_step = (in_stretch && s.row_tiles(p) > 1) || (s.row_tiles(p) == 2 && s.end_key - s.first_key > 2048);
  if constexpr (TALL_TILES && !LATENT) tile.paired = tile.rows > 64 || (in_step && !halved);
  // Such tiles still drift apart, and then keys that leave L2 first are gone too soon. That is only worth the risk where
  // it keeps handovers in L2. Latent tiles keep closer together, unless they are cut into segments.
  const bool reads_alone = (SMALL_BATCH ? s.row_tiles(p) == 1 : queue) && !halved;
  const bool is_only_tile = LATENT && INVARIANT && s.row_tiles(p) == 1;
  tile.streams = reads_alone || plan.crowded || (LATENT ? (INVARIANT ? is_only_tile : in_stretch || s.row_tiles(p) <= 4) : HANDOVERS && plan.stretch);
  tile.read_descales(p);
}
