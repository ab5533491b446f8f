"""The geometry of blocks agrees with that of single tokens."""

import numpy as np
import pytest

from host_ref import Mask
from host_ref.geometry import any_in_block


@pytest.mark.parametrize("seed", range(10))
def test_blocks_follow_from_tokens(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        (sq, sk), (blkq, blkk) = rng.integers(1, 30, 2), rng.integers(1, 6, 2)
        kept, is_causal = rng.random(sk) < rng.choice([0, 0.2, 0.8, 1]), rng.random() < 0.4
        offset, (left, right) = rng.integers(-35, 35), rng.choice([None, 0, 2, 11], 2)
        sight = Mask(sq, kept, is_causal, offset, (left, right))
        ahead = np.arange(sk) - np.arange(sq)[:, None] - offset
        seen = kept & (ahead <= (0 if is_causal else np.inf if right is None else right))
        seen &= ahead >= (-np.inf if left is None else -left)

        visible = any_in_block(any_in_block(seen, blkq).T, blkk).T
        missed = any_in_block(any_in_block(kept & ~seen, blkq).T, blkk).T
        assert (sight.sees(np.arange(sq)) == seen).all()
        assert (sight.visible(blkq, blkk) == visible).all()
        # A stand-in for such a block would show a query keys that it may not see.
        assert not (visible & missed & ~sight.cut(blkq, blkk)).any()
