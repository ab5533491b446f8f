"""Hands `flex_attention` calls to a router, from eager and from compiled code.

A function mode sees such a call while torch.compile traces it, when its functions are closures that
no op can take. So `defer` lets torch turn them into graphs first, and `_serve` gets the result: on
each eager call, or once with fake tensors, when it records one of the two ops here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops import wrap

from sparge._core.torch_modes import autocast, is_traced
from sparge._core.torch_ops import Flat, define_op, pick
from sparge._dropin.call import (
    SdpaCall,
    is_transposed_bshd,
    run_sparge,
    warn_of_fallback,
)
from sparge._dropin.flex import FlexCall, Mods, RoutedFlex, flex_operator
from sparge._dropin.handles import OP_TAGS, OUTLIVED, find_attention
from sparge._dropin.prompt import NO_PROMPT, Prompt
from sparge._dropin.router import TOO_SHORT
from sparge._dropin.router_impl import SELECTORS, RouterImpl
from sparge._dropin.work import is_too_short

_ROUTE = "sparge_route"  # The kernel option that carries what `_serve` needs of the router
_GRAPHS: dict[str, Any] = {}  # The functions of compiled calls, by their code
_traced_then_wrapped = getattr(wrap, "dynamo_bypassing_wrapper", None)


class Limits(NamedTuple):
    """What decides, when a call compiles, that it stays with torch's kernel."""

    min_tokens: int
    takes_score_mod: bool


def limits_of(router: RouterImpl) -> Limits:
    may_select = router.is_scheduled or isinstance(router.blocks_at(0, 0), SELECTORS)
    return Limits(router.min_tokens, not may_select)


def defer(call: FlexCall, handle: Tensor, prompt: Prompt, limits: Limits) -> Any:
    if _ROUTE in call.kernel_options:  # An inner `patch` has it.
        return call.run_torch()
    if reason := _reason_not_to_defer():
        warn_of_fallback(reason)
        return call.run_torch()

    def attend() -> Any:
        options = {**call.kernel_options, _ROUTE: (handle, *prompt, *limits)}
        return flex_operator(*call[:6], options)

    assert _traced_then_wrapped is not None
    return _traced_then_wrapped(_wrap, attend)


@torch.compiler.assume_constant_result
def _reason_not_to_defer() -> str | None:
    if _traced_then_wrapped is None:
        return "this torch hides the functions of flex_attention. Update it, or call SDPA"
    if torch.compiler.is_exporting():
        return "an exported graph cannot hold its flex_attention. Call SDPA"
    return None


def _wrap(graph: Any) -> Callable[..., Any]:
    return _Interpreter(graph).run


class _Interpreter(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return (_serve if target is flex_operator else target)(*args, **kwargs)


def _serve(*args: Any) -> tuple[Tensor, ...]:
    options = dict(args[6])
    handle, prefix, suffix, is_prompt, *rest = options.pop(_ROUTE)
    call, limits = FlexCall(*args)._replace(kernel_options=options), Limits(*rest)
    prompt = Prompt(prefix, suffix, is_prompt)
    qkv, mods, scale = autocast(call[:3]), Mods.of(call), float(call.scale)
    reason = _fallback_reason(RoutedFlex.of(qkv, scale, mods), options, mods, limits)
    want_lse = options["OUTPUT_LOGSUMEXP"]
    if not is_traced():
        routed = RoutedFlex.of(qkv, scale, reason or mods)
        if (result := find_attention(handle).route(routed, prompt, want_lse)) is None:
            return call.run_torch()
        out, lse = result.out, _lse_or_empty(qkv[0], result.lse)
    elif reason:
        # The kernel needs the op's result, so no pass drops the op.
        mask = list(call.block_mask)
        mask[2] = _passed_on(call.query.detach(), call.key.detach(), mask[2], reason, handle)
        return call._replace(block_mask=tuple(mask)).run_torch()
    else:
        is_bshd = is_transposed_bshd(qkv[0])
        out, lse = _routed(*qkv, scale, *_flatten(mods), handle, *prompt, want_lse, is_bshd)
        out = out.transpose(1, 2) if is_bshd else out
    if want_lse and options.get("BACKEND") != "FLASH":  # The operator's is in base 2.
        lse = lse / math.log(2)
    return out, lse, torch.empty_like(lse)


def _fallback_reason(call: SdpaCall, options: Flat, mods: Mods, limits: Limits) -> str | None:
    if is_too_short(call, limits.min_tokens):
        return TOO_SHORT
    if options.get("OUTPUT_MAX"):
        return "it asks for max_scores, which sparge does not return"
    reason = call.fallback_reason(must_be_ours=True)  # The router asks about checkpoints.
    return reason or mods.fallback_reason(call.query, limits.takes_score_mod)


def _lse_or_empty(q: Tensor, lse: Tensor | None) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32) if lse is None else lse.contiguous()


