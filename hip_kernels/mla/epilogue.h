// Where a split's results go: to the caller, or to a slot of partial results for `combine_row`.
#pragma once
#include "attention/combine.h"
#include "mla/scheduler.h"

namespace sparge::mla {

// For a row of the sequence's [sq, heads].
DEVICE Output output_of(const MlaParams& p, int sequence, int slot, u32 row, bool exists) {
  const int rows = p.split.queries;
  if (slot != NO_SLOT) {
    const i64 at = i64(slot) * rows + row;
    return {exists, true, p.split.out + at * V_DIM, p.split.lse + at};
  }
  const u32 head = row % p.heads, query = row / p.heads;
  return {exists, false, token_address(p.out, sequence, head, query),
          p.lse + i64(sequence) * rows + head * p.sq + query};
}

DEVICE float factor_or_one(const float* x) { return x ? load_constant(x) : 1; }

// The factor from the product of the stored q and k to the logit.
DEVICE float logit_scale(const MlaParams& p) {
  return p.scale * factor_or_one(p.descale_q) * factor_or_one(p.descale_k);
}

// After a row's last key: out *= 1 / (1 + exp(sink - lse)), and the LSE stays as it is. With no key
// the LSE is plus infinity, as in FlashMLA.
DEVICE void finish_row(const MlaParams& p, u32 row, float& out_scale, float& lse) {
  if (out_scale == 0) lse = -minus_infinity();
  else if (p.sinks)
    out_scale *= fast_reciprocal(1 + fast_exp2((p.sinks[row % p.heads] - lse) * LOG2_E));
  out_scale *= factor_or_one(p.descale_k);
}

// Where a row's largest logit goes, or null. Only prefill wants it, and prefill never splits.
DEVICE float* max_logit_of(const MlaParams& p, const Output& to) {
  return p.max_logits ? p.max_logits + (to.lse - p.lse) : nullptr;
}

// One workgroup combines the splits of one row of one sequence.
template <Element ELEMENT, int THREADS>
DEVICE void combine_row(const MlaParams& p) {
  const u32 rows = p.split.queries, row = group_index() % rows;
  const Partition listed = p.schedule[group_index() / rows];
  if (listed.splits == 0) return;
  const Split split = {p.split.out, p.split.lse, listed.splits, int(rows)};
  const Output to = output_of(p, listed.split_sequence, NO_SLOT, row, true);
  const auto finish = [&](float& out_scale, float& lse) { finish_row(p, row, out_scale, lse); };
  const i64 first = i64(listed.first_slot) * rows + row;
  combine_query<ELEMENT, V_DIM, THREADS>(split, first, V_DIM, to, finish);
}

}  // namespace sparge::mla
