// Adds up the parts of the bias's gradient, in a fixed order. A thread takes four keys of one query.
#include "sm90_bias/table.cuh"

// Checked against variant.py. The parts are (splits, entries, entry_tables, heads, head_tables, queries, keys): a mask
// may differ where the bias doesn't, and several tables then add to one gradient.
struct Params {
  const float4* dbias_parts;
  void* dbias;
  int splits, entries, entry_tables, heads, head_tables, seq_q, seq_k;
};

constexpr int AT_ONCE = 12;  // loads in flight

extern "C" __global__ void __launch_bounds__(128) tensorized_sum_dbias(const __grid_constant__ Params p) {
  const u32 row_quads = count_blocks(p.seq_k) * BLOCK / 4;
  const u64 thread = u64(blockIdx.x) * 128 + threadIdx.x, row = thread / row_quads, table_quads = u64(p.seq_q) * row_quads;
  const u32 key = thread % row_quads * 4, head = row / p.seq_q % p.heads, entry = row / p.seq_q / p.heads;
  const u64 split_quads = table_quads * p.entries * p.entry_tables * p.heads * p.head_tables;
  if (entry >= p.entries) return;

  float sums[4] = {};
  NO_UNROLL for (u32 i = 0; i < p.entry_tables * p.head_tables; ++i) {
    const u64 table = (u64(entry * p.entry_tables + i / p.head_tables) * p.heads + head) * p.head_tables + i % p.head_tables;
    const float4* from = p.dbias_parts + table * table_quads + thread % table_quads;
    NO_UNROLL for (int left = p.splits; left > 0; left -= AT_ONCE, from += AT_ONCE * split_quads) {
      float4 parts[AT_ONCE];
      UNROLL for (int j = 0; j < AT_ONCE; ++j) parts[j] = j < left ? __ldcs(from + j * split_quads) : float4{};
      UNROLL for (const float4& part : parts) sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    if (key + i >= p.seq_k) break;
    const u64 at = row * p.seq_k + key + i;
    if constexpr (TABLE == FP32_FORMAT) static_cast<float*>(p.dbias)[at] = sums[i];
    else static_cast<unsigned short*>(p.dbias)[at] = pack<TABLE == BF16_FORMAT>(sums[i], 0);
  }
}
