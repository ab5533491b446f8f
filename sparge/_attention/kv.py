"""`KvLayout`: where the keys and values lie. `hip_kernels/attention/kv.h` reads them so."""

from typing import NamedTuple

from sparge._core.shapes import Strides, contiguous_strides


class KvLayout(NamedTuple):
    """Key `j` of a head lies at `b * k.batch + head * k.head + (start + j) * k.token`.

    For varlen sequences `k.batch` is 0 and `start` is `cu_seqlens_k[b]`. Otherwise `start` is 0.
    With a block table, `batch` counts the pages of the pool, and `tokens` those of a page.
    """

    k: Strides
    v: Strides
    batch: int  # Of the tensors, so 1 for varlen sequences
    tokens: int  # All that a head holds
    has_means: bool = False  # Whether the last of those are the means of the blocks before them
    has_lists: bool = False  # Whether Q blocks gather single keys, beside their K blocks
    table_entries: int = 0  # In a row of the block table, if there is one
    fp8_dtype: str | None = None  # If K and V are FP8, and Q is not

    @property
    def is_paged(self) -> bool:
        """To the kernels, an FP8 cache with no block table has one page for each sequence."""
        return bool(self.table_entries or self.fp8_dtype)

    @classmethod
    def contiguous(
        cls, shape: tuple[int, int, int], dim: int, v_dim: int, has_means: bool = False
    ) -> "KvLayout":
        """Of copies with these sequences, heads and tokens."""
        k, v = (contiguous_strides((*shape, width), "BHSD") for width in (dim, v_dim))
        return cls(k, v, shape[0], shape[2], has_means)

    def as_varlen(self) -> "KvLayout":
        return self._replace(k=self.k.as_varlen(), v=self.v.as_varlen())
