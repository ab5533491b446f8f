// From a key's score to its chance, and the draw. All is exact. Mirrors host_ref/keys/draw.py.
#pragma once
#include "select/keys/params.h"
#include "select/ranges.h"

namespace sparge {

// Scores are bytes that count quarters of an octave. A priority is score + value score.
constexpr int STEPS_IN_OCTAVE = 4, MAX_SCORE = 191, MAX_VALUE_SCORE = 31;
constexpr int OUTLIER = 255;  // As a value score it is the whole priority, whose chance is 1.
constexpr int RUN = 16;       // Consecutive keys that are drawn together: a Vec128 of scores
constexpr u32 WHOLE_RUN = (1 << RUN) - 1;

DEVICE float infinity() { return -minus_infinity(); }

// One instruction. Compilers would merge a shift and a mask with `decode`, and make three of two.
DEVICE u32 byte_at(const Vec128& bytes, int i) {
  const u32 word = bytes[i / 4];
  return i % 4 == 0   ? byte_perm<0, 4, 4, 4>(word, 0)
         : i % 4 == 1 ? byte_perm<1, 4, 4, 4>(word, 0)
         : i % 4 == 2 ? byte_perm<2, 4, 4, 4>(word, 0)
                      : byte_perm<3, 4, 4, 4>(word, 0);
}

// 2**(score / 4 - 63), linear between powers of two.
DEVICE float decode(u32 score) { return bits_to_float((score << 21) + (64 << 23)); }
DEVICE float inverse_norm(u32 value_score) { return bits_to_float((127 * 4 - value_score) << 21); }

DEVICE Vec128 priorities_of(Vec128 scores, const Vec128& value_scores) {
  UNROLL_FOR (int i = 0; i < 4; ++i) {
    const u32 outliers = (value_scores[i] >> 7 & 0x1010101) * OUTLIER;
    scores[i] = (scores[i] & ~outliers) + value_scores[i];
  }
  return scores;
}

DEVICE u32 hash(u32 first, u32 second) {
  const u32 x = first * 0x9e3779b1 + second * 0x85ebca77;
  return (x ^ x >> 16) * 0x2c1b3c6d;
}

DEVICE i64 score_pitch(const Geometry& g) { return i64(g.nk) * SPAN; }

DEVICE const Vec128* score_runs(const KeyParams& p, int index) {
  return reinterpret_cast<const Vec128*>(p.scores + index * score_pitch(p.geometry));
}

DEVICE const Vec128* value_score_runs(const KeyParams& p, const QBlock& q_block) {
  const Geometry& g = p.geometry;
  return reinterpret_cast<const Vec128*>(p.value_scores +
                                         q_block.batch_kv_head(g) * score_pitch(g));
}

struct KeyInterval {
  int first, end;

  // A bit for each key of the run that lies in it.
  DEVICE u32 in_run(int run) const {
    const auto below = [&](int key) { return (1u << clamp(key - run * RUN, 0, RUN)) - 1; };
    return below(end) & ~below(first);
  }
};

// The keys of a Q block that are left to chance, unless they are hidden, or lie in a dense range or
// in a block that the token mask cuts. It computes every other visible key, with weight 1.
DEVICE KeyInterval sampled_keys(const Geometry& g, const BlockInfo& info) {
  constexpr int BEFORE_DIAGONAL = 32;
  const KeptTokens all = info.visible_to_all(g);
  return {max(all.first, info.kept.first + g.is_causal),
          g.is_causal ? min(all.end, info.diagonal - BEFORE_DIAGONAL) : all.end};
}

// A bit for each key of the run that a padding mask keeps.
DEVICE u32 unpadded_in_run(const KeptTokens& kept, u32 run) {
  return kept.bits ? load_constant(reinterpret_cast<const u16*>(kept.bits) + run) : WHOLE_RUN;
}

DEVICE u32 dense_in_run(const KeyParams& p, int run) { return dense_bits(p.dense[1], run * RUN); }

// Gives each key that is not sampled the highest priority, whose chance is 1.
DEVICE Vec128 with_certain_keys(Vec128 priorities, u32 sampled) {
  if (!any_lane(sampled != WHOLE_RUN)) return priorities;
  UNROLL_FOR (int i = 0; i < 4; ++i) {
    const u32 lowest_bits = (~sampled >> 4 * i & 15) * 0x204081 & 0x1010101;
    priorities[i] |= lowest_bits * 255;
  }
  return priorities;
}

DEVICE float miss_chance(float priority, float factor) {
  return saturate(fma(-priority, factor, 1));
}

// Between 0 and 1.
DEVICE float start_of_run(int m_block, int run) {
  return bits_to_float(hash(m_block, run) >> 9 | 127 << 23) - 1;
}

// Systematic sampling within a run. Every number is a multiple of 2**-24, so no sum is rounded.
class RunDraw {
 public:
  DEVICE RunDraw(int m_block, int run) : remainder_(start_of_run(m_block, run)) {}

  // 1 if the next key is missed, and 0 if it is drawn.
  DEVICE float next(float miss_chance) {
    const float missed = remainder_ < miss_chance ? 1.f : 0.f;
    remainder_ += missed - miss_chance;
    return missed;
  }

 private:
  float remainder_;
};

}  // namespace sparge
