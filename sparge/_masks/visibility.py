"""A `MaskSpec` as one `host_ref.Mask` for each sequence. Reading it waits for the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.mask import Mask
from sparge._core.arrays import Array, is_array, is_tensor, to_numpy
from sparge._core.checks import ScalarOrArray, read_values
from sparge._core.shapes import MAX_TOKENS, to_bhsd
from sparge._masks.spec import MaskSpec
from sparge._masks.tables import MaskTables
from sparge._masks.varlen import padded_length


class SubBatch(NamedTuple):
    """What one call to `host_ref` computes: a whole batch, or one varlen sequence."""

    sequences: slice  # Of a map or an order
    queries: slice  # Of the tokens
    keys: slice
    masks: list[Mask]


class Visibility(NamedTuple):
    """A mask on tensors of these sizes."""

    batch: int
    sq: int
    sk: int
    mask: MaskSpec

    @classmethod
    def of(cls, q: Array, k: Array, layout: str, mask: MaskSpec) -> "Visibility":
        (batch, _, sq, _), (_, _, sk, _) = to_bhsd(q.shape, layout), to_bhsd(k.shape, layout)
        return cls(batch, sq, padded_length(mask.max_seqlen_k, sk) if mask.is_paged else sk, mask)

    def map_arrays(self, change: Callable[[Array], Array]) -> "Visibility":
        fields: list[Any] = [change(x) if is_array(x) else x for x in self.mask]
        fields[-1] = self.mask.token_mask and self.mask.token_mask.map_arrays(change)
        return Visibility(self.batch, self.sq, self.sk, MaskSpec(*fields))

    def as_dict(self) -> dict[str, Any]:
        """The form in which a map stores it."""
        masks = self.mask._asdict()
        if tables := masks.pop("token_mask"):
            masks["mask_blocks"] = tables.blocks
        diagonal = {name: masks.pop(name) for name in ("is_causal", "q_offset")}
        return {"batch": self.batch, "sq": self.sq, "sk": self.sk, **diagonal, "masks": masks}

    @classmethod
    def from_dict(cls, batch: int, sq: int, sk: int, masks: dict, **diagonal: Any) -> "Visibility":
        masks = dict(masks)
        tables = MaskTables(masks.pop("mask_blocks")) if "mask_blocks" in masks else None
        return cls(batch, sq, sk, MaskSpec(**diagonal, **masks, token_mask=tables))

    def sub_batches(self) -> list[SubBatch]:
        batch, sq, sk, spec = self
        if spec.cu_seqlens_q is None:
            masks = self._masks([sq] * batch, list(self._kept_keys(batch)))
            return [SubBatch(slice(0, batch), slice(0, sq), slice(0, sk), masks)]

        queries = _spans(spec.cu_seqlens_q, spec.max_seqlen_q, sq)
        if spec.is_paged:
            lengths = _integers(sk if spec.kv_lens is None else spec.kv_lens, len(queries))
            keys = [slice(0, int(n)) for n in lengths.clip(0, sk)]
            kept = [row[x] for row, x in zip(self._kept_keys(len(keys)), keys, strict=True)]
        else:
            keys = _spans(spec.cu_seqlens_k, spec.max_seqlen_k, sk)
            kept = [np.ones(x.stop - x.start, bool) for x in keys]
        masks = self._masks([x.stop - x.start for x in queries], kept)
        return [SubBatch(slice(b, b + 1), queries[b], keys[b], [x]) for b, x in enumerate(masks)]

    def _kept_keys(self, batch: int) -> NDArray:
        kept, spec = np.ones((batch, self.sk), bool), self.mask
        if spec.kv_lens is not None:
            kept &= np.arange(self.sk) < _integers(spec.kv_lens, batch)[:, None]
        if spec.key_padding_mask is not None:
            kept &= to_numpy(spec.key_padding_mask)
        return kept

    def _masks(self, lengths: list[int], kept: list[NDArray]) -> list[Mask]:
        """From each sequence's queries and kept keys."""
        spec, batch = self.mask, len(lengths)
        token_masks: list[Any] = [()] * batch
        if spec.token_mask:
            sq = padded_length(spec.max_seqlen_q, self.sq)
            sk = padded_length(spec.max_seqlen_k, self.sk)
            token_masks = spec.token_mask.head_masks(batch, sq, sk)
        return [
            Mask(lengths[b], kept[b], spec.is_causal, int(offset), spec.window, token_masks[b])
            for b, offset in enumerate(_integers(spec.q_offset, batch))
        ]


def remember_mask(q: Array, k: Array, layout: str, mask: MaskSpec) -> Visibility | None:
    """With copies of its arrays: a density may be read after the caller has changed them."""
    if not mask.is_positional and not mask.has_lengths:
        return None
    tables = mask.token_mask and MaskTables(mask.token_mask.blocks)  # Nothing changes these.
    visibility = Visibility.of(q, k, layout, mask._replace(token_mask=None) if tables else mask)
    if mask.has_lengths or is_tensor(mask.q_offset):
        visibility = visibility.map_arrays(lambda x: x.clone() if is_tensor(x) else x.copy())
    if tables is None:
        return visibility
    return visibility._replace(mask=visibility.mask._replace(token_mask=tables))


def _integers(values: ScalarOrArray, count: int) -> NDArray:
    """Values beyond any length all mean the same, so they are cut to a size that cannot wrap."""
    clipped = np.clip(read_values(values), -MAX_TOKENS, MAX_TOKENS).astype(np.int64)
    return np.broadcast_to(clipped, count)


def _spans(cu_seqlens: ScalarOrArray, max_seqlen: int | None, tokens: int) -> list[slice]:
    """The values of a GPU tensor were not checked, so they are clamped as in the kernels."""
    edges = np.clip(read_values(cu_seqlens), 0, tokens).astype(int)
    lengths = np.clip(np.diff(edges), 0, padded_length(max_seqlen, tokens))
    return [slice(int(x), int(x + n)) for x, n in zip(edges, lengths, strict=False)]
