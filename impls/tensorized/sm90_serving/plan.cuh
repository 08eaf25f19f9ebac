// Decides into how many parts the keys of each tile are split, from lengths that only the device knows.
//
// Blocks take items of work as they become free, those of the longest tiles first. Splitting costs a merge, so a tile is
// split only as far as it must be for all blocks to finish together: early items may be as long as a block's whole
// share of the launch, and later ones only as long as its share of the work that is left (guided self-scheduling).
//
// There are two queues. Decodes wait for HBM and chunks for the tensor cores, so each kind is given its share of the
// blocks, and the two run side by side. A block whose queue is empty goes on to the other.
//
// A batch whose sequences all have the same few tiles may be cut into stretches instead: see stretches.cuh.
// Chunks with fewer tiles than blocks are mostly planned by one_wave.cuh, and a small batch has a kernel with
// a plan of its own: see small_batch.cuh.
// In batch-invariant mode, keys can be split only between the segments of segments.cuh.
//
// Every block works out the same plan before it starts, one sequence for each thread.
#pragma once
#include "sm90_serving/one_wave.cuh"
#include "sm90_serving/stretches.cuh"

// Whether tiles are split by their place in the queue.
constexpr bool GUIDED = TALL_TILES && !(LATENT && INVARIANT);

// The parts for `count` tiles of cost `tile`, when `later` work follows them on the same `blocks`.
DEVICE int late_parts(const Costs& costs, int segments, int count, float tile, float later, u32 blocks) {
  const float share = ratio(count * tile + later, blocks);
  int best = 1;
  float best_time = INF;
  // Parts for a single wave may leave almost half of the blocks idle, so two and three waves are tried too.
  UNROLL for (int waves = 1; waves <= 3; ++waves) {
    const int parts = parts_of_runs(segments, limit_parts(ratio(1.02f * waves * tile, share), tile, 1.5f + 2 * costs.part()));
    const float time = waves * (ratio(tile, parts) + (parts > 1 ? 2 * costs.part() : 0));
    if (time < best_time) best = parts, best_time = time;
  }
  return best;
}

struct PlanScratch {
  union {
    Workload sorted[128];
    WaveLoad wave_loads[4][32];
  };
  u32 sort_keys[128];
  u64 warp_sums[4][4];
  BatchShape shapes[4];  // of each warp's sequences
  u32 place_on_chip;
};

// Sums over the threads of the first warpgroup, in order, and carries the sum from one call to the next.
struct PrefixSum {
  u64 total = 0;

  // Returns the sum of all earlier values. Consecutive calls must use different arrays.
  DEVICE u64 add(u64 value, u64* warp_sums) {
    u64 sum = sum_up_to_lane(value);
    // In a uniform register, it keeps the variants that gather from spilling.
    const int own_warp = uniform(threadIdx.x / 32);
    if (lane() == 31) warp_sums[own_warp] = sum;
    synchronize_planners();
    sum += total - value;
    UNROLL for (int warp = 0; warp < 4; ++warp) {
      if (warp < own_warp) sum += warp_sums[warp];
      total += warp_sums[warp];
    }
    return sum;
  }
};

// A count for each queue, held as pair_of does.
DEVICE u64 in_queue(int queue, u32 count) { return u64(count) << 32 * queue; }
DEVICE u32 of_queue(int queue, u64 counts) { return counts >> 32 * queue; }

// How many blocks start on queue 0. Beside chunks HBM has bandwidth to spare, so a decode's block takes about 0.65 of
// theirs. It counts as less, since the chunks should end first: their tiles are long, while decodes fill any gap.
DEVICE u32 chunk_blocks(u64 work) {
  const float chunks = of_queue(0, work), decodes = of_queue(1, work) * (0.58f / Costs::HBM);
  return clamp(__float2int_rn(cluster_count() * ratio(chunks, chunks + decodes)), chunks > 0, cluster_count() - (decodes > 0));
}

// How long after the sequence's work its last tile may end. Those with most should go first (Jackson's rule).
// A long prompt's tiles get shorter, and so even one another out, but a few tiles over a long context all take as long.
DEVICE float overhang(const Workload& load) {
  const Costs& costs = load.costs;
  if constexpr (TALL_TILES && !LATENT) return fmaxf(costs.longest_tile - ratio(costs.all_tiles, cluster_count()), costs.shortest_tile());
  // In batch-invariant mode a latent sequence's parts are few and long, so it is their length that counts.
  return ratio(load.sequence.end_key - load.sequence.first_key, LATENT && INVARIANT ? load.segments.count : 1);
}

