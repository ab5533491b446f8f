"""Replaces the masks of transformers with descriptions, so that no `[Sq, Sk]` mask is built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from host_ref.geometry import NO_WINDOW, Window
from sparge._core.torch_modes import is_in_graph, is_traced
from sparge._masks.dense import ParsedMask, parse_key_ranges
from sparge.integrations._transformers_ranges import find_ranges, find_window

NOT_A_TENSOR = (
    "This model works on its mask itself, or has attention code of its own, but sparge builds no "
    'mask. Load it with attn_implementation="sdpa" and use sparge.patch, or with "eager".'
)


@dataclass(frozen=True)
class LazyMask:
    """The parameters of a mask. transformers takes it for a finished 4D mask."""

    shape: tuple[int, int, int, int]
    is_causal: bool
    used: int  # The keys beyond these are a static cache's empty slots.
    keys: Tensor | None = None  # bool [B, used]
    q_offset: int | Tensor = 0  # The key on the first query's diagonal
    window: Window = NO_WINDOW
    cached: int | Tensor = 0  # The tokens before the first query, even if evicted from the window
    ranges: Tensor | None = None  # [B or 1, Sq, 2], as `key_ranges`
    parsed: ParsedMask | None = None  # With ranges: the cheapest options for the whole mask
    ndim = 4

    @classmethod
    def unmasked(cls, query: Tensor, key: Tensor, is_causal: bool) -> "LazyMask":
        """The meaning of `mask=None`: a single query sees all keys, else causal is top-left."""
        sq, sk = query.shape[2], key.shape[2]
        cached = sk - 1 if is_causal and sq == 1 else 0
        used = min(cached + sq, sk) if is_causal else sk
        return cls((1, 1, sq, sk), is_causal, used, q_offset=cached, cached=cached)

    def parse(self) -> ParsedMask:
        """For a single query, `keys` is the whole mask."""
        if self.parsed is not None:
            return self.parsed
        options: dict[str, Any] = {"key_padding_mask": self.keys}
        if self.shape[2] != 1 and (self.is_causal or self.window != NO_WINDOW):
            options["is_causal"], options["window_size"] = self.is_causal, self.window
            options["q_offset"] = self.q_offset
        return ParsedMask(options)

    def build(self, device: torch.device) -> Tensor:
        """The dense mask, for a fallback to SDPA."""
        _, _, sq, sk = self.shape
        keys = torch.arange(sk, device=device)[None, None, None]
        mask = keys < self.used
        if self.keys is not None:
            mask = torch.nn.functional.pad(self.keys, (0, sk - self.used))[:, None, None]
        if self.ranges is not None:
            bounds = self.ranges[:, None]
            mask = mask & (keys >= bounds[..., :1]) & (keys < bounds[..., 1:])
        diagonal = torch.arange(sq, device=device)[:, None] + self.q_offset
        left, right = self.window[0], 0 if self.is_causal else self.window[1]
        if sq != 1 and left is not None:
            mask = mask & (keys >= diagonal - left)
        return mask if sq == 1 or right is None else mask & (keys <= diagonal + right)

    def to(self, device: Any, non_blocking: bool = False) -> "LazyMask":
        """For a model that is spread over several devices."""
        if isinstance(device, torch.dtype):
            return self

        def move(x: Any) -> Any:
            return x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x

        if (parsed := self.parsed) is not None:
            options = {name: move(x) for name, x in parsed.options.items()}
            parsed = ParsedMask(options, move(parsed.active_queries))
        moved = {name: move(getattr(self, name)) for name in ("keys", "q_offset", "ranges")}
        return replace(self, **moved, parsed=parsed)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A mask's {name} is asked for. {NOT_A_TENSOR}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(NOT_A_TENSOR)

    __getitem__ = __add__ = __mul__ = __rsub__ = __invert__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any) -> NoReturn:
        raise ValueError(NOT_A_TENSOR)  # An operator would swallow a TypeError.


@torch.compiler.assume_constant_result
def follows_sdpa(config_class: type) -> bool:
    """Whether layers use `is_causal` when they get no mask. Otherwise no mask means non-causal."""
    return _all_models_follow_sdpa(config_class)


@cache
def _all_models_follow_sdpa(config_class: type) -> bool:
    kinds = [PreTrainedModel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    models = [kind for kind in kinds if kind.config_class is config_class]
    return bool(models) and all(x._supports_sdpa and x._supports_attention_backend for x in models)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **others: Any,
) -> LazyMask | Tensor | None:
    """Replaces `sdpa_mask`, and falls back to it for a mask function that it does not know."""
    if isinstance(attention_mask, LazyMask):  # `generate` builds a static cache's mask early.
        return attention_mask
    is_like_sdpa = follows_sdpa(type(others.get("config")))
    shape, pattern = (batch_size, 1, q_length, kv_length), _pattern(mask_function, others)
    if not is_like_sdpa:
        others["allow_is_causal_skip"] = False
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    given = {"q_offset": q_offset, "kv_offset": kv_offset, "mask_function": mask_function}
    if hasattr(others.get("config"), "index_topk"):  # It joins its chosen keys to an additive mask.
        return _build(False, **sizes, **given, attention_mask=attention_mask, **others)
    found = None
    if pattern is None and q_length != 1 and is_like_sdpa:
        queries = torch.arange(q_length, device=others.get("device"))[None] + q_offset
        found = None if is_in_graph(queries) else find_ranges(mask_function, queries)
        pattern = None if found is None else (found.is_causal, NO_WINDOW)
    if pattern is None or q_length == 1:
        is_boolean = is_like_sdpa or q_length == 1
        mask = _build(is_boolean, **sizes, **given, attention_mask=attention_mask, **others)
        if mask is None or q_length != 1:
            return mask
        # A static cache updates its length in place, so its offset is copied.
        is_causal, diagonal = pattern is not None and pattern[0], q_offset - kv_offset
        return LazyMask(shape, is_causal, kv_length, mask[:, 0, 0], diagonal, cached=q_offset + 0)

    is_causal, window = pattern
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone() if is_in_graph(q_offset) else int(q_offset)
    diagonal, used = q_offset - kv_offset, kv_length
    if is_causal and not isinstance(diagonal, Tensor):
        used = min(diagonal + q_length, kv_length)
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keys is not None:
        keys = keys[:, kv_offset : kv_offset + used].bool()
        keys = keys if is_in_graph(keys) or not keys.all() else None
    ranges, parsed, is_plain = None, None, keys is None and window == NO_WINDOW
    if found is not None:
        ranges = torch.stack(torch.broadcast_tensors(found.first, found.stop), 2)[:batch_size]
        ranges = (ranges - kv_offset).clamp(0, used)
        kept = ranges.new_ones((1, used), dtype=torch.bool) if keys is None else keys
        parsed = parse_key_ranges(ranges, kept)
        plain = {"is_causal": True, "q_offset": 0} if is_causal else {}
        is_plain = parsed.active_queries is None and parsed.options == plain
    may_skip = others.get(f"allow_is_{'causal' if is_causal else 'bidirectional'}_skip")
    if is_plain and may_skip and (not is_causal or (isinstance(diagonal, int) and diagonal == 0)):
        return None  # Some models modify any mask that is not None.
    return LazyMask(shape, is_causal, used, keys, diagonal, window, q_offset, ranges, parsed)


def _build(is_boolean: bool, **arguments: Any) -> Tensor | None:
    build = masking_utils.sdpa_mask if is_boolean else masking_utils.eager_mask
    if is_traced():
        return build(**arguments)
    with torch.inference_mode(False):  # The layers then share one reading of it.
        return build(**arguments)


def _pattern(function: Callable[..., Any], others: dict[str, Any]) -> tuple[bool, Window] | None:
    """Whether a mask function is causal, and its window. `None` for any other pattern."""
    if function is masking_utils.causal_mask_function:
        return True, NO_WINDOW
    if function is masking_utils.bidirectional_mask_function:
        return False, NO_WINDOW
    if (size := others.get("local_size")) is None:
        return None
    if not torch.compiler.is_dynamo_compiling():
        return find_window(function)
    # torch.compile cannot look into a closure. But a mask that may be skipped has no overlay.
    if getattr(others.get("config"), "attention_chunk_size", None) == size:
        return None
    if others.get("allow_is_causal_skip"):
        return True, (size - 1, None)
    return (False, (size, size)) if others.get("allow_is_bidirectional_skip") else None
