// What lets the warps of one workgroup do different jobs.
#pragma once
#include "arch/platform.h"

namespace sparge {

// True in one lane of the warp.
DEVICE bool elected() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected;
}

// Each warpgroup starts with an equal share of the registers, and may trade with the others.
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

}  // namespace sparge
