// The plan of a kernel with SMALL_BATCH, which is for up to 32 sequences with few tiles.
//
// Such a call takes so little time that plan.cuh's queues would be a good part of it. So it has only queue 0, keeps
// the sequences in their order, and splits them by one_wave.cuh alone. The kernel is then also short enough for a launch
// to bring most of the loaders' code to L2. Together that saves 1 to 3 us.
#pragma once
#include "sm90_serving/plan.cuh"

static_assert(!SMALL_BATCH || ((TALL_TILES || INVARIANT) && !LATENT && !STRETCHES));

// It is called as plan_sequences is, but only the first warp has plans to show.
template <class Start>
DEVICE void plan_small_batch(const Params& p, Schedule& schedule, PlanScratch& scratch, Start start) {
  const u32 first_item = threadIdx.x == 0 ? draw_item(p, ITEMS_TAKEN) : 0;
  const Workload load(p, lane());
  SequencePlan plan{load.sequence, load.batch};
  // Without tall tiles the mode is batch-invariant, and every segment is a part.
  if constexpr (TALL_TILES) split_for_one_wave<4>(plan, p, load, p.batch, cluster_count(), scratch.wave_loads);
  if (uniform(threadIdx.x / 32)) return;

  if (lane() == 0) schedule.first_queue = schedule.width = 0, schedule.first_item = first_item;
  __syncwarp();
  if constexpr (INVARIANT) keep_segments(plan, load.segments);
  take_slots(plan, p, schedule, load.costs, [](u64 own) { return sum_up_to_lane(own) - own; });
  plan.items = count_items(plan, load.costs), plan.end_item[0] = sum_up_to_lane(plan.items);
  if (lane() < p.batch) plans_of(p)[lane()] = plan;
  start(plan, 0, 0, Spread::of(__shfl_sync(ALL_LANES, plan.end_item[0], 31)));
}
