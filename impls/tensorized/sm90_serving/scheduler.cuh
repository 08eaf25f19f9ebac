// One warp of each persistent block draws items of work, and describes each to the other warps as a tile.
#pragma once
#include "sm90_serving/finish.cuh"
#include "sm90_serving/handover.cuh"
#include "sm90_serving/items.cuh"
#include "sm90_serving/loader.cuh"
#include "sm90_serving/small_batch.cuh"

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

struct Scheduler {
  const Params& p;
  Schedule& schedule;
  Ring<Schedule::STAGES> ring{schedule.ring};

  DEVICE void run() {
    wait_for_plan();
    // The planners have described the first tile, if there is one.
    const bool has_first = uniform(schedule.tiles[0].blocks);
    if (has_first) announce();
    const int first_queue = uniform(schedule.first_queue);
    if (const u32 width = STRETCHES ? uniform(schedule.width) : 0) take_stretches(first_queue, width, has_first);
    else if constexpr (SMALL_BATCH) take_items(0);
    else NO_UNROLL for (int turn = 0; turn < 2; ++turn) take_items(turn ^ first_queue);
    ring.wait_until_empty();
    if (lane() == 0) schedule.tiles[ring.stage()].blocks = 0, barrier_arrive(ring.full());
    finish_handover();
    count_finished(p, schedule);
  }

  DEVICE void take_items(int queue) {
    const u32 items = end_of(queue);
    if (!items) return;
    int place = 0;
    for (u32 drawn; (drawn = draw(ITEMS_TAKEN + queue)) < uniform(schedule.spread.draws(items));) {
      const Item item(uniform(schedule.spread.item_of(drawn)), 0);
      if (item.number == Spread::NO_ITEM) continue;
      const SequencePlan& plan = plans_of(p)[place = uniform(find_plan(p, queue, item.number, place))];
      offer(plan, queue, item, ItemParts(item.index_in(plan, queue)));
    }
  }

  DEVICE void take_stretches(int queue, u32 width, bool skips_tile) {
    for (u32 drawn = uniform(schedule.first_item); drawn < cluster_count(); drawn = draw(STRETCHES_TAKEN)) {
      const Item item(drawn, width);
      if (uniform(item.number) >= end_of(queue)) continue;
      NO_UNROLL for (int place = uniform(find_plan(p, queue, item.number, 0)); place < p.batch; ++place) {
        const SequencePlan& plan = plans_of(p)[place];
        if (uniform(item.index_in(plan, queue) >= plan.items)) break;
        if (uniform(!plan.sequence.seq_q)) continue;
        NO_UNROLL for (ItemParts parts(plan, item.index_in(plan, queue)); !uniform(parts.is_empty()); parts.drop_first(), skips_tile = false)
          if (!skips_tile) offer(plan, queue, item, parts);
      }
    }
  }

  // A stretch's next tile is described long before it is wanted, since that code may have to come from HBM.
  DEVICE void offer(const SequencePlan& plan, int queue, Item item, const ItemParts& parts) {
    ring.wait_until_empty();
    if (lane() == 0) describe(schedule.tiles[ring.stage()], p, plan, queue, item, parts);
    __syncwarp();
    announce();
  }

  DEVICE void announce() {
    wait_until_wanted();
    if (lane() == 0) schedule.own_parts += schedule.tiles[ring.stage()].parts > 1, barrier_arrive(ring.full());
    __syncwarp();
    finish_handover();
    ring.advance();
  }

  // If the tile before the one just announced hands over, this waits for its end and tells the other block.
  DEVICE void finish_handover() const {
    if (!HANDOVERS || !ring.count) return;
    Ring<Schedule::STAGES> latest = ring;
    --latest.count;
    const HandoverRole role = schedule.tiles[latest.stage()].own_role();
    if (role.hands_over()) barrier_wait(latest.empty(), latest.lap()), signal_handover(p, role);
  }

  DEVICE u32 draw(int counter) {
    wait_until_wanted();
    return uniform(schedule.draws.of_first_block(lane() == 0 ? draw_item(p, counter) : 0));
  }

  // This waits for the loader to near the end of the latest tile, if there is one.
  DEVICE void wait_until_wanted() const { barrier_wait(shared_address(&schedule.wanted), (ring.count + 1) % 2); }
  DEVICE u32 end_of(int queue) const { return uniform(plans_of(p)[p.batch - 1].end_item[queue]); }
};

// The first warpgroup makes the plan, and describes the first tile straight from a planner's registers.
DEVICE void plan_first_tile(const Params& p, Schedule& schedule, PlanScratch& scratch) {
  if (threadIdx.x == 0) {
    schedule.all_parts = schedule.all_split_rows = schedule.most_parts = 0;
    schedule.tiles[0].blocks = 0, schedule.first_batch = p.batch;
  }
  cluster_arrive();
  const auto start = [&](const SequencePlan& plan, int queue, u32 width, Spread spread) {
    if (threadIdx.x == 0) schedule.spread = spread;
    const Item item(spread.item_of(schedule.first_item), width);
    bool has_it = plan.sequence.seq_q && item.index_in(plan, queue) < plan.items && (width || queue_of(plan.sequence.row_tiles(p)) == queue);
    const ItemParts parts(plan, has_it ? item.index_in(plan, queue) : 0);
    if constexpr (HANDOVERS) has_it = has_it && !parts.is_empty();
    if constexpr (STRETCHES) {
      // A stretch may have several sequences. It starts with the first, as a handover and the cluster's other block expect.
      if (has_it) atomicMin(&schedule.first_batch, plan.batch);
      synchronize_planners();
    }
    if (has_it && (!STRETCHES || schedule.first_batch == plan.batch)) describe(schedule.tiles[0], p, plan, queue, item, parts);
  };
  if constexpr (SMALL_BATCH) plan_small_batch(p, schedule, scratch, start);
  else plan_sequences(p, schedule, scratch, start);
  wait_for_plan();
}

// All threads of the block call this first. Only the planners stay until the plan is made: the other warps go on to
// wait for the first tile, so that their instructions have arrived when it does. The warp after the consumers
// must run the Scheduler. The plan borrows `unused`, a buffer that TMA never writes.
template <class Storage, class Buffer>
DEVICE void start_block(const Params& p, Storage& shared, Buffer& unused, int reader_warps) {
  static_assert(sizeof(unused) >= sizeof(PlanScratch));
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) return plan_first_tile(p, shared.schedule, reinterpret_cast<PlanScratch&>(unused));

  if (threadIdx.x == 160) prefetch_l2(p.counters);
  prefetch_table(p, warp / 2 == 3);
  if (threadIdx.x == 128) shared.schedule.init(reader_warps);
  shared.init();
  cluster_arrive();
  cluster_wait();
  if constexpr (CLUSTER == 1) asm volatile("bar.sync 5, %0;" ::"n"(THREADS - 128) : "memory");
  if (warp != CONSUMER_WARPS) skip_plan();
  // A small batch's plan is ready before such keys would come, and its first ones would then queue behind them.
  if constexpr (!SMALL_BATCH) prefetch_cache(p, warp - 4);
}
