// NVIDIA's StreamPipeline. Shared memory holds two tiles. While ldmatrix reads one, in both forms,
// cp_async replaces the other.
#pragma once
#include "attention/warp/nvidia/pipeline.h"
#include "backward/warp/operand.h"

namespace sparge {

template <class Config>
class StreamPipeline {
  template <int OPERAND>
  using Operand = StreamedOperand<Config, OPERAND>;
  template <int OPERAND, bool TRANSPOSES>
  using Tile = GatheredTile<Operand<OPERAND>, Operand<OPERAND>::QK_DIM, TRANSPOSES>;
  static constexpr int STAGE_BYTES = Tile<0, false>::BYTES + Tile<1, false>::BYTES;

 public:
  static constexpr int LOOKAHEAD = 1;
  using Columns = typename WarpMmaFor<Operand<0>>::Layout;
  using Tiles = BackwardTile[1 + LOOKAHEAD];

  DEVICE StreamPipeline(const BackwardParams& p, const Tiles& tiles)
      : first_(p, tiles[0]), second_(p, tiles[0]) {
    copy(tiles[0]);
  }

  // A thread must outlive its copies.
  DEVICE ~StreamPipeline() { cp_async_wait_all(); }

  // After the barrier the current tile has arrived, and no warp still reads the other.
  template <int OPERAND, class Multiply>
  DEVICE void for_each_row_operand(const Tiles& tiles, Multiply multiply) {
    if constexpr (OPERAND == 0) {
      cp_async_wait_all();
      group_barrier();
      reading_ = STAGE_BYTES - reading_;
      copy(tiles[1]);
    }
    for_each_operand<OPERAND, false>(multiply);
  }

  template <int OPERAND, class Multiply>
  DEVICE void for_each_column_operand(const Tiles&, Multiply multiply) const {
    for_each_operand<OPERAND, true>(multiply);
  }

  template <class T, int N>
  DEVICE static T* spare() {
    return reinterpret_cast<T*>(dynamic_shared() + 2 * STAGE_BYTES);
  }

 private:
  DEVICE static u32 address(u32 stage, int operand) {
    return shared_address(dynamic_shared()) + stage + operand * Tile<0, false>::BYTES;
  }

  DEVICE void copy(const BackwardTile& tile) const {
    const int row = RowGather<Config::WAVES, Config::COLUMNS>::lane_row();
    const int token = tile.kept >> row & 1 ? Operand<0>::first_token(tile) + row : -1;
    const u32 stage = STAGE_BYTES - reading_;
    Tile<0, false>::copy(address(stage, 0), first_.head(tile), token);
    Tile<1, false>::copy(address(stage, 1), second_.head(tile), token);
  }

  template <int OPERAND, bool TRANSPOSES, class Multiply>
  DEVICE void for_each_operand(Multiply multiply) const {
    using Current = Tile<OPERAND, TRANSPOSES>;
    UNROLL_FOR (int step = 0; step < Current::STEPS; ++step)
      multiply(step, Current::operand(address(reading_, OPERAND), step));
  }

  const Operand<0> first_;
  const Operand<1> second_;
  u32 reading_ = STAGE_BYTES;  // The offset of a stage
};

}  // namespace sparge