// Gives thread i the i-th of the first `count` sequences, by their overhang. one_wave.cuh needs the chunks first.
DEVICE void sort_sequences(PlanScratch& scratch, Workload& load, int count) {
  // A positive float orders as its bits do. The low bits make all numbers distinct, and keep equal ones in order.
  const u32 bits = load.sequence.seq_q ? u32(ONE_WAVE && load.costs.queue == 0) << 31 | __float_as_uint(overhang(load)) : 0;
  const u32 own = (bits | 127) - threadIdx.x;
  scratch.sort_keys[threadIdx.x] = own;
  synchronize_planners();
  int rank = 0;
  _Pragma("unroll 2") for (int i = 0; i < count; i += 4) {
    const uint4 others = *reinterpret_cast<const uint4*>(scratch.sort_keys + i);
    rank += (others.x > own) + (others.y > own) + (others.z > own) + (others.w > own);
  }
  if (threadIdx.x >= count) rank = threadIdx.x;
  scratch.sorted[rank] = load;
  synchronize_planners();
  load = scratch.sorted[threadIdx.x];
}

// A sequence's place in its queue.
struct QueuePlace {
  u32 blocks, work, work_before;
  bool mixed;  // whether the other queue has work too
};

// Sets the parts of the sequence's early tiles, and returns the time by which all items should end.
DEVICE float split_early(SequencePlan& plan, const Params& p, const Costs& costs, int segments, QueuePlace place) {
  if constexpr (HALVES) plan.halved = halves_pay(costs, segments, ratio(place.blocks * (costs.all_tiles + 1), float(costs.tiles) * place.work));
  // It is better to finish a little late than to pay for a split. But a decode slows down when the chunks end and all
  // blocks want HBM, and it is cheap to split.
  const float slack = place.mixed && costs.tile_rows <= SHORT_ROWS ? 0.5f : 1;
  const float deadline = ratio(1.03f * place.work, max(place.blocks >> plan.halved, 1)) * slack + 2 * costs.part();
  plan.early_parts = limit_parts(ceilf(ratio(costs.longest_tile, deadline)), costs.longest_tile, costs.shortest_part());
  // The deadline comes first, so the parts are rounded up.
  if constexpr (INVARIANT) plan.early_parts = parts_of_runs(segments, 2 * plan.early_parts - 1);
  return deadline;
}

// `count_before` sums its argument over the queue's earlier sequences, so even one that `is_planned` must call it.
template <class Sum>
DEVICE void split_guided(SequencePlan& plan, const Params& p, const Costs& costs, const Segments& segments, QueuePlace place, bool is_planned,
                         Sum count_before) {
  const Sequence& s = plan.sequence;
  const int any_tile = segments.of_any_tile();
  const float deadline = is_planned ? 0 : split_early(plan, p, costs, any_tile, place);
  const u32 wanted = costs.tiles * plan.early_parts, before = count_before(wanted);
  if (is_planned) return;
  const u32 blocks = max(place.blocks >> plan.halved, 1), work_after = place.work - place.work_before - u32(ceilf(costs.all_tiles));
  const float item = ratio(costs.longest_tile, plan.early_parts);

  // The early tiles are those whose start is known. While items are equally long, the blocks take them in waves, as
  // many as end by the deadline. Otherwise only the first wave is known, and those that a sequence fills by itself.
  const bool in_waves = place.work_before <= 1.06f * before * item;
  const u32 waves = in_waves ? fmaxf(ratio(deadline, item), 1) : 1;
  const u32 in_known_waves = fminf(fmaxf(float(waves) * blocks - before, 0), wanted);
  // Those waves must end with a wave of the queue, or a few whole tiles would start another.
  const u32 in_own_waves = wanted < blocks ? 0 : wanted - max(wanted % blocks, in_waves ? (before + wanted) % blocks : 0);
  plan.early_tiles = max(in_known_waves, in_own_waves) / plan.early_parts;

  const int late_row_tile = max(s.row_tiles(p) - 1 - plan.early_tiles / p.kv_heads, 0);
  const int late_segments = plan.early_tiles >= segments.wave_tiles ? segments.count : any_tile;
  plan.late_parts = late_parts(costs, late_segments, costs.tiles - plan.early_tiles, costs.tile(p, s, late_row_tile), work_after, blocks);
}

