"""`scaled_dot_product_attention` and `patch`. They import torch only when they are called."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from sparge._core.arrays import Array, is_tensor, refuse_proxy
from sparge._core.extras import from_extra
from sparge._dropin.router import MIN_TOKENS, Router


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
    """torch's function, with `blocks` as for `attention`. It has no minimum length.

    `attn_mask` may be any boolean or additive mask. An unsupported call falls back to torch,
    with a `SlowPathWarning` that says why. With a given map it raises `ValueError` instead.
    It is differentiable, but `Budget` and `Within` then need `granularity="block"`.
    """
    if not all([is_tensor(x) for x in (query, key, value)]):
        refuse_proxy("query", query)
        raise TypeError("query, key and value must be torch tensors. For NumPy, call attention.")
    from sparge._dropin.call import SdpaCall, run_sparge, warn_of_fallback
    from sparge._dropin.router_impl import GIVEN, check_blocks
    from sparge._dropin.training import has_backward

    check_blocks(blocks, "blocks is")
    call = SdpaCall(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    call = call.after_autocast()
    has_map = isinstance(blocks, GIVEN)
    parsed = call.fallback_reason(has_map, has_backward(blocks)) or call.parse_mask()
    if not isinstance(parsed, str):
        return run_sparge(call, blocks, parsed).out
    if has_map:
        raise ValueError(f"sparge cannot compute this call, and torch takes no map: {parsed}.")
    warn_of_fallback(parsed)
    return call.run_torch()


@contextmanager
def patch(
    blocks: Any,
    model: Any = None,
    *,
    min_tokens: int = MIN_TOKENS,
    reuse_steps: int = 1,
    precision: str | None = None,
    train: bool = False,
) -> Iterator[Router]:
    """Within this block, sparge computes this thread's long calls to SDPA and flex_attention.

    Args:
        blocks: As for `attention`, or a function `f(layer, step)` that returns such a value.
            Layers are the calls of one step that are not too short. Both count from 0.
        model: The module that is called for each step. Calls of it with one timestep are the
            guidance branches of one step. Without it, each outermost module's call is a step.
        min_tokens: A call is too short if it has fewer keys, if it decodes, or if fewer than
            `min_tokens**2 / 8` pairs of a query and a key are visible.
        reuse_steps: For how many steps `Budget` and `Within` keep a token order that they found.
        precision: As for `attention`. Short calls, and those that `f` keeps dense, do not use it.
        train: Also compute the calls that need a gradient or are checkpointed. `Budget` and
            `Within` then choose whole blocks in every call.

    Yields:
        The `Router`, whose `report()` says where the calls went.
    """
    with from_extra("torch"):
        from sparge._dropin.intercept import SdpaMode
        from sparge._dropin.router_impl import RouterImpl
        from sparge._dropin.steps import check_model, track_steps
        from sparge._dropin.torch_ops import RoutedAttention

    router = RouterImpl(
        blocks, min_tokens=min_tokens, reuse_steps=reuse_steps, precision=precision, train=train
    )
    check_model(model)
    if router.reuses_orders and model is None:
        raise ValueError("reuse_steps must tell guidance branches apart. Pass the model too.")
    mode = SdpaMode(RoutedAttention(router).attend, router.trains)
    try:
        with (
            track_steps(router.steps, model) if router.needs_steps else nullcontext(),
            router.replay.intercepting(mode) if router.trains else mode,
        ):
            yield Router(router)
    finally:
        router.end_run()
