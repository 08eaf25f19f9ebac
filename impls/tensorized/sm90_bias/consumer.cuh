// What the consumers of all passes do alike: the products, the bias and key mask, and the writing of results.
//
// An operand's rows are as long as the head dim, and have the swizzle of that length: 32, 64 or 128 bytes.
// Consumers don't take turns. There are enough of them that some always have exponentials to take.
#pragma once
#include "common/wgmma.cuh"
#include "sm90_bias/loader.cuh"

constexpr int SCORES = STEP / 2;  // per thread, of the STEP streamed rows that are worked on at a time
// A table of floats is divided by the scale, and loaded as the accumulator. One of 16 bits is added afterwards.
constexpr bool PRELOADED = TABLE == FP32_FORMAT, UNPACKED = TABLE != NONE && !PRELOADED;
constexpr float LOG2_E = 1.4426950408889634f;

// Keeps a value in a register, where the compiler would work it out again in each turn of a loop.
DEVICE u32 kept(u32 value) { return __shfl_sync(ALL_LANES, value, lane()); }

DEVICE uint4 load_shared(u32 address) {
  uint4 four;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w) : "r"(address));
  return four;
}

// With a predicate, where the compiler would branch and work out the address again.
DEVICE void store_if(bool wanted, void* to, u32 low, u32 high) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(u32(wanted)), "l"(to), "r"(low), "r"(high));
}

DEVICE Descriptor operand_at(u32 low) { return {low, 8 * OPERAND_ROW_BYTES / 16 | (DIM == 64 ? 1u : DIM == 32 ? 2u : 3u) << 30}; }

// A warp's 16 resident rows, as the left operand of products.
struct Fragments {
  u32 pairs[DIM / 4];

  DEVICE void load(const char* operand, int warp) {
    const u32 lane = fresh_lane();
    UNROLL for (int step = 0; step < DIM / 16; ++step) {
      const u32 at = (16 * warp + lane % 16) * OPERAND_ROW_BYTES + 32 * step + lane / 16 * 16;
      ldmatrix(pairs + 4 * step, shared_address(operand) + (at ^ at / 128 % (OPERAND_ROW_BYTES / 16) * 16));
    }
  }

  DEVICE void times_transposed(float (&product)[SCORES], Descriptor rows, bool add) const {
    UNROLL for (int step = 0; step < DIM / 16; ++step) Wgmma<STEP>::mma_nt(product, pairs + 4 * step, rows.plus(32 * step), add || step > 0);
  }
};

DEVICE void add_product(float (&sum)[DIM / 2], const u32 (&factors)[SCORES / 2], Descriptor rows, bool add) {
  UNROLL for (int step = 0; step < STEP / 16; ++step)
    Wgmma<DIM>::mma_nn(sum, factors + 4 * step, rows.plus(16 * step * OPERAND_ROW_BYTES), add || step > 0);
}

struct Consumer {
  const Params& p;
  Storage& shared;
  const int warp, strip, team;
  const Work work = Work(p).settled();
  Ring<RESIDENT_STAGES> resident{shared.resident_barriers};
  Ring<STREAMED_STAGES> streamed{shared.streamed_barriers};
  const u32 operands = uniform(Descriptor::at(shared_address(shared.streamed[0][team])).low);
  const u32 own_biases = kept(shared_address(shared.slots[0][strip * KEY_TEAMS + team % KEY_TEAMS]) + threadIdx.x % 128 * 16);
  u32 held = 0;  // the barrier of the last stage, which products may still be reading
  u32 round = 0;

  // Among the resident rows, the first of the thread's two.
  DEVICE u32 own_row() const { return strip * BLOCK + 16 * warp + fresh_lane() / 4; }
  DEVICE const Targets& targets() const { return shared.targets[round % TARGET_STAGES][team / KEY_TEAMS]; }
  DEVICE int resident_place() const { return (resident.stage() * MEMBERS + team / KEY_TEAMS) * STRIPS + strip; }
  DEVICE int streamed_place() const { return streamed.stage() * TEAMS + team; }
  DEVICE const char* resident_operand(int operand) const { return shared.resident[resident.stage()][team / KEY_TEAMS][operand][strip]; }

  DEVICE Descriptor streamed_operand(int operand, int step) const {
    return operand_at(operands + streamed.stage() * u32(sizeof(shared.streamed[0]) / 16)).plus(operand * OPERAND_BYTES + step * STEP * OPERAND_ROW_BYTES);
  }