def _flatten(mods: Mods) -> list[Any]:
    flat: list[Any] = []
    for graph, buffers in (mods[0:2], mods[2:4]):
        if graph is not None:
            _GRAPHS[graph.code] = graph
        tensors = [x if isinstance(x, Tensor) else None for x in buffers]
        numbers = [0 if isinstance(x, Tensor) else x for x in buffers]
        flat += [graph and graph.code, tensors, numbers]
    return [*flat, list(mods.lists), list(mods.block_size)]


def _read_mods(flat: Flat) -> Mods:
    def read(name: str) -> tuple[Any, Sequence[Any]]:
        pairs = zip(flat[f"{name}_tensors"], flat[f"{name}_numbers"], strict=True)
        return flat[name] and _GRAPHS[flat[name]], [n if x is None else x for x, n in pairs]

    return Mods(*read("score_mod"), *read("mask_mod"), flat["lists"], flat["block_size"])


def _run(flat: Flat) -> tuple[Tensor, Tensor]:
    """torch's kernel was not compiled, so a call that the router passes on is computed exactly."""
    q, k, v, mods = flat["query"], flat["key"], flat["value"], _read_mods(flat)
    call, result = RoutedFlex.of((q, k, v), flat["scale"], mods), None
    with torch._C._EnableTorchFunction():  # The tracer needs it, and a caller may have it off.
        if (attention := find_attention(flat["handle"])) is not None:
            result = attention.route(call, pick(Prompt, flat), flat["want_lse"])
        else:
            warn_of_fallback(OUTLIVED)
        out, lse, _ = result or run_sparge(call, None, mods.parse(q, k.shape[2]), flat["want_lse"])
    return (out.transpose(1, 2) if flat["is_bshd"] else out).contiguous(), _lse_or_empty(q, lse)


def _fake(flat: Flat) -> tuple[Tensor, Tensor]:
    q = flat["query"].transpose(1, 2) if flat["is_bshd"] else flat["query"]
    return q.new_empty((*q.shape[:3], flat["value"].shape[3])), _lse_or_empty(flat["query"], None)


def _count_passed_on(flat: Flat) -> Tensor:
    if (attention := find_attention(flat["handle"])) is not None:
        qkv = flat["query"], flat["key"], flat["key"]
        attention.route(RoutedFlex.of(qkv, None, flat["reason"]), NO_PROMPT)
    return _copy_counts(flat)


def _copy_counts(flat: Flat) -> Tensor:
    return flat["counts"].clone(memory_format=torch.contiguous_format)


_PARAMETERS = (
    "Tensor query, Tensor key, Tensor value, float scale, "
    "str? score_mod, Tensor?[] score_mod_tensors, SymInt[] score_mod_numbers, "
    "str? mask_mod, Tensor?[] mask_mod_tensors, SymInt[] mask_mod_numbers, "
    "Tensor?[] lists, SymInt[] block_size, Tensor handle, SymInt prefix, SymInt suffix, "
    "Tensor? is_prompt, bool want_lse, bool is_bshd"
)
_routed = define_op("routed_flex_attention", _PARAMETERS, 2, _run, _fake, **OP_TAGS)
_passed_on = define_op(
    "passed_on_flex_attention",
    "Tensor query, Tensor key, Tensor counts, str reason, Tensor handle",
    1,
    _count_passed_on,
    _copy_counts,
    **OP_TAGS,
)
