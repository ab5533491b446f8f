// Writes a finished Q block from registers to memory.
#pragma once
#include "cdna/mfma.h"
#include "common/results.h"

namespace sparge {

// Columns says where a lane's i-th column lies in the output and in the accumulators.
template <class Config, class Columns, class Totals>
DEVICE void store_output(const AttentionParams& p, Work work, const Accumulator* out,
                         const Totals& totals) {
  constexpr int N = Columns::NEIGHBOURS;
  using Floats = Vector<float, N>;
  const Row row = Row::at(p.geometry, work.row(p));
  const auto to = Destination::of_part<Config>(p, work, row, AccumulatorLayout::query(0));
  if (!to.exists) return;

  UNROLL for (int first = 0; first < Config::V_DIM / 2; first += N) {
    const u32 column = Columns::first_column() + Columns::column_of(first);
    if (column >= u32(p.v_dim)) continue;
    Floats values;
    UNROLL for (int i = 0; i < N; ++i)
      values[i] = element(out, Columns::register_of(first + i)) * totals.inverse_sum[0];
    if constexpr (is_byte(Config::V_ELEMENT)) {
      const Floats scales = *reinterpret_cast<const Floats*>(value_scales<Config>(p, row) + column);
      UNROLL for (int i = 0; i < N; ++i) values[i] *= scales[i];
    }
    Vector<u32, N / 2> words;
    UNROLL for (int i = 0; i < N; i += 2)
      words[i / 2] = pack<Config::ELEMENT>(values[i], values[i + 1]);
    if (to.is_partial) static_cast<Floats*>(to.out)[column / N] = values;
    else static_cast<decltype(words)*>(to.out)[column / N] = words;
  }
  if (to.lse && mma_half() == 0) *to.lse = totals.lse[0];
}

}  // namespace sparge
