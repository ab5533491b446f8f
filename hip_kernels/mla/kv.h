// Finds the tokens of a list of keys in the paged cache, and masks their scores.
#pragma once
#include "attention/mask.h"
#include "common/divisor.h"
#include "mla/scheduler.h"

namespace sparge::mla {

DEVICE const u8* query_address(const MlaParams& p, int sequence, u32 row) {
  return reinterpret_cast<const u8*>(token_address(p.q, sequence, row % p.heads, row / p.heads));
}

struct Token {
  const u8 *data, *scales;
  bool exists;  // False for an entry that is empty, masked or out of range
};

// The keys of one split: key -> entry -> page -> token. Each step may be a dependent load, so they
// are separate functions, and a caller can put other work between them.
//
// `first` is the first key of a tile, on which all lanes agree. A tile lies in one cache.
template <class Format>
class KeyList {
 public:
  DEVICE KeyList(const MlaParams& p, const KeySplit& split, int list)
      : p_(p), sequence_(split.sequence), list_(list), end_key_(split.end_key),
        first_keys_(count_keys(p, 0, sequence_)),
        end_position_(count_visible(p, sequence_, has_indices(p) ? list : p.sq - 1)) {}

  // A slot of the cache, or with a block table a position in the sequence.
  DEVICE int entry(int first, int key_in_tile) const {
    const bool is_second = is_in_second(first);
    const LatentCache& cache = p_.caches[is_second];
    const int start = is_second ? second_cache_start(first_keys_) : 0;
    const bool exists = key_in_tile < (is_second ? end_key_ : min(end_key_, first_keys_)) - first;
    const i64 at = i64(sequence_ * p_.sq + list_) * cache.topk + (first - start);
    int entry = exists ? first + key_in_tile : -1;
    if (exists & has_indices(p_)) entry = load_constant(cache.indices + at + u32(key_in_tile));
    return entry;
  }

  DEVICE int page(int first, int entry) const {
    const bool is_position = p_.block_table && !is_in_second(first);
    const bool exists = u32(entry) < (is_position ? max(end_position_, 0) : 1u << 31);
    const u32 index = u32(entry) / p_.caches[is_in_second(first)].page_size;
    int page = exists ? int(index) : -1;
    if (exists & is_position)
      page = load_constant(p_.block_table + i64(sequence_) * p_.table_width + index);
    return page;
  }

  DEVICE Token token(int first, int entry, int page) const {
    const LatentCache& cache = p_.caches[is_in_second(first)];
    const u32 index = u32(entry) % cache.page_size;
    const u8* const data = cache.data + u32(page) * cache.page_stride + index * cache.token_stride;
    return {data, Format::scales_of(data, index, cache.page_size.value),
            u32(page) < u32(cache.pages)};
  }

  DEVICE Token find(int first, int entry) const { return token(first, entry, page(first, entry)); }

  // How many keys, from `key` on, the first query sees. Only queries that share a list (so without
  // indices) need a causal mask on their scores.
  DEVICE int causal_end(int key) const {
    return has_indices(p_) || !p_.is_causal ? TILE_KEYS : end_position_ - (p_.sq - 1) - key;
  }

 private:
  DEVICE bool is_in_second(int first) const { return first >= second_cache_start(first_keys_); }

  DEVICE static int count_visible(const MlaParams& p, int sequence, int query) {
    if (!p.block_table) return 0;
    return count_tokens(p, sequence) - (p.is_causal ? p.sq - 1 - query : 0);
  }

  const MlaParams& p_;
  const int sequence_, list_, end_key_, first_keys_, end_position_;
};

// `valid` has a bit for each key of the tile.
template <class Layout, int N>
DEVICE void mask(float (&scores)[N], u64 valid, int causal_end, int first_row, u32 heads) {
  mask_by_bits<Layout>(scores, opaque(Layout::first_column()), [&](int row, int) {
    return valid & bits_between(0, causal_end + int((first_row + row) / heads));
  });
}

}  // namespace sparge::mla
