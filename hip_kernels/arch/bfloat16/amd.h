// AMD has no arithmetic on bfloat16, so the two numbers stay floats until `bits`.
#pragma once
#include "arch/platform.h"

namespace sparge {

struct BFloat16x2 {
  float low, high;

  DEVICE BFloat16x2() {}
  DEVICE explicit BFloat16x2(float both) : BFloat16x2(both, both) {}
  DEVICE BFloat16x2(float first, float second) : low(first), high(second) {}
  DEVICE static BFloat16x2 of(u32 bits) {
    const Float2 x = unpack<Element::BF16>(bits);
    return {x[0], x[1]};
  }
  DEVICE static BFloat16x2 of_exact(float first, float second) { return {first, second}; }
  DEVICE u32 bits() const { return pack<Element::BF16>(low, high); }

  DEVICE BFloat16x2 operator*(BFloat16x2 x) const { return {low * x.low, high * x.high}; }
  DEVICE BFloat16x2 operator-(BFloat16x2 x) const { return {low - x.low, high - x.high}; }
  DEVICE BFloat16x2 min(BFloat16x2 x) const { return {-fmax(-low, -x.low), -fmax(-high, -x.high)}; }
  DEVICE BFloat16x2 max(BFloat16x2 x) const { return {fmax(low, x.low), fmax(high, x.high)}; }
  DEVICE BFloat16x2 fma(BFloat16x2 factor, BFloat16x2 x) const {
    return {sparge::fma(low, factor.low, x.low), sparge::fma(high, factor.high, x.high)};
  }
  DEVICE BFloat16x2 fma_relu(BFloat16x2 factor, BFloat16x2 x) const {
    return fma(factor, x).max(BFloat16x2(0));
  }
};

}  // namespace sparge
