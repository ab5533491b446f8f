// The layouts of wgmma's operands in shared memory, and the descriptors that name them.
#pragma once
#include "quantize/fragments.h"

namespace sparge {

// A ROWS-row matrix in shared memory, as TMA writes it: panels of 64 columns, one after another.
// A panel's row is 128 bytes, and its 16-byte pieces are swizzled by XOR with the row's number.
template <int ROWS>
struct SharedMatrix {
  static constexpr int PANEL_COLUMNS = 64, ROW_BYTES = 128, PANEL_BYTES = ROWS * ROW_BYTES;
  u32 address;  // A multiple of 1024

  DEVICE static constexpr u32 offset(int row, int column) {
    return column / PANEL_COLUMNS * PANEL_BYTES + row * ROW_BYTES + column % PANEL_COLUMNS * 2;
  }

  DEVICE u32 address_of(int row, int column) const {
    return address + (offset(row, column) ^ (row % 8 * 16));
  }

  // From a place in the first 16 columns, by a multiple of 16. It takes one instruction at most.
  DEVICE static u32 moved(u32 place, int columns) {
    return (place ^ offset(0, columns % PANEL_COLUMNS)) + columns / PANEL_COLUMNS * PANEL_BYTES;
  }

  // The wgmma descriptor of the part that starts here; `row` is a multiple of 8. Its fields, in
  // units of 16 bytes: the start, the step between panels, the step between groups of 8 rows.
  DEVICE u64 descriptor(int row, int column) const {
    constexpr u64 SWIZZLE_128 = u64(1) << 62, GROUP_STEP = u64(8 * ROW_BYTES / 16) << 32;
    constexpr u32 PANEL_STEP = PANEL_BYTES / 16 << 16;
    return SWIZZLE_128 | GROUP_STEP | (address / 16 + PANEL_STEP + offset(row, column) / 16);
  }
};

// In a cluster, an address has its workgroup's rank in the top byte, and a descriptor must not.
template <int ROWS>
struct ClusterMatrix : SharedMatrix<ROWS> {
  DEVICE u64 descriptor(int row, int column) const {
    return SharedMatrix<ROWS>{this->address & 0xffffff}.descriptor(row, column);
  }
};

// An 8-bit matrix in shared memory, as quantize/fragments.h lays it out.
template <int ROW_BYTES>
struct CellMatrix {
  u32 address;

  DEVICE u32 address_of(int row, int column) const {
    return address + cell_index<ROW_BYTES>(row, column / VEC_ELEMENTS) * CELL_BYTES;
  }

  // With no swizzle, the steps are those between cells, and between groups of 8 rows.
  DEVICE u64 descriptor(int row, int column) const {
    constexpr u64 GROUP_STEP = u64(cell_index<ROW_BYTES>(ROWS_TOGETHER, 0)) << 32;
    constexpr u32 CELL_STEP = cell_index<ROW_BYTES>(0, 1) << 16;
    return GROUP_STEP | (address / 16 + CELL_STEP + cell_index<ROW_BYTES>(row, column / VEC_ELEMENTS));
  }
};

}  // namespace sparge
