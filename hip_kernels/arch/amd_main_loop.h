// Launching a main loop on CDNA or RDNA: occupancy and barriers.
#pragma once
#include "arch/chiplets.h"

#ifdef SPARGE_RDNA
// RDNA's larger models have half as many registers again, and so room for more waves.
//
// Before version 22, LLVM waits for all loads at each barrier. That makes up for its fences in CU
// mode, and an `lds_barrier` has no need of it.
#define SPARGE_OCCUPANCY(WAVES) \
  amdgpu_waves_per_eu(WAVES, WAVES * 3 / 2), target("back-off-barrier")
#else
#define SPARGE_OCCUPANCY(WAVES) amdgpu_waves_per_eu(WAVES, WAVES)
#endif

// The registers of a SIMD are shared among WAVES_PER_SIMD waves.
#define MAIN_LOOP(THREADS, WAVES_PER_SIMD)                                         \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS), \
                            SPARGE_OCCUPANCY(WAVES_PER_SIMD))) void

namespace sparge {

#ifdef __GFX12__
__attribute__((device)) void s_wait_dscnt(u16 count) __asm("llvm.amdgcn.s.wait.dscnt");
#endif

// A barrier for LDS alone. `group_barrier` also waits for every global load on RDNA, and for those
// that go to LDS on gfx950.
DEVICE void lds_barrier() {
#if defined(SPARGE_RDNA) || defined(__gfx950__)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
#ifdef __GFX12__
  s_wait_dscnt(0);
#else
  constexpr int LGKMCNT_0 = WAVE == 32 ? 0xfc07 : 0xc07f;
  __builtin_amdgcn_s_waitcnt(LGKMCNT_0);
#endif
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
  group_barrier();
#endif
}

}  // namespace sparge
