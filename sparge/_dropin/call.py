"""One call to torch's SDPA: whether sparge supports it, and running it in sparge or in torch."""

import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

import sparge._attention.api
from sparge._classify.api import tables_of_call
from sparge._classify.token_mask import TokenMask
from sparge._core.arrays import dtype_name, with_four_axes
from sparge._core.derivatives import is_differentiated, is_differentiated_otherwise
from sparge._core.dtypes import GPU_DTYPES, HOST_DTYPES
from sparge._core.errors import SlowPathWarning
from sparge._core.shapes import MAX_DIM, MAX_SCALE
from sparge._core.torch_modes import autocast, is_in_graph, is_traced
from sparge._dropin.checkpointing import is_checkpointed, refuse_reentrant_recomputation
from sparge._dropin.devices import device_reason, lacks, trains_on
from sparge._dropin.mask_cache import MaskCache, counts_changes
from sparge._masks.dense import (
    PAIRS,
    ParsedMask,
    is_causal_bias,
    parse_causal_bias,
    parse_dense_mask,
)
from sparge._runtime.operands import asked_loop

_PLAIN_TYPES = Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor  # Tracers use the last two.
NEEDS_GRADIENT = (
    "it needs a gradient. For inference, run it under torch.no_grad(). To train sparsely, pass "
    'train=True, or to scaled_dot_product_attention a selector with granularity="block"'
)
LACKS_GRADIENT = (
    "it needs a gradient that sparge lacks: of its mask, of flex_attention, in forward mode, by "
    "torch.func, or on this GPU's back end. For inference, run it under torch.no_grad()"
)
IS_CHECKPOINTED = (
    "a backward pass may compute it again, as in checkpointing. For inference, run the model under "
    "torch.no_grad()"
)
NO_TOKEN_MASKS = (
    "its mask is more than padding, a causal mask and a window, and this GPU's main loop takes no "
    "other. See sparge-doctor"
)
_PARSED_MASKS = MaskCache()


class SdpaCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, under torch's names."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def run_torch(self) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            *self[:6], scale=self.scale, enable_gqa=self.enable_gqa
        )

    def after_autocast(self) -> "SdpaCall":
        q, k, v = autocast(self[:3])
        return SdpaCall(q, k, v, *self[3:])

    def with_whole_batch(self) -> "SdpaCall":
        """K and V with a batch of 1 become views with q's."""
        q, k, v = self[:3]
        if q.ndim != 4 or q.shape[0] == k.shape[0] == v.shape[0]:
            return self
        k, v = [x.expand(q.shape[0], -1, -1, -1) for x in (k, v)]
        return SdpaCall(q, k, v, *self[3:])

    @property
    def has_float_mask(self) -> bool:
        mask = self.attn_mask
        return mask is not None and not is_causal_bias(mask) and mask.is_floating_point()

    def has_backward(self) -> bool:
        """On its device, for a call that has no other reason to fall back."""
        q = self.query
        return _kernel_reason(self) is None and trains_on(q.device, dtype_name(q.dtype))

    def fallback_reason(self, must_be_ours: bool = False, trains: bool = False) -> str | None:
        """Why the call must fall back, whatever its mask holds. This reads no value of q, k or v.

        Args:
            must_be_ours: The caller sees to it that two runs cannot differ.
            trains: Its blocks have a backward pass.
        """
        reason = op_fallback_reason(self, trains) or _kernel_reason(self)
        if trains and not reason and not self.has_backward():
            reason = LACKS_GRADIENT if is_differentiated(self[:3]) else None
        elif trains and not self.has_float_mask:  # One may need a gradient in the second run alone.
            return reason
        if must_be_ours:
            return reason
        if not torch.compiler.is_dynamo_compiling():
            return reason or (IS_CHECKPOINTED if is_checkpointed() else None)
        if reason in (NEEDS_GRADIENT, LACKS_GRADIENT) and not _kernel_reason(self):
            refuse_reentrant_recomputation()
        return reason

    def parse_mask(self) -> ParsedMask | str:
        """The mask as options of `attention`, or why the call must fall back."""
        q, mask, sk = self.query, self.attn_mask, self.key.shape[-2]
        if mask is None:
            return ParsedMask({"is_causal": self.is_causal})
        if is_causal_bias(mask):
            return parse_causal_bias(mask, q.shape[-2], sk)
        in_graph = is_in_graph(q) or is_in_graph(mask)
        if in_graph or not counts_changes(mask):
            return if_supported(parse_dense_mask(mask, q, sk, in_graph, is_reused=False), q.device)
        key = q.shape[:-1], sk, q.device, asked_loop("auto")
        return _PARSED_MASKS.get(mask, key, lambda alias: _parse_for_reuse(alias, q, sk))


def if_supported(parsed: ParsedMask | str, device: torch.device) -> ParsedMask | str:
    has_token_mask = not isinstance(parsed, str) and parsed.has_token_mask
    return NO_TOKEN_MASKS if has_token_mask and lacks(device, "token masks") else parsed


def _parse_for_reuse(mask: Tensor, q: Tensor, sk: int) -> ParsedMask | str:
    """It also classifies a mask that stays a tensor, without `token_mask`'s wait for the device."""
    parsed = if_supported(parse_dense_mask(mask, q, sk, in_graph=False, is_reused=True), q.device)
    if isinstance(parsed, str) or (tensor := parsed.options.get("attn_mask")) is None:
        return parsed
    shape = tensor.shape[0], tensor.shape[1], q.shape[-2], sk
    tables = tables_of_call(shape, q.device, "auto", None, tensor, None)
    return ParsedMask(parsed.options | {"attn_mask": TokenMask(shape, None, tables)})


