// The warps that load, and the frame of every pass's kernel.
#pragma once
#include "common/bulk.cuh"
#include "sm90_bias/problem.cuh"

struct Loader {
  const Params& p;
  Storage& shared;
  const Work work{p};
  Ring<RESIDENT_STAGES> resident{shared.resident_barriers};
  Ring<STREAMED_STAGES> streamed{shared.streamed_barriers};
  u32 round = 0;

  DEVICE void run() {
    NO_UNROLL for (int first = work.first_member; first < work.end_member; first += MEMBERS) {
      load_resident(first);
      NO_UNROLL for (int block = work.first_block; block < work.end_block; ++block) load_streamed(first, block);
    }
  }

  // A strip past the end repeats the last one's side data, and its results are dropped.
  DEVICE int existing_strip(int strip) const { return min(work.first_strip + strip, count_blocks(p.resident_rows) - 1); }

  // So does a team's block past the end.
  DEVICE int existing_block(int block, int team) const {
    return KEY_TEAMS > 1 ? min(Work::team_block(block, team), count_blocks(p.streamed_rows) - 1) : block;
  }

  DEVICE void load_statistics(int to, Member member, int queries, int block, u32 barrier) {
    bulk_load(shared_address(shared.statistics + to), p.statistics + member.head_index(p) * count_blocks(queries) + block, sizeof(Statistics), barrier);
  }

  DEVICE void load_key_bits(int to, Member member, int keys, int block, u32 barrier) {
    const u64 row = u64(member.batch) * p.key_mask_heads + (p.key_mask_heads > 1 ? member.head : 0);
    bulk_load(shared_address(shared.key_bits + to), p.key_bits + row * count_blocks(keys) + block, sizeof(KeyBits), barrier);
  }

  DEVICE Targets targets_of(Member member) const {
    const int row = work.first_strip * BLOCK;
    const u64 place = (u64(member.batch) * p.resident_rows + row) * p.heads + member.head;
    void* per_query = p.lse + member.head_index(p) * p.resident_rows + row;
    if constexpr (GIVES_DQ) per_query = p.statistics + member.head_index(p) * count_blocks(p.resident_rows) + work.first_strip;
    return {p.result + place * (PASS == FORWARD ? p.value_dim : p.head_dim), p.dv + place * p.value_dim, per_query,
            member.exists ? p.resident_rows - row : 0};
  }

  DEVICE void load_resident(int first) {
    constexpr int SIDE_BYTES = PASS == DBIAS ? sizeof(Statistics) : KEYS_RESIDENT && KEY_MASK ? sizeof(KeyBits) : 0;
    resident.wait_until_empty();
    const u32 stage = resident.stage(), barrier = resident.full();
    if constexpr (PASS != DBIAS)
      NO_UNROLL for (int team = 0; team < MEMBERS; ++team) shared.targets[round % TARGET_STAGES][team] = targets_of(work.member(p, first + team));
    barrier_expect(barrier, sizeof(shared.resident[0]) + MEMBERS * STRIPS * SIDE_BYTES);
    NO_UNROLL for (int team = 0; team < MEMBERS; ++team) {
      const Member member = work.member(p, first + team);
      const Origin origin{work.first_strip * BLOCK, member.head, member.batch};
      UNROLL for (int operand = 0; operand < RESIDENT_OPERANDS; ++operand) {
        const TensorMap& map = operand == 0 ? p.resident_s : operand == 1 ? p.resident_dp : p.resident_out;
        tma_load(shared_address(shared.resident[stage][team][operand]), map, 0, origin, barrier);
      }
      NO_UNROLL for (int strip = 0; strip < (SIDE_BYTES ? STRIPS : 0); ++strip) {
        const int to = (stage * MEMBERS + team) * STRIPS + strip;
        if constexpr (PASS == DBIAS) load_statistics(to, member, p.resident_rows, existing_strip(strip), barrier);
        else load_key_bits(to, member, p.resident_rows, existing_strip(strip), barrier);
      }
    }
    resident.advance(), ++round;
  }

