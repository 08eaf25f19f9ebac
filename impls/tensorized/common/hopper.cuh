// Hopper's asynchronous machinery: memory barriers, the TMA unit (TMA) and register budgets.
#pragma once
#include "common/ptx.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Where a box of a (batch, head, row, column) tensor starts, its column aside.
struct Origin {
  int row, head, batch;
};

// The TMA unit must never touch the next packed sequence. So a packed tensor's row axis is PACKED_ROWS long, each
// sequence is placed at its end, and the batch axis steps by one row, to where the sequence really ends. A fifth axis
// takes the PACKED_ROWS off again: see tensor_map.py.
constexpr int PACKED_ROWS = 1 << 30;

DEVICE Origin origin_of(int batch, int start, int length, int row, int head) {
  return PACKED ? Origin{PACKED_ROWS - length + row, head, start + length} : Origin{row, head, batch};
}

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier), "r"(parity)
      : "memory");
}

// It may wait for a while, but gives up.
DEVICE bool barrier_try_wait(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
}

// Makes this thread's writes to shared memory visible to the tensor cores and the TMA unit.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#if PACKED
#define RANK "5d"
#define BOX "[%0, {%1, %2, %3, %4, %5}]"
#else
#define RANK "4d"
#define BOX "[%0, {%1, %2, %3, %4}]"
#endif
#define BOX_OPERANDS "l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(PACKED_ROWS)
#define LOAD_BOX "cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void tma_prefetch(const TensorMap& map, int column, Origin at) {
  asm volatile("cp.async.bulk.prefetch.tensor." RANK ".L2.global " BOX ";" ::BOX_OPERANDS : "memory");
}

// For data that no other block will want from L2.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Elements outside the tensor arrive as zeros.
DEVICE void tma_load(u32 to, const TensorMap& map, int column, Origin at, u32 barrier) {
  asm volatile(LOAD_BOX " [%6], " BOX ", [%7];" ::BOX_OPERANDS, "r"(to), "r"(barrier) : "memory");
}

DEVICE void tma_load_evict_first(u32 to, const TensorMap& map, int column, Origin at, u32 barrier) {
  asm volatile(LOAD_BOX ".L2::cache_hint [%6], " BOX ", [%7], %8;" ::BOX_OPERANDS, "r"(to), "r"(barrier), "l"(evict_first())
               : "memory");
}

// Elements outside the tensor are dropped.
DEVICE void tma_store(u32 from, const TensorMap& map, int column, Origin at) {
  asm volatile("cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group " BOX ", [%6];" ::BOX_OPERANDS, "r"(from) : "memory");
}

DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEVICE void bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The inverse of ldmatrix.
DEVICE void stmatrix(u32 address, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}
