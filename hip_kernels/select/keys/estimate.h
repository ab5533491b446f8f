// Within: computes sampled queries exactly, and with the draw of each level.
// Mirrors host_ref/keys/estimate.py, which gives the reasons.
#pragma once
#include "arch/bfloat16.h"
#include "select/columns.h"
#include "select/keys/count.h"
#include "select/keys/logits.h"

namespace sparge {

constexpr int PAIRS = 128, LEVELS = 6;
static_assert(PAIRS == COLUMN_GROUPS * VEC_ELEMENTS);  // A group of 8 pairs takes 8 columns of V.

// Two queries of one Q block, which therefore share their draws.
struct SampledPair {
  int q_block;  // In the segment
  int tokens[2];
  float weights[2];
  WeightedIndex columns;
};

// The products of one pair over one split of the keys. Each has two rows.
enum Product {
  EXACT = LEVELS,                     // This and those before it: P V for the two queries
  RESIDUALS,                          // For two levels each
  ROW_SUMS = RESIDUALS + LEVELS / 2,  // Column i has the sum of P for product i.
  RESIDUAL_SUMS,                      // Likewise for product RESIDUALS + i
  PRODUCTS
};

struct PairSums {
  float products[PRODUCTS][2][VEC_ELEMENTS];
  float row_max[2];
};

// As RunDraw, but each key waits for one addition instead of three. Its sums are rounded, so about
// one key in a million fares differently.
class RoundedDraw {
  static constexpr float ROUNDER = 0x1.8p23f;  // Adding it rounds to a whole number.

 public:
  // From a start of exactly 0, keys with a chance of 1 would round ties to even, and count 0 or 2.
  DEVICE RoundedDraw(float start = 0) : sum_(fclamp(start, 0x1p-18f, 1 - 0x1p-18f) - 0.5f) {}

  // 1 if the next key is drawn, and 0 if it is missed.
  DEVICE float next(float chance) {
    const float before = drawn_;
    drawn_ = (sum_ += chance) + ROUNDER;
    return drawn_ - before;
  }

 private:
  float sum_, drawn_ = ROUNDER;
};

// The draws of all levels, for one run of keys at a time. bfloat16 has the range that weights need.
template <class Config>
class LevelProducts {
  static constexpr int HALF = RUN / 2, WORDS = HALF / 2;
  // A mask and the conversion of V leave no registers to schedule both halves of a run together.
  static constexpr int UNROLLED_HALVES =
      Config::POSITIONAL && Config::ELEMENT == Element::F16 ? 1 : 2;

 public:
  float sums[PRODUCTS][2][STRIP_COLUMNS] = {};

  DEVICE LevelProducts(const QBlockSummary& summary, const float* scales, float shrinkage)
      : shrinkage_(Config::POSITIONAL ? shrinkage : 1) {
    UNROLL_FOR (int level = 0; level < LEVELS; ++level)
      factors_[level] = summary.draw(scales[level]).factor;
  }

  DEVICE void rescale(int r, float factor) {
    if (!any_lane(factor != 1)) return;
    UNROLL_FOR (int i = 0; i < STRIP_COLUMNS; ++i) {
      UNROLL_FOR (int product = 0; product <= EXACT; ++product) sums[product][r][i] *= factor;
      sums[ROW_SUMS][r][i] *= factor;
    }
  }

