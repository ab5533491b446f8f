// Barriers in shared memory, TMA loads, and the other ways in which warps with roles cooperate.
#pragma once
#include "common/params.h"

namespace sparge {

DEVICE u32 shared_address(const void* x) { return u32(__cvta_generic_to_shared(x)); }

// True in one lane of the warp.
DEVICE bool elected() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected;
}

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

// Copies 64 tokens x 64 columns. Whatever lies outside the tensor arrives as zeros, unread.
DEVICE void load_box(u32 to, const TensorMap& from, int batch, int head, int token, int column,
                     Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to), "l"(&from), "r"(column), "r"(token),
      "r"(head), "r"(batch), "r"(shared_address(&done)) : "memory");
}

// Likewise, to the same place and barrier in both workgroups of a cluster of two.
DEVICE void load_box_for_pair(u32 to, const TensorMap& from, int token, int column, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, 0, 0}], [%4], %5;" ::"r"(to), "l"(&from),
      "r"(column), "r"(token), "r"(shared_address(&done)), "h"(u16(0b11)) : "memory");
}

// One thread starts to copy 16 bytes. If they do not exist they arrive as zeros, unread.
DEVICE void copy_chunk(u32 to, const void* from, bool exists) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               ::"r"(to), "l"(from), "r"(u32(exists)) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's oldest commits, while STILL_RUNNING later ones go on.
template <int STILL_RUNNING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Copies a multiple of 16 bytes, and makes the barrier expect them. An arrival must follow.
DEVICE void load_bytes(u32 to, const void* from, int bytes, Barrier& done) {
  done.expect(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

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
