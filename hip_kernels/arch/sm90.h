// Warp specialization on Hopper: register budgets, barriers, and producer-consumer pipelines.
#pragma once
#include "arch/wave.h"

namespace sparge {

// True in exactly one lane of the warp.
DEVICE bool elect_sync() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected;
}

// Warpgroups start with equal numbers of registers. These release some, or claim more.
template <int REGISTERS>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}

// A phase completes when all its arrivals and all its expected bytes have come.
struct Mbarrier {
  u64 state;

  DEVICE u32 address() const { return shared_address(this); }

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address()),
                                                               "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  // Predicated: a branch between two wgmmas would serialize them.
  DEVICE void arrive_if(bool condition) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 : : "r"(address()), "r"(u32(condition)) : "memory");
  }

  // Arrives at the same barrier in the cluster's workgroup `rank`.
  DEVICE void arrive_remote(u32 rank) {
    asm volatile("{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [twin];}" : : "r"(address()), "r"(rank)
                 : "memory");
  }

  // Arrives once all of this thread's earlier `cp_async` copies are complete.
  DEVICE void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(address())
                 : "memory");
  }

  // An arrival must follow.
  DEVICE void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" :
                 : "r"(address()), "r"(bytes) : "memory");
  }

  DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :
                 : "r"(address()), "r"(bytes) : "memory");
  }

  // Whether `wait` would return at once.
  DEVICE bool test(u32 phase) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(address()), "r"(phase) : "memory");
    return done;
  }

  // Waits until the phase with this parity completes. On a new barrier, parity 1 passes at once.
  DEVICE void wait(u32 phase) {
    asm volatile("{.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra.uni again;}" : : "r"(address()), "r"(phase) : "memory");
  }
};

DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma. A barrier must follow.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

// Whether the condition holds for any of the threads.
DEVICE bool bar_red_or(int id, int threads, bool condition) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p;\n"
               "selp.u32 %0, 1, 0, p;}" : "=r"(any) : "r"(id), "r"(threads), "r"(u32(condition)));
  return any;
}

DEVICE void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

// The barriers of one pipeline stage: the producer fills it, and each consumer warp releases it.
struct StageBarriers {
  Mbarrier full, empty;

  DEVICE void init(int consumer_warps, int producers = 1) {
    full.init(producers);
    empty.init(consumer_warps);
  }

  DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) empty.arrive();
  }

  // With no branch. The warp must have just converged, as in a `wgmma_wait`.
  DEVICE void release_if(bool condition) { empty.arrive_if(condition && lane_index() == 0); }
};

// A position in a ring of STAGES buffers. The phase flips on each lap.
template <int STAGES>
struct PipelineState {
  u32 stage = 0, phase = 0;

  // Returns the current position, and moves on.
  DEVICE PipelineState advance() {
    const PipelineState current = *this;
    if (++stage == STAGES) {
      stage = 0;
      phase ^= 1;
    }
    return current;
  }

  // Both advance, wait until the stage is full (or empty), and return it.
  DEVICE int consumer_wait(StageBarriers (&stages)[STAGES]) {
    const PipelineState at = advance();
    stages[at.stage].full.wait(at.phase);
    return at.stage;
  }

  DEVICE int producer_acquire(StageBarriers (&stages)[STAGES]) {
    const PipelineState at = advance();
    stages[at.stage].empty.wait(at.phase ^ 1);  // On the first lap, that passes at once.
    return at.stage;
  }
};

}  // namespace sparge
