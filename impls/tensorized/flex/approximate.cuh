// The approximate instructions that arithmetic.cuh refines, beside those of ptx.cuh. Each is good to two ulps.
#pragma once
#include "common/ptx.cuh"

DEVICE float divide_approx(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

DEVICE float sqrt_approx(float x) {
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}
