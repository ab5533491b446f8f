"""SpargeAttn's functions: their signatures, what a threshold means, and their results."""

import inspect
import subprocess
import sys

import pytest
import torch

import sparge
from sparge import compat
from sparge.compat import _translate as translate
from sparge.compat import utils
from tests.inputs import make_qkv, random_map
from tests.supports import require_feature
from tests.truth import assert_attention, assert_follows_rule

MASKS = "attn_mask=None dropout_p=0.0 is_causal=False scale=None smooth_k=True"
END = (
    "pvthreshd=50 attention_sink=False tensor_layout='HND' output_dtype=torch.float16 "
    "return_sparsity=False"
)
CDF = f"q k v {MASKS} simthreshd1=0.6 cdfthreshd=0.98 {END}"
TOPK = f"q k v {MASKS} simthreshd1=-0.1 cdfthreshd=None topk=0.5 {END}"
SIGNATURES = {
    "spas_sage_attn_meansim_cuda": CDF,
    "spas_sage2_attn_meansim_cuda": CDF,
    "spas_sage_attn_meansim_topk_cuda": TOPK,
    "spas_sage2_attn_meansim_topk_cuda": TOPK,
    "block_sparse_sage2_attn_cuda": "q k v mask_id=None dropout_p=0.0 scale=None smooth_k=True "
    + END,
    "get_block_map_meansim": "q k is_causal=False BLKQ=128 BLKK=64 simthreshd1=0.1 cdfthreshd=0.9 "
    "topk=None is_sparse=True return_lut=False attention_sink=False",
    "precision_metric": "quant_o fa2_o verbose=True round_num=4",
}
SELECTING = [name for name in SIGNATURES if name.startswith("spas")]


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_arguments_and_their_defaults(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    ours = " ".join(str(x.replace(annotation=x.empty)) for x in parameters)
    assert ours == SIGNATURES[name]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", SELECTING)
def test_the_blocks_and_the_sparsity(device, name, is_causal):
    q, k, v = make_qkv(device, 530)
    k = k + 1  # So that its mean matters
    rule = (
        {"topk": 0.3, "simthreshd1": 0.2}
        if "topk" in name
        else {"cdfthreshd": 0.9, "simthreshd1": 0.2}
    )
    options = {"is_causal": is_causal, "scale": 0.3 if is_causal else None}
    out, sparsity = getattr(compat, name)(q, k, v, return_sparsity=True, **rule, **options)

    on_hopper = "sage2" in name and q.is_cuda and not torch.version.hip
    rule |= {"blkq": 64, "blkk": 128} if on_hopper else {}
    rule |= {"smooth_k": True, "as_spargeattn": True, "is_causal": is_causal}
    blocks = sparge.blockmap(q, k, **rule)
    assert_follows_rule(blocks, q, k, **rule)
    assert blocks.density < 1
    assert_attention(out, q, k, v, blocks, **options)
    nk = blocks.lut.shape[3]
    total = blocks.valid_block_num.numel() * ((nk + 2) // 2 if is_causal else nk)
    assert type(sparsity) is float
    assert sparsity == pytest.approx(1 - int(blocks.block_map.sum()) / total, abs=1e-6)


def test_dtypes_and_layouts(device):
    attend, qkv = compat.spas_sage2_attn_meansim_topk_cuda, make_qkv(device, 256)
    out = attend(*qkv)
    assert (out.dtype, out.is_contiguous()) == (torch.bfloat16, True)
    assert torch.equal(attend(*qkv, output_dtype=torch.float32), out.float())
    assert torch.equal(attend(*(x.float() for x in qkv)), attend(*(x.half() for x in qkv)))
    nhd = [x.transpose(1, 2).contiguous() for x in qkv]
    assert torch.equal(attend(*nhd, tensor_layout="NHD"), out.transpose(1, 2))
    assert attend(*(x.transpose(1, 2) for x in nhd)).is_contiguous()


def test_pvthreshd_for_each_head(device):
    require_feature(device, "pvthreshd")
    qkv, each = make_qkv(device, 512), torch.tensor([0.1, 50])
    out = compat.block_sparse_sage2_attn_cuda(*qkv, pvthreshd=each)
    assert torch.equal(out, sparge.attention(*qkv, pvthreshd=[0.1, 50]))
    assert not torch.equal(out, compat.block_sparse_sage2_attn_cuda(*qkv))


@pytest.mark.parametrize("sizes", [(128, 64), (64, 128)])
def test_a_given_mask_of_either_block_size(device, sizes):
    qkv = make_qkv(device, 400)
    blocks = random_map(*qkv[:2], *sizes)
    mask = blocks.block_map.to(torch.int8)
    out, sparsity = compat.block_sparse_sage2_attn_cuda(*qkv, mask, return_sparsity=True)
    assert_attention(out, *qkv, blocks)
    assert sparsity == pytest.approx(1 - blocks.density)
    with_sink = compat.block_sparse_sage2_attn_cuda(*qkv, mask, attention_sink=True)
    assert torch.equal(mask, blocks.block_map.to(torch.int8))
    mask[..., 0] = 1
    assert torch.equal(with_sink, compat.block_sparse_sage2_attn_cuda(*qkv, mask))


def test_sage2_quantizes_long_calls_on_a_gpu(gpu):
    qkv = make_qkv(gpu, translate.MIN_8_BIT_TOKENS)
    out = compat.block_sparse_sage2_attn_cuda(*qkv)
    assert torch.equal(out, sparge.attention(*qkv, precision="int8_fp8"))


def test_a_mask_is_applied_or_refused_but_never_ignored():
    qkv, keys = make_qkv("cpu", 200), torch.arange(200)[None] < 90
    attend = compat.spas_sage_attn_meansim_cuda
    out = attend(*qkv, keys, is_causal=True, cdfthreshd=1)
    assert_attention(out, *qkv, key_padding_mask=keys, is_causal=True)
    for options, message in (
        ({"attn_mask": torch.rand(200, 200)}, "will not ignore a mask"),
        ({"attn_mask": torch.ones(200, 200).tril(9).bool(), "is_causal": True}, "two diagonals"),
        ({"dropout_p": 0.1}, "no dropout"),
        ({"tensor_layout": "BHSD"}, "'HND', 'NHD'"),
        ({"cdfthreshd": None}, "one of cdfthreshd and topk"),
    ):
        with pytest.raises(ValueError, match=message):
            attend(*qkv, **options)
    with pytest.raises(ValueError, match=r"\[2, 4\], for blocks of 128 x 64"):
        compat.block_sparse_sage2_attn_cuda(*qkv, torch.ones(1, 2, 3, 3))


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_it_compiles(device):
    qkv, attend = make_qkv(device, 300), compat.spas_sage2_attn_meansim_topk_cuda
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(attend, fullgraph=True, backend="aot_eager")(*qkv), attend(*qkv)
    )


def test_the_utilities(device, capsys):
    q, k, _ = make_qkv(device, 300)
    expected = sparge.blockmap(q, k, simthreshd1=0.1, cdfthreshd=0.9, as_spargeattn=True)
    kept = compat.get_block_map_meansim(q, k, simthreshd1=torch.tensor([0.1, 0.1]))
    assert (kept.dtype, kept.tolist()) == (torch.bool, expected.block_map.tolist())
    for lut in (
        compat.get_block_map_meansim(q, k, return_lut=True),
        utils.block_map_lut_triton(kept),
    ):
        torch.testing.assert_close(lut, (expected.lut, expected.valid_block_num))
    assert torch.equal(utils.block_map_to_mask(kept)[..., 127::128, 63::64], kept)
    assert utils.hyperparameter_check(2, 3, device).tolist() == [2.0] * 3
    with pytest.raises(ValueError, match="each of 3 heads"):
        utils.hyperparameter_check(torch.ones(2), 3, device)
    figures = compat.precision_metric(torch.tensor([[3.0, 0]]), torch.tensor([[3.0, 4]]))
    assert figures == {"Cossim": 0.6, "L1": 0.5714, "RMSE": 2.8284}
    assert capsys.readouterr().out.startswith("Cossim: 0.600000, L1: 0.571400")


@pytest.mark.slow
def test_install_redirects_imports_of_spas_sage_attn():
    code = """
import importlib.util, sys, types
import sparge
assert "torch" not in sys.modules
sparge.compat.install()
sparge.compat.install()
assert importlib.util.find_spec("spas_sage_attn")
import spas_sage_attn.utils
from spas_sage_attn import spas_sage2_attn_meansim_cuda
from spas_sage_attn.core import block_sparse_sage2_attn_cuda
from spas_sage_attn.autotune import SparseAttentionMeansim
assert SparseAttentionMeansim is sparge.compat.SparseAttentionMeansim
assert spas_sage_attn.utils.precision_metric is sparge.compat.precision_metric
assert not importlib.util.find_spec("spas_sage_attn._qattn")
sys.modules["spas_sage_attn"] = types.ModuleType("theirs")
sparge.compat.install()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "RuntimeError: spas_sage_attn is already imported" in result.stderr, result.stderr
