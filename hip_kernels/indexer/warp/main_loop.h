// The indexer's main loop on CDNA: S^T = Q K^T, for 32 keys and all heads of one or two queries.
//
// Q and the weights stay in registers. A lane holds results for one key. The heads are in such an
// order that each half of the wave has a query of its own, or else half the heads of the only one.
#pragma once
#include "arch/bytes.h"
#include "arch/mma/mfma.h"
#include "indexer/keys.h"

namespace sparge::indexer {

template <class Config>
class MainLoop {
  using Mma = WarpMma<MMA_SIDE, Element::E4M3>;
  using Layout = AccumulatorLayout;
  using Fp8 = NativeFp8<Config::INPUT>;
  using Operand = typename Mma::Operand;
  static constexpr int QUERIES = Config::QUERIES, PRODUCTS = QUERIES * Config::HEADS / MMA_SIDE;
  static constexpr int STEPS = INDEXER_DIM / VEC_BYTES / Mma::VECS;

 public:
  DEVICE MainLoop(const IndexerParams& p, const Work<QUERIES>& work)
      : p_(p), work_(work), row_(work.row(mma_half() % QUERIES)),
        keys_(p, row_.sequence, work.end_key) {}

  // While tile i is multiplied, the keys of tile i + 1 and the pages of tile i + 2 are in flight.
  DEVICE void run() {
    const int start = work_.first_key + mma_row();
    int page = keys_.page(start + MMA_SIDE);
    Tile next = load_keys(start, keys_.page(start));
    load_queries();
    UNROLL_1_FOR (int first = work_.first_key; first < work_.end_key; first += MMA_SIDE) {
      const int key = first + mma_row();
      Tile tile = next;
      UNROLL_FOR (Operand& words : tile.words) words = as_native(words);
      asm volatile("" : "+v"(tile.scale));
      const int next_page = opaque(page);
      page = keys_.page(key + 2 * MMA_SIDE);
      next = load_keys(key + MMA_SIDE, next_page);
      sched_barrier();
      float sum = add_heads(tile);
      if (QUERIES == 1) sum = Layout::reduce_row<Sum>(sum);
      const float logit = tile.exists ? sum * tile.scale : minus_infinity();
      if (mma_half() < QUERIES) row_.store(p_, key, logit);
    }
  }

 private:
  struct Tile {
    Operand words[STEPS];
    float scale;
    bool exists;
  };

  // The head in register i of a product, for a lane in this half of the wave.
  DEVICE static int head_of(int product, int half, int i) {
    return (QUERIES == 1 ? 2 * product + half : product) * MMA_REGISTERS + i;
  }

  // It also waits for the load here, and not in the loop's MFMAs.
  DEVICE static Operand as_native(Operand x) {
    x = __builtin_bit_cast(Operand, Fp8::of(__builtin_bit_cast(Vector<u32, Mma::WORDS>, x)));
    asm volatile("" : "+v"(x));
    return x;
  }

  DEVICE Tile load_keys(int index, int page) const {
    const Key key = keys_.find(index, page);
    Tile tile = {.scale = *as_global(key.scale), .exists = key.exists};
    UNROLL_FOR (int step = 0; step < STEPS; ++step)
      tile.words[step] = Mma::read([&](u32, u32 vec) {
        const u8* const from = keys_.vector(key, step * Mma::VECS + vec);
        return *as_global(reinterpret_cast<const Fragment*>(from));
      });
    return tile;
  }

  DEVICE void load_queries() {
    constexpr int RUN = Layout::CONTIGUOUS;
    const int half = mma_row() / RUN % 2, place = mma_row() / RUN / 2 * RUN + mma_row() % RUN;
    const Row row = work_.row(half % QUERIES);
    UNROLL_FOR (int product = 0; product < PRODUCTS; ++product) {
      const u8* const head = row.head(p_, head_of(product, half, place));
      UNROLL_FOR (int step = 0; step < STEPS; ++step)
        q_[product][step] = as_native(Mma::load([&](int, u32 vec) {
          const int offset = (step * Mma::VECS + vec) * VEC_BYTES;
          return head && offset < p_.dim ? head + offset : nullptr;
        }));
      UNROLL_FOR (int i = 0; i < MMA_REGISTERS; ++i) {
        float& weight = weights_[product][i];
        weight = row_.weight(p_, head_of(product, mma_half(), i)) * (Fp8::SCALE * Fp8::SCALE / 2);
        asm volatile("" : "+v"(weight));
      }
    }
  }

  DEVICE float add_heads(const Tile& tile) const {
    float sum = 0;
    UNROLL_FOR (int product = 0; product < PRODUCTS; ++product) {
      Accumulator scores = {};
      UNROLL_FOR (int step = 0; step < STEPS; ++step)
        Mma::template multiply<Element::E4M3, Element::E4M3>(scores, q_[product][step],
                                                             tile.words[step]);
      UNROLL_FOR (int i = 0; i < MMA_REGISTERS; ++i)
        sum = fma(twice_relu(scores[i]), weights_[product][i], sum);
      // One accumulator at a time. The SIMD's other wave multiplies meanwhile.
      asm volatile("" : "+v"(sum));
      sched_barrier();
    }
    return sum;
  }

  const IndexerParams& p_;
  const Work<QUERIES>& work_;
  const Row row_;
  const Keys<Config::IS_PAGED> keys_;
  Operand q_[PRODUCTS][STEPS];
  float weights_[PRODUCTS][MMA_REGISTERS];
};

}  // namespace sparge::indexer
