// Softcap for the consumers of serving.cu, where every instruction for a score lengthens the call.
//
// Six instructions cap a small score and subtract its row's offset. A block is first taken on the guess that all of
// its scores are small, and a wrong guess is mended afterwards, as an overflow is. A weight gets the same bits either way.
#pragma once
#include "sm90_serving/scores.cuh"

// ALiBi adds its bias after the cap, so it takes the plain way through ScoreSteps::modify().
constexpr bool FUSED_CAP = SOFTCAP && !ALIBI;

struct FusedCap {
  float cap, factor;
  // With x multiplied by the cap's ninth root, the polynomial's leading coefficient stays 1, and it applies the cap too.
  float folded_factor;
  TanhPolynomial folded;
  // The polynomial's variable is negative for small scores, so the largest score gives it the least bits.
  u32 least_small_bits, least_bits;
  bool expects_small = true;  // no guess is made after a block that had large scores

  DEVICE FusedCap(float scale, float cap) : cap(cap), factor(scale * TANH_FACTOR) {
    if constexpr (!FUSED_CAP) return;
    const float root = exp2_approx(__log2f(cap) * (1.f / 9)), square = root * root, cube = square * root;
    const auto times = [](float number, float by) { return __int_as_float(uniform(__float_as_int(number * by))); };
    // The margin covers the roundings, so that a score which passes for small here does in apply() too.
    least_small_bits = __float_as_uint(times(folded.variable(0.999f * SMALL_TANH), square));
    folded_factor = times(factor, root);
    folded = {times(folded.shift, square), times(folded.quadratic, ratio(cap, cube * square)), times(folded.linear, ratio(cap, cube)),
              times(folded.constant, ratio(cap, root))};
  }

  DEVICE float variable(float score) const { return folded.variable(score * folded_factor); }
  DEVICE float of_small(float score, float base) const { return fmaf(score * folded_factor, folded.at(variable(score)), -base); }

  // Like Softmax::exp_block, for scores that are still to be capped. It leaves them as they are.
  template <int FIRST, int END, int N>
  DEVICE void guess_weights(Softmax<N>& softmax, const float (&scores)[N], u32* weights) {
    const auto weight_of = [&](int i) {
      least_bits = min(i ? least_bits : ~0u, __float_as_uint(variable(scores[i])));
      return exp2_approx(of_small(scores[i], softmax.offset[half_of(i)]));
    };
    softmax.template take_weights<FIRST, END>(weight_of, weights);
  }

  DEVICE bool guessed_wrong() const { return FUSED_CAP && __any_sync(ALL_LANES, least_bits < least_small_bits); }

  // Caps scores of any size, and subtracts their rows' bases.
  template <int N>
  DEVICE void apply(float (&scores)[N], RowPair bases) {
    const auto small = [&](int i) { return of_small(scores[i], bases.of[half_of(i)]); };
    const auto large = [&](int i) { return fmaf(large_tanh(scores[i] * factor), cap, -bases.of[half_of(i)]); };
    expects_small = replace_by_size(scores, factor, small, large);
  }
};

// A row's base is its offset, if it has one. Scores that are relative to it have the bits that guess_weights() gives them.
template <int N>
DEVICE RowPair bases_of(const Softmax<N>& softmax, bool starts) {
  RowPair bases;
  UNROLL for (int half = 0; half < 2; ++half) bases.of[half] = starts || softmax.offset[half] == -INF ? 0 : softmax.offset[half];
  return bases;
}

// Adds `sign` times the bases to the row maxima, so that the softmax can work on relative scores for a while.
// The offsets must follow from the maxima alone, because a handover passes on only those.
template <int N>
DEVICE void move_maxima(Softmax<N>& softmax, RowPair bases, float sign) {
  UNROLL for (int half = 0; half < 2; ++half) softmax.row_max[half] += sign * bases.of[half];
  softmax.restore_offsets();
}