// Short tiles are cheap to split, and blocks get unequal shares of HBM. So where all tiles are short, about three parts
// for each block beat a guided plan. A tile has at most 16, which the merge loads at once, unless the GPU needs more.
// Sequences are sorted only among their 128, so a long one may come late, with only `sequences_left` to run beside it.
DEVICE void split_short(SequencePlan& plan, const Params& p, const Costs& costs, u32 all_work, int sequences_left) {
  const float fraction = fminf(ratio(sequences_left, p.batch), 1 / 3.f);
  const float length = fmaxf(ratio(fraction * all_work, cluster_count()), 512.f / BLOCK_KEYS * Costs::HBM);
  // No tile has over 128 parts.
  const float most = max(small_quotient(128, p.kv_heads), 16);
  plan.split_all(fminf(fmaxf(ratio(costs.longest_tile, length) + 0.5f, 1), most));
}

// Notes the segments in the plan. Where a block can't sum them, each is a part.
DEVICE void keep_segments(SequencePlan& plan, const Segments& segments) {
  if (!segments.summed) plan.early_tiles = segments.wave_tiles, plan.early_parts = 1, plan.late_parts = segments.count;
  plan.wave_tiles = segments.wave_tiles, plan.wave_segments = segments.wave_count, plan.segments = segments.summed ? segments.count : 1;
}

// The sequence's tiles that have several parts, and how many parts those have together.
struct SplitCounts {
  u32 tiles, parts;

  DEVICE SplitCounts(const SequencePlan& plan, const Costs& costs) {
    const u32 early = plan.early_parts > 1 ? plan.early_tiles : 0, late = plan.late_parts > 1 ? costs.tiles - plan.early_tiles : 0;
    tiles = early + late, parts = early * plan.early_parts + late * plan.late_parts;
  }
};

// Gives the sequence its slots and split rows, and tells the merge. `sum_before` sums over the earlier sequences.
template <class Sum>
DEVICE void take_slots(SequencePlan& plan, const Params& p, Schedule& schedule, const Costs& costs, Sum sum_before) {
  auto [split_tiles, parts] = SplitCounts(plan, costs);
  const u64 own_slots = pair_of(parts * costs.tile_rows, split_tiles * costs.tile_rows);
  const u64 first_slots = sum_before(own_slots), end_slots = first_slots + own_slots;
  plan.first_slot = u32(first_slots), plan.first_split_row = first_slots >> 32;
  // Sequences for which no slots are left stay whole. Batch-invariant mode has enough, unless the arguments are wrong.
  if (u32(end_slots) > p.all_slots) plan.early_parts = plan.late_parts = plan.items = 1, parts = 0;
  if (parts) atomicMax(&schedule.all_split_rows, int(end_slots >> 32)), atomicAdd(&schedule.all_parts, CLUSTER * parts << plan.halved);
  if (parts) atomicMax(&schedule.most_parts, max(int(plan.early_parts), int(plan.late_parts)));
}

DEVICE u32 count_items(const SequencePlan& plan, const Costs& costs) {
  return plan.early_tiles * plan.early_parts + (costs.tiles - plan.early_tiles) * plan.late_parts << plan.halved;
}

