// Within: the products of a pair of queries with V, exactly and with the draw of each level.
//
// With certain = 1 / factor, the priority from which a key's chance is 1:
//   term       = min(priority, certain) - is_drawn * certain     times the shrinkage if negative
//   weight * P = max(P - term * P / priority, 0)
// `term` is that of draw.h, over the factor. bfloat16 has the range that all these need.
#pragma once
#include "arch/bfloat16.h"
#include "select/keys/count.h"
#include "select/keys/logits.h"

namespace sparge {

constexpr int LEVELS = 6;

// Half a run makes one operand. Its word w holds keys w and w + WORDS: see RoundedDraw.
constexpr int HALF_RUN = RUN / 2, WORDS = HALF_RUN / 2;

// Each has two rows. One column of the values holds ones, and so gives the rows' sums.
enum Product {
  EXACT = LEVELS,  // This and those before it: P V for the two queries
  RESIDUALS,       // For two levels each
  PRODUCTS = RESIDUALS + LEVELS / 2
};

// As RunDraw, but its sums are multiples of 2**-16, so about one key in 50,000 fares differently.
class RoundedDraw {
  static constexpr float OFFSET = 128;  // From here on, a bfloat16 counts in ones.

 public:
  DEVICE RoundedDraw(float start = 0) : sum_(OFFSET + start) {}

  // For the next half of a run: -1 where a key is drawn, and 0 where it is missed.
  DEVICE void next(const float (&priorities)[HALF_RUN], float factor, BFloat16x2 (&to)[WORDS]) {
    float sums[HALF_RUN + 1] = {sum_};
    UNROLL_FOR (int i = 0; i < HALF_RUN; ++i)
      sums[i + 1] = sum_ += saturate(priorities[i] * factor);
    const auto wholes = [&](int i) {
      return BFloat16x2::of(join_halves(float_to_bits(sums[i]), float_to_bits(sums[i + WORDS]), 1));
    };
    UNROLL_FOR (int word = 0; word < WORDS; ++word) to[word] = wholes(word) - wholes(word + 1);
  }

 private:
  float sum_;
};

// What all levels share of half a run.
struct HalfRun {
  float priorities[HALF_RUN];
  BFloat16x2 two_priorities[WORDS], p[2][WORDS], slopes[2][WORDS];  // slope = -P / priority
  Vec128 unit_values;  // The terms' common factor goes into the other operand.

  DEVICE HalfRun(int half, const Vec128 (&p_words)[2], const Vec128& priority_bytes,
                 const Vec128& value_scores, const Vec128& values) {
    constexpr u32 BOTH = 0x10001;
    UNROLL_FOR (int word = 0; word < WORDS; ++word) {
      // As `decode` and `inverse_norm`, for two at once.
      const u32 bits = (two_bytes(priority_bytes, half, word) << 5) + (64 << 7) * BOTH;
      const u32 inverse_norms = (127 * 4 * BOTH - two_bytes(value_scores, half, word)) << 5;
      unit_values[word] = (BFloat16x2::of(inverse_norms) * BFloat16x2::of(values[word])).bits();
      const Float2 two = unpack<Element::BF16>(bits);
      two_priorities[word] = BFloat16x2::of(bits);
      priorities[word] = two[0], priorities[word + WORDS] = two[1];
      // One more in the last place outweighs all rounding, so that a missed key has no weight.
      const BFloat16x2 inverses = BFloat16x2::of(
          pack<Element::BF16>(fast_reciprocal(-two[0]), fast_reciprocal(-two[1])) + BOTH);
      UNROLL_FOR (int r = 0; r < 2; ++r) {
        p[r][word] = BFloat16x2::of(p_words[r][word]);
        slopes[r][word] = p[r][word] * inverses;
      }
    }
  }

