// The output tiles of a segment GEMM, found on the device from the segments' bounds.
//
// Work indices number the tiles, segment by segment. A worker's indices rise, so it reads the
// bounds once, WAVE at a time. Bounds are clamped to be monotonic and within the rows. The rows
// before the first segment and after the last are two more segments, with no weight.
#pragma once
#include "arch/wave.h"
#include "gemm/params.h"

namespace sparge::gemm {

constexpr int STEP_BYTES = 128;  // The depth that one step of a main loop covers
constexpr int NO_WEIGHT = -1;    // Gives zeros

template <class Config>
constexpr int ELEMENT_BYTES = is_byte(Config::INPUT) ? 1 : 2;

struct alignas(16) Tile {
  int first_row, rows;  // 0 rows: the work index is past the last tile.
  int first_column, weight;

  template <class Config>
  DEVICE int count_steps(const GemmParams& p) const {
    return weight == NO_WEIGHT ? 0 : ceil_div(p.depth * ELEMENT_BYTES<Config>, STEP_BYTES);
  }
};

DEVICE i64 read(const Integers& x, int i) {
  return x.bytes == 8 ? static_cast<const i64*>(x.data)[i] : static_cast<const int*>(x.data)[i];
}

// Every lane of a wave must take part. Within a segment, work indices go down a band of BAND tiles
// and then across, so that concurrent workers share both operands in L2.
template <int ROWS, int COLUMNS, int BAND>
class TileWalk {
 public:
  DEVICE explicit TileWalk(const GemmParams& p) : p_(p) {}

  DEVICE Tile find(u32 work_index) {
    while (work_index >= read_lane(end_index_, WAVE - 1)) {
      if (next_segment_ > p_.segments) return {};
      read_bounds();
    }
    const int lane = popcount(ballot(end_index_ <= work_index));
    const int first = read_lane(first_row_, lane), rows = read_lane(end_row_, lane) - first;
    const u32 down = ceil_div(rows, ROWS), in_band = BAND * across();
    const u32 index = work_index - (read_lane(end_index_, lane) - down * across());
    const u32 top = index / in_band * BAND, height = min<u32>(BAND, down - top);
    const int row = (top + index % in_band % height) * ROWS;
    const int column = index % in_band / height * COLUMNS;
    return {first + row, min(rows - row, ROWS), column, int(read_lane(weight_, lane))};
  }

 private:
  DEVICE u32 across() const { return ceil_div(p_.columns, COLUMNS); }

  DEVICE void read_bounds() {
    const int segment = next_segment_ + lane_index();
    const bool is_real = segment >= 0 && segment < p_.segments;
    const u32 all_rows = p_.rows, before = read_lane(end_row_, WAVE - 1);
    const int at = segment + !p_.bounds_are_lengths;
    const u32 bound = segment >= p_.segments ? all_rows
                      : at < 0               ? 0
                                             : clamp<i64>(read(p_.bounds, at), 0, all_rows);
    const auto join = [&](u32 a, u32 b) {
      return p_.bounds_are_lengths ? min(a + b, all_rows) : max(a, b);
    };
    end_row_ = join(before, inclusive_scan(bound, join));
    const u32 end_before = shuffle(end_row_, (lane_index() - 1) & (WAVE - 1));
    first_row_ = lane_index() ? end_before : before;

    const Integers& indices = p_.weight_indices;
    const i64 weight = is_real && indices.data ? read(indices, segment) : segment;
    weight_ = is_real && weight >= 0 && weight < p_.weight_count ? weight : NO_WEIGHT;
    const u32 down = is_real || p_.clears_gaps ? ceil_div(end_row_ - first_row_, ROWS) : 0;
    end_index_ = read_lane(end_index_, WAVE - 1) + prefix_sum(down * across());
    next_segment_ += WAVE;
  }

  const GemmParams& p_;
  int next_segment_ = -1;
  u32 first_row_ = 0, end_row_ = 0, end_index_ = 0, weight_ = 0;  // Of each lane's segment
};

// For results that cannot be stored as whole vectors.
DEVICE void store_element(const GemmParams& p, u8* row, int column, u16 value) {
  *reinterpret_cast<u16*>(row + column * p.out.depth_stride) = value;
}

}  // namespace sparge::gemm
