// A sample of queries, computed exactly and then at each rung of a ladder of densities.
// Mirrors host_ref/budget/estimate.py.
#pragma once
#include "common/budget/rank.h"

namespace sparge {

constexpr int GROUPS = 16, GROUP_QUERIES = 32, SAMPLES = GROUPS * GROUP_QUERIES;
constexpr int RUNGS = 32;
// The top rung keeps every block and has no error. Its place holds the size of the exact output.
constexpr int SIZE_SLOT = RUNGS - 1;

struct alignas(8) SampleScore {
  float log_mass, mean_logit;
};

struct Rung {
  int lowest_level, kept;
};

DEVICE int sampled_query(const Geometry& g, int head, u32 sample) {
  return spread_sample<SAMPLES>(sample % GROUP_QUERIES * GROUPS + sample / GROUP_QUERIES, g.sq, head);
}

// The one chunk of V's columns in which a sample is measured, from the head's first token.
DEVICE const u16* sampled_values(const BudgetParams& p, const Tensor& v, const Row& row, u32 sample) {
  const u32 chunk = sample / GROUP_QUERIES * (u32(p.sides[2].dim) / CHUNK) / GROUPS;
  return token_address(v, row.batch, row.kv_head(p.geometry), 0) + chunk * CHUNK;
}

// For each sample and K block: its mass, and the mean of its values under the weights.
template <class Config>
DEVICE void compute_samples(const BudgetParams& p) {
  constexpr int OWN = Sweep<Config>::Rows::OWN, WIDE = SLOTS / 4;
  const Geometry& g = p.geometry;
  const Sweep<Config> sweep(p, SAMPLES, p.sampled_blocks);
  const Row& head = sweep.head;
  const int v_dim = p.sides[2].dim, diagonal = head.diagonal(g);
  const u16* const values = sampled_values(p, p.sides[2].copy, head, sweep.row(0)) + own_slot() % CHUNK;
  const i64 head_start = i64(sweep.batch_head) * SAMPLES * g.nk;
  int queries[OWN];
  UNROLL for (int own = 0; own < OWN; ++own) queries[own] = sampled_query(g, head.head, sweep.row(own));

  u16 column[OWN_COLUMNS];  // Of V, at the keys whose weights this lane gets
  const auto load_values = [&](int block) {
    const u16* const first = values + i64(block) * BLKK * v_dim;
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i) column[i] = first[own_column(i) * v_dim];
  };
  const auto store_means = [&](int block, const typename Sweep<Config>::Results& results) {
    float sums[OWN][WIDE] = {};
    UNROLL for (int first = 0; first < OWN_COLUMNS; first += CHUNK) {
      Chunk weights[OWN], of_v;
      UNROLL for (int i = 0; i < CHUNK; i += 2) {
        of_v[i / 2] = column[first + i] | u32(column[first + i + 1]) << 16;
        UNROLL for (int own = 0; own < OWN; ++own) {
          const float* const two = results[own].weights + first + i;
          weights[own][i / 2] = pack<Config::ELEMENT>(two[0], two[1]);
        }
      }
      multiply_strip<Config::ELEMENT>(sums, 0, weights, of_v);
    }
    UNROLL for (int own = 0; own < OWN; ++own) {
      const BlockWeights& result = results[own];
      const i64 at = head_start + i64(sweep.row(own)) * g.nk + block;
      if (own_quarter() == 0) p.sample_scores[at] = {result.log_mass, result.mean_logit};
      UNROLL for (int i = 0; i < WIDE; i += 2)
        if (own_column(i) < CHUNK)
          p.sample_values[at][own_column(i) / 2] =
              pack<Config::ELEMENT>(sums[own][i] * result.inverse_mass, sums[own][i + 1] * result.inverse_mass);
    }
  };
  sweep.run([&](int own) { return token_address(p.queries, head.batch, head.head, queries[own]); },
            [&](int own) { return lesser(diagonal + queries[own], g.sk - 1); }, g.nk, load_values, store_means);
}

// What a query's sums gain when a block's stand-in takes its place, as shares of its whole mass.
struct alignas(16) Gain {
  float values[CHUNK], mass;
  int level;
};