  template <class ValuesOf>
  DEVICE void add(float start, const float (&p)[2][RUN], Vec128 priority_bytes, Vec128 value_scores,
                  ValuesOf values_of) {
    Vec128 halves[2][2];  // Of P, for each half of the run and each query
    UNROLL_FOR (int i = 0; i < RUN; i += 2)
      UNROLL_FOR (int r = 0; r < 2; ++r)
        halves[i / HALF][r][i % HALF / 2] = BFloat16x2(p[r][i], p[r][i + 1]).bits();
    RoundedDraw draws[LEVELS];
    UNROLL_FOR (RoundedDraw& x : draws) x = start;
    const BFloat16x2 shrinkage(shrinkage_), less_shrinkage(-shrinkage_);
#pragma unroll UNROLLED_HALVES
    for (int first = 0; first < RUN; first += HALF) {
      const Vec128 values = values_of(first);
      float priorities[HALF];
      BFloat16x2 inverses[WORDS], exact[2][WORDS];
      // The residuals' common factors go into the other operand.
      Vec128 rows[2], residuals[2], inverse_norms, unit_values;
      UNROLL_FOR (int word = 0; word < WORDS; ++word) {
        const int i = 2 * word;
        float* const two = priorities + 2 * word;
        UNROLL_FOR (int j = 0; j < 2; ++j) two[j] = decode(byte_at(priority_bytes, i + j));
        inverses[word] = {fast_reciprocal(two[0]), fast_reciprocal(two[1])};
        UNROLL_FOR (int r = 0; r < 2; ++r)
          exact[r][word] = BFloat16x2::of(rows[r][word] = halves[0][r][word]);
        inverse_norms[word] = two_inverse_norms(value_scores, i);
        unit_values[word] =
            (BFloat16x2::of(inverse_norms[word]) * BFloat16x2::of(values[word])).bits();
      }
      multiply(EXACT, rows, values, ones<Element::BF16>());
      UNROLL_FOR (int level = 0; level < LEVELS; ++level) {
        const BFloat16x2 inverse_factor(shrinkage_ * fast_reciprocal(factors_[level]));
        UNROLL_FOR (int word = 0; word < WORDS; ++word) {
          float chances[2], drawn[2];
          UNROLL_FOR (int j = 0; j < 2; ++j) {
            chances[j] = saturate(priorities[2 * word + j] * factors_[level]);
            drawn[j] = draws[level].next(chances[j]);
          }
          const BFloat16x2 is_drawn = BFloat16x2::of_exact(drawn[0], drawn[1]);
          const BFloat16x2 term = is_drawn.fma(BFloat16x2(-1), {chances[0], chances[1]});
          const BFloat16x2 above_1 = inverses[word].fma_relu(inverse_factor, less_shrinkage);
          const BFloat16x2 weight = is_drawn.fma(above_1, is_drawn);
          UNROLL_FOR (int r = 0; r < 2; ++r) rows[r][word] = (exact[r][word] * weight).bits();
          residuals[level % 2][word] =
              (Config::POSITIONAL ? term.max(term * shrinkage) : term).bits();
        }
        multiply(level, rows, values, ones<Element::BF16>());
        if (level % 2) multiply(RESIDUALS + level / 2, residuals, unit_values, inverse_norms);
      }
      UNROLL_FOR (int i = 0; i < 2; ++i) {
        halves[0][i] = halves[1][i];
        priority_bytes[i] = priority_bytes[i + 2], value_scores[i] = value_scores[i + 2];
      }
    }
  }

 private:
  // As `inverse_norm`, in bfloat16, for value scores i and i + 1.
  DEVICE static u32 two_inverse_norms(const Vec128& value_scores, int i) {
    const u32 word = value_scores[i / 4];
    const u32 two = i % 4 ? byte_perm<2, 4, 3, 4>(word, 0) : byte_perm<0, 4, 1, 4>(word, 0);
    return (127 * 4 * 0x10001 - two) << 5;
  }

  DEVICE void multiply(int product, const Vec128 (&x)[2], const Vec128& values, Vec128 for_sum) {
    mma_strip<Element::BF16>(sums[product], x, values);
    const bool is_residual = product >= RESIDUALS;
    const bool is_column = lane_row() % VEC_ELEMENTS == product - is_residual * RESIDUALS;
    UNROLL_FOR (u32& pair : for_sum.items) pair = is_column ? pair : 0;
    mma_strip<Element::BF16>(sums[ROW_SUMS + is_residual], x, for_sum);
  }

  const float shrinkage_;
  float factors_[LEVELS];
};

constexpr int GROUP_PAIRS = MMA_WAVES * STRIP_ROWS;  // Of a workgroup: one in each row of a strip

// What the pairs need of a span beside its keys: their scores, and their columns of V.
template <class Config>
struct PairExtras {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int VECS = GROUP_PAIRS / VEC_ELEMENTS, VALUE_COPIES = SPAN * VECS / MMA_THREADS;
  static constexpr int COPIES = VALUE_COPIES + 2;
  KeptTokens kept;
  HeadTokens<Config::PAGED> columns;  // Those that this thread copies
  const Vec128 *scores, *value_scores;

  struct Stage {
    Vec128 values[VECS][SPAN + 1];  // Padded against bank conflicts
    Vec128 scores[MMA_THREADS], value_scores[MMA_THREADS];

    // The lane's column for eight keys of its run, in bfloat16.
    DEVICE Vec128 operand(int first) const {
      const u32 column = thread_index() / WAVE * STRIP_ROWS + lane_row();
      const u16* const all = reinterpret_cast<const u16*>(values[column / VEC_ELEMENTS]);
      const auto at = [&](int i) {
        return u32(all[lane_column(first + i) * VEC_ELEMENTS + column % VEC_ELEMENTS]);
      };
      Vec128 vec;
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; i += 2) {
        const u32 pair = at(i) | at(i + 1) << 16;
        vec[i / 2] =
            ELEMENT == Element::BF16 ? pair : pack<Element::BF16>(unpack<ELEMENT>(pair))[0];
      }
      return vec;
    }
  };

  template <class Copier>
  DEVICE void copy(int span, Stage& to, Copier& copier, int first) const {
    const u64 bits = kept.from(span * SPAN);
    UNROLL_FOR (int i = 0; i < VALUE_COPIES; ++i) {
      const int row = (i * MMA_THREADS + thread_index()) / VECS, key = key_in_row(row);
      copier(first + i, to.values[thread_index() % VECS][row],
             columns.address(u32(span * SPAN + key)), bits >> key & 1);
    }
    copier(first + VALUE_COPIES, to.scores[thread_index()], scores + lane_run(span), true);
    copier(first + VALUE_COPIES + 1, to.value_scores[thread_index()], value_scores + lane_run(span),
           true);
  }
};

