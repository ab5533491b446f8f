"""sparge as an attention back end of vLLM."""

from functools import cache
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from sparge._attention.api import attention
from sparge._core.errors import UnsupportedError
from sparge._core.shapes import MAX_DIM
from sparge._select.keys.slabs import SLAB_BYTES
from sparge.integrations._vllm_settings import SELECTOR, Settings

logger = init_logger("vllm.sparge")  # vLLM shows only the loggers below its own.
_UNSET = f"Unset {SELECTOR} for this model."


class Requests(NamedTuple):
    """Consecutive requests that one call computes. Its tensors are views of vLLM's."""

    tokens: slice
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_seqlen_q: int
    long_keys: int | None  # Those of a long prefill, which is alone in its call


class SpargeMetadata(NamedTuple):
    calls: list[Requests]


class SpargeMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    reorder_batch_threshold = 1  # With decoding first, there are fewer calls.

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._settings = Settings.read()

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SpargeMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise UnsupportedError(f"sparge's plugin serves only causal attention. {_UNSET}")
        count, bounds = batch.num_reqs, batch.seq_lens_cpu_upper_bound
        starts = batch.query_start_loc_cpu[: count + 1].tolist()
        queries = batch.query_start_loc_cpu[: count + 1].diff().tolist()
        keys = [batch.max_seq_len] * count if bounds is None else bounds[:count].tolist()
        are_long = [*map(self._settings.is_long, queries, keys)]

        calls = []
        for _, run in groupby(range(count), lambda i: i if are_long[i] else None):
            first, *others = run
            end = first + 1 + len(others)
            # A graph replays its padded batch with more requests than it was captured with.
            tokens = slice(starts[first], batch.num_actual_tokens if end == count else starts[end])
            if tokens.start < tokens.stop:
                rows = batch.seq_lens[first:end], batch.block_table_tensor[first:end]
                sizes = max(queries[first:end]), keys[first] if are_long[first] else None
                calls.append(
                    Requests(tokens, batch.query_start_loc[first : end + 1], *rows, *sizes)
                )
        return SpargeMetadata(calls)


class SpargeImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        lacking = [name for name, x in (others | {"ALiBi": alibi_slopes}).items() if x is not None]
        if lacking:
            raise UnsupportedError(f"sparge's plugin does not take {lacking[0]}. {_UNSET}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.sinks, self.logits_soft_cap = sinks, logits_soft_cap
        self.sliding_window = (sliding_window - 1, 0) if sliding_window else (-1, -1)
        self._blocks = None if sliding_window else Settings.read().blocks
        self._fp8 = None
        if kv_cache_dtype.startswith("fp8"):
            is_e5m2 = kv_cache_dtype == "fp8_e5m2"
            self._fp8 = torch.float8_e5m2 if is_e5m2 else current_platform.fp8_dtype()

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Padding has slot -1. It repeats a real token's write, or zeros vLLM's null block."""
        if not kv_cache.numel() or not (count := len(slot_mapping)):
            return
        tokens = torch.arange(count, device=key.device).where(
            slot_mapping >= 0, slot_mapping.argmax()
        )
        slots = slot_mapping[tokens]
        if self._fp8:
            pairs = (key, layer._k_scale), (value, layer._v_scale)
            key, value = (x.float() / scale.view(-1, 1) for x, scale in pairs)
        rows = torch.cat([key, value], 2)[tokens].where(slots[:, None, None] >= 0, 0)
        if self._fp8:
            largest = torch.finfo(self._fp8).max
            rows = rows.clamp(-largest, largest).to(self._fp8).view(torch.uint8)
        slots, page_size = slots.clamp(min=0), kv_cache.shape[2]
        kv_cache.view(rows.dtype)[slots // page_size, :, slots % page_size] = rows

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: SpargeMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("sparge cannot quantize its output. Turn fuse_attn_quant off.")
        if attn_metadata is None:  # vLLM measures the peak memory, to size its cache.
            query.new_empty(SLAB_BYTES * (self._blocks is not None), dtype=torch.uint8)
            return output.zero_()
        options: dict[str, Any] = {
            "window_size": self.sliding_window,
            "softcap": self.logits_soft_cap,
        }
        options |= {"scale": self.scale, "is_causal": True, "sinks": self.sinks}
        if self._fp8:
            kv_cache = kv_cache.view(self._fp8)
            options |= {"scale_k": layer._k_scale, "scale_v": layer._v_scale}
        for x in attn_metadata.calls:
            attention(
                query[x.tokens],
                kv_cache[..., : self.head_size],
                kv_cache[..., self.head_size :],
                self._blocks if x.long_keys else None,
                block_table=x.block_table,
                cu_seqlens_q=x.query_start_loc - x.tokens.start,
                kv_lens=x.seq_lens,
                q_offset=x.seq_lens - x.query_start_loc.diff(),
                max_seqlen_q=x.max_seqlen_q,
                max_seqlen_k=x.long_keys,
                out=output[x.tokens],
                **options,
            )
        return output


class SpargeBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar = [
        "auto",
        "float16",
        "bfloat16",
        "fp8",
        "fp8_e4m3",
        "fp8_e5m2",
    ]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SpargeImpl]:
        return SpargeImpl

    @staticmethod
    def get_builder_cls() -> type[SpargeMetadataBuilder]:
        return SpargeMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [*range(16, MAX_DIM + 1, 16)]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


@cache
def take_over() -> None:
    """Makes sparge the back end of every layer that it can serve, unless the user names another."""
    register_backend(AttentionBackendEnum.CUSTOM, path := f"{__name__}.SpargeBackend")
    platform: Any = type(current_platform)
    vllms_choice = platform.get_attn_backend_cls

    def choose(selected_backend: Any, attn_selector_config: Any, **more: Any) -> str:
        reasons = SpargeBackend.validate_configuration(
            device_capability=current_platform.get_device_capability(),
            **attn_selector_config._asdict(),
        )
        if selected_backend not in (None, AttentionBackendEnum.CUSTOM):
            reasons = [f"--attention-backend names {selected_backend.name}"]
        if reasons:
            logger.warning_once("sparge leaves some layers to vLLM: %s.", "; ".join(reasons))
            return vllms_choice(selected_backend, attn_selector_config, **more)
        settings = Settings.read()
        logger.info_once(
            "Using sparge, with %s from %d tokens on.", repr(settings.blocks), settings.min_tokens
        )
        return path

    platform.get_attn_backend_cls = staticmethod(choose)
