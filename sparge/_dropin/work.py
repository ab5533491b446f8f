"""The work of a call, in pairs of a query and a key, and whether it is enough for `min_tokens`."""

import math

from host_ref.geometry import NO_WINDOW
from sparge._dropin.call import SdpaCall
from sparge._masks.dense import PAIRS, ParsedMask

DECODING_QUERIES = 64  # With fewer, a call decodes, perhaps speculatively, however long its cache.


def is_too_short(call: SdpaCall, min_tokens: int, mask: ParsedMask | None = None) -> bool:
    """A call that is short without `mask` is short with it, so that need not be parsed first.

    The bound on the keys keeps out cross-attention to a prompt, however many queries it has. The
    bound on the pairs admits a chunk of a prefill: at 8,192, one of 1,024 queries.
    """
    if not min_tokens:  # Symbolic lengths then get no guard.
        return False
    sq, sk = call.query.shape[-2], call.key.shape[-2]
    if sk < min_tokens or 4 * sq < min(min_tokens, 4 * DECODING_QUERIES):
        return True
    return 8 * _visible_pairs(sq, sk, mask) < min_tokens**2


def work_of(call: SdpaCall, mask: ParsedMask | None = None) -> int:
    """The visible pairs of all heads and sequences, or 0 if the shapes are not plain numbers."""
    q, k = call.query, call.key
    if q.is_nested or k.is_nested or min(q.ndim, k.ndim) < 2:
        return 0
    mask = mask or ParsedMask({"is_causal": call.is_causal})
    work = math.prod(q.shape[:-2]) * _visible_pairs(q.shape[-2], k.shape[-2], mask)
    return work if isinstance(work, int) else 0


def _visible_pairs(sq: int, sk: int, mask: ParsedMask | None) -> int:
    """As counted in a token mask, or else within the diagonal and the window. It never waits."""
    options = {} if mask is None else mask.options
    if PAIRS in options:
        return options[PAIRS]
    offset, (left, right) = options.get("q_offset", 0), options.get("window_size", NO_WINDOW)
    if not all([isinstance(n, int) for n in (sq, sk, offset)]):
        return sq * sk
    right = 0 if options.get("is_causal") else right
    pairs = sq * sk if right is None else _pairs_up_to(sq, sk, offset + right)
    return pairs if left is None else pairs - _pairs_up_to(sq, sk, offset - left - 1)


def _pairs_up_to(sq: int, sk: int, diagonal: int) -> int:
    """The number of pairs `(i, j)` with `j <= i + diagonal`."""

    def triangle(n: int) -> int:
        return max(n, 0) * (n + 1) // 2

    last = diagonal + sq
    return triangle(last) - triangle(diagonal) - triangle(last - sk) + triangle(diagonal - sk)