// One wave finds one sample's error at every rung. Lanes weigh a block each, and then sum a rung each.
template <Element ELEMENT>
DEVICE void measure_sample(const BudgetParams& p, int index) {
  constexpr float MOST_LOG_WEIGHT = 20, LEAST_MASS = 0x1p-16f;
  SHARED Gain gains[WAVE];
  const Geometry& g = p.geometry;
  const int batch_head = u32(index) / SAMPLES, sample = u32(index) % SAMPLES, rung = thread_index() % RUNGS;
  const Row head = Row::at(g, batch_head * g.nq);
  const int query = sampled_query(g, head.head, sample);
  const Row row = {head.batch, head.head, int(u32(query) / g.blkq)};
  const int visible = head.diagonal(g) + query < 0 ? 0 : row.visible_blocks(g);
  const i64 row_index = batch_head * g.nq + row.q_block, first_score = i64(index) * g.nk;
  const u16* const mean_values = sampled_values(p, p.sides[2].means, row, sample);
  const int lowest_level = p.rungs[i64(batch_head) * RUNGS + rung].lowest_level;
  const float total = log_total(p.sample_scores + first_score, visible);

  float exact[CHUNK] = {};
  Gain gained = {};
  for (int first = 0; first < visible; first += WAVE) {
    const bool exists = first + lane_index() < visible;
    const int block = exists ? first + lane_index() : first;
    const SampleScore score = p.sample_scores[first_score + block];
    const Chunk values = p.sample_values[first_score + block];
    const Chunk means = *reinterpret_cast<const Chunk*>(mean_values + i64(block) * p.sides[2].dim);
    const float log_weight = score.mean_logit + p.scores[row_index * g.nk + block].log_weight() - total;
    const float mass = exists ? fast_exp2(score.log_mass - total) : 0;
    const float weight = fast_exp2(lesser(log_weight, MOST_LOG_WEIGHT));
    Gain gain = {{}, weight - mass, exists ? p.levels[row_index * p.pitch + block] : FORCED};
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      const float part = mass * unpack<ELEMENT>(values[i / 2])[i % 2];
      exact[i] += part;
      gain.values[i] = weight * unpack<ELEMENT>(means[i / 2])[i % 2] - part;
    }
    group_barrier();
    gains[lane_index()] = gain;
    group_barrier();
    UNROLL_BY(8) for (int i = 0; i < RUNGS; ++i) {
      const Gain other = gains[lane_index() - rung + i];
      const float skipped = other.level < lowest_level;
      gained.mass = fused_multiply_add(skipped, other.mass, gained.mass);
      UNROLL for (int c = 0; c < CHUNK; ++c) gained.values[c] = fused_multiply_add(skipped, other.values[c], gained.values[c]);
    }
  }

  const float gained_mass = reduce<Sum, WAVE / RUNGS, RUNGS>(gained.mass);
  float error = 0, size = 0;
  UNROLL for (int i = 0; i < CHUNK; ++i) {
    const float right = reduce<Sum>(exact[i]);
    error += magnitude(reduce<Sum, WAVE / RUNGS, RUNGS>(gained.values[i]) - right * gained_mass);
    size += magnitude(right);
  }
  error *= fast_reciprocal(max_number(1 + gained_mass, LEAST_MASS));
  if (lane_index() < RUNGS) p.sample_errors[i64(index) * RUNGS + rung] = rung == SIZE_SLOT ? size : error;
}

constexpr int SUM_THREADS = 512;

// One workgroup adds up the samples of one head.
DEVICE void sum_samples(const BudgetParams& p, i64 batch_head) {
  SHARED float sums[SUM_THREADS];
  const float* const errors = p.sample_errors + batch_head * SAMPLES * RUNGS + thread_index();
  float sum = 0;
  UNROLL for (int i = 0; i < SAMPLES * RUNGS; i += SUM_THREADS) sum += errors[i];
  sums[thread_index()] = sum;
  group_barrier();
  if (thread_index() >= RUNGS) return;
  UNROLL for (int i = RUNGS; i < SUM_THREADS; i += RUNGS) sum += sums[thread_index() + i];
  p.head_errors[batch_head * RUNGS + thread_index()] = sum;
}

}  // namespace sparge
