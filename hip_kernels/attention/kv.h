// Where the keys and values of a head lie in memory.
#pragma once
#include "attention/block_info.h"
#include "attention/params.h"

namespace sparge {

// In each run of 32 keys of an 8-bit K, key j has scale j % 8. So a thread's keys need few scales.
constexpr int SCALED_RUN = 32, SCALES_IN_RUN = 8;
constexpr int SCALES_IN_SPAN = SPAN / SCALED_RUN * SCALES_IN_RUN;

// Key j of a KV head is token j of a strided tensor, or token k_start + j of a varlen one. In 8
// bits it lies in span j / SPAN of the head. The mean of K block b is key `first_mean + b`.
struct KvLayout {
  int batch, kv_head;

  DEVICE static int first_mean(const Geometry& g) { return g.nk * g.blkk; }

  // Keys from this one on must not be read.
  template <class Config>
  DEVICE static int end_key(const Geometry& g, const Sequence& sequence) {
    return Config::BLOCK_MEANS ? first_mean(g) + g.nk : Config::MASKED ? sequence.end_key : g.sk;
  }

  // Key 0 in a 16-bit K or V: as an address, and as the coordinates of a tensor map.
  DEVICE const u16* address(const Tensor& x, const Sequence& sequence) const {
    return token_address(x, batch, kv_head, 0, sequence.k_start);
  }
  DEVICE int tma_batch(bool is_varlen) const { return is_varlen ? 0 : batch; }
  DEVICE int tma_token(const Geometry& g, bool is_varlen) const {
    return is_varlen ? sequence_of(g, batch).k_start : 0;
  }

  // The index of a key's span in `Quantized`. A key past the end gets the head's last span.
  DEVICE i64 span_index(const AttentionParams& p, u32 key) const {
    const u32 span = min<u32>(key / SPAN, p.quantized.spans - 1);
    return i64(batch * p.geometry.kv_heads + kv_head) * p.quantized.spans + span;
  }
};

}  // namespace sparge
