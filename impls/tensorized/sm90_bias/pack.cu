// Writes what the other kernels read of the bias and the masks: see table.cuh. Each block of threads does one tile of
// the table for resident queries, one of the table for resident keys, or four blocks of the key mask.
#include "sm90_bias/table.cuh"

// In elements, and 0 along an axis that is broadcast.
struct Steps {
  i64 entry, head, query, key;
};

// Checked against variant.py.
struct Params {
  const void* bias;
  const unsigned char *mask, *key_mask;
  uint4 *by_query, *by_key;
  KeyBits* key_bits;
  Steps bias_steps, mask_steps, key_mask_steps;
  int bias_repeats, mask_repeats, key_mask_repeats;  // how many consecutive entries each of a tensor's stands for
  int tables, table_heads, seq_q, seq_k, left, right;
  int key_masks, key_mask_heads;
  float inverse_scale;
};

DEVICE u32 bias_bits(const Params& p, i64 at) {
  if constexpr (BIAS == FP32_FORMAT) return __ldg(static_cast<const u32*>(p.bias) + at);
  return __ldg(static_cast<const unsigned short*>(p.bias) + at);
}

DEVICE void pack_tile(const Params& p, u32 tile, bool keys_resident) {
  constexpr u32 HIDDEN = TABLE == FP32_FORMAT ? 0xff800000 : TABLE == FP16_FORMAT ? 0xfc00 : 0xff80;
  const u32 strips = count_blocks(keys_resident ? p.seq_k : p.seq_q), blocks = count_blocks(keys_resident ? p.seq_q : p.seq_k);
  const int table = tile / blocks / strips, entry = table / p.table_heads, head = table % p.table_heads;
  const int row = tile / blocks % strips * BLOCK + threadIdx.x / 32 * 16, column = tile % blocks * BLOCK + thread_column();
  const i64 bias_start = entry / p.bias_repeats * p.bias_steps.entry + head * p.bias_steps.head;
  const i64 mask_start = entry / p.mask_repeats * p.mask_steps.entry + head * p.mask_steps.head;

  // All loads come first, so that they are in flight together.
  u32 bits[BLOCK / 2], shown[BLOCK / 2];
  int queries[BLOCK / 2], keys[BLOCK / 2];
  UNROLL for (int i = 0; i < BLOCK / 2; ++i) {
    const int resident = row + thread_row(half_of(i)), streamed = column + column_of(i);
    // The queries that pad a tile repeat the last one, since a row that sees nothing takes the softmax's slow path.
    queries[i] = min(keys_resident ? streamed : resident, p.seq_q - 1), keys[i] = keys_resident ? resident : streamed;
    const int key = min(keys[i], p.seq_k - 1);
    bits[i] = BIAS ? bias_bits(p, bias_start + queries[i] * p.bias_steps.query + key * p.bias_steps.key) : 0;
    shown[i] = HAS_MASK ? __ldg(p.mask + mask_start + queries[i] * p.mask_steps.query + key * p.mask_steps.key) : 1;
  }
  UNROLL for (int i = 0; i < BLOCK / 2; ++i) {
    if constexpr (TABLE == FP32_FORMAT) {
      const float bias = BIAS == FP32_FORMAT ? __uint_as_float(bits[i]) : unpack<BIAS == BF16_FORMAT>(bits[i]).x;
      const float unscaled = bias * p.inverse_scale;
      bits[i] = __float_as_uint(fabsf(bias) < INF ? fminf(fmaxf(unscaled, -HUGE), HUGE) : bias);
    }
    const int ahead = keys[i] - queries[i] - (p.seq_k - p.seq_q);
    if (!shown[i] || keys[i] >= p.seq_k || ahead > p.right || -ahead > p.left) bits[i] = HIDDEN;
  }
  uint4* to = (keys_resident ? p.by_key : p.by_query) + u64(tile) * (TABLE_TILE_BYTES / 16) + threadIdx.x;
  UNROLL for (int chunk = 0; chunk < BLOCK / 2 / CHUNK_SCORES; ++chunk) {
    const u32* own = bits + chunk * CHUNK_SCORES;
    const auto word = [&](int i) { return TABLE == FP32_FORMAT ? own[i] : own[2 * i] | own[2 * i + 1] << 16; };
    to[chunk * 128] = {word(0), word(1), word(2), word(3)};
  }
}

DEVICE void pack_key_bits(const Params& p, u32 place) {
  const u32 blocks = count_blocks(p.seq_k), row = place / blocks;
  if (row >= p.key_masks) return;
  const unsigned char* from =
      p.key_mask + row / p.key_mask_heads / p.key_mask_repeats * p.key_mask_steps.entry + row % p.key_mask_heads * p.key_mask_steps.head;
  bool visible[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const int key = place % blocks * BLOCK + 32 * half + lane();
    visible[half] = key < p.seq_k && from[key * p.key_mask_steps.key];
  }
  const u64 low = __ballot_sync(ALL_LANES, visible[0]), high = __ballot_sync(ALL_LANES, visible[1]);
  if (lane() == 0) p.key_bits[place].visible = low | high << 32;
}

extern "C" __global__ void __launch_bounds__(128) tensorized_pack_bias(const __grid_constant__ Params p) {
  const u32 tiles = TABLE ? p.tables * count_blocks(p.seq_q) * count_blocks(p.seq_k) : 0, all_tiles = p.by_key ? 2 * tiles : tiles;
  if (blockIdx.x < all_tiles) pack_tile(p, blockIdx.x % tiles, blockIdx.x >= tiles);
  else pack_key_bits(p, (blockIdx.x - all_tiles) * 4 + threadIdx.x / 32);
}
