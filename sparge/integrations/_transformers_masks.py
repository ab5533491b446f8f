"""Stands in for the masks of transformers, so that none of queries by keys is built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from host_ref.geometry import NO_WINDOW, Window
from sparge._dropin.call import is_recorded

NOT_A_TENSOR = (
    "This model works on its mask itself, or has attention code of its own, but sparge builds no "
    'mask. Load it with attn_implementation="sdpa" and use sparge.patch, or with "eager".'
)


@dataclass(frozen=True)
class MaskRecipe:
    """What a mask would be built from. To transformers it is a finished one, with four axes."""

    shape: tuple[int, int, int, int]
    is_causal: bool
    used: int  # The keys beyond these are a static cache's empty slots.
    keys: Tensor | None = None  # bool [B, used]
    q_offset: int | Tensor = 0  # The first query's own key
    window: Window = NO_WINDOW
    cached: int | Tensor = 0  # The tokens before the first query, also those that left the window
    ndim = 4

    @classmethod
    def unmasked(cls, query: Tensor, key: Tensor, is_causal: bool) -> "MaskRecipe":
        """What SDPA makes of no mask: one query sees every key, and more start at the first."""
        sq, sk = query.shape[2], key.shape[2]
        cached = sk - 1 if is_causal and sq == 1 else 0
        used = min(cached + sq, sk) if is_causal else sk
        return cls((1, 1, sq, sk), is_causal, used, q_offset=cached, cached=cached)

    def options(self) -> dict[str, Any]:
        """Those of `attention`. For one query, `keys` says all."""
        options: dict[str, Any] = {"key_padding_mask": self.keys}
        if self.shape[2] != 1 and (self.is_causal or self.window != NO_WINDOW):
            options["is_causal"], options["window_size"] = self.is_causal, self.window
            options["q_offset"] = self.q_offset
        return options

    def build(self, device: torch.device) -> Tensor:
        """For SDPA, where a call is passed on."""
        _, _, sq, sk = self.shape
        keys = torch.arange(sk, device=device)[None, None, None]
        mask = keys < self.used
        if self.keys is not None:
            mask = torch.nn.functional.pad(self.keys, (0, sk - self.used))[:, None, None]
        own_keys = torch.arange(sq, device=device)[:, None] + self.q_offset
        left, right = self.window[0], 0 if self.is_causal else self.window[1]
        if sq != 1 and left is not None:
            mask = mask & (keys >= own_keys - left)
        return mask if sq == 1 or right is None else mask & (keys <= own_keys + right)

    def to(self, device: Any, non_blocking: bool = False) -> "MaskRecipe":
        """For a model that is spread over several devices."""
        if isinstance(device, torch.dtype):
            return self
        fields = {"keys": self.keys, "q_offset": self.q_offset}
        moved: dict[str, Any] = {
            name: x.to(device, non_blocking=non_blocking)
            for name, x in fields.items()
            if isinstance(x, Tensor)
        }
        return replace(self, **moved)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A mask's {name} is asked for. {NOT_A_TENSOR}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(NOT_A_TENSOR)

    __getitem__ = __add__ = __mul__ = __rsub__ = __invert__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any) -> NoReturn:
        raise ValueError(NOT_A_TENSOR)  # An operator would swallow a TypeError.


def follows_sdpa(config: Any) -> bool:
    """Whether a model says which of its layers are causal, so that it can do without that mask.

    To any other, no mask means that all see all.
    """
    return _follows_sdpa(type(config))


@torch.compiler.assume_constant_result
def _follows_sdpa(config_class: type) -> bool:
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
) -> MaskRecipe | Tensor | None:
    """Takes the place of `sdpa_mask`, to which it leaves any pattern that sparge lacks."""
    if isinstance(attention_mask, MaskRecipe):  # `generate` makes a static cache's mask ahead.
        return attention_mask
    is_like_sdpa = follows_sdpa(others.get("config"))
    if not is_like_sdpa:
        others["allow_is_causal_skip"] = False
    shape, pattern = (batch_size, 1, q_length, kv_length), _pattern(mask_function, others)
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    given = {"q_offset": q_offset, "kv_offset": kv_offset, "mask_function": mask_function}
    if pattern is None or q_length == 1:
        is_boolean = is_like_sdpa or q_length == 1
        build = masking_utils.sdpa_mask if is_boolean else masking_utils.eager_mask
        mask = build(**sizes, **given, attention_mask=attention_mask, **others)
        if mask is None or q_length != 1:
            return mask
        # A static cache counts in place, so its offset is copied.
        is_causal, own_key = pattern is not None and pattern[0], q_offset - kv_offset
        return MaskRecipe(shape, is_causal, kv_length, mask[:, 0, 0], own_key, cached=q_offset + 0)

    is_causal, window = pattern
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone() if is_recorded(q_offset) else int(q_offset)
    own_key, used = q_offset - kv_offset, kv_length
    if is_causal and not isinstance(own_key, Tensor):
        used = min(own_key + q_length, kv_length)
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keys is not None:
        keys = keys[:, kv_offset : kv_offset + used].bool()
        keys = keys if is_recorded(keys) or not keys.all() else None
    if keys is None and window == NO_WINDOW:  # Some models work on their mask, unless it is None.
        may_skip = others.get(
            "allow_is_causal_skip" if is_causal else "allow_is_bidirectional_skip"
        )
        if may_skip and (not is_causal or (isinstance(own_key, int) and own_key == 0)):
            return None
    return MaskRecipe(shape, is_causal, used, keys, own_key, window, q_offset)


def _pattern(function: Callable[..., Any], others: dict[str, Any]) -> tuple[bool, Window] | None:
    """Whether a mask function is causal, and its window. `None` if it is anything more."""
    if function is masking_utils.causal_mask_function:
        return True, NO_WINDOW
    if function is masking_utils.bidirectional_mask_function:
        return False, NO_WINDOW
    if (size := others.get("local_size")) is None:
        return None
    if _is_built_like(function, masking_utils.sliding_window_causal_mask_function(size)):
        return True, (size - 1, None)
    if _is_built_like(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return False, (size, size)
    return None


def _is_built_like(x: Any, model: Any) -> bool:
    """Mask functions are closures. Two are the same if their code is, and what they close over."""
    if isinstance(model, tuple):
        is_alike = isinstance(x, tuple) and len(x) == len(model)
        return is_alike and all([_is_built_like(*pair) for pair in zip(x, model, strict=True)])
    if not callable(model):
        return isinstance(x, int) and x == model
    if not callable(x) or getattr(x, "__code__", None) is not model.__code__:
        return False
    return _is_built_like(
        *[tuple([c.cell_contents for c in f.__closure__ or ()]) for f in (x, model)]
    )
