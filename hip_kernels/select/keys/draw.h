// Draws each Q block's keys, and sums its residual. Mirrors host_ref/keys/draw.py.
//
// residual = sum(chance * (1 - weight) / norm * v) over the sampled keys, where a missed key has
// weight 0. That is one matrix product.
#pragma once
#include "select/keys/pipeline.h"
#include "select/keys/segment.h"

namespace sparge {

constexpr int DRAW_THREADS = 256, DRAWN_Q_BLOCKS = 128;  // Per workgroup

// A row of `residual_sums`: the strips of `add_product`, and then the sum of the terms.
template <class Config>
constexpr int RESIDUAL_PITCH = Config::V_DIM + 4;

// Turns each NaN and infinity into zero.
template <Element ELEMENT>
DEVICE Vec128 only_finite(Vec128 vec) {
  constexpr u32 EXPONENTS = ELEMENT == Element::BF16 ? 0x7f807f80 : 0x7c007c00;
  constexpr u32 LOWEST_BITS = EXPONENTS & ~(EXPONENTS << 1);
  UNROLL_FOR (u32& pair : vec.items)
    pair &= ~((((pair & EXPONENTS) + LOWEST_BITS) >> 15 & 0x10001) * 0xffff);
  return vec;
}

// Returns the bits of the missed keys, and gives each key's term.
template <class Config>
DEVICE u32 draw_run(RunDraw draw, const Vec128& priorities, const Float4* inverse_norms,
                    float factor, float shrinkage, Vec128& first_terms, Vec128& last_terms) {
  float bits = 0x1p23f;  // Its lowest bits count in ones.
  const auto term = [&](int i) {
    const float chance = miss_chance(decode(byte_at(priorities, i)), factor);
    const float missed = draw.next(chance), x = missed - chance;
    bits = fma(missed, 1 << i, bits);
    return (Config::POSITIONAL ? fmax(x, x * shrinkage) : x) * element(inverse_norms, i);
  };
  UNROLL_FOR (int i = 0; i < RUN; i += 2) {
    const float first = term(i), second = term(i + 1);
    (i < RUN / 2 ? first_terms : last_terms)[i / 2 % 4] = pack<Config::ELEMENT>(first, second);
  }
  return float_to_bits(bits);
}

// One workgroup draws for a part of a segment, in one split of the keys. A lane has two Q blocks.
template <class Config>
class Drawer {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int STRIPS = Config::V_DIM / STRIP_ROWS;
  static_assert(DRAWN_Q_BLOCKS == DRAW_THREADS / WAVE * 2 * STRIP_ROWS);

  // So many threads each copy the value scores of a run, and decode four of them for all.
  static constexpr int DECODERS = SPAN / 4, IN_RUN = RUN / 4;

  struct Stage {
    SharedTile<Config::V_DIM> values;
    Vec128 scores[2][DRAW_THREADS], value_scores[DECODERS];
    Float4 inverse_norms[SPAN / RUN][IN_RUN + 1];  // Padded against bank conflicts
  };
  using Copies = TileCopies<Config, DRAW_THREADS, Config::V_DIM>;
  using Loop = Pipeline<Stage, Copies::COUNT + 3>;

 public:
  DEVICE Drawer(const KeyParams& p, const SegmentPart<DRAWN_Q_BLOCKS>& part)
      : p_(p), g_(p.geometry), part_(part), info_(part.template info<Config>(g_)),
        values_(g_, p.v, part.first, p.v_dim),
        plain_(plain_spans<Config>(p, info_.kept, sampled_keys(g_, info_))) {
    UNROLL_FOR (int r = 0; r < 2; ++r) {
      const BlockInfo own = info_of<Config>(g_, part.q_block(in_part(r)));
      sampled_[r] = sampled_keys(g_, own), entries_[r] = own.entries;
      factors_[r] = p.draws[index(r)].factor;
      first_runs_[r] = opaque(index(r) * g_.nk * (SPAN / RUN) + lane_run(0));
    }
  }

  DEVICE void run() {
    const SpanRange spans =
        SpanRange{info_.first_block, info_.end_block}.split(part_.split, p_.draw_splits);
    const auto copy = [&](int span, Stage& stage, typename Loop::Copier& copier) {
      copy_span(span, stage, copier);
    };
    Loop(spans.first, spans.end, copy)
        .run(
            copy,
            [&](int span, Stage& stage) {
              decode_norms(stage);
              if constexpr (Config::POSITIONAL) keep_finite(span, stage);
            },
            [&](int span, Stage& stage) {
              // With the widest sums, the branch would spill registers.
              if (Config::V_DIM == 256 || has_q_blocks()) draw(span, stage);
            });
    // Found again, since it would spill if it were kept.
    const auto part = SegmentPart<DRAWN_Q_BLOCKS>::of_group(p_, p_.draw_splits);
    UNROLL_FOR (int r = 0; r < 2; ++r)
      if (const int i = opaque(in_part(r)); i < part.size)
        store_sums(r, i64(part.start + i) * p_.draw_splits + part.split);
  }

