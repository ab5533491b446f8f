"""The checks that all selectors share."""

from collections.abc import Sequence
from typing import Any

from sparge._attention.args import OPTIONS, AttentionArgs
from sparge._attention.checks import warn_of_padding


def check_options(selector: Any, args: AttentionArgs) -> None:
    for name in args.given:
        if not OPTIONS[name].allows_selectors:
            raise ValueError(
                f"blocks is a {type(selector).__name__}, whose estimates know nothing of {name}. "
                "To choose by the plain scores anyway, pass blocks=sparge.blockmap(q, k, ...); or "
                "give your own blocks with BlockMap.from_mask."
            )


def check_varlen(args: AttentionArgs, map_shape: Sequence[int], ranges: Sequence[Any]) -> None:
    if any(min(start, stop or 0) < 0 for start, stop, *_ in ranges):
        raise ValueError(
            "dense_ranges has a negative bound, but with cu_seqlens each range must count from the "
            "start of a sequence. Put the dense tokens first, or pass a padded batch."
        )
    warn_of_padding(args.mask, map_shape, selects=True)
