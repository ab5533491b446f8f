// Pooled rows and self-similarity. host_ref/pooling.py does the same float32 operations in the
// same order, which does not depend on the wave size. Change both or neither.
#pragma once
#include "select/params.h"
#include "select/rows.h"

namespace sparge {

template <int DIM>
class Pooler {
  using Slice = RowSlice<DIM>;

 public:
  template <Element ELEMENT, int COUNT>
  DEVICE void add(const RowBatch<ELEMENT, DIM, COUNT>& rows, const Slice* mean_key = nullptr) {
    UNROLL_FOR (int i = 0; i < COUNT; ++i) {
      const Slice row = rows.to_float(i, mean_key);
      row_sum_.add(row);
      direction_sum_.add_direction_of(row);
    }
  }

  // Leaves the directions out, which makes the similarity 0.
  template <Element ELEMENT, int COUNT>
  DEVICE void add_to_mean(const RowBatch<ELEMENT, DIM, COUNT>& rows, const Slice* mean_key) {
    UNROLL_FOR (int i = 0; i < COUNT; ++i) row_sum_.add(rows.to_float(i, mean_key));
  }

  // If so, each row that the wave added was finite.
  DEVICE bool is_finite() const {
    float zero = 0;
    UNROLL_FOR (const Float8& vec : row_sum_.vecs)
      UNROLL_FOR (float x : vec.items) zero = fma(x, 0, zero);
    return !any_lane(zero != 0);
  }

  DEVICE void finish(const PooledBlocks& to, u32 index, const Block& block) const {
    SHARED Vector<float, DIM> row_sums[PARTIAL_SUMS], direction_sums[PARTIAL_SUMS];
    const int rows = max(block.count(), 1);
    row_sum_.store(row_sums[row_group()].items);
    direction_sum_.store(direction_sums[row_group()].items);
    group_barrier();

    for (int column = thread_index(); column < DIM; column += POOL_THREADS) {
      float total = 0, direction = 0;
      UNROLL_FOR (int s = 0; s < PARTIAL_SUMS; ++s) {
        total += row_sums[s][column];
        direction += direction_sums[s][column];
      }
      to.rows[i64(index) * DIM + column] = total / float(rows);
      direction_sums[0][column] = direction;
    }
    group_barrier();

    if (thread_index() < WAVE) {
      const float cosine = Slice::load(direction_sums[0].items).squared_norm() / float(rows * rows);
      if (thread_index() == 0) to.similarity[index] = min(cosine, 1.f);
    }
  }

 private:
  Slice row_sum_ = {}, direction_sum_ = {};
};

template <class Config, class Rows, class Visit>
DEVICE void for_each_batch(const BlockMapParams& p, bool is_q, const Block& block, Visit visit) {
  if (Config::PAGED && !is_q) Rows::template for_each<true>(p.geometry, p.k, block, p.dim, visit);
  else Rows::for_each(block, p.dim, visit);
}

// One workgroup pools block `index` of [batch, heads, blocks].
template <class Config, bool SMOOTH>
DEVICE void pool_block(const BlockMapParams& p, bool is_q, u32 index) {
  constexpr int DIM = Config::DIM;
  const Geometry& g = p.geometry;
  const Block block = Block::at(g, is_q ? p.q : p.k, is_q, index, is_q ? g.nq : g.nk);
  RowSlice<DIM> mean_key;
  if (SMOOTH) mean_key = mean_key.load(p.mean_key + i64(block.batch_head) * DIM);
  Pooler<DIM> pooler;
  const RowSlice<DIM>* const mean = SMOOTH ? &mean_key : nullptr;
  using Rows = RowBatch<Config::ELEMENT, DIM>;
  // A negative threshold passes any similarity but NaN, which finite rows cannot have.
  if (!p.needs_similarity) {
    using MoreRows = RowBatch<Config::ELEMENT, DIM, 2 * Rows::SIZE>;
    for_each_batch<Config, MoreRows>(p, is_q, block,
                                     [&](const MoreRows& x) { pooler.add_to_mean(x, mean); });
  }
  if (p.needs_similarity || !pooler.is_finite()) {
    pooler = {};
    for_each_batch<Config, Rows>(p, is_q, block, [&](const Rows& x) { pooler.add(x, mean); });
  }
  pooler.finish(is_q ? p.pooled_q : p.pooled_k, index, block);
}

// The blocks of Q come first, and then those of K.
template <class Config, bool SMOOTH_K>
DEVICE void pool_q_or_k(const BlockMapParams& p) {
  const int k_index = group_index() - p.geometry.q_blocks;
  const bool is_q = k_index < 0;
  if (SMOOTH_K && !is_q) pool_block<Config, true>(p, false, k_index);
  else pool_block<Config, false>(p, is_q, is_q ? group_index() : k_index);
}

// One workgroup finds VEC_ELEMENTS columns of a head's mean key, from its pooled blocks.
template <class Config>
DEVICE void average_keys(const BlockMapParams& p) {
  constexpr int DIM = Config::DIM;
  static_assert(POOL_THREADS == PARTIAL_SUMS * VEC_ELEMENTS);
  SHARED double partial_sums[PARTIAL_SUMS][VEC_ELEMENTS];
  const Geometry& g = p.geometry;
  const i64 batch_head = group_index() / (DIM / VEC_ELEMENTS);
  const int group = thread_index() / VEC_ELEMENTS, i = thread_index() % VEC_ELEMENTS;
  const int column = group_index() % (DIM / VEC_ELEMENTS) * VEC_ELEMENTS + i;

  const u32 batch = u32(batch_head) / g.kv_heads;
  const KeptTokens keys = KeptTokens::keys(g, batch, 0);
  double sum = 0;
  for (int block = group; block < g.nk; block += PARTIAL_SUMS) {
    const double mean = p.pooled_k.rows[(batch_head * g.nk + block) * DIM + column];
    sum += mean * keys.count_in_block(block, g.blkk);
  }
  partial_sums[group][i] = sum;
  group_barrier();

  if (group == 0) {
    for (int s = 1; s < PARTIAL_SUMS; ++s) sum += partial_sums[s][i];
    const int count = max(sequence_of(g, batch).kept_keys, 1);
    p.mean_key[batch_head * DIM + column] = float(sum / count);
  }
}

}  // namespace sparge
