"""Multi-head latent attention over a paged cache, with FlashMLA's interface."""

from sparge._core.stored import publish
from sparge._mla.api import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)
from sparge._mla.packing import pack_fp8_cache

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "pack_fp8_cache",
]
publish(__name__)
