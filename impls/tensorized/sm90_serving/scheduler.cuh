// One warp of each persistent block draws items of work, and describes each to the other warps as a tile.
#pragma once
#include "sm90_serving/items.cuh"
#include "sm90_serving/loader.cuh"

// The place of the plan that has this item, which is known not to come before `place`.
DEVICE int find_plan(const Params& p, int queue, u32 item, int place) {
  for (;; place += 32) {
    const u32 found = __ballot_sync(ALL_LANES, item < plans_of(p)[min(place + lane(), p.batch - 1)].end_item[queue]);
    if (found) return place + __ffs(found) - 1;
  }
}

// Every thread of the block calls one of these two, once.
DEVICE void wait_for_plan() { asm volatile("bar.sync 0, %0;" ::"n"(THREADS) : "memory"); }
DEVICE void skip_plan() { asm volatile("bar.arrive 0, %0;" ::"n"(THREADS) : "memory"); }

DEVICE void schedule_tiles(const Params& p, Schedule& schedule) {
  wait_for_plan();
  Ring<Schedule::STAGES> ring(schedule.ring);
  // This waits for the loader to near the end of the latest tile, if there is one.
  const auto wait_until_wanted = [&] { barrier_wait(shared_address(&schedule.wanted), (ring.count + 1) % 2); };
  const auto announce = [&] {
    wait_until_wanted();
    if (lane() == 0) schedule.own_parts += schedule.tiles[ring.stage()].parts > 1, barrier_arrive(ring.full());
    __syncwarp();
    ring.advance();
  };
  // The planners have described the first tile, if there is one.
  bool described = uniform(schedule.tiles[0].blocks);
  if (described) announce();

  NO_UNROLL for (int turn = 0; turn < 2; ++turn) {
    const int queue = uniform(turn ^ schedule.first_queue);
    const auto end = [&]() -> u32 { return uniform(plans_of(p)[p.batch - 1].end_item[queue]); };
    const u32 width = STRETCHES ? uniform(schedule.width) : 0;
    // With handovers the numbers count down, from stretches that may be empty.
    const bool counts_down = HANDOVERS && width;
    const u32 items = counts_down && !turn ? cluster_count() / width * width : end() * max(width, 1);
    const auto draw = [&] {
      wait_until_wanted();
      return uniform(schedule.draws.of_first_block(lane() == 0 && items ? draw_item(p, queue) : 0));
    };
    int first_place = 0;
    if (!width) described = false;
    for (u32 drawn = width && !turn ? uniform(schedule.first_item) : draw(); drawn < items; drawn = draw()) {
      const Item item(drawn, width);
      if (counts_down && item.number >= end()) continue;
      first_place = uniform(find_plan(p, queue, item.number, counts_down ? 0 : first_place));
      NO_UNROLL for (int place = first_place; place < (width ? p.batch : first_place + 1); ++place) {
        const SequencePlan& plan = plans_of(p)[place];
        if (uniform(item.index_in(plan, queue) >= plan.items)) break;
        if (uniform(!plan.sequence.seq_q)) continue;
        NO_UNROLL for (ItemParts parts(plan, item.index_in(plan, queue)); !HANDOVERS || !uniform(parts.is_empty()); parts.drop_first()) {
          // A stretch's next tile is described long before it is wanted, since that code may have to come from HBM.
          if (!described) {
            ring.wait_until_empty();
            if (lane() == 0) describe(schedule.tiles[ring.stage()], p, plan, queue, item, parts);
            __syncwarp();
            announce();
          }
          described = false;
          if constexpr (!HANDOVERS) break;
        }
      }
    }
  }
  ring.wait_until_empty();
  if (lane() == 0) schedule.tiles[ring.stage()].blocks = 0, barrier_arrive(ring.full());
}

// The first warpgroup makes the plan, and describes the first tile straight from a planner's registers.
DEVICE void plan_first_tile(const Params& p, Schedule& schedule, PlanScratch& scratch) {
  if (threadIdx.x == 0) {
    schedule.all_parts = schedule.all_split_rows = schedule.most_parts = 0;
    schedule.tiles[0].blocks = 0, schedule.first_batch = p.batch;
  }
  cluster_arrive();
  plan_sequences(p, schedule, scratch, [&](const SequencePlan& plan, int queue, u32 width) {
    const Item item(schedule.first_item, width);
    bool has_it = plan.sequence.seq_q && item.index_in(plan, queue) < plan.items && (width || (plan.sequence.row_tiles(p) == 1) == queue);
    const ItemParts parts(plan, has_it ? item.index_in(plan, queue) : 0);
    if constexpr (HANDOVERS) has_it = has_it && !parts.is_empty();
    if constexpr (STRETCHES) {
      // A stretch may have several sequences. It starts with the first, as a handover and the cluster's other block expect.
      if (has_it) atomicMin(&schedule.first_batch, plan.batch);
      synchronize_planners();
    }
    if (has_it && (!STRETCHES || schedule.first_batch == plan.batch)) describe(schedule.tiles[0], p, plan, queue, item, parts);
  });
  wait_for_plan();
}

// All threads of the block call this first. Only the planners stay until the plan is made: the other warps go on to
// wait for the first tile, so that their instructions have arrived when it does. Warp SCHEDULER must schedule_tiles.
// The plan borrows `unused`, a buffer that TMA never writes.
template <int SCHEDULER, class Storage, class Buffer>
DEVICE void start_block(const Params& p, Storage& shared, Buffer& unused, int reader_warps) {
  static_assert(sizeof(unused) >= sizeof(PlanScratch));
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) return plan_first_tile(p, shared.schedule, reinterpret_cast<PlanScratch&>(unused));

  if (threadIdx.x == 160) prefetch_l2(p.counters);
  // The block table travels to L2 while the plan is made.
  const i64 entry = 32 * (i64(threadIdx.x % 64) * gridDim.x + blockIdx.x);
  if (warp / 2 == 3 && entry < i64(p.batch) * p.table_width) prefetch_l2(p.block_table + entry);
  if (threadIdx.x == 128) shared.schedule.init(reader_warps);
  shared.init();
  cluster_arrive();
  cluster_wait();
  if constexpr (CLUSTER == 1) asm volatile("bar.sync 5, %0;" ::"n"(THREADS - 128) : "memory");
  if (warp != SCHEDULER) skip_plan();
  prefetch_cache(p, warp - 4);
}
