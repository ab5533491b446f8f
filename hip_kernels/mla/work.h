// Which rows and which keys a workgroup computes.
//
// The keys of all sequences, one after another, are cut into partitions. A partition's share of a
// sequence is a piece. Each of a partition's workgroups takes all its pieces, for some of the rows.
#pragma once
#include "attention/params.h"
#include "arch/wave.h"

namespace sparge::mla {

// A token is its latent, which also serves as its value, and then its RoPE.
constexpr int V_DIM = 512, ROPE_DIM = 64, QK_DIM = V_DIM + ROPE_DIM;
constexpr int GROUP_ROWS = 64, TILE_KEYS = 64;

// Up to GROUP_ROWS of a sequence's [sq, heads], which see one list of keys.
struct RowGroup {
  int list, first, count;

  // With indices each query has a list of its own.
  DEVICE static RowGroup of(const MlaParams& p, u32 group) {
    const u32 in_list = p.topk ? p.heads : p.sq * p.heads, groups = ceil_div(in_list, GROUP_ROWS);
    const int list = group / groups, first = group % groups * GROUP_ROWS;
    return {list, list * int(in_list) + first, lesser<int>(in_list - first, GROUP_ROWS)};
  }
};

// The tokens of a sequence, as far as its row of the block table reaches.
DEVICE int count_tokens(const MlaParams& p, int sequence) {
  return clamp(load_constant(p.lengths + sequence), 0, p.table_width * p.page_size);
}

DEVICE int list_length(const MlaParams& p, int sequence) {
  if (!p.topk) return count_tokens(p, sequence);
  return p.topk_length ? clamp(load_constant(p.topk_length + sequence), 0, p.topk) : p.topk;
}

constexpr int WHOLE = -1;  // The slot of a sequence that is not split

struct Piece {
  int sequence, slot;
  int first_key, end_key;  // In the list. Even with none it takes one tile.
};

// A sequence's last piece runs to its end, and the others stop there. So a schedule that was made
// for other lengths is merely uneven.
class Pieces {
 public:
  DEVICE Pieces(const MlaParams& p, int partition)
      : p_(p), partition_(partition),
        sequence_(p.schedule ? load_constant(&start()->sequence) : partition) {}

  DEVICE bool any_left() const {
    if (u32(sequence_) >= u32(p_.batch)) return false;
    return !p_.schedule || sequence_ < load_constant(&start()[1].sequence) + (end_tile() > 0);
  }

  DEVICE Piece take() {
    Piece piece = {sequence_, WHOLE, 0, list_length(p_, sequence_)};
    if (p_.schedule) {
      if (sequence_ == load_constant(&start()[1].sequence)) {
        piece.end_key = lesser(piece.end_key, end_tile() * TILE_KEYS);
        piece.slot = load_constant(&start()[1].slot) - 1;
      }
      const int first_tile = load_constant(&start()->tile);
      if (sequence_ == load_constant(&start()->sequence) && first_tile > 0) {
        piece.first_key = first_tile * TILE_KEYS;
        piece.slot = load_constant(&start()->slot);
      }
    }
    sequence_ += p_.schedule ? 1 : p_.partitions;
    return piece;
  }

 private:
  DEVICE const Partition* start() const { return p_.schedule + partition_; }
  DEVICE int end_tile() const { return load_constant(&start()[1].tile); }

  const MlaParams& p_;
  const int partition_;
  int sequence_;
};

}  // namespace sparge::mla
