// The operations of traced functions that C++ lacks, or that CUDA's library does with branches and calls.
//
// A function is inlined for each of a thread's scores, up to 256 times in a kernel. With branches in every copy, the
// compiler takes minutes, and it can't share what depends only on the head or the row. So nothing here branches.
#pragma once
#include "common/indexing.cuh"
#include "flex/approximate.cuh"

// One step of Newton's method gives the correctly rounded result, so exact quotients and roots stay exact.
DEVICE float refined(float rough, float residual, float slope) {
  const float better = fmaf(residual, slope, rough);
  return fabsf(better) < INF ? better : rough;
}

DEVICE float divide(float a, float b) {
  const float rough = divide_approx(a, b);
  return refined(rough, fmaf(-b, rough, a), reciprocal(b));
}

DEVICE float square_root(float x) {
  const float rough = sqrt_approx(x);
  return refined(rough, fmaf(-rough, rough, x), 0.5f * reciprocal(rough));
}

// Like Divider, for numbers under 2^63.
struct WideDivider {
  u64 factor;
  u32 shift;
};

// Division rounds down, as in Python.
template <class T>
DEVICE T floor_divide(T a, T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
DEVICE float floor_divide(float a, float b) { return floorf(divide(a, b)); }
DEVICE int floor_divide(int a, Divider by) { return by(a ^ a >> 31) ^ a >> 31; }
DEVICE i64 floor_divide(i64 a, WideDivider by) { return __umul64hi(2 * u64(a ^ a >> 63), by.factor) >> by.shift ^ a >> 63; }

// NaN wins, as in torch.
template <class T>
DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T>
DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
DEVICE float share_below(float a, float b) { return a < b ? 1 : a == b ? 0.5f : 0; }

template <class T>
DEVICE T sign_of(T a) { return (a > 0) - (a < 0); }
template <class T>
DEVICE T invert(T a) { return ~a; }
DEVICE bool invert(bool a) { return !a; }

// sin(x + 2 pi phase). The angle is reduced in turns, with 106 bits of 1 / (2 pi), which is enough for |x| < 2^80.
DEVICE float shifted_sine(float x, double phase) {
  constexpr double HIGH = 0.15915494309189535, LOW = -9.839338337591243e-18;
  double turns = fma(double(x), LOW, fma(double(x), HIGH, -rint(x * HIGH))) + phase;
  turns -= rint(turns);
  const float angle = 6.283185307179586 * (fabs(turns) > 0.25 ? copysign(0.5, turns) - turns : turns), square = angle * angle;
  float series = 1.f / 6227020800;
  constexpr float TERMS[] = {-1.f / 39916800, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6};
  UNROLL for (int i = 0; i < 5; ++i) series = fmaf(series, square, TERMS[i]);
  return fmaf(series * square, angle, angle);
}
DEVICE float sine(float x) { return shifted_sine(x, 0); }
DEVICE float cosine(float x) { return shifted_sine(x, 0.25); }

// For x >= 0, to about 40 bits. With x = 2^e m and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
DEVICE double wide_log2(float x) {
  constexpr i64 ROOT_OF_HALF = 0x3fe6a09e667f3bcd;
  const i64 bits = __double_as_longlong(x), exponent = (bits - ROOT_OF_HALF) >> 52;
  const double m = __longlong_as_double(bits - exponent * (1ll << 52)), rough = reciprocal(m + 1);
  const double ratio = (m - 1) * fma(fma(-m - 1, rough, 1.), rough, rough);
  double series = 0;
  UNROLL for (int n = 13; n > 0; n -= 2) series = fma(series, ratio * ratio, 1. / n);
  const double result = fma(series * ratio, 2.8853900817779268, double(int(exponent)));
  return x == 0 ? -INF : x < INF ? result : x;
}

DEVICE float power(float base, float exponent) {
  const double product = exponent * wide_log2(fabsf(base)), bounded = fmin(fmax(product, -200.), 200.), whole = rint(bounded);
  double series = 1;
  UNROLL for (int n = 9; n > 0; --n) series = fma(series, (bounded - whole) * (0.6931471805599453 / n), 1.);
  const float size = series * __longlong_as_double(i64(int(whole) + 1023) << 52);
  const bool is_integer = exponent == rintf(exponent), is_odd = is_integer & (exponent / 2 != rintf(exponent / 2));
  const bool is_one = (exponent == 0) | (base == 1) | ((base == -1) & (fabsf(exponent) == INF));
  const bool is_undefined = (product != product) | ((base < 0) & (base > -INF) & !is_integer);
  return is_one ? 1 : is_undefined ? INF - INF : is_odd ? copysignf(size, base) : size;
}

template <class T>
DEVICE T power(T base, T exponent) {
  T result = exponent >= 0 || base == 1 || base == -1;
  for (T left = abs(exponent); left > 0; left /= 2, base *= base) result *= left % 2 ? base : 1;
  return result;
}
