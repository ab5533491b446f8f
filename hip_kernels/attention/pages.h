// Finds keys in a paged cache.
//
// PAGED also serves an FP8 cache that has no block table. There each sequence is one page.
#pragma once
#include "attention/block_info.h"
#include "common/divisor.h"

namespace sparge {

// Its page may still be on its way from the block table, so find it well before `page_address`.
struct PagedKey {
  int page, token;

  // A key past the end counts as the last.
  DEVICE static PagedKey find(const Geometry& g, int batch, u32 key) {
    const Pages& pages = g.pages;
    key = min<u32>(key, g.sk - 1);
    if (!pages.table) return {batch, int(key) + sequence_of(g, batch).k_start};
    const int* const row = pages.table + batch * pages.table_stride;
    return {load_constant(row + key / pages.size), int(key % pages.size)};
  }
};

// The keys of a page outside the pool are masked. The clamp keeps even their addresses inside it.
DEVICE const u16* page_address(const Geometry& g, const Tensor& x, int head, PagedKey key) {
  return token_address(x, min<u32>(key.page, g.pages.count - 1), head, key.token);
}

// The tokens of one head of a tensor, from one of its columns on.
template <bool PAGED>
class HeadTokens {
 public:
  // `start` is the sequence's q_start or k_start. Only K and V have pages.
  DEVICE HeadTokens(const Geometry& g, const Tensor& x, int batch, int head, int start,
                    int column = 0, bool has_pages = true)
      : g_(g), x_(x), batch_(batch), has_pages_(PAGED && has_pages),
        first_(column + (has_pages_ ? token_address(x, 0, head, 0)
                                    : token_address(x, batch, head, 0, start))) {}

  template <class Index>
  DEVICE const u16* address(Index token) const {
    if (!PAGED || !has_pages_) return first_ + token * x_.token_stride;
    return first_ + (page_address(g_, x_, 0, PagedKey::find(g_, batch_, token)) - x_.data);
  }

 private:
  const Geometry& g_;
  const Tensor& x_;
  const int batch_;
  const bool has_pages_;
  const u16* const first_;
};

// Of the K or V that a query head attends to.
template <class Config>
DEVICE HeadTokens<Config::PAGED> kv_tokens(const Geometry& g, const Tensor& x, const QBlock& head,
                                           int column = 0) {
  return {g, x, head.batch, head.kv_head(g), sequence_of(g, head.batch).k_start, column};
}

}  // namespace sparge
