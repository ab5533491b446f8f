"""The attention function, alone and inside xDiT's own sequence parallelism."""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sparge
from sparge.integrations.xdit import AttentionFunction, register
from tests.compilers import require
from tests.inputs import make_qkv
from tests.sparge.integrations.ranks import on_ranks
from tests.supports import require_feature
from tests.truth import assert_attention

SELECTOR = sparge.MeanSim(topk=0.5)


def check_in_xdit():
    # xDiT will not load without an accelerator. With Apple's it uses gloo, and asks no more.
    with mock.patch("torch.backends.mps.is_available", return_value=True):
        import xfuser
    from xfuser.core.distributed import (
        get_runtime_state,
        init_distributed_environment,
        initialize_model_parallel,
        initialize_runtime_state,
    )
    from xfuser.core.distributed.attention_backend import ATTENTION_FUNCTION_REGISTRY
    from xfuser.model_executor.layers import usp
    from yunchang.globals import PROCESS_GROUP

    from tests.sparge.integrations.diffusion_models import wan22

    # And it takes its process groups from yunchang only where it finds a GPU.
    usp.PROCESS_GROUP = PROCESS_GROUP
    for name, module in list(sys.modules.items()):
        if name.startswith("xfuser.") and "HAS_LONG_CTX_ATTN" in vars(module):
            module.HAS_LONG_CTX_ATTN = True

    ranks, rank = dist.get_world_size(), dist.get_rank()
    init_distributed_environment(ranks, rank, backend="gloo")
    initialize_model_parallel(sequence_parallel_degree=ranks, ulysses_degree=ranks, backend="gloo")
    config, _ = xfuser.xFuserArgs(model="", ulysses_degree=ranks).create_config()
    pipeline = wan22()
    pipeline.transformer.register_to_config(num_attention_heads=4)  # As in the calls below
    initialize_runtime_state(pipeline, config)
    first = register(None, backend="SDPA")
    router = register(SELECTOR, backend="SDPA", min_tokens=256)
    get_runtime_state().set_attention_backend("SDPA")
    for tokens, blocks in ((512, SELECTOR), (128, None)):
        qkv = make_qkv("cpu", tokens, heads=4, dtype=torch.float32)
        out = usp.USP(*(x.chunk(ranks, 2)[rank] for x in qkv))
        torch.testing.assert_close(out, sparge.attention(*qkv, blocks).chunk(ranks, 2)[rank])
    report = router.report()
    assert (report.sparse, report.density, sum(report.passed_on.values())) == (1, 0.5, 1)
    assert not first.report().passed_on
    assert sum(isinstance(x, AttentionFunction) for x in ATTENTION_FUNCTION_REGISTRY.values()) == 1
    with pytest.raises(ValueError, match="xDiT has only SDPA, "):
        register(None, backend="SPARGE")


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.full("starts slowly"))])
def test_in_xdit(count, tmp_path):
    triton = Path(sys.prefix) / "triton"  # xDiT imports it, and a torch for the CPU brings none.
    require(find_spec("triton") or triton.exists(), "needs Triton")
    on_ranks(count, check_in_xdit, tmp_path, paths=[] if find_spec("triton") else [triton])


def test_the_lse_and_the_keys_that_xdit_lists(device):
    qkv = make_qkv(device, 150, batch=2)
    kept = torch.arange(150, device=device) < torch.tensor([[150], [70]], device=device)
    function = AttentionFunction(None, min_tokens=0)
    for given in (
        {"indices_k": kept.flatten().nonzero()[:, 0]},
        {"attn_mask": kept[:, None, None]},
    ):
        out, lse = function(*qkv, dropout_p=0.0, is_causal=False, attention_kwargs=given)
        assert_attention(out, *qkv, lse=lse, key_padding_mask=kept)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_a_block_causal_mask(device):
    require_feature(device, "token masks")
    qkv, frames = make_qkv(device, 400), torch.arange(400, device=device) // 150
    mask, function = frames[:, None] >= frames, AttentionFunction(SELECTOR, min_tokens=256)
    expected = sparge.attention(*qkv, SELECTOR, attn_mask=mask, return_lse=True)
    torch.testing.assert_close(function(*qkv, attention_kwargs={"attn_mask": mask}), expected)
    assert function.router.report().sparse == 1


def test_a_short_call_falls_back_with_its_mask():
    qkv, mask = make_qkv("cpu", 64), torch.arange(64)[None] < 9
    function = AttentionFunction(SELECTOR, previous=lambda *_: ("theirs", None))
    assert function(*qkv) == ("theirs", None)
    out, _ = function(*qkv, attention_kwargs={"attn_mask": mask})
    assert_attention(out, *qkv, key_padding_mask=mask)


def test_steps_need_the_model():
    class Model(torch.nn.Module):
        def forward(self, x, timestep):
            return function(*function(x, x, x)[:1] * 3)

    model, log = Model(), []
    with pytest.raises(ValueError, match="need the model"):
        AttentionFunction(lambda *_: None)
    function = AttentionFunction(lambda *place: log.append(place), model, min_tokens=0)
    for time in (9, 8):
        model(make_qkv("cpu", 8)[0], time)
    assert log == [(0, 0), (1, 0), (0, 1), (1, 1)]
