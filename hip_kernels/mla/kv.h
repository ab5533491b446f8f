// Finds the tokens of a list of keys in the paged cache, and masks their scores.
#pragma once
#include "attention/mask.h"
#include "mla/scheduler.h"

namespace sparge::mla {

// An FP8 token: V_DIM OCP e4m3 values, a float32 scale for every 128, and RoPE in bfloat16.
constexpr int SCALED_COLUMNS = 128, SCALES = V_DIM / SCALED_COLUMNS;
constexpr int SCALES_AT = V_DIM, ROPE_AT = SCALES_AT + SCALES * sizeof(float);

// Eight values of an FP8 token, each rounded once.
template <Element ELEMENT>
DEVICE Vec128 dequantize(u32 first, u32 second, float scale) {
  const u32 pairs[] = {e4m3_to_halves<0>(first), e4m3_to_halves<1>(first),
                       e4m3_to_halves<0>(second), e4m3_to_halves<1>(second)};
  Vec128 words;
  UNROLL_FOR (int i = 0; i < 4; ++i) {
    const auto values = unpack<Element::F16>(pairs[i]);
    words[i] = pack<ELEMENT>(values[0] * scale, values[1] * scale);
  }
  return words;
}

DEVICE const u8* query_address(const MlaParams& p, int sequence, u32 row) {
  return reinterpret_cast<const u8*>(token_address(p.q, sequence, row % p.heads, row / p.heads));
}

// The keys of one split: key -> entry -> page -> token. Each step may be a dependent load, so they
// are separate functions, and a caller can put other work between them.
class KeyList {
 public:
  DEVICE KeyList(const MlaParams& p, const KeySplit& split, int list)
      : p_(p), sequence_(split.sequence), list_(list), end_key_(split.end_key),
        end_entry_(count_visible(p, sequence_, p.topk ? list : p.sq - 1)) {}

  // A slot of the cache, or with a block table a position in the sequence.
  DEVICE int entry(int key) const {
    const int* const list = p_.indices + i64(sequence_ * p_.sq + list_) * p_.topk;
    int entry = key < end_key_ ? key : -1;
    if ((key < end_key_) & (p_.topk > 0)) entry = load_constant(list + key);
    return entry;
  }

  DEVICE int page(int entry) const {
    if (entry < 0 || entry >= end_entry_) return -1;
    const u32 index = u32(entry) / p_.page_size;
    if (!p_.block_table) return index;
    return load_constant(p_.block_table + i64(sequence_) * p_.table_width + index);
  }

  // Null for an entry that is empty, masked or out of range.
  DEVICE const u8* token(int entry, int page) const {
    if (u32(page) >= u32(p_.pages)) return nullptr;
    return p_.cache + page * p_.page_stride + u32(entry) % p_.page_size * p_.token_stride;
  }

  DEVICE const u8* find(int entry) const { return token(entry, page(entry)); }

  // How many keys, from `key` on, the first query sees. Only queries that share a list (so without
  // indices) need a causal mask on their scores.
  DEVICE int causal_end(int key) const {
    return p_.topk || !p_.is_causal ? TILE_KEYS : end_entry_ - (p_.sq - 1) - key;
  }

 private:
  DEVICE static int count_visible(const MlaParams& p, int sequence, int query) {
    if (!p.block_table) return 0x7fffffff;
    return count_tokens(p, sequence) - (p.is_causal ? p.sq - 1 - query : 0);
  }

  const MlaParams& p_;
  const int sequence_, list_, end_key_, end_entry_;
};

// `valid` has a bit for each key of the tile.
template <class Layout, int N>
DEVICE void mask(float (&scores)[N], u64 valid, int causal_end, int first_row, u32 heads) {
  mask_by_bits<Layout>(scores, opaque(Layout::first_column()), [&](int row, int) {
    return valid & bits_between(0, causal_end + int((first_row + row) / heads));
  });
}

}  // namespace sparge::mla
