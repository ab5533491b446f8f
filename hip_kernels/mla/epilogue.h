// Where a piece's results go: to the caller, or to a slot from which `combine_row` joins them.
#pragma once
#include "attention/combine.h"
#include "mla/work.h"

namespace sparge::mla {

// For a row of the sequence's [sq, heads].
DEVICE Destination destination(const MlaParams& p, int sequence, int slot, u32 row, bool exists) {
  const int rows = p.split.queries;
  if (slot != WHOLE) {
    const i64 at = i64(slot) * rows + row;
    return {exists, true, p.split.out + at * V_DIM, p.split.lse + at};
  }
  const i64 first = i64(sequence) * rows;
  return {exists, false, p.out + (first + row) * V_DIM,
          p.lse + first + row % p.heads * p.sq + row / p.heads};
}

// For a row that has seen all its keys. A sink takes its share of the output and leaves the LSE
// alone. With no key the LSE is plus infinity, as FlashMLA has it.
DEVICE void finish_row(const MlaParams& p, u32 row, float& share, float& lse) {
  if (share == 0) lse = -minus_infinity();
  else if (p.sinks)
    share *= fast_reciprocal(1 + fast_exp2((p.sinks[row % p.heads] - lse) * LOG2_E));
}

// Returns the factor of the row's output. `top` is its largest dot product.
DEVICE float store_totals(const MlaParams& p, int sequence, int slot, u32 row, bool stores,
                          float share, float lse, float top) {
  const Destination to = destination(p, sequence, slot, row, stores);
  if (!to.is_partial) finish_row(p, row, share, lse);
  if (stores) *to.lse = lse;
  if (stores && p.max_logits) p.max_logits[to.lse - p.lse] = top * p.scale;  // Never split
  return share;
}

// A workgroup joins one row of one split sequence.
template <Element ELEMENT, int THREADS>
DEVICE void combine_row(const MlaParams& p) {
  const u32 rows = p.split.queries, row = group_index() % rows;
  const Partition listed = p.schedule[group_index() / rows];
  if (listed.parts == 0) return;
  const Split split = {p.split.out, p.split.lse, listed.parts, int(rows)};
  const Destination to = destination(p, listed.split_sequence, WHOLE, row, true);
  const auto finish = [&](float& share, float& lse) { finish_row(p, row, share, lse); };
  const i64 first = i64(listed.first_slot) * rows + row;
  combine_query<ELEMENT, V_DIM, THREADS>(split, first, V_DIM, to, finish);
}

}  // namespace sparge::mla