 private:
  DEVICE static int in_part(int r) {
    return (thread_index() / WAVE * 2 + r) * STRIP_ROWS + lane_row();
  }
  // For either half of the workgroup, since four warps may have to multiply together.
  DEVICE bool has_q_blocks() const {
    return any_lane(thread_index() < DRAW_THREADS / 2 || part_.size > DRAWN_Q_BLOCKS / 2);
  }
  DEVICE int index(int r) const { return part_.start + min(in_part(r), part_.size - 1); }
  DEVICE u32 run_in_slab(int r, int span) const { return first_runs_[r] + span * (SPAN / RUN); }

  DEVICE void copy_span(int span, Stage& stage, typename Loop::Copier& copier) const {
    const u64 kept = plain_.has(span) ? ~u64(0) : info_.kept.from(span * SPAN);
    values_.copy(
        copier, stage.values, [&](int i) { return span * SPAN + i; },
        [&](int i, int) { return kept >> i & 1; });
    UNROLL_FOR (int r = 0; r < 2; ++r)
      copier(Copies::COUNT + r, stage.scores[r][thread_index()],
             score_runs(p_, 0) + run_in_slab(r, span), true);
    if (const u32 i = thread_index(); i < DECODERS)
      copier(Copies::COUNT + 2, stage.value_scores[i],
             value_score_runs(p_, part_.first) + span * (SPAN / RUN) + i / IN_RUN, true);
  }

  DEVICE static void decode_norms(Stage& stage) {
    const u32 i = thread_index();
    if (i >= DECODERS) return;
    const Vec128 four = {stage.value_scores[i][i % IN_RUN]};
    Float4 decoded;
    UNROLL_FOR (int j = 0; j < 4; ++j) decoded[j] = inverse_norm(byte_at(four, j));
    stage.inverse_norms[i / IN_RUN][i % IN_RUN] = decoded;
  }

  // A term of 0 does not cancel a NaN or an infinity in a value that only other Q blocks see.
  DEVICE void keep_finite(int span, Stage& stage) const {
    if (!Config::TOKEN_MASK && !info_.is_partial(g_, span)) return;
    UNROLL_FOR (int i = 0; i < Copies::COUNT; ++i) {
      Vec128& vec = Copies::vec(stage.values, i);
      vec = only_finite<ELEMENT>(vec);
    }
  }

  DEVICE void draw(int span, Stage& stage) {
    const int run = lane_run(span);
    const Vec128 value_scores = stage.value_scores[lane_quarter() * IN_RUN];
    Vec128 priorities[2], terms[2][2];
    UNROLL_FOR (int r = 0; r < 2; ++r)
      priorities[r] = priorities_of(stage.scores[r][thread_index()], value_scores);
    u32 kept = WHOLE_RUN;
    if (!plain_.has(span)) {
      kept = unpadded_in_run(info_.kept, run) &
             KeyInterval{info_.kept.first, info_.kept.end}.in_run(run);
      const u32 eligible = kept & ~dense_in_run(p_, run);
      UNROLL_FOR (int r = 0; r < 2; ++r) {
        const bool is_cut = Config::TOKEN_MASK && load_constant(entries_[r] + span) != FULL_BLOCK;
        const u32 sampled = Config::POSITIONAL ? eligible & sampled_[r].in_run(run) : eligible;
        priorities[r] = with_certain_keys(priorities[r], is_cut ? 0 : sampled);
      }
    }
    UNROLL_FOR (int r = 0; r < 2; ++r) {
      const u32 missed = draw_run<Config>({part_.first.m_block + in_part(r), run}, priorities[r],
                                          stage.inverse_norms[lane_quarter()], factors_[r],
                                          p_.shrinkage, terms[0][r], terms[1][r]);
      if (in_part(r) < part_.size)
        reinterpret_cast<u16*>(p_.drawn)[run_in_slab(r, span)] = kept & ~missed;
    }
    UNROLL_FOR (const auto& half : terms) mma_strip<ELEMENT>(term_sums_, half, ones<ELEMENT>());
    add_product<ELEMENT>(sums_, terms, stage.values);
  }

  DEVICE void store_sums(int r, i64 index) const {
    float* const row = p_.residual_sums + index * RESIDUAL_PITCH<Config>;
    UNROLL_FOR (int strip = 0; strip < STRIPS; ++strip)
      store_strip(row + strip * STRIP_ROWS + lane_column(0), sums_[strip][r]);
    row[Config::V_DIM] = term_sums_[r][0];
  }

  const KeyParams& p_;
  const Geometry& g_;
  const SegmentPart<DRAWN_Q_BLOCKS> part_;
  const BlockInfo info_;
  const Copies values_;
  const SpanRange plain_;  // For all Q blocks
  KeyInterval sampled_[2];
  const int* entries_[2];
  u32 first_runs_[2];
  float factors_[2];
  float sums_[STRIPS][2][STRIP_COLUMNS] = {}, term_sums_[2][STRIP_COLUMNS] = {};
};

}  // namespace sparge
