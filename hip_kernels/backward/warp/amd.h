// AMD's StreamPipeline. Each product has a tile of its own in LDS. While one is read, the one for
// the next product is copied.
#pragma once
#include "attention/warp/amd/pipeline.h"
#include "backward/warp/operand.h"

namespace sparge {

// The tile of a product that a side does not take.
struct NoTile {
  static constexpr int COPY_STEPS = 0;
  DEVICE NoTile(const HeadBuffer&, const BufferSlice&) {}
};

template <class Config>
class StreamPipeline {
  using First = StreamedOperand<Config, 0>;
  using Second = StreamedOperand<Config, 1>;
  using Mma = WarpMmaFor<First>;
  static constexpr bool SUMS_FIRST = Config::SUMS_FIRST, SUMS_SECOND = Config::SUMS_SECOND;
  using FirstRows = KeyTile<First, Config::MASKED>;
  using SecondRows = conditional_t<SUMS_FIRST, KeyTile<Second, Config::MASKED>, NoTile>;
  using SecondColumns = conditional_t<SUMS_SECOND, ValueTile<Second>, NoTile>;
  using FirstColumns = conditional_t<SUMS_FIRST, ValueTile<First>, NoTile>;
  using Products =
      OverlappedProducts<First, FirstRows::COPY_STEPS + SecondRows::COPY_STEPS +
                                    SecondColumns::COPY_STEPS + FirstColumns::COPY_STEPS>;
  static constexpr int VECTOR_OPS = 4;  // The vector instructions in one copy step

 public:
  static constexpr int LOOKAHEAD = 2;
  using Columns = typename ValueTile<First>::Columns;
  using Tiles = BackwardTile[1 + LOOKAHEAD];

  DEVICE StreamPipeline(const BackwardParams& p, const Tiles& tiles)
      : first_(p, tiles[0]), second_(p, tiles[0]), first_rows_(start<FirstRows>(first_, tiles[0])),
        second_rows_(start<SecondRows>(second_, tiles[0])),
        second_columns_(start<SecondColumns>(second_, tiles[0])),
        first_columns_(start<FirstColumns>(first_, tiles[0])) {
    products_.start(first_rows_, slice(first_, tiles[1]));
  }

  template <int OPERAND, class Multiply>
  DEVICE void for_each_row_operand(const Tiles& tiles, Multiply multiply) {
    if constexpr (OPERAND == 0 && SUMS_FIRST)
      run(first_rows_, second_rows_, slice(second_, tiles[1]), multiply);
    else if constexpr (OPERAND == 0)
      run(first_rows_, second_columns_, slice(second_, tiles[1]), multiply);
    else if constexpr (SUMS_SECOND)
      run(second_rows_, second_columns_, slice(second_, tiles[1]), multiply);
    else run(second_rows_, first_columns_, slice(first_, tiles[1]), multiply);
  }

  template <int OPERAND, class Multiply>
  DEVICE void for_each_column_operand(const Tiles& tiles, Multiply multiply) {
    if constexpr (OPERAND == 0) run(first_columns_, first_rows_, slice(first_, tiles[2]), multiply);
    else if constexpr (SUMS_FIRST)
      run(second_columns_, first_columns_, slice(first_, tiles[1]), multiply);
    else run(second_columns_, first_rows_, slice(first_, tiles[2]), multiply);
  }

  template <class T, int N>
  DEVICE static T* spare() {
    return KvPipeline<First>::template spare<T, N>();
  }

 private:
  template <class Current, class Next, class Multiply>
  DEVICE void run(Current& current, Next& next, const BufferSlice& to_load, Multiply multiply) {
    products_.template multiply_and_copy<VECTOR_OPS>(current, next, to_load, multiply);
  }

  template <class Tile, class Operand>
  DEVICE static Tile start(const Operand& operand, const BackwardTile& tile) {
    return {buffer(operand, tile), slice(operand, tile)};
  }

  // Without MASKED the kept columns are the first ones.
  template <class Operand>
  DEVICE static HeadBuffer buffer(const Operand& operand, const BackwardTile& tile) {
    const HeadRows head = operand.head(tile);
    const int columns = Config::MASKED ? Config::COLUMNS : popcount(tile.kept);
    return {head.first, head.stride, Operand::first_token(tile) + columns, head.columns};
  }

  template <class Operand>
  DEVICE static BufferSlice slice(const Operand& operand, const BackwardTile& tile) {
    return buffer(operand, tile).slice(Operand::first_token(tile), Config::COLUMNS, tile.kept);
  }

  const First first_;
  const Second second_;
  FirstRows first_rows_;
  SecondRows second_rows_;
  SecondColumns second_columns_;
  FirstColumns first_columns_;
  Products products_;
};

}  // namespace sparge
