// A ring of buffers in shared memory, which some warps fill and others use.
#pragma once
#include "arch/wave.h"
#include "arch/sm90/barriers.h"

namespace sparge {

// A buffer's two barriers: the producer fills it, and each consumer warp releases it.
struct Handover {
  Barrier filled, released;

  DEVICE void init(int consumer_warps, int fillers = 1) {
    filled.init(fillers);
    released.init(consumer_warps);
  }

  DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) released.arrive();
  }
};

// A position in a ring of SLOTS buffers. The parity flips on each lap.
template <int SLOTS>
struct Cursor {
  u32 slot = 0, parity = 0;

  // Returns the current position, and moves on.
  DEVICE Cursor take() {
    const Cursor current = *this;
    if (++slot == SLOTS) {
      slot = 0;
      parity ^= 1;
    }
    return current;
  }

  // Each takes the next slot, and waits until this side may have it.
  DEVICE int take_filled(Handover (&slots)[SLOTS]) {
    const Cursor at = take();
    slots[at.slot].filled.wait(at.parity);
    return at.slot;
  }

  DEVICE int take_released(Handover (&slots)[SLOTS]) {
    const Cursor at = take();
    slots[at.slot].released.wait(at.parity ^ 1);  // On the first lap, that passes at once.
    return at.slot;
  }
};

}  // namespace sparge
