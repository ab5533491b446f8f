// How warps wait for each other and for copies: mbarriers, named barriers and the cluster's.
#pragma once
#include "arch/platform.h"

namespace sparge {

// An mbarrier. A phase ends when all its arrivals and all its expected bytes have come.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // With no branch, so that it may stand among wgmmas.
  DEVICE void arrive_if(bool condition) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 ::"r"(shared_address(this)), "r"(u32(condition)) : "memory");
  }

  // At this barrier's twin in a workgroup of the cluster.
  DEVICE void arrive_in(u32 rank) {
    asm volatile("{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [twin];}"
                 ::"r"(shared_address(this)), "r"(rank) : "memory");
  }

  // Once all of this thread's calls of `copy_chunk` so far are done.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // An arrival must follow.
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra.uni again;}" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }

  DEVICE bool has_ended(u32 parity) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }
};

DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Shows our writes to shared memory to TMA and wgmma. A workgroup barrier must follow.
DEVICE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wait_at_named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Whether the condition holds for any of the threads.
DEVICE bool vote_at_named_barrier(int id, int threads, bool condition) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p;\n"
               "selp.u32 %0, 1, 0, p;}" : "=r"(any) : "r"(id), "r"(threads), "r"(u32(condition)));
  return any;
}

DEVICE void arrive_at_named_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace sparge
