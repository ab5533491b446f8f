// Asynchronous copies into shared memory: boxes and runs of bytes by TMA, and chunks by threads.
#pragma once
#include "attention/params.h"
#include "arch/sm90/barriers.h"

namespace sparge {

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

// Copies a multiple of 16 bytes, and makes the barrier expect them. An arrival must follow.
DEVICE void load_bytes(u32 to, const void* from, int bytes, Barrier& done) {
  done.expect(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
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

}  // namespace sparge
