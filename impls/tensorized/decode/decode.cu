// Exact attention for a few queries over many keys, on any GPU from sm_80 on.
//
// Reading K and V is all that takes time, so each is read once, by as many blocks as keep the memory busy. A block's
// warps share out its keys, and the last block of a tile to finish merges the splits: there is no second launch.
#include "decode/merge.cuh"
#include "decode/splits.cuh"

static_assert(KEY_WARPS * TILE_ROWS * PART_QUADS * sizeof(float4) <= SHARED_BYTES);

// Whether all other splits have stored their parts. The last to arrive leaves the counter at zero for the next launch.
DEVICE bool arrives_last(u32* counter, int splits) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(splits - 1) : "memory");
    last = earlier == splits - 1;
  }
  return __syncthreads_or(last);
}

DEVICE void prefetch_if(bool wanted, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address), "r"(u32(wanted)));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) tensorized_decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];

  // The first keys wait for a length and then for the table. Both travel while the queries are asked for.
  const u32 shared = shared_address(memory), line = 32 * threadIdx.x;
  prefetch_if(p.cache_seqlens && line < p.batch, p.cache_seqlens + line);
  if constexpr (BY_TOKEN) prefetch_if(line <= p.batch, p.cu_seqlens_q + line);
  if constexpr (PAGED) prefetch_if(line < min(u32(p.batch * p.table_width), 1024u), p.block_table + line);

  // Neighbouring blocks take the same keys, for all tiles of rows and all heads: those lie together in memory.
  const int rows = BY_TOKEN ? p.group : p.seq_q * p.group, row_tiles = divide_up(rows, TILE_ROWS), tiles = row_tiles * p.kv_heads;
  const int split_number = p.by_tiles(blockIdx.x), tile_number = blockIdx.x - split_number * tiles;
  const int kv_head = p.by_row_tiles(tile_number), row_tile = tile_number - kv_head * row_tiles;
  Split split = find_split(p, split_number, tiles);
  load_queries(p, Tile(p, BY_TOKEN ? Sequence{0, split.batch, 1} : Sequence{split.batch, 0, p.seq_q}, kv_head, row_tile), shared);

  const Sequence sequence = Sequence::at(p, split.batch);
  split.count = useful_splits(seen_keys(p, sequence), split.count);
  if (split.index >= split.count || (BY_TOKEN && !sequence.seq_q)) return cp_async_wait<0>();
  Tile tile(p, sequence, kv_head, row_tile);
  narrow(p, tile, split);

  // A row's parts from all splits lie side by side. The merge would wait for these addresses at the very end.
  const u32 row_quads = p.by_tiles(gridDim.x) * PART_QUADS;
  float4* own_parts = p.parts + u64(tile_number * min(rows, TILE_ROWS)) * row_quads + split_number * PART_QUADS;
  u32* arrivals = p.arrivals + split.batch * tiles + tile_number;
  prefetch_if(threadIdx.x < 2 && split.count > 1, threadIdx.x ? static_cast<void*>(arrivals) : own_parts);

  Warp warp{p, tile, shared};
  warp.attend();

  float4* warp_parts = reinterpret_cast<float4*>(memory);
  __syncthreads();
  store_parts(warp, warp_parts);
  __syncthreads();

  NO_UNROLL for (u32 i = threadIdx.x; i < tile.rows * QUADS; i += THREADS) {
    const u32 index = i / QUADS, quad = i % QUADS;
    const Part part = merge<KEY_WARPS, TILE_ROWS * PART_QUADS>(warp_parts + index * PART_QUADS, quad, KEY_WARPS, softmax_scale(p));
    if (split.count == 1) write_result(p, tile, index, quad, part);
    else part.store(own_parts + u64(index) * row_quads, quad);
  }
  if (split.count == 1 || !arrives_last(arrivals, split.count)) return;

  NO_UNROLL for (u32 i = threadIdx.x; i < tile.rows * QUADS; i += THREADS) {
    const u32 index = i / QUADS, quad = i % QUADS;
    const float4* first = own_parts + u64(index) * row_quads - split.index * PART_QUADS;
    write_result(p, tile, index, quad, merge<16, PART_QUADS>(first, quad, split.count, softmax_scale(p)));
  }
}
