"""Multi-head latent attention with FlashMLA's interface, and its indexer with DeepGEMM's."""

from sparge._core.stored import publish
from sparge._indexer.api import (
    fp8_mqa_logits,
    fp8_mqa_topk,
    fp8_paged_mqa_logits,
    fp8_paged_mqa_topk,
    get_paged_mqa_logits_metadata,
)
from sparge._mla.api import flash_mla_sparse_fwd, flash_mla_with_kvcache
from sparge._mla.packing import pack_fp8_cache
from sparge._mla.schedule import FlashMLASchedMeta, get_mla_decoding_metadata, get_mla_metadata

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "fp8_mqa_logits",
    "fp8_mqa_topk",
    "fp8_paged_mqa_logits",
    "fp8_paged_mqa_topk",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_paged_mqa_logits_metadata",
    "pack_fp8_cache",
]
publish(__name__)
FlashMLASchedMeta.Config.__module__ = __name__