  // An arrival doesn't wait for the thread's loads from shared memory, so without the fence a copy can overtake them.
  DEVICE void release_resident() { fence_proxy_async(), __syncwarp(), resident.release(); }
  DEVICE void hold_stage() { held = streamed.empty(), streamed.advance(); }

  // It has a predicate and no branch, which would keep the compiler from mixing the work before and after it.
  DEVICE void release_held_stage(bool holds_one = true) const {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.u32 p, %1, 0, p; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(held),
                 "r"(u32(holds_one))
                 : "memory");
  }

  // Only unpacking a table scales the scores. Otherwise the exponent's factor includes the scale.
  DEVICE float exponent_factor() const { return UNPACKED ? LOG2_E : p.scale * LOG2_E; }

  struct Biases {
    u32 from;
    uint4 early[EARLY_CHUNKS + 1];  // These are loaded while the product runs. Registers don't suffice for all.
  };

  DEVICE Biases load_biases(int block, int step) const {
    Biases biases;
    if constexpr (TABLE != NONE) {
      biases.from = own_biases + work.slot(block, streamed.stage()) * u32(sizeof(shared.slots[0])) + step * SCORES / CHUNK_SCORES * CHUNK_BYTES;
      UNROLL for (int chunk = 0; chunk < (PRELOADED ? 0 : EARLY_CHUNKS); ++chunk) biases.early[chunk] = load_shared(biases.from + chunk * CHUNK_BYTES);
    }
    return biases;
  }

  DEVICE void preload_biases(float (&scores)[SCORES], int block, int step) const {
    if constexpr (PRELOADED) {
      const u32 from = load_biases(block, step).from;
      UNROLL for (int i = 0; i < SCORES; i += 4) {
        const uint4 four = load_shared(from + i / 4 * CHUNK_BYTES);
        scores[i] = __uint_as_float(four.x), scores[i + 1] = __uint_as_float(four.y);
        scores[i + 2] = __uint_as_float(four.z), scores[i + 3] = __uint_as_float(four.w);
      }
      fence_registers(scores);
    }
  }

  DEVICE void add_biases(float (&scores)[SCORES], const Biases& biases) const {
    UNROLL for (int chunk = 0; chunk < (UNPACKED ? SCORES / CHUNK_SCORES : 0); ++chunk) {
      const uint4 four = chunk < EARLY_CHUNKS ? biases.early[chunk] : load_shared(biases.from + chunk * CHUNK_BYTES);
      const u32 words[] = {four.x, four.y, four.z, four.w};
      float* own = scores + chunk * CHUNK_SCORES;
      UNROLL for (int i = 0; i < CHUNK_SCORES; i += 2) {
        const float2 pair = unpack<TABLE == BF16_FORMAT>(words[i / 2]);
        own[i] = fmaf(own[i], p.scale, pair.x), own[i + 1] = fmaf(own[i + 1], p.scale, pair.y);
      }
    }
  }

  // For streamed keys. A table hides those past the end by itself.
  DEVICE u64 visible_keys(int block) const {
    if constexpr (KEY_MASK) return shared.key_bits[streamed_place()].visible;
    return TABLE ? ~0ull : ~0ull >> max((block + 1) * BLOCK - p.streamed_rows, 0);
  }

  DEVICE void hide_keys(float (&scores)[SCORES], u64 visible, int step) const {
    if constexpr (KEY_MASK || TABLE == NONE) {
      if (__builtin_expect(visible == ~0ull, 1)) return;
      const u64 own = visible >> fresh_lane() % 4 * 2;
      UNROLL for (int i = 0; i < SCORES; ++i) if (!(own >> (step * STEP + column_of(i)) & 1)) scores[i] = -INF;
    }
  }

  // Writes `value(i)` to a contiguous (batch, seq, heads, dim). Neighbouring lanes swap pairs, to write whole sectors.
  template <class Value>
  DEVICE void write_rows(unsigned short* first_row, u32 dim, Value value) const {
    const u32 row = own_row(), odd = fresh_lane() % 2, column = odd * 8 + (fresh_lane() & 2) * 2;
    const u32 rows = targets().rows;
    UNROLL for (int half = 0; half < 2; ++half) {
      unsigned short* to = first_row + ((row + 8 * half) * (p.heads * dim) + column);
      UNROLL for (int step = 0; step < DIM / 16; ++step) {
        const int i = 8 * step + 2 * half;
        const u32 left = pack(value(i), value(i + 1)), right = pack(value(i + 4), value(i + 5));
        const u32 other = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
        store_if((row + 8 * half < rows) & (column + 16 * step < dim), to + 16 * step, odd ? other : left, odd ? right : other);
      }
    }
  }
};
