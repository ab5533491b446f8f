// Launching a main loop on CDNA: occupancy, chiplet placement and kernel parameters.
#pragma once
#include "arch/platform.h"

// The registers of a SIMD are shared among exactly WAVES_PER_SIMD waves.
#define MAIN_LOOP(THREADS, WAVES_PER_SIMD)                                         \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS), \
                            amdgpu_waves_per_eu(WAVES_PER_SIMD, WAVES_PER_SIMD))) void

namespace sparge {

// The kernel's parameters, through a pointer that is opaque to the optimizer. Fields are then
// loaded where they are used, and do not occupy scalar registers from the kernel's start.
template <class Params>
DEVICE const Params& reload_params() {
  using InConstants = const __attribute__((address_space(4))) Params*;
  auto params = InConstants(__builtin_amdgcn_kernarg_segment_ptr());
  asm volatile("" : "+s"(params));
  return *(const Params*)params;
}

// The hardware assigns workgroups to chiplets round-robin, and each chiplet has its own L2. This
// gives a chiplet runs of consecutive work indices, which share operands. Odd rounds reverse the
// chiplets, to balance work whose cost rises or falls with the index.
DEVICE int chiplet_work_index(u32 work_count, u32 chiplets, u32 max_run) {
  const u32 group = group_index(), full_round = chiplets * max_run;
  const u32 round = group / full_round, first = round * full_round;
  const u32 run = min(work_count - first, full_round) / chiplets;
  const u32 chiplet = group % chiplets, position = (group - first) / chiplets;
  if (position >= run) return group;  // The remainder, fewer than `chiplets`
  return first + (round % 2 ? chiplets - 1 - chiplet : chiplet) * run + position;
}

}  // namespace sparge
