// Cuts the sequences into partitions of equal cost, as host_ref/mla.py does. One wave runs it.
#pragma once
#include "mla/work.h"

namespace sparge::mla {

constexpr int OPENING_COST = 1;  // Loading a piece's queries and storing its results, in tiles

DEVICE u32 sequence_cost(const MlaParams& p, int sequence) {
  if (sequence >= p.batch) return 0;
  return OPENING_COST + greater(ceil_div(list_length(p, sequence), TILE_KEYS), 1);
}

// Gives each lane the sum over all earlier calls and lower lanes.
struct RunningSum {
  u32 total = 0;

  DEVICE u32 before(u32 x) {
    const u32 through = total + prefix_sum(x);
    total = read_lane(through, WAVE - 1);
    return through - x;
  }
};

DEVICE void write_schedule(const MlaParams& p) {
  u32 total = 0;
  for (int first = 0; first < p.batch; first += WAVE)
    total += sum_lanes(sequence_cost(p, first + lane_index()));
  const u32 share = greater(ceil_div(total, p.partitions), OPENING_COST + 1);
  const auto partitions_before = [&](u32 cost) { return (cost + share - 1) / share; };

  RunningSum costs, pieces, splits;
  for (int first = 0; first < p.batch; first += WAVE) {
    const int sequence = first + lane_index();
    const u32 cost = sequence_cost(p, sequence), start = costs.before(cost);
    // A partition that would start before the end of the first tile starts with the sequence.
    const u32 first_tile = start + OPENING_COST, end = partitions_before(start + cost);
    const u32 first_cut = lesser(partitions_before(first_tile + 1), end), cuts = end - first_cut;
    const u32 earlier_pieces = pieces.before(cuts + 1), split = splits.before(cuts > 0);
    const int first_slot = earlier_pieces - sequence + split;
    for (u32 i = partitions_before(start); i < end; ++i) {
      Partition& partition = p.schedule[i];
      partition.sequence = sequence;
      partition.tile = i < first_cut ? 0 : i * share - first_tile;
      partition.slot = i < first_cut ? 0 : first_slot + 1 + i - first_cut;
    }
    if (cuts > 0) {
      Partition& row = p.schedule[split];
      row.split_sequence = sequence, row.first_slot = first_slot, row.parts = cuts + 1;
    }
    if (sequence < p.batch) p.num_splits[sequence + 1] = earlier_pieces + cuts + 1;
  }

  if (lane_index() == 0) p.num_splits[0] = 0;
  for (u32 i = lane_index(); i <= u32(p.partitions); i += WAVE) {
    Partition& row = p.schedule[i];
    if (i >= partitions_before(total)) row.sequence = p.batch, row.tile = row.slot = 0;
    if (i >= splits.total) row.split_sequence = row.first_slot = row.parts = 0;
  }
}

}  // namespace sparge::mla
