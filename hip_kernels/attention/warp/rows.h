// The rows that a wave multiplies by every tile, STEPS products deep. The first IN_REGISTERS steps
// stay in registers, and each thread keeps its own words of the others in a Pipeline's spare
// memory.
#pragma once
#include "arch/platform.h"

namespace sparge {

template <class Mma, class Pipeline, int WAVES, int STEPS, int IN_REGISTERS>
class WaveRows {
  static constexpr int THREADS = WAVES * WAVE, VECS = Mma::WORDS / 4;

 public:
  DEVICE void keep(int step, const typename Mma::Words& words) {
    if (step < IN_REGISTERS) registers_[step] = Mma::as_rows(words);
    else
      UNROLL_FOR (int i = 0; i < Mma::WORDS; i += 4)
        shared(step, i / 4) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }

  DEVICE typename Mma::Rows rows(int step) const {
    if (step < IN_REGISTERS) return registers_[step];
    typename Mma::Words words;
    UNROLL_FOR (int i = 0; i < VECS; ++i) {
      const Vec128 vec = shared(step, i);
      UNROLL_FOR (int j = 0; j < 4; ++j) words[4 * i + j] = vec[j];
    }
    return Mma::as_rows(words);
  }

 private:
  DEVICE static Vec128& shared(int step, int vec) {
    constexpr int COUNT = max((STEPS - IN_REGISTERS) * VECS * THREADS, 1);
    Vec128* const all = Pipeline::template spare<Vec128, COUNT>();
    return all[((step - IN_REGISTERS) * VECS + vec) * THREADS + thread_index()];
  }

  typename Mma::Rows registers_[max(IN_REGISTERS, 1)];
};

}  // namespace sparge
