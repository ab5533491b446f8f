// How a main loop's workgroups are placed on the chip, and find their parameters.
#pragma once
#include "arch/platform.h"

// The registers of a SIMD are shared among exactly WAVES_PER_SIMD waves.
#define MAIN_LOOP(THREADS, WAVES_PER_SIMD)                                        \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS), \
                            amdgpu_waves_per_eu(WAVES_PER_SIMD, WAVES_PER_SIMD))) void

namespace sparge {

// The kernel's parameters, from an address that the compiler cannot recognise. What is read through
// it is read again, and does not wait in a scalar register from the kernel's start.
template <class Params>
DEVICE const Params& read_again() {
  using InConstants = const __attribute__((address_space(4))) Params*;
  auto params = InConstants(__builtin_amdgcn_kernarg_segment_ptr());
  asm volatile("" : "+s"(params));
  return *(const Params*)params;
}

// The hardware deals workgroups to the chiplets in turn, and each has an L2 cache of its own. So
// that neighbours share their operands there, a chiplet takes runs of neighbouring tickets. Odd
// rounds go backward, which evens out work that rises or falls along the queue.
DEVICE int own_ticket(u32 tickets, u32 chiplets, u32 longest_run) {
  const u32 group = group_index(), full_round = chiplets * longest_run;
  const u32 round = group / full_round, first = round * full_round;
  const u32 run = lesser(tickets - first, full_round) / chiplets;
  const u32 chiplet = group % chiplets, turn = (group - first) / chiplets;
  if (turn >= run) return group;  // The last few, fewer than there are chiplets
  return first + (round % 2 ? chiplets - 1 - chiplet : chiplet) * run + turn;
}

}  // namespace sparge
