"""A whole call with any kind of blocks, checked in all that it returns."""

import pytest

import sparge
from tests.truth.attention import assert_attention, assert_block_means
from tests.truth.blockmap import assert_follows_rule, assert_same_map
from tests.truth.keys import assert_key_lists
from tests.truth.masks import visible_blocks

NOT_FOR_MAPS = "score_mod", "precision", "pvthreshd", "scale_v", "out_dtype", "sinks"


def assert_result(out, q, k, v, used, **options):
    """`used` is the call's `stats.blocks`."""
    check = assert_block_means if isinstance(used, sparge.Selection) else assert_attention
    check = assert_key_lists if isinstance(used, sparge.KeySelection) else check
    check(out, q, k, v, used, **options)


def rule_of(selector, options):
    """The arguments with which `blockmap` chooses as a `MeanSim` does in a call with `options`."""
    return vars(selector) | {x: options[x] for x in options if x not in NOT_FOR_MAPS}


def assert_density(stats, q, k, blocks, **options):
    used = stats.blocks  # `assert_key_lists` checks a density of keys.
    if used is not None and not isinstance(used, sparge.KeySelection):
        visible = visible_blocks(q, k, used.blkq, used.blkk, stats.order, **options)
        computed = int((visible & used.block_map.bool()).sum())
        assert stats.density == pytest.approx(computed / max(int(visible.sum()), 1))
        assert isinstance(blocks, sparge.BlockMap) or computed == used.block_map.sum()


def checked_attention(q, k, v, blocks=None, *, layout="BHSD", backend="auto", **options):
    """The output and the stats. The tensors here are BHSD, and the call gets them in `layout`."""
    given = [x if layout == "BHSD" else x.transpose(1, 2).contiguous() for x in (q, k, v)]
    out, lse, stats = sparge.attention(
        *given,
        blocks,
        layout=layout,
        backend=backend,
        return_lse=True,
        return_stats=True,
        **options,
    )
    assert out.is_contiguous()
    out, used = out if layout == "BHSD" else out.transpose(1, 2), stats.blocks
    if isinstance(blocks, sparge.MeanSim):
        rule = rule_of(blocks, options)
        assert_same_map(used, sparge.blockmap(q, k, backend="host", **rule))
        assert_follows_rule(used, q, k, least_clear=0.4, **rule)
    if isinstance(blocks, sparge.BlockMap):
        assert_same_map(used, blocks)
    assert_result(out, q, k, v, used, lse=lse, **options)
    assert_density(stats, q, k, blocks, **options)
    return out, stats
