// Copies Q, K and V from FP8 or from pages to contiguous 16 bits. Config gives ELEMENT, DIM for
// the greater head size, WIDE_ELEMENT, and PAGED, with which Q stays where it is.
#include "quantize/params.h"
#include "select/rows.h"

using namespace sparge;

// One workgroup copies the kept rows of one block.
KERNEL(copy_blocks, CopyParams, POOL_THREADS) {
  using Rows = RowBatch<Config::ELEMENT, Config::DIM>;
  const Geometry& g = p.geometry;
  const auto [side, index] = OperandBlock::of_group(g, Config::PAGED * g.q_blocks);
  const Block block = Block::at(g, p.sources[side], side == 0, index, side ? g.nk : g.nq);
  const float scale = value_at(p.scales[side], block.head);
  const int dim = p.dims[side];
  Rows::for_each<Config::PAGED>(g, p.sources[side], block, dim, [&, side = side](const Rows& x) {
    UNROLL_FOR (int i = 0; i < Rows::SIZE; ++i) {
      const RowSlice<Config::DIM> row = x.to_float(i);
      RawSlice<Config::WIDE_ELEMENT, Config::DIM> wide;
      UNROLL_FOR (int c = 0; c < row.VECS; ++c)
        UNROLL_FOR (int j = 0; j < VEC_ELEMENTS; j += 2)
          wide.vecs[c][j / 2] =
              pack<Config::WIDE_ELEMENT>(row.vecs[c][j] * scale, row.vecs[c][j + 1] * scale);
      const int token = block.first_token + x.row(i);
      wide.store(token_address(p.copies[side], block.batch, block.head, token),
                 x.is_kept(i) ? dim : 0);
    }
  });
}
