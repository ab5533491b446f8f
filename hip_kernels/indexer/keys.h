// Finds the indexer's keys and their scales, in one array or in pages.
#pragma once
#include "common/divisor.h"
#include "indexer/rows.h"

namespace sparge::indexer {

struct Key {
  const u8* bytes;
  const float* scale;
  bool exists;  // If not, the table names no page for it, and this is a key of page 0.
};

// The page is a dependent load, so a caller can ask for it earlier than for the key. Keys past the
// end repeat the last.
template <bool IS_PAGED>
class Keys {
 public:
  DEVICE Keys(const IndexerParams& p, int sequence, int end_key)
      : p_(p), table_(p.block_table + i64(sequence) * p.table_width), last_(end_key - 1) {}

  DEVICE int page(int key) const {
    return IS_PAGED ? load_constant(table_ + u32(min(key, last_)) / p_.page_size) : 0;
  }

  DEVICE Key find(int key, int page) const {
    const u32 token = min(key, last_);
    if (!IS_PAGED) return {p_.keys + token * p_.key_stride, p_.scales + token, true};
    const bool exists = u32(page) < u32(p_.pages);
    const u8* const start = p_.keys + (exists ? page : 0) * p_.key_stride;
    const float* const scales =
        reinterpret_cast<const float*>(start + i64(p_.page_size.value) * p_.dim);
    const u32 index = token % p_.page_size;
    return {start + i64(index) * p_.dim, scales + index, exists};
  }

  // Vectors past the head size repeat the last. They meet zeros of the query.
  DEVICE const u8* vector(const Key& key, int index) const {
    return key.bytes + min<u32>(index * sizeof(Vec128), p_.dim - sizeof(Vec128));
  }

 private:
  const IndexerParams& p_;
  const int* const table_;
  const int last_;
};

// Unlike fmax it keeps a NaN. Callers halve the weights.
DEVICE float twice_relu(float x) { return x + fabs(x); }

}  // namespace sparge::indexer
