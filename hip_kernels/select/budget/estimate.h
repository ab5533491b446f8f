// The error of the sampled queries on a ladder of densities, and the rung to stand on.
// Mirrors host_ref/budget/estimate.py, which gives the reasons.
#pragma once
#include "select/budget/sample.h"

namespace sparge {

constexpr int DENSITY_LEVELS = 32;
// The top rung keeps every block and has no error. Its place holds the size of the exact output.
constexpr int SIZE_SLOT = DENSITY_LEVELS - 1;

struct DensityLevel {
  int lowest_level, kept;
};

// For each rung, what a query's sums gain when stand-ins take the place of its skipped blocks.
// That is a product of flags and gains, for which bfloat16 is enough. A slot holds a few rungs.
class Ladder {
 public:
  static constexpr int OWN = DENSITY_LEVELS / SLOTS;

  DEVICE explicit Ladder(const DensityLevel* rungs) {
    UNROLL for (int own = 0; own < OWN; ++own)
      limits_[own] = rungs[rung(own)].lowest_level * BOTH + TWO - BOTH;
  }

  DEVICE static int rung(int own) { return own * SLOTS + own_slot(); }

  // Each lane brings one block. The gains are shares of the query's whole mass.
  DEVICE void add(int level, const float (&values)[VEC_ELEMENTS], float mass) {
    enum { MASS = VEC_ELEMENTS, LEVEL };
    SHARED Vector<u16, WAVE + VEC_ELEMENTS> rows[LEVEL + 1];  // The padding spreads them over the banks.
    group_barrier();
    UNROLL for (int row = 0; row <= MASS; ++row)
      rows[row][lane_index()] = pack<Element::BF16>((row < VEC_ELEMENTS ? values[row] : mass) / 2, 0);
    rows[LEVEL][lane_index()] = level;
    group_barrier();
    UNROLL for (int first = 0; first < WAVE / VEC_ELEMENTS; first += 4) {
      const auto chunk_of = [&](int row) {
        return reinterpret_cast<const Vec128*>(rows + row)[first + own_quarter()];
      };
      const Vec128 levels = chunk_of(LEVEL);
      Vec128 flags[OWN];
      UNROLL for (int own = 0; own < OWN; ++own)
        UNROLL for (int i = 0; i < VEC_ELEMENTS / 2; ++i) flags[own][i] = (limits_[own] - levels[i]) & TWO;
      multiply_strip<Element::BF16>(values_, flags, chunk_of(own_slot() % VEC_ELEMENTS));
      multiply_strip<Element::BF16>(mass_, flags, chunk_of(MASS));
    }
  }

  // `exact` is the output in this quarter's columns.
  DEVICE float error(int own, const float (&exact)[IN_STRIP]) const {
    constexpr float LEAST_MASS = 0x1p-16f;
    const float mass = mass_[own][0];
    float sum = 0;
    UNROLL for (int i = 0; i < IN_STRIP; ++i) sum += magnitude(values_[own][i] - exact[i] * mass);
    if (own_column(0) >= VEC_ELEMENTS) sum = 0;
    return across_quarters<Sum>(sum) * fast_reciprocal(max_number(1 + mass, LEAST_MASS));
  }

 private:
  // Two levels are compared in one subtraction. The bit that is left of each is 2 in bfloat16.
  static constexpr u32 BOTH = 0x10001, TWO = 0x4000 * BOTH;
  static_assert(LEVELS < 0x4000);
  u32 limits_[OWN];
  float values_[OWN][IN_STRIP] = {}, mass_[OWN][IN_STRIP] = {};
};

// One wave finds one sample's error at every rung. Each lane weighs a block at a time.
template <Element ELEMENT>
DEVICE void measure_sample(const BudgetParams& p, int index) {
  constexpr float MOST_LOG_WEIGHT = 20;
  const Geometry& g = p.geometry;
  const int batch_head = u32(index) / SAMPLES, sample = u32(index) % SAMPLES;
  const Row head = Row::at(g, batch_head * g.nq);
  const int query = sampled_query(g, head, sample);
  const Row row = {head.batch, head.head, int(u32(query) / g.blkq)};
  const BlockInfo sight = BlockInfo::of(g, row);
  const i64 row_index = batch_head * g.nq + row.q_block;
  const BlockScore* const pooled = p.scores + row_index * g.nk;
  const u16* const levels = p.priorities + row_index * p.pitch;
  const SampledBlock* const scores = p.sampled + i64(index) * g.nk;
  const i64 first_chunk = i64(row.batch * g.kv_heads + row.kv_head(g)) * (p.sides[2].dim / VEC_ELEMENTS);
  const Vec128* const means = p.mean_vectors + (first_chunk + sampled_chunk(p, sample)) * g.nk;

  Ladder ladder(p.density_grid + i64(batch_head) * DENSITY_LEVELS);
  struct Loaded {
    SampledBlock score;
    Vec128 means;
    BlockScore pooled;
    u16 level;
  };
  const auto load = [&](int first) {
    const int block = clamp(first + lane_index(), 0, greater(sight.end_block - 1, 0));
    return Loaded{scores[block], means[block], pooled[block], levels[block]};
  };
  Loaded next = load(sight.first_block);
  const float total = log_total(g, scores, sight);
  const int end = total == minus_infinity() ? 0 : sight.end_block;  // A query with no key

  float exact[VEC_ELEMENTS] = {};
  for (int first = sight.first_block; first < end; first += WAVE) {
    const Loaded own = next;
    next = load(first + WAVE);
    const bool exists = sight.sees(g, first + lane_index());
    const SampledBlock& score = own.score;
    const Vec128 own_values = exists ? score.values() : Vec128{};
    const float log_weight = score.mean_logit + own.pooled.log_weight() - total;
    const float mass = exists ? fast_exp2(score.log_mass - total) : 0;
    const float weight = exists ? fast_exp2(lesser(log_weight, MOST_LOG_WEIGHT)) : 0;
    const int level = exists ? own.level : FORCED;
    float gains[VEC_ELEMENTS];
    UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i) {
      const float share = mass * unpack<ELEMENT>(own_values[i / 2])[i % 2];
      exact[i] += share;
      gains[i] = weight * unpack<ELEMENT>(own.means[i / 2])[i % 2] - share;
    }
    ladder.add(level, gains, weight - mass);
  }

