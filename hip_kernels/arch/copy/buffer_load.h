// Buffer loads, whose bounds the hardware checks, so that tails cost no instructions.
#pragma once
#include "arch/mma/amd.h"

namespace sparge {

// Named by its LLVM intrinsic, since the builtin is missing from LLVM 18.
__attribute__((device)) Fragment
buffer_load(Registers<u32, 4> descriptor, u32 offset, u32 scalar_offset,
            int cache_policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");

using LdsAddress = __attribute__((address_space(3))) void*;

__attribute__((device)) void buffer_load_lds(
    Registers<u32, 4> descriptor, LdsAddress to, int bytes, u32 offset, u32 scalar_offset,
    int constant_offset, int cache_policy) __asm("llvm.amdgcn.raw.buffer.load.lds");

// Consecutive tokens of a HeadBuffer.
struct BufferSlice {
  Registers<u32, 4> descriptor;
  u64 kept;  // A bit for each token

  DEVICE Fragment load(u32 offset) const { return buffer_load(descriptor, offset, 0, 0); }

  // gfx950 alone has this. The lanes' vectors follow each other from `to`, on which all must agree.
  DEVICE void load_to_lds(LdsAddress to, u32 offset) const {
    buffer_load_lds(descriptor, to, sizeof(Fragment), offset, 0, 0, 0);
  }
};

// Any tokens of a HeadBuffer. Lane r % WAVE names the token of row r.
template <int IN_LANE>
struct GatheredSlice : BufferSlice {
  u32 lane_offsets[IN_LANE];

  // All lanes must agree on row / WAVE.
  DEVICE u32 offset(u32 row, u32 column_offset) const {
    static_assert(IN_LANE <= 2);
    const u32 offset = shuffle(row < WAVE ? lane_offsets[0] : lane_offsets[IN_LANE - 1], row);
    // Either term may be OUT_OF_RANGE, and so must the sum then be.
    return __builtin_elementwise_add_sat(offset, column_offset);
  }
};

// One head of Q, K or V. Anything past its last token or column reads as zeros. Offsets within a
// slice have 31 bits, which limits the token stride to MAX_HIP_TOKEN_STRIDE.
class HeadBuffer {
 public:
  static constexpr u32 OUT_OF_RANGE = 1u << 31;

  // The stride and the head size count 16-bit words.
  DEVICE HeadBuffer(const void* start, u32 stride, int tokens, int dim)
      : start_(u64(start)), stride_(stride * sizeof(u16)), tokens_(tokens), dim_(dim) {}

  // The byte offset of an element within a slice.
  DEVICE u32 offset(u32 token, u32 column) const {
    return column < dim_ ? token * stride_ + column * u32(sizeof(u16)) : OUT_OF_RANGE;
  }

  // All lanes must agree on `first`. A descriptor in vector registers would make each load a loop.
  DEVICE BufferSlice slice(int first, int length, u64 kept = ~u64(0)) const {
    const u64 address = start_ + u64(u32(first)) * stride_;
    const int last = min(length, tokens_ - first) - 1;
    const u32 bytes = last < 0 ? 0 : last * stride_ + dim_ * u32(sizeof(u16));
    return {{uniform(address), uniform(address >> 32 & 0xffff), uniform(bytes), UNTYPED_WORDS},
            kept};
  }

  // A lane's token is -1 for zeros, or lies less than 2 GiB after `first`, on which all agree.
  template <int IN_LANE>
  DEVICE GatheredSlice<IN_LANE> gather(int first, const int (&lane_tokens)[IN_LANE]) const {
    const u64 address = start_ + u64(u32(first)) * stride_;
    GatheredSlice<IN_LANE> slice = {
        {{uniform(address), uniform(address >> 32 & 0xffff), OUT_OF_RANGE, UNTYPED_WORDS}}};
    UNROLL_FOR (int i = 0; i < IN_LANE; ++i)
      slice.lane_offsets[i] =
          lane_tokens[i] < 0 ? OUT_OF_RANGE : (lane_tokens[i] - first) * stride_;
    return slice;
  }

 private:
  // The data format that plain loads need. RDNA also needs OOB_SELECT to check plain offsets.
  static constexpr u32 UNTYPED_WORDS = WAVE == 64 ? 0x20000 : 3 << 28 | 0x1004000;

  u64 start_;
  u32 stride_;  // In bytes
  int tokens_;
  u32 dim_;
};

}  // namespace sparge
