"""`MaskSpec`: the keys that each query sees. `host_ref.Mask` is the rule for one sequence."""

from typing import Any, NamedTuple

from host_ref.geometry import NO_WINDOW, Window
from sparge._core.arrays import Array, check_strided, dtype_name, is_tensor
from sparge._core.checks import ScalarOrArray, as_flag, as_integer, as_integers, known_values
from sparge._core.shapes import MAX_TOKENS
from sparge._masks.tables import MaskTables
from sparge._masks.varlen import as_paged, as_varlen


class MaskSpec(NamedTuple):
    """Query `i` sees the kept keys from `i + q_offset - left` to `i + q_offset + right`.

    A token mask hides more. The names of these fields are part of a map's stored format.
    """

    is_causal: bool = False  # Makes `right` 0
    q_offset: ScalarOrArray = 0
    window: Window = NO_WINDOW  # (left, right)
    kv_lens: ScalarOrArray = None
    key_padding_mask: Array | None = None  # bool [B or 1, Sk]
    cu_seqlens_q: ScalarOrArray = None
    cu_seqlens_k: ScalarOrArray = None
    max_seqlen_q: int | None = None  # With cu_seqlens, None only if that is a tensor
    max_seqlen_k: int | None = None  # Without cu_seqlens_k: the keys of a paged sequence
    token_mask: MaskTables | None = None

    @property
    def is_positional(self) -> bool:
        """Whether the position of a query decides which keys it sees."""
        return self.is_causal or self.window != NO_WINDOW or self.token_mask is not None

    @property
    def has_lengths(self) -> bool:
        """Whether the sequences are padded, varlen or paged."""
        return not (
            None is self.kv_lens is self.key_padding_mask is self.cu_seqlens_q is self.max_seqlen_k
        )

    @property
    def is_paged(self) -> bool:
        return self.cu_seqlens_k is None and self.max_seqlen_k is not None


NO_MASK, CAUSAL = MaskSpec(), MaskSpec(is_causal=True)


def as_mask(
    is_causal: Any,
    q_offset: Any,
    window_size: Any,
    kv_lens: Any,
    padding: Any,
    *varlen: Any,
    is_paged: bool = False,
) -> MaskSpec:
    """The checks that need no q and k. The arguments are in the order of the fields."""
    is_causal = is_causal is not False and as_flag("is_causal", is_causal)
    is_varlen = not (None is varlen[0] is varlen[1] is varlen[2] is varlen[3])
    has_no_offset = type(q_offset) is int and not q_offset
    if has_no_offset and not is_varlen and None is window_size is kv_lens is padding:
        return CAUSAL if is_causal else NO_MASK
    mask = MaskSpec(
        is_causal,
        0 if has_no_offset else as_integers("q_offset", q_offset),
        NO_WINDOW if window_size is None else _as_window(window_size),
        None if kv_lens is None else as_integers("kv_lens", kv_lens),
        None if padding is None else _as_padding(padding),
        *((as_paged if is_paged else as_varlen)(*varlen) if is_varlen else ()),
    )
    if is_varlen and not is_paged and not (None is kv_lens is padding):
        raise ValueError(
            f"{'key_padding_mask' if kv_lens is None else 'kv_lens'} is given with cu_seqlens, but "
            "varlen sequences have no padding. Leave it out, and pack only the keys to keep."
        )
    if not mask.is_positional and (is_tensor(mask.q_offset) or any(known_values(mask.q_offset))):
        raise ValueError(
            "q_offset moves the causal mask and the window, so it needs is_causal=True or a "
            "window_size."
        )
    return mask


def _as_padding(mask: Any) -> Array:
    check_strided("key_padding_mask", mask)
    dtype = dtype_name(mask.dtype)
    if dtype != "bool" and "int" not in dtype:
        raise TypeError(
            f"key_padding_mask is {dtype}, but must be bool or integer, with true for the keys to "
            "keep. For an additive mask pass mask == 0."
        )
    if mask.ndim != 2:
        raise ValueError(
            f"key_padding_mask has shape {list(mask.shape)}, but must be [batch, keys]. For a mask "
            "that differs between queries or heads, use attn_mask."
        )
    return mask if dtype == "bool" else mask != 0


def _as_window(value: Any) -> Window:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise TypeError(
            f"window_size is {value!r}, but must be a pair (left, right) of the keys that a query "
            "sees on each side of its own. For the last n keys pass (n - 1, 0)."
        )
    return _as_window_side(value[0]), _as_window_side(value[1])


def _as_window_side(value: Any) -> int | None:
    if value is None or (keys := as_integer("Each side of window_size", value)) == -1:
        return None
    if keys < 0:
        raise ValueError(
            f"window_size holds {keys}, but each side must be 0 or more, or -1 or None for no "
            "bound. To shift the window, pass q_offset."
        )
    return min(keys, MAX_TOKENS)  # No sequence is longer, and kernels add it in 32 bits.
