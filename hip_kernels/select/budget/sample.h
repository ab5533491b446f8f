// Exact attention for a sample of queries, block by block. Mirrors host_ref/budget/estimate.py.
#pragma once
#include "select/budget/draw.h"
#include "select/budget/rank.h"

namespace sparge {

// One sample against one K block. The lanes that hold the values write all 32 bytes in one store,
// since a partial write would make the memory read the sector first.
struct alignas(32) SampledBlock {
  u32 first_values;
  float lse;
  u32 second_values;
  float mean_logit;
  u32 last_values[2][2];  // Each with a spare word

  DEVICE Vec128 values() const {
    return {first_values, second_values, last_values[0][0], last_values[1][0]};
  }
};

DEVICE WeightedIndex sampled_query(const BudgetParams& p, i64 batch_head, u32 sample) {
  return p.drawn_queries[batch_head * SAMPLES + sample];
}

// Which vector of 8 columns of V a sample is measured in.
DEVICE WeightedIndex sampled_vec(const BudgetParams& p, const QBlock& head, u32 sample) {
  return p.drawn_columns[head.batch_kv_head(p.geometry) * GROUPS + sample / GROUP_QUERIES];
}

// Stages each wave's 8 columns of a V block, through registers into shared memory. Adjacent lanes
// load the four waves' vectors of one key, since those lie close together.
template <class Config>
struct StagedValues {
  ArrangedHead<Config> columns;  // Those of `served_wave`
  Vec128 staged[BLKK / WAVE];

  DEVICE static auto& vecs(u32 wave) {
    SHARED Vec128 of_wave[MMA_WAVES][BLKK + 2];  // Padded against bank conflicts
    return of_wave[wave];
  }

  DEVICE static u32 served_wave() { return thread_index() % MMA_WAVES; }
  DEVICE static u32 key(int i) { return i * WAVE + thread_index() / MMA_WAVES; }

  DEVICE void load(int block) {
    UNROLL_FOR (int i = 0; i < BLKK / WAVE; ++i)
      staged[i] = columns.load(block, key(i), 0, VEC_ELEMENTS);
  }

  DEVICE void store() const {
    UNROLL_FOR (int i = 0; i < BLKK / WAVE; ++i) vecs(served_wave())[key(i)] = staged[i];
  }

  // V at key lane_column(i), in the column that this lane supplies to `mma_strip`.
  DEVICE static u32 value(int i) {
    const u16* const all = reinterpret_cast<const u16*>(vecs(thread_index() / WAVE));
    return all[lane_column(i) * VEC_ELEMENTS + lane_row() % VEC_ELEMENTS];
  }
};

// For each sample and K block: the LSE, and the output of attention within that block.
template <class Config>
DEVICE void compute_samples(const BudgetParams& p, const KeyLoop<Config>& loop) {
  constexpr int LANE_ROWS = KeyLoop<Config>::Rows::LANE_ROWS;
  const Geometry& g = p.geometry;
  const QBlock& head = loop.head;
  const BlockInfo info = BlockInfo::of_several<Config::TOKEN_MASK>(g, head, g.nq);
  const int start = sequence_of(g, head.batch).q_start;
  const u32 served = StagedValues<Config>::served_wave() * KeyLoop<Config>::Rows::IN_WAVE;
  const u32 column = sampled_vec(p, head, loop.first_row_of_group() + served).index * VEC_ELEMENTS;
  const StagedValues<Config> values = {{g, p.sides[2], head, int(column)}};
  SampledBlock* const sampled = p.sampled + (i64(loop.batch_head) * SAMPLES + loop.row(0)) * g.nk;
  int queries[LANE_ROWS];
  UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r)
    queries[r] = sampled_query(p, loop.batch_head, loop.row(r)).index;

  const auto store_means = [&](int block, const BlockSoftmax* results) {
    float sums[LANE_ROWS][STRIP_COLUMNS] = {};
    UNROLL_FOR (int first = 0; first < LANE_COLUMNS; first += VEC_ELEMENTS) {
      Vec128 probs[LANE_ROWS], of_v;
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; i += 2) {
        of_v[i / 2] = values.value(first + i) | values.value(first + i + 1) << 16;
        UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r) {
          const float* const two = results[r].p + first + i;
          probs[r][i / 2] = pack<Config::ELEMENT>(two[0], two[1]);
        }
      }
      mma_strip<Config::ELEMENT>(sums, probs, of_v);
    }
    UNROLL_FOR (int r = 0; r < LANE_ROWS; ++r) {
      const BlockSoftmax& result = results[r];
      SampledBlock* const to = sampled + opaque(r * STRIP_ROWS * g.nk + block);
      UNROLL_FOR (int i = 0; i < STRIP_COLUMNS; i += 2) {
        const u32 means = pack<Config::ELEMENT>(sums[r][i] * result.inverse_sum,
                                                sums[r][i + 1] * result.inverse_sum);
        const u32 extra = float_to_bits(lane_column(i) == 0 ? result.lse : result.mean_logit);
        if (lane_column(i) < VEC_ELEMENTS)
          reinterpret_cast<Vector<u32, 2>*>(to)[lane_column(i) / 2] = {means, extra};
      }
    }
  };
  const auto address_of = [&](int r) {
    return token_address(p.queries, head.batch, head.head, queries[r], start);
  };
  const auto range_of = [&](int r) {
    return KeyRange{info.window_start + queries[r], info.diagonal + queries[r], queries[r]};
  };
  loop.run(address_of, range_of, info, store_means, values);
}

}  // namespace sparge