 private:
  DEVICE static u32 two_bytes(const Vec128& bytes, int half, int word) {
    const u32 low = bytes[2 * half], high = bytes[2 * half + 1];
    const u32 four = word < 2 ? byte_perm<0, 1, 4, 5>(low, high) : byte_perm<2, 3, 6, 7>(low, high);
    return word % 2 ? byte_perm<1, 4, 3, 4>(four, 0) : byte_perm<0, 4, 2, 4>(four, 0);
  }
};

// A lane adds one run of keys at a time.
template <class Config>
class LevelProducts {
 public:
  using RunOfP = Vec128[2][2];  // For each half and each query
  float sums[PRODUCTS][2][STRIP_COLUMNS] = {};
  OnlineSoftmax softmax[2];

  DEVICE LevelProducts(const QBlockSummary& summary, const float* scales, float shrinkage)
      : shrinkage_(shrinkage) {
    UNROLL_FOR (int level = 0; level < LEVELS; ++level) {
      factors_[level] = summary.draw(scales[level]).factor;
      certain_[level] = opaque(BFloat16x2(fast_reciprocal(factors_[level])).bits());
    }
  }

  // The row maxima are raised only once some P reaches 2, which one bit of its exponent shows.
  DEVICE void exponentiate(const float (&scores)[2][RUN], float to_logit, RunOfP& p) {
    constexpr float HEADROOM = 8;
    const auto try_maxima = [&] {
      u32 any_bits = 0;
      UNROLL_FOR (int half = 0; half < 2; ++half)
        UNROLL_FOR (int r = 0; r < 2; ++r)
          UNROLL_FOR (int word = 0; word < WORDS; ++word) {
            const float* const two = scores[r] + half * HALF_RUN + word;
            any_bits |= p[half][r][word] = pack<Element::BF16>(softmax[r].p(two[0], to_logit),
                                                               softmax[r].p(two[WORDS], to_logit));
          }
      return !any_lane(any_bits & 0x40004000);
    };
    if (try_maxima()) return;
    UNROLL_FOR (int r = 0; r < 2; ++r) {
      const float factor = softmax[r].raise(scores[r], to_logit, HEADROOM);
      UNROLL_FOR (int product = 0; product <= EXACT; ++product)
        UNROLL_FOR (float& sum : sums[product][r]) sum *= factor;
    }
    try_maxima();
  }

  template <class ValuesOf>
  DEVICE void add(float start, const RunOfP& p, const Vec128& priorities,
                  const Vec128& value_scores, ValuesOf values_of) {
    RoundedDraw draws[LEVELS];
    UNROLL_FOR (RoundedDraw& x : draws) x = start;
    UNROLL_FOR (int half = 0; half < 2; ++half) {
      const Vec128 values = values_of(half);
      const HalfRun keys(half, p[half], priorities, value_scores, values);
      mma_strip<Element::BF16>(sums[EXACT], p[half], values);
      UNROLL_FOR (int i = 0; i < LEVELS / 2; ++i) {
        Vec128 terms[2];
        UNROLL_FOR (int j = 0; j < 2; ++j)
          terms[j] = add_level(2 * i + j, draws[2 * i + j], keys, values);
        mma_strip<Element::BF16>(sums[RESIDUALS + i], terms, keys.unit_values);
      }
    }
  }

 private:
  // Returns the terms.
  DEVICE Vec128 add_level(int level, RoundedDraw& draw, const HalfRun& keys, const Vec128& values) {
    const BFloat16x2 certain = BFloat16x2::of(certain_[level]);
    BFloat16x2 minus_drawn[WORDS];
    draw.next(keys.priorities, factors_[level], minus_drawn);
    Vec128 terms, weighted[2];
    UNROLL_FOR (int word = 0; word < WORDS; ++word) {
      BFloat16x2 term = minus_drawn[word].fma(certain, certain.min(keys.two_priorities[word]));
      if constexpr (Config::POSITIONAL) term = term.max(term * shrinkage_);
      terms[word] = term.bits();
      UNROLL_FOR (int r = 0; r < 2; ++r)
        weighted[r][word] = term.fma_relu(keys.slopes[r][word], keys.p[r][word]).bits();
    }
    mma_strip<Element::BF16>(sums[level], weighted, values);
    return terms;
  }

  const BFloat16x2 shrinkage_;
  float factors_[LEVELS];
  u32 certain_[LEVELS];
};

}  // namespace sparge
