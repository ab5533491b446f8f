// The indexer's main loop on Hopper: S = K Q^T, for 64 keys and all heads of QUERIES queries.
//
// Keys go from memory straight into registers, as wgmma's A operand. Q is in shared memory, with
// its heads in such an order that all of a lane's columns belong to one query. So with four queries
// the sum over the heads needs no shuffle.
#pragma once
#include "arch/mma/wgmma.h"
#include "arch/sm90.h"
#include "indexer/keys.h"

namespace sparge::indexer {

template <class Config>
class MainLoop {
  using Layout = AccumulatorLayout;
  static constexpr int QUERIES = Config::QUERIES, COLUMNS = QUERIES * Config::HEADS;
  static constexpr int WIDTH = min(COLUMNS, 128), PRODUCTS = COLUMNS / WIDTH;
  static constexpr int QUAD = Layout::LANES_IN_ROW, QUERY_LANES = QUAD / QUERIES;
  static constexpr int VECS = INDEXER_DIM / VEC_BYTES, STEPS = VECS / 2, ROWS = Layout::ROWS;

 public:
  DEVICE MainLoop(const IndexerParams& p, const Work<QUERIES>& work)
      : p_(p), work_(work), row_(work.row(query_of(Layout::first_column()))),
        keys_(p, row_.sequence, work.end_key) {}

  // While tile i is multiplied, the keys of tile i + 1 and the pages of tile i + 2 are in flight.
  DEVICE void run() {
    const int start = shuffle(work_.first_key, 0), end = shuffle(work_.end_key, 0);
    load_pages(start);
    Tile next = load_keys(start);
    load_pages(start + MMA_ROWS);
    load_queries();
    group_barrier();
    UNROLL_1_FOR (int first = start; first < end; first += MMA_ROWS) {
      const Tile tile = next;
      float scores[PRODUCTS][WIDTH / 2], sums[ROWS][2] = {};
      multiply(scores, tile);
      next = load_keys(first + MMA_ROWS);
      load_pages(first + 2 * MMA_ROWS);
      if constexpr (PRODUCTS == 2) {
        wgmma_wait<1>(scores[0]);
        add_heads(sums, scores[0], 0);
      }
      wgmma_wait<0>(scores[PRODUCTS - 1]);
      add_heads(sums, scores[PRODUCTS - 1], PRODUCTS - 1);
      UNROLL_FOR (int r = 0; r < ROWS; ++r) {
        const float sum = reduce<Sum, QUERY_LANES>(sums[r][0] + sums[r][1]);
        const float logit = tile.exists[r] ? sum * tile.scales[r] : minus_infinity();
        if (thread_index() % QUERY_LANES == 0) row_.store(p_, first + Layout::query(r), logit);
      }
      __syncwarp();
    }
  }

 private:
  // A lane has vectors c and c + 4 of two keys, where c is its place in its quad.
  struct Tile {
    Vec128 vecs[ROWS][VECS / QUAD];
    float scales[ROWS];
    bool exists[ROWS];
  };

  DEVICE static Vec128* queries() {
    alignas(128) SHARED Vec128 vecs[COLUMNS * VECS];
    return vecs;
  }

  DEVICE static int query_of(u32 column) { return column % 8 / 2 / QUERY_LANES; }
  DEVICE static int head_of(u32 column) {
    return (column / 8 * QUERY_LANES + column / 2 % QUERY_LANES) * 2 + column % 2;
  }

  DEVICE void load_pages(int first) {
    UNROLL_FOR (int r = 0; r < ROWS; ++r) pages_[r] = keys_.page(first + Layout::query(r));
  }

  DEVICE Tile load_keys(int first) const {
    Tile tile;
    UNROLL_FOR (int r = 0; r < ROWS; ++r) {
      const Key key = keys_.find(first + Layout::query(r), pages_[r]);
      UNROLL_FOR (int i = 0; i < VECS / QUAD; ++i) {
        const u8* const from = keys_.vector(key, i * QUAD + thread_index() % QUAD);
        const uint4 words = load_constant(reinterpret_cast<const uint4*>(from));
        tile.vecs[r][i] = {words.x, words.y, words.z, words.w};
      }
      tile.scales[r] = load_constant(key.scale), tile.exists[r] = key.exists;
    }
    return tile;
  }

  // wgmma takes word c of every vector from lane c of a quad, but that lane holds whole vectors. So
  // Q's words are transposed to match, four vectors at a time.
  DEVICE void load_queries() {
    const Row row = work_.row(query_of(thread_index()));
    UNROLL_FOR (int done = 0; done < COLUMNS * VECS / QUAD; done += WARPGROUP) {
      const u32 item = done + thread_index();
      const int column = item % COLUMNS, first = item / COLUMNS * QUAD;
      const auto head = reinterpret_cast<const Vec128*>(row.head(p_, head_of(column)));
      Vec128 x[QUAD] = {};
      UNROLL_FOR (int c = 0; c < QUAD; ++c)
        if (head && (first + c) * VEC_BYTES < p_.dim) x[c] = head[first + c];
      UNROLL_FOR (int i = 0; i < QUAD; ++i)
        queries()[core_matrix_index<INDEXER_DIM>(column, first + i)] = {x[0][i], x[1][i], x[2][i],
                                                                        x[3][i]};
    }
    fence_proxy_async();
    UNROLL_FOR (int i = 0; i < COLUMNS / QUAD; ++i)
      weights_[i] = row_.weight(p_, head_of(i / 2 * 8 + Layout::first_column() + i % 2)) / 2;
  }

  DEVICE void multiply(float (&scores)[PRODUCTS][WIDTH / 2], const Tile& tile) const {
    const ByteMatrix<INDEXER_DIM> q = {shared_address(queries())};
    // ptxas would put a plain move after the fence, and then serialize the wgmmas.
    const u32 zero = p_.dim % VEC_BYTES;
    Fragment keys[STEPS];
    UNROLL_FOR (int step = 0; step < STEPS; ++step)
      UNROLL_FOR (int i = 0; i < 4; ++i)
        keys[step].pairs[i] = tile.vecs[i % ROWS][step / 2][step % 2 * 2 + i / ROWS] | zero;
    UNROLL_FOR (Fragment& x : keys)
      UNROLL_FOR (u32& pair : x.pairs) asm volatile("" : "+r"(pair));
    wgmma_fence();
    UNROLL_FOR (int product = 0; product < PRODUCTS; ++product) {
      const auto heads = [&](int step) { return q.descriptor(product * WIDTH, step * MMA_DEPTH); };
      Wgmma<Element::E4M3, WIDTH, false, false>::run(scores[product], keys[0], heads(0));
      UNROLL_FOR (int step = 1; step < STEPS; ++step)
        Wgmma<Element::E4M3, WIDTH, true, false>::run(scores[product], keys[step], heads(step));
      wgmma_commit();
    }
  }

  DEVICE void add_heads(float (&sums)[ROWS][2], const float (&scores)[WIDTH / 2],
                        int product) const {
    UNROLL_FOR (int i = 0; i < WIDTH / 2; ++i) {
      float& sum = sums[Layout::row_of(i)][i % 2];
      sum = fma(twice_relu(scores[i]), weights_[product * WIDTH / QUAD + i / 4 * 2 + i % 2], sum);
    }
    UNROLL_FOR (auto& pair : sums) fence_operand(pair);
  }

  const IndexerParams& p_;
  const Work<QUERIES>& work_;
  const Row row_;
  const Keys<Config::IS_PAGED> keys_;
  int pages_[ROWS];
  float weights_[COLUMNS / QUAD];
};

}  // namespace sparge::indexer
