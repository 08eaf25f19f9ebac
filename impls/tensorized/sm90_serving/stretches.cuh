// Balances a batch whose sequences all have the same few tiles. This takes less time to plan than plan.cuh's queues do.
//
// The sequences are laid end to end, and cut into equal stretches. An item of work is then one tile of every sequence
// in a stretch, and each block takes one. The tiles that read the same keys stay in step, and all blocks finish
// together. Where that gains less than the cuts cost, each sequence gets a few whole stretches to itself.
//
// A sequence has a part in each stretch that it reaches, except in batch-invariant mode. There a part is made of whole
// segments, but a stretch may end anywhere. So the part goes on in another block, with the same arithmetic: see
// handover.cuh. The later stretch starts it first of all, and the earlier one resumes it last of all. No part is longer
// than a stretch, so neither has to wait. This is McNaughton's wrap-around rule for preemptive schedules.
#pragma once
#include "sm90_serving/sequence_plan.cuh"

// The longest run of segments that a handover has room for.
constexpr int HANDOVER_SEGMENTS = 1 << HANDOVER_LEVELS;

// The time that a part takes beside its keys, in whole blocks of keys.
constexpr int PART_START = LATENT ? 4 : 2;

// A shorter stretch would add more to the merge than it saves.
constexpr float SHORTEST_STRETCH = Costs::TILE + (LATENT ? 3 : 3.8f + 0.25f * Costs::MERGE);

// How many equal parts a tile has if there are blocks for `most`.
DEVICE int equal_parts(const Costs& costs, const Segments& segments, int most) {
  if constexpr (LATENT) return segments.count;
  if constexpr (INVARIANT) return parts_of_runs(segments.count, most);
  // The time that the split saves must pay for the merge. Once there is one, further parts cost little.
  const int parts = limit_parts(most, costs.longest_tile, 3);
  return costs.longest_tile * (parts - 1) > parts * Costs::merge(costs.tile_rows) ? parts : 1;
}

// What the choice of stretches depends on, over some of the batch's sequences. Times are rounded up.
struct alignas(16) BatchShape {
  static constexpr int UNSUITED = 31;

  u32 heights;              // a bit for each number of row tiles that occurs, or else bit UNSUITED
  u32 parts, longest_part;  // if each sequence is split into equal parts
  u32 longest_segment;
  bool stays_whole;         // whether halves don't pay for some sequence

  static DEVICE BatchShape of(const Params& p, const Workload& load) {
    const Sequence& s = load.sequence;
    const Segments& segments = load.segments;
    const Costs& costs = load.costs;
    const u32 blocks = small_quotient(cluster_count(), p.batch * costs.tiles), parts = equal_parts(costs, segments, max(blocks, 1));
    const float segment = INVARIANT ? ratio(costs.longest_tile, segments.count) : 0;
    const float part = INVARIANT ? segment * run_length(segments.count, parts) : ratio(costs.longest_tile, parts);
    // The parts of a short tile cost so little that the queues balance them better.
    const bool suits = s.seq_q <= STRETCH_QUERIES && (LATENT || costs.tile_rows > SHORT_ROWS);
    return {1u << (suits ? min(s.row_tiles(p), UNSUITED) : UNSUITED), parts, u32(ceilf(part)), u32(ceilf(segment)),
            !halves_pay(costs, segments.count, blocks)};
  }

  DEVICE void add(const BatchShape& other) {
    heights |= other.heights, parts += other.parts, stays_whole |= other.stays_whole;
    longest_part = max(longest_part, other.longest_part), longest_segment = max(longest_segment, other.longest_segment);
  }

  DEVICE BatchShape of_warp() const {
    return {__reduce_or_sync(ALL_LANES, heights), __reduce_add_sync(ALL_LANES, parts), __reduce_max_sync(ALL_LANES, longest_part),
            INVARIANT ? __reduce_max_sync(ALL_LANES, longest_segment) : 0, HALVES && __any_sync(ALL_LANES, stays_whole)};
  }
};

// The numbers here were tuned on speculation and latent decodes of many sizes.
struct Stretches {
  u32 width = 0;     // how many tiles each sequence has; 0 if the batch is better off in the queues
  u32 per_sequence = 0;  // how many stretches each sequence has to itself; 0 if they are laid end to end
  bool halved = false;   // as in SequencePlan; the width then counts halves
  u32 count;
  float length;  // the time that a block takes for its stretch

