// Which keys each query sees, and how workers share the queries and the keys.
//
// A worker is a wave on CDNA and a warpgroup on Hopper. It holds a group of QUERIES rows of one
// sequence, and takes one split of the keys that any of them sees.
#pragma once
#include "arch/wave.h"
#include "indexer/params.h"

namespace sparge::indexer {

constexpr int INDEXER_DIM = 128;     // Narrower heads are padded with zeros.
constexpr int SHORTEST_SPLIT = 256;  // Keys. Fewer would not pay for the load of the queries.
constexpr int SPLIT_STEP = 64;

// One query. If it does not exist it sees no key.
struct Row {
  bool exists;
  int sequence, query, start, end;
  float* logits;

  DEVICE i64 index(const IndexerParams& p) const { return i64(sequence) * p.sq + query; }
  DEVICE int first_column(const IndexerParams& p) const {
    return p.starts_at_first_key ? start : 0;
  }

  DEVICE void store(const IndexerParams& p, int key, float logit) const {
    if (key >= start && key < end) as_global(logits)[key - first_column(p)] = logit;
  }

  // Null for a head or a query that does not exist.
  DEVICE const u8* head(const IndexerParams& p, int head) const {
    if (!exists || head >= p.heads) return nullptr;
    return p.q + sequence * p.q_strides[0] + query * p.q_strides[1] + head * p.q_strides[2];
  }

  DEVICE float weight(const IndexerParams& p, int head) const {
    return exists && head < p.heads ? load_constant(p.weights + index(p) * p.heads + head) : 0;
  }
};

template <int QUERIES>
class Group {
 public:
  // `index` counts from the first group of the launch.
  DEVICE Group(const IndexerParams& p, u32 index) : p_(p), index_(p.first_group + index) {}

  DEVICE Row row(int i) const {
    Row row = first_row(index_);
    row.query += i;
    row.exists = row.sequence < p_.batch && row.query < p_.sq;
    if (!row.exists) return row;
    const i64 index = row.index(p_);
    const int later = p_.has_end_for_each ? 0 : p_.sq - 1 - row.query;
    const int end = load_constant(p_.ends + (p_.has_end_for_each ? index : row.sequence));
    if (p_.starts) row.start = clamp(load_constant(p_.starts + index), 0, p_.tokens);
    const int limit = min(row.first_column(p_) + p_.width, p_.tokens);
    row.end = clamp(max(end, 0) - later, row.start, limit);
    row.logits = p_.logits + (index - first_row(p_.first_group).index(p_)) * p_.logits_stride;
    return row;
  }

 private:
  DEVICE Row first_row(u32 group) const {
    const u32 in_sequence = ceil_div(p_.sq, QUERIES);
    return {false, int(group / in_sequence), int(group % in_sequence * QUERIES)};
  }

  const IndexerParams& p_;
  const u32 index_;
};

// Neighbouring workers take the same split of neighbouring groups, so they share keys in a cache.
template <int QUERIES>
struct Work : Group<QUERIES> {
  int split, first_key, end_key;

  DEVICE Work(const IndexerParams& p, u32 worker)
      : Group<QUERIES>(p, worker % p.groups), split(worker / p.groups) {
    int start = p.tokens, end = 0;
    UNROLL_FOR (int i = 0; i < QUERIES; ++i)
      if (const Row row = this->row(i); row.start < row.end)
        start = min(start, row.start), end = max(end, row.end);
    start -= start % SPLIT_STEP;
    const int share = max(ceil_div(end - start, p.splits), SHORTEST_SPLIT);
    const int length = ceil_div(share, SPLIT_STEP) * SPLIT_STEP;
    first_key = start + split * length;
    end_key = min(first_key + length, end);
  }

  // Writes minus infinity for the hidden keys, in this worker's share of the columns.
  template <int THREADS>
  DEVICE void clean(const IndexerParams& p) const {
    const int share = ceil_div(p.width, p.splits);
    const int first = split * share, end = min(first + share, p.width);
    for (int i = 0; i < QUERIES && p.cleans; ++i) {
      const Row row = this->row(i);
      const auto fill = [&](int from, int to) {
        for (int column = from + thread_index() % THREADS; column < to; column += THREADS)
          as_global(row.logits)[column] = minus_infinity();
      };
      if (!row.exists) break;
      fill(first, min(end, row.start - row.first_column(p)));
      fill(max(first, row.end - row.first_column(p)), end);
    }
  }
};

}  // namespace sparge::indexer
