// Block scales of FP8 operands. One step of a main loop covers the depth that shares a scale.
#pragma once
#include "gemm/scheduler.h"

namespace sparge::gemm {

constexpr int SCALE_BLOCK = 128;
static_assert(SCALE_BLOCK == STEP_BYTES);

// For a thread with ROWS rows, `row_step` apart, in each of a tile's BLOCKS blocks of columns.
// Each step's scales are loaded a step ahead. Rows, blocks and steps past the end repeat the last.
template <class Config, int ROWS, int BLOCKS>
class BlockScales {
 public:
  using Factors = float[ROWS][BLOCKS];

  DEVICE BlockScales(const GemmParams& p, const Tile& tile, int first_row, int row_step) : p_(p) {
    const int last_block = (p.columns - 1) / SCALE_BLOCK;
    UNROLL_FOR (int i = 0; i < ROWS; ++i) {
      const int row = tile.first_row + min(first_row + i * row_step, tile.rows - 1);
      addresses_[i] = p.x_scales.data + row * p.x_scales.row_stride;
    }
    UNROLL_FOR (int i = 0; i < BLOCKS; ++i) {
      const Matrices& scales = p.weight_scales;
      const int block = min(tile.first_column / SCALE_BLOCK + i, last_block);
      addresses_[ROWS + i] =
          scales.data + tile.weight * scales.matrix_stride + block * scales.row_stride;
    }
  }

  // Call it for each step in turn.
  DEVICE void load(bool is_last) {
    if constexpr (Config::BLOCK_SCALES)
      UNROLL_FOR (int i = 0; i < ROWS + BLOCKS; ++i) {
        scales_[i] = *as_global(reinterpret_cast<const float*>(addresses_[i]));
        if (!is_last) addresses_[i] += (i < ROWS ? p_.x_scales : p_.weight_scales).depth_stride;
      }
  }

  // Of the latest `load`.
  DEVICE void multiply(Factors& factors) const {
    UNROLL_FOR (int row = 0; row < ROWS; ++row)
      UNROLL_FOR (int block = 0; block < BLOCKS; ++block)
        factors[row][block] = Config::BLOCK_SCALES ? scales_[row] * scales_[ROWS + block] : 1;
  }

 private:
  const GemmParams& p_;
  const u8* addresses_[ROWS + BLOCKS];
  float scales_[ROWS + BLOCKS];
};

}  // namespace sparge::gemm
