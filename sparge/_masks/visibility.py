"""The masks of a call as `host_ref` takes them. Reading them waits for the device."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.mask import Mask
from sparge._core.arrays import is_tensor, moved, to_numpy
from sparge._core.checks import ScalarOrArray, read_values
from sparge._core.shapes import MAX_TOKENS
from sparge._masks.spec import Masks, longest


class Part(NamedTuple):
    """What one call to `host_ref` computes: a whole batch, or one packed sequence."""

    sequences: slice  # Of a map or an order
    queries: slice  # Of the tokens
    keys: slice
    sights: list[Mask]


class Visibility(NamedTuple):
    batch: int  # Of the tensors, as are the next two
    sq: int
    sk: int
    is_causal: bool
    q_offset: ScalarOrArray
    masks: Masks

    def to(self, device: Any) -> "Visibility":
        def move(x: Any) -> Any:
            return moved(x, device) if is_tensor(x) or isinstance(x, np.ndarray) else x

        return self._replace(q_offset=move(self.q_offset), masks=Masks(*map(move, self.masks)))

    def as_dict(self) -> dict[str, Any]:
        """The names of these fields and of the masks' are part of a map's stored format."""
        return self._asdict() | {"masks": self.masks._asdict()}

    @classmethod
    def from_dict(cls, masks: dict[str, Any], **others: Any) -> "Visibility":
        return cls(masks=Masks(**masks), **others)

    def parts(self) -> list[Part]:
        masks = self.masks
        if masks.cu_seqlens_q is None:
            kept = np.ones((self.batch, self.sk), bool)
            if masks.kv_lens is not None:
                kept &= np.arange(self.sk) < _integers(masks.kv_lens, self.batch)[:, None]
            if masks.key_padding_mask is not None:
                kept &= to_numpy(masks.key_padding_mask)
            sights = [
                Mask(self.sq, flags, self.is_causal, int(offset), masks.window)
                for flags, offset in zip(kept, _integers(self.q_offset, self.batch), strict=True)
            ]
            return [Part(slice(0, self.batch), slice(0, self.sq), slice(0, self.sk), sights)]

        queries = _spans(masks.cu_seqlens_q, masks.max_seqlen_q, self.sq)
        keys = _spans(masks.cu_seqlens_k, masks.max_seqlen_k, self.sk)
        parts = []
        for b, offset in enumerate(_integers(self.q_offset, len(queries))):
            sq, sk = (span.stop - span.start for span in (queries[b], keys[b]))
            sight = Mask(sq, np.ones(sk, bool), self.is_causal, int(offset), masks.window)
            parts.append(Part(slice(b, b + 1), queries[b], keys[b], [sight]))
        return parts


def _integers(series: ScalarOrArray, count: int) -> NDArray:
    """Values beyond any length all mean the same, so they are cut to a size that cannot wrap."""
    values = np.clip(read_values(series), -MAX_TOKENS, MAX_TOKENS).astype(np.int64)
    return np.broadcast_to(values, count)


def _spans(cu_seqlens: ScalarOrArray, max_seqlen: int | None, tokens: int) -> list[slice]:
    """The values of a GPU tensor were not checked, so they are clamped as in the kernels."""
    edges = np.clip(read_values(cu_seqlens), 0, tokens).astype(int)
    lengths = np.clip(np.diff(edges), 0, longest(max_seqlen, tokens))
    return [slice(int(x), int(x + n)) for x, n in zip(edges, lengths, strict=False)]
