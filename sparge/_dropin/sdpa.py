"""`scaled_dot_product_attention` and `patch`. They import torch only when they are called."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from sparge._core.arrays import Array, is_tensor
from sparge._core.extras import from_extra
from sparge._dropin.router import MIN_TOKENS, Router
from sparge._select.results import BlockMap, Selection


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    blocks: Any = None,
) -> Array:
    """torch's function, over the `blocks` that `attention` takes, at any length.

    `attn_mask` may hold padding and a causal mask. A call that sparge cannot serve goes to torch,
    with a `SlowPathWarning` that says why. With a given map it raises `ValueError` instead.
    """
    if not all([is_tensor(x) for x in (query, key, value)]):
        raise TypeError("query, key and value must be torch tensors. For NumPy, call attention.")
    from sparge._dropin.arbiter import check_blocks
    from sparge._dropin.attn_mask import read_mask
    from sparge._dropin.call import Call, obstacle, serve, warn_of_fallback

    check_blocks(blocks, "blocks is")
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    call = call.after_autocast()
    reading = obstacle(call) or read_mask(call)
    if not isinstance(reading, str):
        return serve(call, blocks, *reading).out
    if isinstance(blocks, (BlockMap, Selection)):
        raise ValueError(f"sparge cannot serve this call, and torch takes no map: {reading}.")
    warn_of_fallback(reading)
    return call.in_torch()


@contextmanager
def patch(
    blocks: Any,
    model: Any = None,
    *,
    min_tokens: int = MIN_TOKENS,
    reuse_steps: int = 1,
    precision: str | None = None,
) -> Iterator[Router]:
    """Within this block, sparge computes this thread's calls to torch's SDPA, where that gains.

    Args:
        blocks: As for `attention`, or a function of the layer and the step that returns such.
            Layers are the calls of one step that are not too short. Both count from 0.
        model: The module that is called for each step. Calls of it with one timestep are the
            guidance branches of one step. Without it, each outermost module's call is a step.
        min_tokens: A call with fewer keys, or under a quarter as many queries, is too short.
        reuse_steps: For how many steps `Budget` and `Within` keep a token order that they found.
        precision: As for `attention`. Calls that are short, or kept dense by a function, lack it.

    Yields:
        The `Router`, whose `report()` says where the calls went.
    """
    with from_extra("torch"):
        from sparge._dropin.arbiter import Arbiter
        from sparge._dropin.intercept import OnAttention
        from sparge._dropin.site import Site
        from sparge._dropin.steps import check_model, following

    arbiter = Arbiter(blocks, min_tokens=min_tokens, reuse_steps=reuse_steps, precision=precision)
    check_model(model)
    if arbiter.reuses and model is None:
        raise ValueError("reuse_steps must tell guidance branches apart. Pass the model too.")
    try:
        with (
            following(arbiter.clock, model) if arbiter.needs_clock else nullcontext(),
            OnAttention(Site(arbiter).attend),
        ):
            yield Router(arbiter)
    finally:
        arbiter.reset()
