// A wave's products with a cycle of tiles in LDS, and the barriers between those.
//
// A KeyTile, ValueTile or ByteTile has TileSteps, and holds two tiles between LDS and registers:
//   Tile(head, slice)        starts to load the first
//   copy_step(step, slice)   each of COPY_STEPS in turn starts to load the next
//   operand(step)            each of STEPS in turn reads the oldest from LDS
#pragma once
#include "arch/amd_main_loop.h"
#include "attention/warp/amd/staging.h"
#ifdef __gfx950__
#include "attention/warp/amd/direct.h"
#endif

namespace sparge {

#ifdef __gfx950__
namespace buffered = direct;  // The tiles of buffer loads
#else
namespace buffered = staged;
#endif

template <class Config, bool ZERO_MASKED = false>
using KeyTile = conditional_t<Config::PAGED, staged::KeyTile<Config, ZERO_MASKED>,
                              buffered::KeyTile<Config, ZERO_MASKED>>;
template <class Config>
using ValueTile =
    conditional_t<Config::PAGED, staged::ValueTile<Config>, buffered::ValueTile<Config>>;
using buffered::ByteTile;

// The tiles of the cycle have ALL_COPY_STEPS together.
template <class Config, int ALL_COPY_STEPS>
class OverlappedProducts {
  using Mma = WarpMmaFor<Config>;
  static constexpr int PREFETCH = Config::PREFETCH_DEPTH;

 public:
  template <class First>
  DEVICE void start(First& first, const SliceOf<Config>& to_load) {
    UNROLL_FOR (int copy = 0; copy < First::COPY_STEPS; ++copy) first.copy_step(copy, to_load);
    barrier();
    UNROLL_FOR (int step = 0; step < PREFETCH; ++step) prefetched_[step] = first.operand(step);
  }

  // Multiplies each operand of the `current` tile, and meanwhile copies the `next` tile to LDS.
  // LDS reads run PREFETCH steps ahead, on into the next tile, so the barrier between the two
  // tiles comes while products are still left to issue.
  template <int VECTOR_OPS, class Current, class Next, class Multiply>
  DEVICE void multiply_and_copy(Current& current, Next& next, const SliceOf<Config>& to_load,
                                Multiply multiply) {
    constexpr int BARRIER_STEP = Current::STEPS - PREFETCH;
    constexpr int COPIES_IN_STEP = ceil_div(Next::COPY_STEPS, BARRIER_STEP);
    static_assert(BARRIER_STEP > 0 && Current::STEPS % PREFETCH == 0);
    if (Config::RAISE_PRIORITY) __builtin_amdgcn_s_setprio(1);
    sched_barrier();
    UNROLL_FOR (int step = 0; step < Current::STEPS; ++step) {
      auto& operand = prefetched_[step % PREFETCH];
      multiply(step, operand);
      UNROLL_FOR (int copy = 0; copy < Next::COPY_STEPS; ++copy)
        if (copy / COPIES_IN_STEP == step) next.copy_step(copy, to_load);
      Mma::template end_step<VECTOR_OPS>();
      if (step == BARRIER_STEP) barrier();
      operand = step < BARRIER_STEP ? current.operand(step + PREFETCH)
                                    : next.operand(step - BARRIER_STEP);
      sched_barrier();
    }
    if (Config::RAISE_PRIORITY) __builtin_amdgcn_s_setprio(0);
  }

 private:
  // After it the oldest tile is in LDS, while a whole cycle's loads may still be in flight.
  DEVICE static void barrier() {
#ifdef __gfx950__  // For a staged load, the compiler waits where its registers are used.
    if (!Config::PAGED) direct::wait_for_loads_to_lds<ALL_COPY_STEPS>();
#endif
    lds_barrier();
  }

  typename Mma::Operand prefetched_[PREFETCH];
};

}  // namespace sparge
