"""Packing a cache into an FP8 format."""

import sys

from host_ref import mla_cache
from host_ref.mla_cache import SMALLEST_SCALE, V4, V32, CacheFormat, Scales
from host_ref.quantize import E4M3_MAX
from sparge._core.arrays import Array, check_strided, dtype_name, is_tensor
from sparge._core.dtypes import HOST_DTYPES
from sparge._runtime.byte_pages import aligned_pages

_MAX = float(E4M3_MAX)


def pack_fp8_cache(tokens: Array) -> Array:
    """Floats as uint8, where they lie and with no wait for a device.

    `[..., 576]` becomes `[..., 656]`, the format of DeepSeek-V3.2. `[pages, page_size, 1, 512]`
    becomes `[pages, page_size, 1, 584]`, that of V4. Each scale is a power of two, so the values
    widen exactly.
    """
    check_strided("tokens", tokens)
    if (dtype := dtype_name(tokens.dtype)) not in HOST_DTYPES:
        raise TypeError(f"tokens is {dtype}, but must be {' or '.join(HOST_DTYPES)}. Cast it.")
    form = V4 if tuple(tokens.shape[2:]) == (1, V4.qk_dim) else V32
    if tuple(tokens.shape[-1:]) != (form.qk_dim,):
        raise ValueError(
            f"tokens has shape {list(tokens.shape)}, but its last axis must have {V32.qk_dim} "
            f"values, or it must be [pages, page_size, 1, {V4.qk_dim}]."
        )
    packed = (_pack_tensor if is_tensor(tokens) else mla_cache.pack_fp8)(tokens, form)
    return aligned_pages(packed)[:, : tokens.shape[1]] if form is V4 else packed


def _pack_tensor(tokens: Array, form: CacheFormat) -> Array:
    """As `host_ref.mla_cache.pack_fp8`."""
    torch = sys.modules["torch"]
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record pack_fp8_cache, which views floats as bytes. Pack the "
            "cache outside the traced function, or use torch.export."
        )
    tokens, columns = tokens.detach(), form.fp8_columns
    runs = tokens[..., :columns].float().unflatten(-1, (-1, form.scale_columns))
    largest = runs.abs().amax(-1, keepdim=True)
    # In bits, since a GPU's division and logarithm may round across a power of two. 448 is
    # 1.75 * 2**8, so the exponent goes up where the mantissa is over 1.75, and then down by 8.
    bits = largest.clamp(min=SMALLEST_SCALE * _MAX).view(torch.int32)
    powers = ((bits + (2**21 - 1) >> 23) - 8 << 23).view(torch.float32)
    scales = torch.where(largest.isfinite(), powers, torch.nan)
    fp8 = (runs / scales).to(torch.float8_e4m3fn).flatten(-2)
    parts = fp8, scales.flatten(-2), tokens[..., columns:].to(torch.bfloat16)
    fp8, scale_bytes, rope = (x.contiguous().view(torch.uint8) for x in parts)
    if form.scales == Scales.FLOAT:
        return torch.cat([fp8, scale_bytes, rope], -1)
    exponents = (scales.flatten(-2).view(torch.int32) >> 23).to(torch.uint8)
    fields = torch.cat([fp8, rope], -1), torch.nn.functional.pad(exponents, (0, 1))
    return torch.cat([x.flatten(1) for x in fields], 1).view(*tokens.shape[:-1], form.width)