class SdpaResult(NamedTuple):
    out: Tensor  # In the shape that torch's SDPA returns
    lse: Tensor | None
    stats: Any


def op_fallback_reason(call: SdpaCall, trains: bool = False) -> str | None:
    """The reasons that rule out even our custom op, which could otherwise fall back by itself."""
    q, k, v, mask = call[:4]
    tensors = (q, k, v) if mask is None or is_causal_bias(mask) else (q, k, v, mask)
    if any([type(x) not in _PLAIN_TYPES or x.is_nested for x in tensors]):
        return "a tensor is nested or of a subclass. Pass plain tensors"
    for number in call.scale, call.dropout_p:
        if type(number) in _PLAIN_TYPES and is_in_graph(number):
            return "its scale or dropout_p is a tensor that cannot be read here. Pass a number"
    if call.dropout_p:
        return "it has dropout. For inference, call model.eval()"
    if reason := _shape_reason([tuple(x.shape) for x in tensors], call.enable_gqa):
        return reason
    if torch._C._are_functorch_transforms_active() and torch.compiler.is_dynamo_compiling():
        return "torch.func transforms it in compiled code. Move the transform outside"
    if not is_differentiated(tensors):
        return None
    if is_differentiated_otherwise(tensors) or is_differentiated(tensors[3:]):
        return LACKS_GRADIENT
    return None if trains else NEEDS_GRADIENT


def _shape_reason(shapes: list[tuple[int, ...]], enable_gqa: bool) -> str | None:
    """Of q, k, v and perhaps a mask."""
    q, k, v = shapes[:3]
    if not 2 <= len(q) == len(k) == len(v) <= 4 or any([n == 0 for x in shapes for n in x]):
        return "q, k and v are empty, or do not each have two, three or four axes"
    heads_fit = len(q) == 2 or q[-3] == k[-3] or k[-3] == 1
    heads_fit = heads_fit or (enable_gqa and q[-3] % k[-3] == 0)
    batches_fit = len(q) < 4 or ((k[0] == q[0] or k[0] == 1) and (v[0] == q[0] or v[0] == 1))
    if not heads_fit or not batches_fit or k[-3:-1] != v[-3:-1]:
        return "q, k and v do not agree in batch or heads. Expand them first"
    return None


def _kernel_reason(call: SdpaCall) -> str | None:
    q, k, v = call[:3]
    device, dtype = q.device, q.dtype
    if not (device == k.device == v.device and dtype == k.dtype == v.dtype):
        return "q, k and v differ in device or dtype"
    if reason := device_reason(device):
        return reason
    if dtype_name(dtype) not in (HOST_DTYPES if q.is_cpu else GPU_DTYPES):
        return f"it is in {dtype_name(dtype)}. Run the model in bfloat16 or float16"
    if any([n % 8 != 0 or n > MAX_DIM for n in (q.shape[-1], v.shape[-1])]):
        return f"its head size is not a multiple of 8 up to {MAX_DIM}"
    if call.is_causal and call.attn_mask is not None:
        return "it has both is_causal and attn_mask. Join them into one mask"
    if call.scale is not None and not abs(call.scale) <= MAX_SCALE:
        return "its scale is not finite in float32"
    if is_traced() and _exports_onnx():
        return "ONNX has no operator for sparge"
    return None


@torch.compiler.assume_constant_result
def _exports_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@torch.compiler.assume_constant_result  # So it warns while torch traces, and breaks no graph.
def warn_of_fallback(reason: str) -> bool:
    warnings.warn(f"sparge passes an attention call on: {reason}.", SlowPathWarning, stacklevel=1)
    return True


def is_transposed_bshd(q: Tensor) -> bool:
    """Whether q is a transposed BSHD tensor. If so, the output must be one too, as in torch."""
    return q.ndim == 4 and q.stride(1) < q.stride(2)


def run_sparge(
    call: SdpaCall, blocks: Any, mask: ParsedMask, want_lse: bool = False, want_stats: bool = False
) -> SdpaResult:
    """Computes the call with `sparge.attention`. `mask` replaces the call's own mask."""
    options, queries = mask
    if PAIRS in options:
        options = {name: x for name, x in options.items() if name != PAIRS}
    axes, is_bshd = call.query.ndim, is_transposed_bshd(call.query)
    q, k, v = call.with_whole_batch()[:3]
    if is_bshd or axes < 4:  # Otherwise skip the views: each costs as much as an allocation.
        q, k, v = (x.transpose(1, 2) if is_bshd else with_four_axes(x) for x in (q, k, v))
    results: Any = sparge._attention.api.attention(
        q,
        k,
        v,
        blocks,
        scale=call.scale,
        layout="BSHD" if is_bshd else "BHSD",
        return_lse=want_lse,
        return_stats=want_stats,
        **options,
    )
    results = results if want_lse or want_stats else [results]
    out = results[0].transpose(1, 2) if is_bshd else results[0]
    lse = results[1] if want_lse else None
    if queries is not None:
        fill = out.masked_fill if out.requires_grad else out.masked_fill_
        out = fill(~queries[:, None, :, None], 0)
        lse = None if lse is None else lse.masked_fill(~queries[:, None], -torch.inf)
    out = out[(0,) * (4 - axes)] if axes < 4 else out
    return SdpaResult(out, lse, results[-1] if want_stats else None)