// It is found again after the loop, since it would spill if it were kept.
struct PairPlace {
  int segment, first_in_segment, pair;
  u32 split;

  DEVICE static PairPlace of_thread(const KeyParams& p) {
    constexpr int PARTS = PAIRS / GROUP_PAIRS;
    const u32 group = uniform(opaque(group_index())), splits = p.estimate_splits;
    const int segment = group / PARTS / splits, first = group % PARTS * GROUP_PAIRS;
    const int own = u32(opaque(thread_index())) / WAVE * STRIP_ROWS + lane_row();
    return {segment, first, segment * PAIRS + first + own, group / PARTS % splits};
  }
};

// A workgroup takes some pairs of a segment, and a split of the keys.
template <class Config>
DEVICE void compute_pairs(const KeyParams& p) {
  using Extras = PairExtras<Config>;
  const Geometry& g = p.geometry;
  const auto [segment_index, first_pair, pair_index, split] = PairPlace::of_thread(p);
  const u32 splits = p.estimate_splits;
  const Segment segment = Segment::at(p, segment_index);
  const QBlock& head = segment.first;
  const Sequence sequence = sequence_of(g, head.batch);
  const BlockInfo info = segment.info<Config>(g);
  const SampledPair pair = p.pairs[pair_index];
  const QBlock q_block = segment.q_block(pair.q_block);
  const BlockInfo own = info_of<Config>(g, q_block);
  const KeyInterval sampled = sampled_keys(g, own);
  KeyInterval in_reach[2];
  UNROLL_FOR (int r = 0; r < 2; ++r) {
    const int query = pair.tokens[r] - q_block.first_query(g);
    in_reach[r] = {own.window_start + query, own.diagonal + query + 1};
  }
  const u32 group = first_pair / VEC_ELEMENTS + thread_index() % Extras::VECS;
  const int column =
      p.pairs[i64(segment_index) * PAIRS + group * VEC_ELEMENTS].columns.index * VEC_ELEMENTS;
  const Extras extras = {info.kept, kv_tokens<Config>(g, p.v, head, column),
                         score_runs(p, segment.start + pair.q_block), value_score_runs(p, head)};

  LevelProducts<Config> products(p.summaries[segment.start + pair.q_block],
                                 p.level_scales + segment_index * LEVELS, p.shrinkage);
  OnlineSoftmax softmax[2];
  const auto add = [&](int span, float (&logits)[2][RUN], const typename Extras::Stage& stage) {
    const int run = lane_run(span);
    const u32 kept =
        unpadded_in_run(info.kept, run) & KeyInterval{info.kept.first, info.kept.end}.in_run(run);
    const int entry = Config::TOKEN_MASK ? load_constant(own.entries + span) : int(FULL_BLOCK);
    u32 seen[2];
    UNROLL_FOR (int r = 0; r < 2; ++r) {
      seen[r] = Config::POSITIONAL ? kept & in_reach[r].in_run(run) : kept;
      seen[r] &= visible_word(g, entry, head.batch, pair.tokens[r], run * RUN);
    }
    mask_runs(logits, [&](int r) { return seen[r]; });
    UNROLL_FOR (int r = 0; r < 2; ++r)
      products.rescale(r, softmax[r].exponentiate(logits[r], to_logit(p)));
    const Vec128 value_scores = stage.value_scores[thread_index()];
    const u32 eligible = entry == FULL_BLOCK ? kept & ~dense_in_run(p, run) : 0;
    const Vec128 priorities =
        with_certain_keys(priorities_of(stage.scores[thread_index()], value_scores),
                          Config::POSITIONAL ? eligible & sampled.in_run(run) : eligible);
    products.add(start_of_run(q_block.m_block, run), logits, priorities, value_scores,
                 [&](int first) { return stage.operand(first); });
  };
  const auto address = [&](int r) {
    return token_address(p.q, head.batch, head.head, pair.tokens[r], sequence.q_start);
  };
  const SpanRange spans = SpanRange{info.first_block, info.end_block}.split(split, splits);
  for_each_span<Config, 2>(p, head, spans, address, [](int key) { return key; }, add, extras);

  // A strip of 16 rows has the columns of two groups.
  if (lane_column(0) / VEC_ELEMENTS != lane_row() / VEC_ELEMENTS) return;
  const PairPlace place = PairPlace::of_thread(p);
  PairSums& to = p.pair_sums[i64(place.pair) * splits + place.split];
  UNROLL_FOR (int r = 0; r < 2; ++r) {
    to.row_max[r] = softmax[r].row_max;
    UNROLL_FOR (int product = 0; product < PRODUCTS; ++product)
      UNROLL_FOR (int i = 0; i < STRIP_COLUMNS; ++i)
        to.products[product][r][lane_column(0) % VEC_ELEMENTS + i] = products.sums[product][r][i];
  }
}

}  // namespace sparge
