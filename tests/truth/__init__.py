"""The right answers in float64, written from the formulas and sharing no code with the product."""

from tests.truth.attention import assert_attention, assert_block_means, relative_l1
from tests.truth.blockmap import assert_follows_rule, assert_same_map, checked_blockmap, rule
from tests.truth.calls import assert_result, checked_attention
from tests.truth.gradients import assert_gradients, checked_gradients
from tests.truth.keys import assert_key_lists
from tests.truth.masks import kept_keys, visible_blocks
from tests.truth.rounding import real_values

__all__ = [
    "assert_attention",
    "assert_block_means",
    "assert_follows_rule",
    "assert_gradients",
    "assert_key_lists",
    "assert_result",
    "assert_same_map",
    "checked_attention",
    "checked_blockmap",
    "checked_gradients",
    "kept_keys",
    "real_values",
    "relative_l1",
    "rule",
    "visible_blocks",
]