  float size = 0, own_exact[IN_STRIP] = {};
  UNROLL for (int i = 0; i < VEC_ELEMENTS; ++i) {
    const float x = reduce<Sum>(exact[i]);
    size += magnitude(x);
    own_exact[i % IN_STRIP] = i / IN_STRIP == own_quarter() ? x : own_exact[i % IN_STRIP];
  }
  float* const errors = p.sample_errors + i64(index) * DENSITY_LEVELS;
  UNROLL for (int i = 0; i < Ladder::OWN; ++i) {
    const float error = ladder.error(i, own_exact);
    if (own_quarter() == 0) errors[Ladder::rung(i)] = Ladder::rung(i) == SIZE_SLOT ? size : error;
  }
}

constexpr int SUM_THREADS = 512;

// One workgroup adds up the samples of one head, and puts one standard error on each error.
DEVICE void sum_samples(const BudgetParams& p, i64 batch_head) {
  constexpr int EACH = SAMPLES * DENSITY_LEVELS / SUM_THREADS;
  SHARED float of_thread[2][SUM_THREADS];
  const int rung = thread_index() % DENSITY_LEVELS;
  const auto add_up = [&](float* shared, float own) {
    shared[thread_index()] = own;
    group_barrier();
    float sum = 0;
    UNROLL for (int i = 0; i < SUM_THREADS; i += DENSITY_LEVELS) sum += shared[i + rung];
    return sum;
  };
  const float* const first = p.sample_errors + batch_head * SAMPLES * DENSITY_LEVELS + thread_index();
  float errors[EACH], own_sum = 0, own_squares = 0;
  UNROLL for (int i = 0; i < EACH; ++i) own_sum += errors[i] = first[i * SUM_THREADS];
  const float sum = add_up(of_thread[0], own_sum);

  // As shares of the sum, no square overflows.
  const float to_share = fast_reciprocal(max_number(sum, 0x1p-126f));
  UNROLL for (float error : errors) {
    const float deviation = error * to_share - 1.f / SAMPLES;
    own_squares += deviation * deviation;
  }
  const float doubt = fast_exp2(fast_log2(add_up(of_thread[1], own_squares)) / 2);
  if (thread_index() < DENSITY_LEVELS)
    p.head_errors[batch_head * DENSITY_LEVELS + rung] = rung == SIZE_SLOT ? sum : sum * (1 + doubt);
}

// A head's errors, with a rung in each lane.
struct Curve {
  float error, size;

  DEVICE Curve(const BudgetParams& p, i64 batch_head) {
    const float* const errors = p.head_errors + batch_head * DENSITY_LEVELS;
    error = lane_index() < SIZE_SLOT ? errors[lane_index()] : 0;
    size = errors[SIZE_SLOT];
  }
};

// The place on the ladder from which on the error is allowed.
DEVICE float crossing(float error, float allowed) {
  const LaneMask failing = ballot(lane_index() < DENSITY_LEVELS - 1 && !(error <= allowed));
  if (!failing) return 0;
  const int rung = highest_lane(failing);
  const u32 bits = float_to_bits(error);
  const auto error_at = [&](int lane) { return bits_to_float(shuffle(bits, lane)); };
  const float left = allowed / error_at(rung), next = error_at(rung + 1) / error_at(rung);
  return rung + 1 - confine(1 - (1 - left * left) / (1 - next * next), 0, 1);  // A NaN climbs on.
}

// Each wave works out the same count.
DEVICE int blocks_within(const BudgetParams& p, int batch_head, int visible) {
  constexpr float HEAD_LIMIT = 1.35f, DENSE_FROM = 0.92f;
  const u32 heads = p.geometry.q_heads;
  if (sequence_of(p.geometry, batch_head / heads).sq <= SAMPLES) return visible;
  const float rel_l1 = p.goal, limit = HEAD_LIMIT * rel_l1;
  float error = 0, size = 0;
  UNROLL_BY(4) for (u32 head = 0; head < heads; ++head) {
    const Curve curve(p, batch_head / heads * heads + head);
    const bool finite = curve.size - curve.size == 0;
    error += finite ? -max_number(-curve.error, -limit * curve.size) : 0;
    size += finite ? curve.size : 0;
  }
  const Curve own(p, batch_head);
  const float common = crossing(error, rel_l1 * size);
  const float place = greater(common, crossing(own.error, limit * own.size));
  const int rung = lesser(int(place), DENSITY_LEVELS - 2);
  const DensityLevel* const rungs = p.density_grid + i64(batch_head) * DENSITY_LEVELS + rung;
  const double step = rungs[1].kept - rungs[0].kept;
  const double count = round_up(rungs[0].kept + (place - rung) * step);
  return count > double(DENSE_FROM) * visible ? visible : int(count);
}

}  // namespace sparge
