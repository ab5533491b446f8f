// NVIDIA's instructions on two bfloat16 numbers in one register.
#pragma once
#include "arch/platform.h"

namespace sparge {

struct BFloat16x2 {
  u32 pair;

  DEVICE BFloat16x2() {}
  DEVICE explicit BFloat16x2(float both) : BFloat16x2(both, both) {}
  DEVICE BFloat16x2(float first, float second) : pair(pack<Element::BF16>(first, second)) {}
  DEVICE static BFloat16x2 of(u32 bits) {
    BFloat16x2 x;
    x.pair = bits;
    return x;
  }
  // For numbers that need no rounding. A conversion has half the rate.
  DEVICE static BFloat16x2 of_exact(float first, float second) {
    return of(byte_perm<2, 3, 6, 7>(float_to_bits(first), float_to_bits(second)));
  }
  DEVICE u32 bits() const { return pair; }

  DEVICE BFloat16x2 operator*(BFloat16x2 x) const { return fma(x, of(0x80008000)); }
  DEVICE BFloat16x2 operator-(BFloat16x2 x) const { return x.fma(of(0xbf80bf80), *this); }
  DEVICE BFloat16x2 min(BFloat16x2 x) const {
    asm("min.bf16x2 %0, %0, %1;" : "+r"(x.pair) : "r"(pair));
    return x;
  }
  DEVICE BFloat16x2 max(BFloat16x2 x) const {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(x.pair) : "r"(pair));
    return x;
  }
  DEVICE BFloat16x2 fma(BFloat16x2 factor, BFloat16x2 x) const {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(x.pair) : "r"(pair), "r"(factor.pair));
    return x;
  }
  DEVICE BFloat16x2 fma_relu(BFloat16x2 factor, BFloat16x2 x) const {
    asm("fma.rn.relu.bf16x2 %0, %1, %2, %0;" : "+r"(x.pair) : "r"(pair), "r"(factor.pair));
    return x;
  }
};

}  // namespace sparge
