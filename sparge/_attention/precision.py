"""`precision="auto"`: 8 bits where an estimate from the shapes says that they are quicker.

They save time for each pair of a query and a kept key, and quantizing costs time for each token.
The choice is made before the call becomes a torch op, so torch.compile traces this module.
"""

from collections.abc import Sequence

from host_ref.geometry import NO_WINDOW
from sparge._attention.args import AttentionArgs
from sparge._attention.blocks import UNKNOWN_DENSITY, Blocks
from sparge._attention.gains import Gain, find_gain
from sparge._core.arrays import Array, dtype_name, is_compiling, place_of
from sparge._core.checks import check_choice, count_values
from sparge._core.dtypes import GPU_DTYPES
from sparge._core.shapes import LAYOUTS, to_bhsd
from sparge._core.torch_modes import needs_gradient
from sparge._masks.spec import MaskSpec
from sparge._runtime.operands import BACKENDS

# In the time that a pair takes in 16 bits: quantizing one token of Q, K or V, and its launches
COST_OF_TOKEN, COST_OF_LAUNCHES = 330, 50_000_000


def choose_precision(
    operands: Sequence[Array], blocks: Blocks | None, args: AttentionArgs
) -> str | None:
    """None for 16 bits. That includes any call that `attention` goes on to refuse."""
    q, k, v = operands
    places = [place_of(name, x) for name, x in zip("qkv", operands, strict=True)]
    if not _is_plain(operands, args):
        return None
    check_choice("backend", args.backend, BACKENDS)
    find = find_gain
    if is_compiling():
        from sparge._attention.torch_args import traced_find_gain as find
    if (found := find(places[0], args.backend)) is None:
        return None
    gain = Gain(*found)
    if not all(gain.least_dim <= x.shape[3] <= gain.most_dim for x in (q, v)):
        return None

    (batch, q_heads, sq, _), (_, kv_heads, sk, _) = (to_bhsd(x.shape, args.layout) for x in (q, k))
    queries, visible = batch * q_heads * sq, _visible_keys(args.mask, sq, sk)
    cost = COST_OF_TOKEN * (queries + 2 * batch * kv_heads * sk) + COST_OF_LAUNCHES
    saving = 1 - (1 if blocks is None else blocks._growth_under(gain.precision)) / gain.speedup
    if saving * queries * visible <= cost:  # So a small call never counts a map's blocks.
        return None
    keys = visible if blocks is None else blocks._keys_in_blocks(visible)
    return gain.precision if saving * queries * keys > cost else None


def _is_plain(operands: Sequence[Array], args: AttentionArgs) -> bool:
    """Any other call needs the true exponential, a copy of its pages, or a second forward pass."""
    tables = args.mask.token_mask
    if args.softcap or args.score_mod or (tables is not None and tables.bias is not None):
        return False
    if args.block_table is not None or (args.scale is not None and args.scale <= 0):
        return False
    are_16_bits = all(x.ndim == 4 and dtype_name(x.dtype) in GPU_DTYPES for x in operands)
    return are_16_bits and args.layout in LAYOUTS and not needs_gradient([*operands, args.sinks])


def _visible_keys(mask: MaskSpec, sq: int, sk: int) -> float:
    """For the mean query."""
    sequences = 1 if mask.cu_seqlens_q is None else count_values(mask.cu_seqlens_q) - 1
    keys = sk / sequences
    if mask.is_causal:
        is_at_start = type(mask.q_offset) is int and mask.q_offset <= 0
        keys = min(keys, sq / sequences) / 2 if is_at_start else keys / 2
    left, right = mask.window[0], 0 if mask.is_causal else mask.window[1]
    if left is not None and right is not None:
        keys = min(keys, left + right)
    elif not mask.is_causal and mask.window != NO_WINDOW:
        keys /= 2
    return keys if mask.token_mask is None else keys * UNKNOWN_DENSITY
