// Which rows and which keys a workgroup computes.
//
// The keys of all sequences, end to end, are cut into partitions. A split is the part of one
// sequence in one partition. Each workgroup takes all splits of a partition, for one row group.
#pragma once
#include "arch/wave.h"
#include "mla/format.h"

namespace sparge::mla {

constexpr int GROUP_ROWS = 64, TILE_KEYS = 64;

DEVICE bool has_indices(const MlaParams& p) { return p.caches[0].topk > 0; }

// Up to GROUP_ROWS of a sequence's [sq, heads], which see one list of keys.
struct RowGroup {
  int list, first, count;

  // With indices each query has a list of its own.
  DEVICE static RowGroup of(const MlaParams& p, u32 group) {
    const u32 in_list = has_indices(p) ? p.heads : p.sq * p.heads;
    const u32 groups = ceil_div(in_list, GROUP_ROWS);
    const int list = group / groups, first = group % groups * GROUP_ROWS;
    return {list, list * int(in_list) + first, min<int>(in_list - first, GROUP_ROWS)};
  }
};

// The tokens of a sequence, as far as its row of the block table reaches.
DEVICE int count_tokens(const MlaParams& p, int sequence) {
  return clamp(load_constant(p.lengths + sequence), 0, p.table_width * p.caches[0].page_size.value);
}

// How many keys a sequence's queries take from a cache.
DEVICE int count_keys(const MlaParams& p, int cache, int sequence) {
  if (cache == 0 && !has_indices(p)) return count_tokens(p, sequence);
  const LatentCache& from = p.caches[cache];
  if (!from.topk_length) return from.topk;
  return clamp(load_constant(from.topk_length + sequence), 0, from.topk);
}

// A list has the first cache's keys, and from the next tile on those of the second.
DEVICE int second_cache_start(int first_keys) {
  return ceil_div(first_keys, TILE_KEYS) * TILE_KEYS;
}

DEVICE int list_length(const MlaParams& p, int sequence) {
  return second_cache_start(count_keys(p, 0, sequence)) + count_keys(p, 1, sequence);
}

constexpr int NO_SLOT = -1;  // The slot of a sequence that is not split

struct KeySplit {
  int sequence, slot;
  int first_key, end_key;  // Positions in the list. An empty split still takes one tile.
};

// The splits of a partition. Their ends follow the sequences' actual lengths, so a schedule that
// was made for other lengths is only unbalanced, not wrong.
class SplitIterator {
 public:
  DEVICE SplitIterator(const MlaParams& p, int partition)
      : p_(p), partition_(partition),
        sequence_(p.schedule ? load_constant(&start()->sequence) : partition) {}

  DEVICE bool has_next() const {
    if (u32(sequence_) >= u32(p_.batch)) return false;
    return !p_.schedule || sequence_ < load_constant(&start()[1].sequence) + (end_tile() > 0);
  }

  DEVICE KeySplit next() {
    KeySplit split = {sequence_, NO_SLOT, 0, list_length(reload_params(p_), sequence_)};
    if (p_.schedule) {
      if (sequence_ == load_constant(&start()[1].sequence)) {
        split.end_key = min(split.end_key, end_tile() * TILE_KEYS);
        split.slot = load_constant(&start()[1].slot) - 1;
      }
      const int first_tile = load_constant(&start()->tile);
      if (sequence_ == load_constant(&start()->sequence) && first_tile > 0) {
        split.first_key = first_tile * TILE_KEYS;
        split.slot = load_constant(&start()->slot);
      }
    }
    sequence_ += p_.schedule ? 1 : p_.partitions;
    return split;
  }

 private:
  DEVICE const Partition* start() const { return p_.schedule + partition_; }
  DEVICE int end_tile() const { return load_constant(&start()[1].tile); }

  const MlaParams& p_;
  const int partition_;
  int sequence_;
};

constexpr int SEQUENCE_COST = 1;  // The cost of a split's prologue and epilogue, in tiles

DEVICE u32 sequence_cost(const MlaParams& p, int sequence) {
  if (sequence >= p.batch) return 0;
  return SEQUENCE_COST + max(ceil_div(list_length(p, sequence), TILE_KEYS), 1);
}

// An exclusive prefix sum over the lanes, which continues from call to call.
struct RunningSum {
  u32 total = 0;

  DEVICE u32 before(u32 x) {
    const u32 through = total + prefix_sum(x);
    total = read_lane(through, WAVE - 1);
    return through - x;
  }
};

// The cost of a partition. Where all sequences cost the same, it is rounded up to whole ones if
// that adds a sixteenth at most, which is less than their splits would take to combine.
DEVICE u32 partition_cost(const MlaParams& p) {
  const u32 each = sequence_cost(p, 0);
  u32 total = 0;
  bool are_equal = true;
  for (int first = 0; first < p.batch; first += WAVE) {
    const u32 cost = sequence_cost(p, first + lane_index());
    total += sum_lanes(cost);
    are_equal &= !any_lane(cost > 0 && cost != each);
  }
  const u32 even = max(ceil_div(total, p.partitions), SEQUENCE_COST + 1);
  const u32 whole = ceil_div(even, each) * each;
  return are_equal && whole <= even + even / 16 ? whole : even;
}

// One wave cuts the sequences into partitions of equal cost, as host_ref/mla.py does.
DEVICE void write_schedule(const MlaParams& p) {
  const u32 budget = partition_cost(p);
  const auto partitions_before = [&](u32 cost) { return (cost + budget - 1) / budget; };

  RunningSum costs, splits, split_sequences;
  for (int first = 0; first < p.batch; first += WAVE) {
    const int sequence = first + lane_index();
    const u32 cost = sequence_cost(p, sequence), start = costs.before(cost);
    // A partition that would start before the end of the first tile starts with the sequence.
    const u32 first_tile = start + SEQUENCE_COST, end = partitions_before(start + cost);
    const u32 first_cut = min(partitions_before(first_tile + 1), end), cuts = end - first_cut;
    const u32 earlier_splits = splits.before(cuts + 1), listed = split_sequences.before(cuts > 0);
    const int first_slot = earlier_splits - sequence + listed;
    for (u32 i = partitions_before(start); i < end; ++i) {
      Partition& partition = p.schedule[i];
      partition.sequence = sequence;
      partition.tile = i < first_cut ? 0 : i * budget - first_tile;
      partition.slot = i < first_cut ? 0 : first_slot + 1 + i - first_cut;
    }
    if (cuts > 0) {
      Partition& row = p.schedule[listed];
      row.split_sequence = sequence, row.first_slot = first_slot, row.splits = cuts + 1;
    }
    if (sequence < p.batch) p.num_splits[sequence + 1] = earlier_splits + cuts + 1;
  }

  if (lane_index() == 0) p.num_splits[0] = 0;
  for (u32 i = lane_index(); i <= u32(p.partitions); i += WAVE) {
    Partition& row = p.schedule[i];
    if (i >= partitions_before(costs.total)) row.sequence = p.batch, row.tile = row.slot = 0;
    if (i >= split_sequences.total) row.split_sequence = row.first_slot = row.splits = 0;
  }
}

}  // namespace sparge::mla