  DEVICE Stretches(const Params& p, const BatchShape (&of_warps)[4], u32 all_work) {
    if constexpr (!STRETCHES) return;
    BatchShape shape = of_warps[0];
    UNROLL for (int warp = 1; warp < 4; ++warp) shape.add(of_warps[warp]);
    const u32 height = __ffs(shape.heights) - 1, tiles = height * p.kv_heads;
    if (__popc(shape.heights) != 1 || height == BatchShape::UNSUITED) return;
    if ((halved = HALVES && !shape.stays_whole)) {
      width = 2 * tiles, per_sequence = small_quotient(cluster_count(), width * p.batch);
      return;
    }
    count = small_quotient(cluster_count(), tiles);
    if (count < 2) return;
    // The blocks that are left over stay idle, which must not cost more than the queues' splits would.
    length = ratio(all_work, count * tiles);
    if (length > 1.04f * ratio(all_work, cluster_count()) + (LATENT ? 0 : 10)) return;
    // Stretches as long as a segment would leave blocks idle, to which the queues give the shorter segments.
    const bool is_sparse = INVARIANT && !LATENT && shape.longest_segment > 1.3f * length;
    length = fmaxf(length, fmaxf(SHORTEST_STRETCH, shape.longest_segment));
    // More runs than this would not all find slots, and the queues balance so many segments well enough.
    if (INVARIANT && !LATENT && length > 2 * HANDOVER_SEGMENTS * shape.longest_segment) return;

    // Tiles that wait for HBM are faster while some blocks are idle. Some blocks also get more of its bandwidth than
    // others, which the queues make up for if there are several waves.
    const bool waits_for_hbm = !LATENT && height == 1;
    const float waves = ceilf(ratio((LATENT ? shape.parts : p.batch) - 0.5f, count));
    const float in_equal_parts = waves * shape.longest_part * (waits_for_hbm ? 0.85f : 1);
    if (in_equal_parts > end_to_end(shape.parts > p.batch)) width = (waits_for_hbm && waves > 1) || is_sparse ? 0 : tiles;
    else if (waves == 1 && !LATENT) width = tiles, per_sequence = small_quotient(count, p.batch);
    // A latent batch of one wave is laid end to end even so, unless each of its segments can have a block.
    else if (waves == 1 && !INVARIANT) width = tiles;
  }

  // A stretch's time, with what its cuts cost more than equal parts do. They cost most if there would be no merge.
  DEVICE float end_to_end(bool merges_anyway) const {
    if constexpr (LATENT) return INVARIANT ? 1.02f * length + 6 : 1.04f * length;
    return 1.02f * length + (merges_anyway ? 3 : 6) + 2 * INVARIANT;
  }

  // These two return the sequence's last stretch.
  DEVICE u32 split_equally(SequencePlan& plan, const Costs& costs, const Segments& segments) const {
    plan.split_all(plan.items = equal_parts(costs, segments, per_sequence));
    plan.halved = halved;
    return plan.batch * per_sequence + plan.items - 1;
  }

  DEVICE u32 split_end_to_end(SequencePlan& plan, const Costs& costs, const Segments& segments, u32 work_before) const {
    const float share = reciprocal(width), start = work_before * share, end = (work_before + u32(ceilf(costs.all_tiles))) * share;
    const auto stretch_at = [&](float time) { return min(u32(ratio(time, length)), count - 1); };
    // A cut that would leave almost no keys moves to the sequence's edge. Moving it further would delay the whole launch.
    const float margin = 1.5f, middle = (start + end) / 2;
    const u32 first = stretch_at(fminf(start + Costs::TILE + margin, middle)), last = stretch_at(fmaxf(end - margin, middle));
    plan.split_all(plan.items = last - first + 1);

    float blocks_per_time = reciprocal(costs.per_block);
    if constexpr (INVARIANT) {
      // The runs are as long as a stretch allows.
      const int fitting = fminf(ratio((length + 1) * segments.count, costs.longest_tile), HANDOVER_SEGMENTS);
      const int log_run = LATENT ? 0 : 31 - __clz(max(fitting, 1));
      plan.split_all((segments.count - 1 >> log_run) + 1);
      blocks_per_time = ratio(plan.sequence.key_blocks() + plan.late_parts * PART_START, fmaxf(end - start, 1));
    }
    plan.stretch = length * blocks_per_time;
    plan.first_cut = ((first + 1) * length - start - (INVARIANT ? 0 : Costs::TILE)) * blocks_per_time + 0.5f;
    return last;
  }
};

// Where a sequence's stretch starts, in blocks of keys, if it is not its first. Batch-invariant mode counts PART_START
// more before each part.
DEVICE int start_of_stretch(const SequencePlan& plan, int index) { return fmaf(index - 1, plan.stretch, plan.first_cut); }

// Where a batch-invariant sequence's stretch `index` starts: after `part` parts, and `blocks` blocks of the next one.
struct Cut {
  int part = 0, blocks = 0;

  Cut() = default;

  DEVICE Cut(const SequencePlan& plan, u32 index) {
    const int parts = plan.late_parts;
    if (index == 0 || index == plan.items) {
      part = index ? parts : 0;
      return;
    }
    // The blocks on both sides must find the same cut, so it is worked out in integers. A part has fine / FINE blocks.
    constexpr u32 FINE = MOST_SEGMENTS;
    const u32 run = LATENT ? 1 : run_length(plan.segments, parts);
    const u32 all = plan.sequence.key_blocks(), fine = all * run * FINE / (LATENT ? parts : plan.segments);
    const u32 at = clamp(start_of_stretch(plan, index), 0, all + parts * PART_START);
    part = min(at * FINE / (fine + PART_START * FINE), parts - 1);
    const int each = fine / FINE, before = part * fine / FINE;
    const int into = at - before - (part + 1) * PART_START, own = min(each, int(all) - before);
    // No two cuts may fall in one part, and even the tile that sees the fewest keys must have some for both blocks.
    const bool divisible = run <= HANDOVER_SEGMENTS && each <= int(plan.stretch) + 3 && own >= STRETCH_QUERIES / BLOCK_KEYS + 6;
    const int margin = divisible ? 2 : own / 2;
    if (into >= own - margin) ++part;
    else if (into > margin) blocks = into;
  }
};
