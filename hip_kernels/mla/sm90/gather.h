// Copies of scattered tokens into shared memory, where FP8 columns are then dequantized.
//
// TMA cannot gather, so each warp copies its 16 tokens of a tile with cp_async, eight lanes to a
// token. A lane's `lane_token` is one token's address, or null for zeros.
#pragma once
#include "arch/copy/cp_async.h"
#include "mla/sm90/pipeline.h"

namespace sparge::mla {

// Moves COLUMNS columns of each token, from column `first` on, into a Matrix.
//
// A run of FP8 columns is copied into the first of the two panels that it will fill. There odd
// tokens swap the halves of their row, against bank conflicts.
template <class Format, int COLUMNS>
class Gather {
  static constexpr int PANEL = Matrix::PANEL_COLUMNS, PANELS = COLUMNS / PANEL;
  static constexpr int TOKEN_LANES = PANEL / VEC_ELEMENTS, TOKENS_AT_ONCE = WAVE / TOKEN_LANES;
  static constexpr int PASSES = WARP_ROWS / TOKENS_AT_ONCE;
  using Bytes = Vector<u32, 2>;

 public:
  // Those of one HALF of a token. Lanes 16 to 31 hold the second half's.
  using Scales = Vector<u32, 2>;

  DEVICE static Scales load_scales(const u8* scales) {
    if (!Format::SCALES || !scales) return {};
    const int half = lane_index() / WARP_ROWS;
    if (Format::SCALES == E8M0_SCALES)
      return {load_constant(reinterpret_cast<const u32*>(scales) + half)};
    const uint2 pair = load_constant(reinterpret_cast<const uint2*>(scales) + half);
    return {pair.x, pair.y};
  }

  DEVICE static void copy(Matrix to, const u8* lane_token, int first) {
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
      const u64 token = __shfl_sync(ALL_LANES, u64(lane_token), token_in_warp(pass));
      UNROLL_FOR (int panel = 0; panel < PANELS; ++panel) {
        const int column = first + panel * PANEL, offset = panel * Matrix::PANEL_BYTES;
        const auto from = reinterpret_cast<const Vec128*>(token + Format::byte_of(column));
        const bool is_in_run = is_fp8(column + PANEL) || lane_vec() < TOKEN_LANES / 2;
        if (!is_fp8(column)) cp_async(lane_address(to, pass) + offset, from + lane_vec(), token);
        else if (panel % 2 == 0)
          cp_async(raw_address(to, pass, sizeof(Vec128)) + offset, from + lane_vec(),
                   token && is_in_run);
      }
    }
  }

  // In place. The copies must be done.
  template <Element ELEMENT>
  DEVICE static void dequantize(Matrix matrix, Scales lane_scales, int first) {
    if (!is_fp8(first)) return;
    __syncwarp();
    Raw next = read(matrix, 0, lane_scales, first);
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
      const Raw raw = next;
      if (pass + 1 < PASSES) next = read(matrix, pass + 1, lane_scales, first);
      __syncwarp();
      UNROLL_FOR (int panel = 0; panel < PANELS; ++panel) {
        if (!is_fp8(first + panel * PANEL)) continue;
        const Bytes bytes = raw.bytes[panel];
        const float scale = Format::scale(raw.scales, panel / 2, panel % 2);
        at<Vec128>(lane_address(matrix, pass) + panel * Matrix::PANEL_BYTES) =
            mla::dequantize<ELEMENT>(bytes[0], bytes[1], scale);
      }
    }
  }

 private:
  struct Raw {
    Bytes bytes[PANELS];
    Scales scales;
  };

  DEVICE static constexpr bool is_fp8(int column) { return column < Format::FP8_COLUMNS; }
  DEVICE static int lane_vec() { return lane_index() % TOKEN_LANES; }
  DEVICE static int token_in_warp(int pass) {
    return pass * TOKENS_AT_ONCE + lane_index() / TOKEN_LANES;
  }

  template <class T>
  DEVICE static T& at(u32 address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
  }

  // The address of a lane's vector in the first panel. Odd passes differ in one swizzle bit.
  DEVICE static u32 lane_address(Matrix matrix, int pass) {
    const u32 first =
        matrix.address_of(Layout::first_row() + token_in_warp(0), lane_vec() * VEC_ELEMENTS);
    return (first ^ pass % 2 * TOKENS_AT_ONCE * sizeof(Vec128)) +
           Matrix::offset(pass * TOKENS_AT_ONCE, 0);
  }

  // The address of a lane's `size` FP8 bytes.
  DEVICE static u32 raw_address(Matrix matrix, int pass, int size, int half_of_row = 0) {
    const u32 swap = (token_in_warp(0) + half_of_row) % 2 * Matrix::ROW_BYTES / 2;
    return matrix.address + Matrix::offset(Layout::first_row() + token_in_warp(pass), 0) +
           (lane_vec() * size ^ swap);
  }

  DEVICE static Raw read(Matrix matrix, int pass, Scales lane_scales, int first) {
    const int owner = first / HALF * WARP_ROWS + token_in_warp(pass);
    Raw raw;
    UNROLL_FOR (int i = 0; i < Format::SCALE_BYTES / HALVES / 4; ++i)
      raw.scales[i] = shuffle(lane_scales[i], owner);
    UNROLL_FOR (int panel = 0; panel < PANELS; ++panel)
      if (is_fp8(first + panel * PANEL))
        raw.bytes[panel] = at<Bytes>(raw_address(matrix, pass, sizeof(Bytes), panel % 2) +
                                     panel / 2 * 2 * Matrix::PANEL_BYTES);
    return raw;
  }
};

}  // namespace sparge::mla