  DEVICE void load_streamed(int first, int block) {
    constexpr int SIDE_BYTES = KEYS_RESIDENT ? sizeof(Statistics) : KEY_MASK ? sizeof(KeyBits) : 0;
    const bool with_table = TABLE && (first == work.first_member || block - work.first_block >= work.pinned);
    streamed.wait_until_empty();
    const u32 stage = streamed.stage(), barrier = streamed.full();
    barrier_expect(barrier, sizeof(shared.streamed[0]) + TEAMS * SIDE_BYTES + (with_table ? sizeof(shared.slots[0]) : 0));
    NO_UNROLL for (int team = 0; team < TEAMS; ++team) {
      const Member member = work.member(p, first + team / KEY_TEAMS);
      const Origin origin{Work::team_block(block, team) * BLOCK, member.head, member.batch};
      tma_load(shared_address(shared.streamed[stage][team][0]), p.streamed_s, 0, origin, barrier);
      tma_load(shared_address(shared.streamed[stage][team][1]), p.streamed_dp, 0, origin, barrier);
      if constexpr (KEYS_RESIDENT) load_statistics(stage * TEAMS + team, member, p.streamed_rows, block, barrier);
      else if constexpr (KEY_MASK) load_key_bits(stage * TEAMS + team, member, p.streamed_rows, existing_block(block, team), barrier);
    }
    NO_UNROLL for (int place = 0; place < (with_table ? STRIPS * KEY_TEAMS : 0); ++place) {
      const u64 row = u64(work.table) * count_blocks(p.resident_rows) + existing_strip(place / KEY_TEAMS);
      const char* tile = p.table + (row * count_blocks(p.streamed_rows) + existing_block(block, place)) * TABLE_TILE_BYTES;
      bulk_load(shared_address(shared.slots[work.slot(block, stage)][place]), tile, TABLE_TILE_BYTES, barrier);
    }
    streamed.advance();
  }
};

// The LSE's rows needn't be aligned as the TMA unit wants them, so two more warps copy them.
constexpr int LSE_WARPS = LOADS_LSE ? 2 : 0;

DEVICE void load_lse(const Params& p, Storage& shared, int own_row) {
  const Work work{p};
  Ring<RESIDENT_STAGES> ring{shared.resident_barriers};
  NO_UNROLL for (int first = work.first_member; first < work.end_member; first += MEMBERS, ring.advance()) {
    float2 values[MEMBERS * STRIPS];
    UNROLL for (int i = 0; i < MEMBERS * STRIPS; ++i) {
      const int row = (work.first_strip + i % STRIPS) * BLOCK + own_row;
      const u64 place = work.member(p, first + i / STRIPS).head_index(p) * p.resident_rows + row;
      values[i] = {row < p.resident_rows ? __ldg(p.lse + place) : -INF, GIVES_DQ && row < p.resident_rows && p.dlse ? __ldg(p.dlse + place) : 0};
    }
    ring.wait_until_empty();
    // An LSE of infinity gives zero weights to a row that sees nothing, or that pads its block.
    UNROLL for (int i = 0; i < MEMBERS * STRIPS; ++i)
      shared.lse[(ring.stage() * MEMBERS * STRIPS + i) * BLOCK + own_row] = {values[i].x < -HUGE ? INF : values[i].x, values[i].y};
    __syncwarp();
    if (lane() == 0) barrier_arrive(ring.full());
  }
}

// The forward's constants are the row sum's ones. The backward's pick the terms of the statistics: see backward.cu.
DEVICE void init(Storage& shared) {
  if (threadIdx.x == 0) shared.resident_barriers.init(4 * WARPGROUPS, 1 + LSE_WARPS), shared.streamed_barriers.init(4 * WARPGROUPS);
  if (threadIdx.x == 32) shared.handovers.init();
  for (u32 i = threadIdx.x; i < sizeof(shared.constants) / 4; i += blockDim.x) {
    shared.constants[i] = PASS == FORWARD ? pack(1, 1) : (PASS != DKV ? i % 4 >= 2 : i >= 256 && i % 4 / 2 == i / 32 % 2) ? pack<true>(1, 1) : 0;
    if (PASS == DKV && i < 256) shared.last_zeros[i] = 0;
  }
  fence_proxy_async();
  __syncthreads();
}

template <class Role>
DEVICE void run_pass(const Params& p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 64) prefetch_map(p.resident_s), prefetch_map(p.streamed_s), prefetch_map(p.streamed_dp);
  init(shared);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      if (elect_one()) Loader{p, shared}.run();
    } else if (warp <= LSE_WARPS) {
      load_lse(p, shared, threadIdx.x - 32);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Role{{p, shared, warp % 4, (warp / 4 - 1) % STRIPS, (warp / 4 - 1) / STRIPS}}.run();
  }
}