// The first warpgroup calls this. Each thread shows its plans to `start`.
template <class Start>
DEVICE void plan_sequences(const Params& p, Schedule& schedule, PlanScratch& scratch, Start start) {
  const auto work_of = [](const Costs& costs) { return in_queue(costs.queue, ceilf(costs.all_tiles)); };
  // Even a block's first item is drawn. Every item then belongs to a running block, so the merge can safely wait for it.
  // A stretch is drawn before it is known to be needed, since the answer is slow to come.
  const u32 stretch_item = STRETCHES && threadIdx.x == 0 ? draw_item(p, STRETCHES_TAKEN) : 0;
  // Sequences are planned 128 at a time. This first pass goes backwards, and so leaves the first 128 in `load`.
  const int last = STRETCHES && !LATENT ? 0 : (p.batch - 1u) / 128 * 128;
  Workload load;
  u64 own_work = 0;
  BatchShape shape{};
  NO_UNROLL for (int first = last; first >= 0; first -= 128) {
    load = Workload(p, first + threadIdx.x);
    if (STRETCHES && load.sequence.seq_q) shape.add(BatchShape::of(p, load));
    own_work += work_of(load.costs);
  }
  if constexpr (STRETCHES) scratch.shapes[threadIdx.x / 32] = shape.of_warp();
  // One thread reads the place for all, because a preempted block may go on elsewhere.
  if (TALL_TILES && threadIdx.x == 0) scratch.place_on_chip = place_on_chip();
  PrefixSum all_work, work, early_items, optional_slots, slots, items;
  if constexpr (TALL_TILES || !INVARIANT) all_work.add(own_work, scratch.warp_sums[2]);
  const u32 first_blocks = TALL_TILES ? chunk_blocks(all_work.total) : 0;
  const int first_queue = !TALL_TILES || scratch.place_on_chip >= first_blocks;
  const Stretches stretches(p, scratch.shapes, of_queue(first_queue, all_work.total));
  const u32 width = stretches.width;
  u32 first_item = !width && threadIdx.x == 0 ? draw_item(p, ITEMS_TAKEN + first_queue) : stretch_item;
  const bool mixed = first_blocks && first_blocks < cluster_count();
  cluster_wait();

  NO_UNROLL for (int first = 0;; load = Workload(p, (first += 128) + threadIdx.x)) {
    // The order of short tiles matters only near the end.
    if (p.batch > 1 && !width && (TALL_TILES || first + 256 > p.batch)) sort_sequences(scratch, load, min(p.batch - first, 128));
    SequencePlan plan{load.sequence, load.batch};
    const Segments& segments = load.segments;
    const Costs& costs = load.costs;
    const int queue = width ? first_queue : costs.queue;
    const u32 queue_work = of_queue(queue, all_work.total);
    const bool follows_others = width ? !stretches.per_sequence : GUIDED;
    const u32 work_before = follows_others ? of_queue(queue, work.add(work_of(costs), scratch.warp_sums[0])) : 0;
    // A latent sequence's last wave is always split, so its tiles must keep their order.
    plan.crowded = mixed && 4 * first_blocks <= 3 * cluster_count() && !(LATENT && segments.wave_tiles && segments.count > 1);
    u32 last_stretch = 0;
    if (stretches.per_sequence) {
      last_stretch = stretches.split_equally(plan, costs, segments);
    } else if (width) {
      last_stretch = stretches.split_end_to_end(plan, costs, segments, work_before);
    } else if constexpr (GUIDED) {
      const u32 blocks = max(queue ? cluster_count() - first_blocks : first_blocks, 1);
      const auto count_before = [&](u32 wanted) { return of_queue(queue, early_items.add(in_queue(queue, wanted), scratch.warp_sums[2])); };
      plan.split_all(1);
      const bool is_planned = (ONE_WAVE && fit_chunks_in_one_wave(plan, p, load, of_queue(0, all_work.total), first_blocks)) || !costs.tiles;
      split_guided(plan, p, costs, segments, {blocks, queue_work, work_before, mixed}, is_planned, count_before);
    } else if constexpr (!INVARIANT) {
      split_short(plan, p, costs, queue_work, p.batch - first);
    }
    if constexpr (INVARIANT && GUIDED) {
      // Segments that can't be summed in a block need their slots, so the others must keep to their own share.
      const u32 wanted = segments.summed ? SplitCounts(plan, costs).parts * costs.tile_rows : 0;
      if (wanted + optional_slots.add(wanted, scratch.warp_sums[3]) > p.optional_slots) plan.early_parts = plan.late_parts = 1;
    }
    if constexpr (INVARIANT) keep_segments(plan, segments);

    if (CLUSTER > 1 && uniform(threadIdx.x + first) == 0) first_item = schedule.draws.of_first_block(first_item);
    if (threadIdx.x == 0) schedule.first_queue = first_queue, schedule.first_item = first_item, schedule.width = width;
    take_slots(plan, p, schedule, costs, [&](u64 own) { return slots.add(own, scratch.warp_sums[1]); });

    u64 end_items;
    if (width) {
      end_items = in_queue(queue, last_stretch + 1);
    } else {
      plan.items = count_items(plan, costs);
      end_items = items.add(in_queue(queue, plan.items), scratch.warp_sums[2]) + in_queue(queue, plan.items);
    }
    plan.end_item[0] = of_queue(0, end_items), plan.end_item[1] = of_queue(1, end_items);
    if (first + threadIdx.x < p.batch) plans_of(p)[first + threadIdx.x] = plan;
    // Only a batch of one round has counted all of its items by now.
    start(plan, first_queue, width, Spread::of(width || mixed || last ? 0 : of_queue(first_queue, items.total)));
    if (__builtin_expect(first == last, 1)) return;
  }
}
