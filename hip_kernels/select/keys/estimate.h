// Within: computes sampled queries exactly, and with the draw of each level.
// Mirrors host_ref/keys/estimate.py, which gives the reasons.
#pragma once
#include "select/columns.h"
#include "select/keys/products.h"

namespace sparge {

constexpr int PAIRS = 128;
static_assert(PAIRS == COLUMN_GROUPS * VEC_ELEMENTS);  // A group of 8 pairs takes 8 columns of V.

// The one of them that ones replace. It differs between groups that take the same columns.
DEVICE u32 column_of_ones(u32 pair) { return pair / VEC_ELEMENTS % VEC_ELEMENTS; }

// What a segment measures, and against what.
struct Survey {
  float scales[LEVELS];
  float allowed_error;
  WeightedIndex columns[COLUMN_GROUPS];
};

// Two queries of one Q block, which therefore share their draws.
struct SampledPair {
  int q_block;  // In the segment
  int tokens[2];
  float weights[2];
};

// Of one pair, over one split of the keys.
struct alignas(16) PairSums {
  float products[PRODUCTS][2][VEC_ELEMENTS];
  float row_max[2];
};

constexpr int SURVEY_BYTES = 160, PAIR_BYTES = 20, PAIR_SUMS_BYTES = 656;
static_assert(sizeof(Survey) == SURVEY_BYTES && sizeof(SampledPair) == PAIR_BYTES &&
              sizeof(PairSums) == PAIR_SUMS_BYTES);

constexpr int GROUP_PAIRS = MMA_WAVES * STRIP_ROWS;  // Of a workgroup: one in each row of a strip

// What the pairs need of a span beside its keys: their scores, and their columns of V.
template <class Config>
struct PairExtras {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int VECS = GROUP_PAIRS / VEC_ELEMENTS, VALUE_COPIES = SPAN * VECS / MMA_THREADS;
  static constexpr int COPIES = VALUE_COPIES + 2;
  KeptTokens kept;
  SpanRange plain;            // For the lane's pair
  RowLoader<Config> columns;  // Those that this thread copies
  const Vec128 *scores, *value_scores;

  DEVICE bool is_plain(int span) const { return !any_lane(!plain.has(span)); }

  struct Stage {
    Vec128 values[VECS][SPAN + 1];  // Padded against bank conflicts
    Vec128 scores[MMA_THREADS], value_scores[MMA_THREADS];

    // The lane's column for half of its run, in bfloat16.
    DEVICE Vec128 operand(int half, bool is_ones) const {
      const u32 column = thread_index() / WAVE * STRIP_ROWS + lane_row();
      const u16* const all = reinterpret_cast<const u16*>(values[column / VEC_ELEMENTS]);
      const auto at = [&](int i) {
        return u32(all[lane_column(half * HALF_RUN + i) * VEC_ELEMENTS + column % VEC_ELEMENTS]);
      };
      Vec128 vec;
      UNROLL_FOR (int word = 0; word < WORDS; ++word) {
        const u32 pair = at(word) | at(word + WORDS) << 16;
        const u32 converted =
            ELEMENT == Element::BF16 ? pair : pack<Element::BF16>(unpack<ELEMENT>(pair))[0];
        vec[word] = is_ones ? ones<Element::BF16>()[word] : converted;
      }
      return vec;
    }
  };

  template <class Copier>
  DEVICE void copy(int span, Stage& to, Copier& copier, int first) const {
    const u64 bits = is_plain(span) ? ~u64(0) : kept.from(span * SPAN);
    UNROLL_FOR (int i = 0; i < VALUE_COPIES; ++i) {
      const int row = (i * MMA_THREADS + thread_index()) / VECS, key = key_in_row(row);
      copier(first + i, to.values[thread_index() % VECS][row], columns.address(span * SPAN + key),
             bits >> key & 1);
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
  const Survey& survey = p.surveys[segment_index];
  const Extras extras = {info.kept,
                         plain_spans<Config>(p, info.kept, sampled),
                         {g, p.v, head, survey.columns[group].index * VEC_ELEMENTS},
                         score_runs(p, segment.start + pair.q_block),
                         value_score_runs(p, head)};

  LevelProducts<Config> products(p.summaries[segment.start + pair.q_block], survey.scales,
                                 p.shrinkage);
  const bool is_ones = lane_row() % VEC_ELEMENTS == column_of_ones(pair_index);
  const auto apply_masks = [&](int span, float (&logits)[2][RUN], Vec128& priorities) {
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
    const u32 eligible = entry == FULL_BLOCK ? kept & ~dense_in_run(p, run) : 0;
    priorities = with_certain_keys(priorities,
                                   Config::POSITIONAL ? eligible & sampled.in_run(run) : eligible);
  };
  const auto add = [&](int span, float (&logits)[2][RUN], const typename Extras::Stage& stage) {
    const Vec128 value_scores = stage.value_scores[thread_index()];
    Vec128 priorities = priorities_of(stage.scores[thread_index()], value_scores);
    if (!extras.is_plain(span)) apply_masks(span, logits, priorities);
    typename LevelProducts<Config>::RunOfP run_of_p;
    products.exponentiate(logits, to_logit(p), run_of_p);
    products.add(start_of_run(q_block.m_block, lane_run(span)), run_of_p, priorities, value_scores,
                 [&](int half) { return stage.operand(half, is_ones); });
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
    to.row_max[r] = products.softmax[r].row_max;
    UNROLL_FOR (int product = 0; product < PRODUCTS; ++product)
      store_strip(to.products[product][r] + lane_column(0) % VEC_ELEMENTS,
                  products.sums[product][r]);
  }
}

}  // namespace sparge
