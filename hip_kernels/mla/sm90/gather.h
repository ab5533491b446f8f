// Copies of scattered tokens into shared memory, where FP8 columns are then dequantized.
//
// TMA cannot gather, so each warp copies its 16 tokens of a tile with cp_async, eight lanes to a
// token.
#pragma once
#include "arch/copy/cp_async.h"
#include "mla/kv.h"
#include "mla/sm90/pipeline.h"

namespace sparge::mla {

using WarpRows = RowGather<WARPS, TILE_KEYS>;
constexpr int TOKEN_LANES = WarpRows::LANES_IN_ROW, TOKENS_AT_ONCE = WarpRows::ROWS_AT_ONCE;
constexpr int PASSES = WarpRows::PASSES;

DEVICE int lane_row() { return Layout::first_row() + lane_index() % WARP_ROWS; }
DEVICE int lane_vec() { return lane_index() % TOKEN_LANES; }
DEVICE int token_in_warp(int pass) { return pass * TOKENS_AT_ONCE + lane_index() / TOKEN_LANES; }

// Where a lane reads in each pass. It is made from one token of each of the first 16 lanes.
struct Sources {
  const u8* vecs[PASSES];
  u32 valid;       // A bit for each of the warp's tokens. The others become zeros.
  u32 lane_valid;  // The same, from the lane's first token on

  DEVICE Sources(const u8* token, bool exists) : valid(ballot(exists)) {
    // Opaque, or a lane and a mask for each pass would be kept in registers.
    const int first = opaque(token_in_warp(0));
    lane_valid = valid >> first;
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass)
      vecs[pass] =
          reinterpret_cast<const u8*>(shuffle_64(u64(token), first + pass * TOKENS_AT_ONCE)) +
          lane_vec() * sizeof(Vec128);
  }
};

// `token` is that of the lane's row. Lanes 16 to 31 hold the same tokens as the others.
template <class Format>
DEVICE void copy_scales(TileInfo& to, const Token& token) {
  const u32 row = shared_address(to.scales + lane_row()), second = lane_index() / WARP_ROWS;
  if (Format::SCALES == FLOAT_SCALES && !second) cp_async(row, token.scales, token.exists);
  if (Format::SCALES == E8M0_SCALES)
    cp_async_word(row + second * sizeof(u32), token.scales + second * sizeof(u32), token.exists);
}

// Moves COLUMNS columns of each token, from column `first` on, into a Matrix.
//
// A run of FP8 columns is copied into the first of the two panels that it will fill. There odd
// tokens swap the halves of their row, against bank conflicts.
template <class Format, int COLUMNS>
class Gather {
  static constexpr int PANEL = Matrix::PANEL_COLUMNS, PANELS = COLUMNS / PANEL;
  static constexpr int SCALE_WORDS = Format::SCALE_BYTES / sizeof(u32) * COLUMNS / V_DIM;
  using Bytes = Vector<u32, 2>;
  using Scales = Vector<u32, max(SCALE_WORDS, 1)>;

 public:
  DEVICE static void copy(Matrix to, const Sources& sources, int first, int pass) {
    const bool exists = sources.lane_valid & 1 << pass * TOKENS_AT_ONCE;
    UNROLL_FOR (int panel = 0; panel < PANELS; ++panel) {
      const int column = first + panel * PANEL, offset = panel * Matrix::PANEL_BYTES;
      const u8* const from = sources.vecs[pass] + Format::byte_of(column);
      const bool is_in_run = is_fp8(column + PANEL) || lane_vec() < TOKEN_LANES / 2;
      if (!is_fp8(column)) cp_async(lane_address(to, pass) + offset, from, exists);
      else if (panel % 2 == 0)
        cp_async(raw_address(to, pass, sizeof(Vec128)) + offset, from, exists && is_in_run);
    }
  }

  // `token` is that of the lane's row. Its two lanes take every other line of the L2 cache.
  DEVICE static void prefetch(const Token& token, int first) {
    constexpr int LINE = 128;
    const int last = Format::byte_of(first + COLUMNS - 1), own = lane_index() / WARP_ROWS * LINE;
    UNROLL_FOR (int at = Format::byte_of(first); at < last; at += 2 * LINE)
      if (token.exists) prefetch_l2(token.data + (at + LINE < last ? at + own : last));
  }

  // In place, once the copies are done. Each warp reads a pass ahead of what it overwrites.
  DEVICE static void dequantize(Matrix matrix, const TileInfo& info, int first) {
    Raw next = read(matrix, info, first, 0);
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
      const Raw raw = next;
      if (pass + 1 < PASSES) next = read(matrix, info, first, pass + 1);
      __syncwarp();
      UNROLL_FOR (int panel = 0; panel < PANELS; ++panel) {
        if (!is_fp8(first + panel * PANEL)) continue;
        const Bytes bytes = raw.bytes[panel];
        at<Vec128>(lane_address(matrix, pass) + panel * Matrix::PANEL_BYTES) =
            Format::dequantize(bytes[0], bytes[1], raw.scales, panel / 2, panel % 2);
      }
    }
  }

 private:
  struct Raw {
    Bytes bytes[PANELS];
    Scales scales;
  };

  DEVICE static constexpr bool is_fp8(int column) { return column < Format::FP8_COLUMNS; }

  template <class T>
  DEVICE static T& at(u32 address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
  }

  // The address of a lane's vector in the first panel.
  DEVICE static u32 lane_address(Matrix matrix, int pass) {
    // WarpRows::first_address finds the warp's row by another formula, which spills a register.
    const u32 first =
        matrix.address_of(Layout::first_row() + token_in_warp(0), lane_vec() * VEC_ELEMENTS);
    return WarpRows::address(first, pass, 0);
  }

  // The address of a lane's `size` FP8 bytes.
  DEVICE static u32 raw_address(Matrix matrix, int pass, int size, int half_of_row = 0) {
    const u32 swap = (token_in_warp(0) + half_of_row) % 2 * Matrix::ROW_BYTES / 2;
    const u32 first = Matrix::offset(Layout::first_row() + token_in_warp(0), 0) + lane_vec() * size;
    return (matrix.address + first ^ swap) + Matrix::offset(pass * TOKENS_AT_ONCE, 0);
  }

  DEVICE static Raw read(Matrix matrix, const TileInfo& info, int first, int pass) {
    Raw raw;
    const Vec128* const scales = info.scales + Layout::first_row() + token_in_warp(pass);
    if (SCALE_WORDS) raw.scales = reinterpret_cast<const Scales*>(scales)[first / COLUMNS];
    UNROLL_FOR (int panel = 0; panel < PANELS; ++panel)
      raw.bytes[panel] = at<Bytes>(raw_address(matrix, pass, sizeof(Bytes), panel % 2) +
                                   panel / 2 * 2 * Matrix::PANEL_BYTES);
    return raw;
  }
};

}  // namespace sparge::mla
