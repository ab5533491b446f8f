// A sample of queries, computed exactly, block by block. Mirrors host_ref/budget/estimate.py.
#pragma once
#include "select/budget/rank.h"

namespace sparge {

constexpr int GROUPS = 16, GROUP_QUERIES = 32, SAMPLES = GROUPS * GROUP_QUERIES;

// One sample against one K block. It is written whole, by one store of the lanes that hold the
// values: memory would have to read a sector before it could write a part of it.
struct alignas(32) SampledBlock {
  u32 first_values;
  float log_mass;
  u32 second_values;
  float mean_logit;
  u32 last_values[2][2];  // Each with a spare word

  DEVICE Vec128 values() const {
    return {first_values, second_values, last_values[0][0], last_values[1][0]};
  }
};

DEVICE int sampled_query(const Geometry& g, const Row& row, u32 sample) {
  const u32 stretch = sample % GROUP_QUERIES * GROUPS + sample / GROUP_QUERIES;
  return spread_sample<SAMPLES>(stretch, sequence_of(g, row.batch).sq, row.head);
}

// The one chunk of V's columns in which a sample is measured.
DEVICE u32 sampled_chunk(const BudgetParams& p, u32 sample) {
  return sample / GROUP_QUERIES * (u32(p.sides[2].dim) / VEC_ELEMENTS) / GROUPS;
}

// Each wave's chunk of each value of a block, on its way through registers into shared memory.
// Neighbouring lanes bring the chunks of one value, since those lie close together.
struct StagedValues {
  const u16* first;  // The chunk of `served_wave`
  int dim;
  Vec128 own[BLKK / WAVE];

  DEVICE static auto& chunks(u32 wave) {
    SHARED Vec128 of_wave[PRODUCT_WAVES][BLKK + 2];  // The padding spreads them over the banks.
    return of_wave[wave];
  }

  DEVICE static u32 served_wave() { return thread_index() % PRODUCT_WAVES; }
  DEVICE static u32 key(int i) { return i * WAVE + thread_index() / PRODUCT_WAVES; }

  DEVICE void load(int block) {
    UNROLL for (int i = 0; i < BLKK / WAVE; ++i)
      own[i] = load_chunk(first + i64(block) * BLKK * dim + key(i) * dim, 0, VEC_ELEMENTS);
  }

  DEVICE void store() const {
    UNROLL for (int i = 0; i < BLKK / WAVE; ++i) chunks(served_wave())[key(i)] = own[i];
  }

  // This slot's column, at the key that the lane's i-th weight belongs to.
  DEVICE static u32 value(int i) {
    const u16* const all = reinterpret_cast<const u16*>(chunks(thread_index() / WAVE));
    return all[own_column(i) * VEC_ELEMENTS + own_slot() % VEC_ELEMENTS];
  }
};

// For each sample and K block: its mass, and the mean of its values under the weights.
template <class Config>
DEVICE void compute_samples(const BudgetParams& p, const Sweep<Config>& sweep) {
  constexpr int OWN = Sweep<Config>::Rows::OWN;
  const Geometry& g = p.geometry;
  const Row& head = sweep.head;
  const BlockInfo sight = BlockInfo::of(g, head, g.nq);
  const int start = sequence_of(g, head.batch).q_start;
  const Arrangement& v = p.sides[2];
  const u32 served = StagedValues::served_wave() * Sweep<Config>::Rows::IN_WAVE;
  const u32 column = sampled_chunk(p, sweep.first_row_of_group() + served) * VEC_ELEMENTS;
  const StagedValues values = {token_address(v.copy, head.batch, head.kv_head(g), 0) + column,
                               v.dim};
  SampledBlock* const sampled = p.sampled + (i64(sweep.batch_head) * SAMPLES + sweep.row(0)) * g.nk;
  int queries[OWN];
  UNROLL for (int own = 0; own < OWN; ++own)
    queries[own] = sampled_query(g, head, sweep.row(own));

  const auto store_means = [&](int block, const typename Sweep<Config>::Results& results) {
    float sums[OWN][IN_STRIP] = {};
    UNROLL for (int first = 0; first < OWN_COLUMNS; first += VEC_ELEMENTS) {
      Vec128 weights[OWN], of_v;
      UNROLL for (int i = 0; i < VEC_ELEMENTS; i += 2) {
        of_v[i / 2] = values.value(first + i) | values.value(first + i + 1) << 16;
        UNROLL for (int own = 0; own < OWN; ++own) {
          const float* const two = results[own].weights + first + i;
          weights[own][i / 2] = pack<Config::ELEMENT>(two[0], two[1]);
        }
      }
      multiply_strip<Config::ELEMENT>(sums, weights, of_v);
    }
    UNROLL for (int own = 0; own < OWN; ++own) {
      const BlockWeights& result = results[own];
      SampledBlock* const to = sampled + opaque(own * SLOTS * g.nk + block);
      UNROLL for (int i = 0; i < IN_STRIP; i += 2) {
        const u32 means = pack<Config::ELEMENT>(sums[own][i] * result.inverse_mass,
                                                sums[own][i + 1] * result.inverse_mass);
        const u32 note = float_to_bits(own_column(i) == 0 ? result.log_mass : result.mean_logit);
        if (own_column(i) < VEC_ELEMENTS)
          reinterpret_cast<Vector<u32, 2>*>(to)[own_column(i) / 2] = {means, note};
      }
    }
  };
  const auto address_of = [&](int own) {
    return token_address(p.queries, head.batch, head.head, queries[own], start);
  };
  const auto range_of = [&](int own) {
    return KeyRange{sight.lowest + queries[own], sight.diagonal + queries[own]};
  };
  sweep.run(address_of, range_of, sight, store_means, values);
}

// Samples and mean queries go through K in one launch, so that it comes from memory once.
template <class Config>
DEVICE void sweep_keys(const BudgetParams& p) {
  const Sweep<Config> sweep(p, p.sampled ? SAMPLES : 0);
  if (sweep.has_samples) compute_samples(p, sweep);
  else score_pooled_queries(p, sweep);
}

}  // namespace sparge
