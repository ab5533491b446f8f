"""vLLM's real `Attention` layer and metadata builder, on the CPU. `test_plugin.py` runs this."""

from itertools import accumulate

import pytest
import torch
from vllm.config import AttentionConfig, CacheConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import sparge
from tests.inputs import make_qkv
from tests.truth import assert_attention, relative_l1

PAGE, PAGES, ENTRIES, DIM, NAME = 16, 400, 100, 64, "model.layers.0.attn"
BUDGET = sparge.Budget(0.5)  # As in the variables that this runs with, from 1,024 tokens on


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    """That method needs vLLM's compiled CPU kernels."""
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    load_general_plugins()


class Server:
    """What vLLM's model runner does around one layer."""

    def __init__(self, heads=4, kv_heads=2, cache_dtype="auto", backend=None, **options):
        cache = CacheConfig(block_size=PAGE, cache_dtype=cache_dtype)
        attention = AttentionConfig(backend=backend)
        self.config = VllmConfig(cache_config=cache, attention_config=attention)
        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16):
            self.layer = Attention(
                heads, DIM, DIM**-0.5, kv_heads, cache_config=cache, prefix=NAME, **options
            )
        builder = self.layer.get_attn_backend().get_builder_cls()
        self.builder = builder(None, [NAME], self.config, torch.device("cpu"))
        self.layer.kv_cache = torch.full((PAGES, kv_heads, PAGE, 2 * DIM), torch.nan).bfloat16()
        if cache_dtype != "auto":
            self.layer.kv_cache = torch.full_like(self.layer.kv_cache, 255, dtype=torch.uint8)
        pages = 1 + torch.randperm(PAGES - 1, generator=torch.Generator().manual_seed(0))
        self.table = pages[: 3 * ENTRIES].view(3, ENTRIES).int()

    def describe(self, requests, padding=0):
        """Each request is its row of the table, and its first and last token of this step."""
        starts = [*accumulate((end - first for _, first, end in requests), initial=0)]
        starts = torch.tensor(starts + starts[-1:] * padding, dtype=torch.int32)
        lengths = torch.tensor([end for *_, end in requests] + [0] * padding, dtype=torch.int32)
        slots = [
            PAGE * int(self.table[row, token // PAGE]) + token % PAGE
            for row, first, end in requests
            for token in range(first, end)
        ]
        return CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts.clone(),
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths.clone(),
            num_reqs=len(lengths),
            num_actual_tokens=len(slots) + padding,
            max_query_len=int(starts.diff().max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[[row for row, *_ in requests] + [0] * padding],
            slot_mapping=torch.tensor(slots + [-1] * padding),
        )

    def forward(self, metadata, slots, inputs):
        with set_forward_context({NAME: metadata}, self.config, slot_mapping={NAME: slots}):
            return self.layer(*inputs)

    def step(self, qkv, requests, padding=0, metadata=None, batch=None):
        """Each request's output in BHSD. `qkv` has a sequence for each row of the table."""
        batch = batch or self.describe(requests, padding)
        inputs = [
            torch.cat(
                [x[row, :, first:end].transpose(0, 1).flatten(1) for row, first, end in requests]
            )
            for x in qkv
        ]
        inputs = [torch.nn.functional.pad(x, (0, 0, 0, padding), value=torch.nan) for x in inputs]
        out = self.forward(metadata or self.builder.build(0, batch), batch.slot_mapping, inputs)
        out = out.unflatten(1, (-1, DIM)).transpose(0, 1)[None]
        return out.split([end - first for _, first, end in requests] + [padding], 2)[:-1]


def alone(qkv, row, first, end):
    q, k, v = (x[row : row + 1, :, :end] for x in qkv)
    return (q[:, :, first:], k, v), {"is_causal": True, "q_offset": first}


def assert_exact(outs, qkv, requests, **options):
    for out, request in zip(outs, requests, strict=True):
        inputs, causal = alone(qkv, *request)
        assert_attention(out, *inputs, **causal, **options)


def assert_sparse(out, qkv, request):
    inputs, causal = alone(qkv, *request)
    assert torch.equal(out, sparge.attention(*inputs, BUDGET, **causal))
    assert relative_l1(out, sparge.attention(*inputs, **causal)) > 0.005


@pytest.fixture
def qkv():
    return make_qkv("cpu", 1600, batch=3, heads=4, kv_heads=2)


def test_chunks_of_long_prefills_are_sparse_and_all_else_is_exact(qkv):
    server = Server()
    short = [(0, 0, 600), (1, 0, 40), (2, 0, 9)]
    assert_exact(server.step(qkv, short), qkv, short)
    mixed = [(1, 40, 41), (0, 600, 1500), (2, 9, 70)]
    outs = server.step(qkv, mixed, padding=2)
    assert_sparse(outs[1], qkv, mixed[1])
    assert_exact(outs[::2], qkv, mixed[::2])
    decoding = [(0, 1500, 1501), (1, 41, 42)]
    assert_exact(server.step(qkv, decoding), qkv, decoding)


def test_a_cached_prefix_is_read_from_the_pages_of_another_request(qkv):
    server = Server()
    server.step(qkv, [(0, 0, 640)])
    server.table[1, :40] = server.table[0, :40]
    for x in qkv:
        x[1, :, :640] = x[0, :, :640]
    requests = [(0, 640, 641), (1, 640, 1400)]
    outs = server.step(qkv, requests)
    assert_exact(outs[:1], qkv, requests[:1])
    assert_sparse(outs[1], qkv, requests[1])


def test_ranks_of_tensor_parallelism_give_the_heads_of_one(qkv):
    requests = [(0, 0, 1200)]
    ranks = zip(*(x.chunk(2, 1) for x in qkv), strict=True)
    outs = [Server(heads=2, kv_heads=1).step(x, requests)[0] for x in ranks]
    assert relative_l1(torch.cat(outs, 1), Server().step(qkv, requests)[0]) == 0


def test_the_metadata_of_a_capture_serves_later_steps(qkv):
    """A replay has the capture's metadata, and new values in vLLM's buffers."""
    server = Server()
    assert (
        server.builder.get_cudagraph_support(server.config, None)
        == AttentionCGSupport.UNIFORM_BATCH
    )
    server.step(qkv, [(0, 0, 900), (1, 0, 30), (2, 0, 5)])
    buffers = server.describe([(0, 0, 1)], padding=3)
    metadata = server.builder.build_for_cudagraph_capture(buffers)
    requests = [(0, 900, 901), (2, 5, 6), (1, 30, 31)]
    later = server.describe(requests, padding=1)
    for name in ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping"):
        getattr(buffers, name).copy_(getattr(later, name))
    assert_exact(server.step(qkv, requests, 1, metadata, buffers), qkv, requests)


def test_a_compiled_layer(qkv):
    server, requests = Server(), [(0, 0, 50)]
    server.layer.compile(fullgraph=True, backend="aot_eager")
    assert_exact(server.step(qkv, requests), qkv, requests)


def test_a_window_with_sinks_and_a_cap_is_exact(qkv):
    sinks, requests = torch.nn.Parameter(torch.arange(4.0), requires_grad=False), [(0, 0, 1200)]
    server = Server(per_layer_sliding_window=128, sinks=sinks, logits_soft_cap=5.0)
    options = {"window_size": (127, 0), "sinks": sinks, "softcap": 5.0}
    assert_exact(server.step(qkv, requests), qkv, requests, **options)


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_an_fp8_cache(qkv, name, dtype):
    server, requests = Server(cache_dtype=name), [(0, 0, 70), (1, 0, 1)]
    server.layer._k_scale.fill_(2**-7)  # Some keys saturate.
    server.layer._v_scale.fill_(0.5)
    largest = torch.finfo(dtype).max
    stored = [
        (x / y).clamp(-largest, largest).to(dtype) for x, y in ((qkv[1], 2**-7), (qkv[2], 0.5))
    ]
    outs = server.step(qkv, requests, padding=1)
    assert_exact(outs, (qkv[0], *stored), requests, scale_k=2**-7, scale_v=0.5)


@pytest.mark.parametrize("slots", [[-1, 0, 17], [-1, -1, -1]])
def test_padding_writes_nothing_but_zeros_to_the_null_block(slots):
    server, k = Server(), torch.ones(3, 2, DIM).bfloat16()
    k[0] = torch.nan
    cache = server.layer.kv_cache.zero_()
    server.layer.impl.do_kv_cache_update(server.layer, k, k, cache, torch.tensor(slots))
    assert cache.sum() == 4 * DIM * sum(x >= 0 for x in slots)


def test_a_run_that_measures_memory():
    out = Server().forward(None, None, [torch.ones(5, n * DIM).bfloat16() for n in (4, 2, 2)])
    assert out.shape == (5, 4 * DIM)
    assert not out.any()


def test_what_it_cannot_serve():
    with pytest.raises(sparge.UnsupportedError, match=r"does not take ALiBi\. Unset SPARGE_VLLM"):
        Server(alibi_slopes=[1.0] * 4)
    server = Server()
    with pytest.raises(sparge.UnsupportedError, match="only causal"):
        server.builder.build(0, server.describe([(0, 0, 5)]).replace(causal=False))


@pytest.mark.parametrize("cause", ["encoder_only", "CPU_ATTN"])
def test_layers_that_are_left_to_vllm_are_reported(cause, monkeypatch):
    from vllm.v1.attention.selector import get_attn_backend

    from sparge.integrations._vllm_backend import logger

    monkeypatch.setattr(logger, "warning_once", lambda *words: warnings.append(words))
    named = AttentionBackendEnum.CPU_ATTN if cause == "CPU_ATTN" else None
    warnings, config = [], VllmConfig(attention_config=AttentionConfig(backend=named))
    with set_current_vllm_config(config):
        chosen = get_attn_backend(DIM, torch.bfloat16, "auto", attn_type=None if named else cause)
    assert chosen.get_name() == "CPU_ATTN"
    assert cause in warnings[0][1]
