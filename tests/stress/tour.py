"""Launches every kernel at tiny sizes, for a sanitizer to watch.

python -m tests.stress.tour [FAMILY ...]   visit these families, or all
python -m tests.stress.tour --for-racecheck [FAMILY ...]   the same, with `ORDERINGS` spelt out
python -m tests.stress.tour --list         name them
"""

import random
import sys
import warnings
from unittest import mock

import torch

import sparge
from sparge._runtime.device import open_device
from sparge._runtime.jit.source import kernel_files
from tests.inputs import make_qkv, random_map
from tests.paged import as_fp8_cache, as_pages, mixed_batch
from tests.sparge.gemm.cases import FP8, inside_nan, operands
from tests.sparge.indexer.cases import Indexing
from tests.sparge.mla.cases import Decoding
from tests.stress.spy import gpu_of, watching
from tests.token_masks import random_token_mask
from tests.variant_inputs import alibi, as_fp8, make_mask

COMPUTE_UNITS = 6  # Plans then queue a few Q blocks, and give each worker several.
VARLEN = {"cu_seqlens_q": [0, 9, 9, 130], "cu_seqlens_k": [0, 70, 75, 199]}
AFTER_COPIES = "(cp_async_commit(), cp_async_wait<0>(), {}.arrive())"
# These spell out two orderings for racecheck: that of a warp's lanes where one of them arrives for
# all, and that of copies which arrive by themselves. See docs/dev/races.md.
ORDERINGS = [
    ("arch/sm90.h", "init(consumer_warps)", "init(consumer_warps * WAVE)"),
    ("arch/sm90.h", "condition && lane_index() == 0", "condition"),
    ("arch/sm90.h", "if (lane_index() == 0) empty", "empty"),
    (
        "gemm/sm90/pipeline.h",
        "if (lane_index() < Config::CLUSTER) stages[stage].empty.arrive_remote(lane_index())",
        "for (int i = 0; i < Config::CLUSTER; ++i) stages[stage].empty.arrive_remote(i)",
    ),
    ("mla/sm90/pipeline.h", "p_ready.init(WARPS)", "p_ready.init(WARPGROUP)"),
    ("mla/sm90/qk_warpgroup.h", "pending_ = lane_index() == 0 ?", "pending_ = true ?"),
    ("attention/sm90/gather_loader.h", "    full.cp_async_arrive()", AFTER_COPIES.format("full")),
    (
        "attention/sm90/gather_loader.h",
        "pipeline_.output.full.cp_async_arrive()",
        AFTER_COPIES.format("pipeline_.output.full"),
    ),
    ("mla/sm90/producer.h", "full.cp_async_arrive()", AFTER_COPIES.format("full")),
]


def blockmap(device):
    q, k, _ = make_qkv(device, 130, 200, batch=2, kv_heads=1, dim=72)
    masks = make_mask("all at once", device, q, k)
    yield sparge.blockmap(q, k, topk=[0.3, 0.6], blkq=64, is_causal=True).lut
    yield sparge.blockmap(q, k, smooth_k=True, simthreshd1=-1, dense_ranges=[(0, 5)], **masks).lut
    yield sparge.blockmap(q, k, as_spargeattn=True, simthreshd1=-1, blkk=128).lut
    yield sparge.blockmap(q[:1], k[:1], **VARLEN).lut
    yield random_map(q, k).lut
    yield sparge.blockmap(*make_qkv(device, 1, 8300, heads=3)[:2], topk=0.5).lut  # Long rows
    yield sparge.blockmap(*make_qkv(device, 1, 8300, heads=6, dim=8)[:2]).lut  # Large tiles
    yield sparge.blockmap(*make_qkv(device, 1, 64 * 4097, heads=1, dim=8)[:2], topk=0.5).lut


def attention(device, **options):
    qkv = make_qkv(device, 130, 330, batch=2, kv_heads=1, dim=128)
    yield sparge.attention(*qkv, **options)
    yield sparge.attention(*qkv, random_map(*qkv[:2]), is_causal=True, q_offset=200, **options)
    qkv = make_qkv(device, 260, 200, heads=6, kv_heads=1, dim=40, dtype=torch.float16)
    yield sparge.attention(*qkv, random_map(*qkv[:2], 64, 128), **options)
    yield sparge.attention(*make_qkv(device, 70, 200, heads=1, dim=256), **options)


def masks(device, **options):
    qkv = make_qkv(device, 130, 330, batch=2, kv_heads=1)
    yield sparge.attention(*qkv, **make_mask("all at once", device, *qkv[:2]), **options)
    yield sparge.attention(*(x[:1] for x in qkv), is_causal=True, **VARLEN, **options)
    qkv = make_qkv(device, 1, 2100, kv_heads=1)
    yield sparge.attention(*qkv, kv_lens=2077, **options)  # In two splits


def variants(device):
    qkv = make_qkv(device, 130, 330, heads=4, kv_heads=1)
    yield sparge.attention(*qkv, softcap=20.0, score_mod=alibi(qkv[0]))
    yield sparge.attention(*qkv, scale=-2.0, pvthreshd=[2, 5, 10, 30])


def eight_bit(device):
    qkv = make_qkv(device, 130, 330, batch=2, kv_heads=1, dim=128)
    yield sparge.attention(*qkv, sparge.MeanSim(topk=0.6), precision="int8_fp8")
    yield sparge.attention(*qkv, sparge.Budget(0.6, granularity="key"), precision="int8")
    qkv = make_qkv(device, 70, 200, kv_heads=1, dim=40)
    yield sparge.attention(*qkv, precision="int8")
    stored, scales = as_fp8(qkv)
    yield sparge.attention(*stored, random_map(*stored[:2], 64), kv_lens=190, **scales)
    yield sparge.attention(*stored, sparge.Budget(0.5), is_causal=True, q_offset=130, **scales)


def budget(device):
    qkv = make_qkv(device, 130, 2100, heads=1)  # Enough keys for a long run
    blocks = sparge.Budget(0.15, dense_ranges=[(0, 5)], granularity="block")
    out, stats = sparge.attention(*qkv, blocks, kv_lens=2090, return_stats=True)
    yield out
    yield sparge.attention(*qkv, stats.blocks, kv_lens=2090)


def within(device):
    yield sparge.attention(*make_qkv(device, 513, 200, heads=1), sparge.Within(0.5))


def keys(device):
    qkv = make_qkv(device, 1030, 700, heads=1, dim=128)
    blocks = sparge.Budget(0.5, dense_ranges=[(0, 5)], granularity="key")
    out, stats = sparge.attention(*qkv, blocks, kv_lens=690, return_stats=True)
    yield out
    yield sparge.attention(*qkv, stats.blocks, kv_lens=690)
    within = sparge.Within(0.5, granularity="key")
    yield sparge.attention(*make_qkv(device, 513, 900), within, is_causal=True, q_offset=387)


def token_masks(device):
    qkv, rng = make_qkv(device, 513, 700, heads=1), random.Random(0)
    mask, bias = (random_token_mask(x, rng, device, 1, 1, 513, 700) for x in ("all", "additive"))
    yield sparge.attention(*qkv, sparge.MeanSim(topk=0.5, blkk=128), kv_lens=690, **mask)
    yield sparge.attention(*qkv, sparge.Within(0.5, granularity="key"), **bias)
    yield sparge.attention(*qkv, sparge.Within(0.5, granularity="block"), **mask)


def backward(device):
    def gradients(qkv, *blocks, **options):
        out = sparge.attention(*[x.requires_grad_() for x in qkv], *blocks, **options)
        return torch.autograd.grad(out, qkv, out)

    qkv = make_qkv(device, 130, 330, batch=2, kv_heads=1, dim=128)
    yield from gradients(qkv, random_map(*qkv[:2]), **make_mask("all at once", device, *qkv[:2]))
    yield from gradients([x[:1].detach() for x in qkv], is_causal=True, **VARLEN)
    yield from gradients(make_qkv(device, 1100, 200, kv_heads=1, dim=40), sparge.Budget(0.5))
    mask = random_token_mask("all", random.Random(0), device, 1, 1, 70, 200)
    yield from gradients(make_qkv(device, 70, 200, heads=1, dim=256), **mask)


def paged(device):
    def attend(qkv, *blocks, **options):
        *pools, table = as_pages(*qkv[1:], lengths["kv_lens"], 5, "apart")
        table[0, 1] = -1
        return sparge.attention(qkv[0], *pools, *blocks, block_table=table, **lengths, **options)

    qkv, lengths, offsets = mixed_batch(device, [513, 1, 1], [520, 700, 9], heads=2, kv_heads=1)
    causal, (fp8, scales) = {"is_causal": True, "q_offset": offsets}, as_fp8_cache(qkv)
    yield attend(qkv, **causal)
    yield attend(fp8, sinks=[1, 2], **causal, **scales)
    yield attend(fp8, sparge.MeanSim(topk=0.5), **scales)
    for granularity in ("key", "block"):
        yield attend(qkv, sparge.Within(0.5, granularity=granularity), **causal)


def mla(device):
    yield Decoding(device, [400], "dense", causal=True, sq=2).run()[0]
    yield Decoding(device, [200, 0, 33], "positions", "fp8", topk=200, sinks=True).run()[0]
    prefill = Decoding(device, [300, 70], topk=260, heads=65, seed=1).prefill_arguments()
    yield sparge.mla.flash_mla_sparse_fwd(*prefill)[0]
    extra = Decoding(device, [90, 9], form="v4_fp8", page_size=2)
    yield Decoding(device, [200, 33], form="v4_fp8", topk=200).with_extra(extra).run()[0]
    yield Decoding(device, [200], "dense", "e4m3").run()[0]


def indexer(device):
    case = Indexing(device, [[(0, 300), (0, 77), (0, 1)]], 300, heads=40, dim=48)
    yield sparge.mla.fp8_mqa_topk(*case.flat(), 50)
    yield sparge.mla.fp8_paged_mqa_logits(*case.paged(12), None, 310, True).clamp(min=0)


def gemm(device):
    lengths = [130, 0, 1, 260]
    for dtype, column_major, d_out, margin in (
        (torch.bfloat16, False, 272, 0),  # In clusters of two
        (FP8[0], True, 48, 0),
        (FP8[0], False, 48, 0),
        (torch.float16, True, 40, 1),
    ):
        x, weights = operands(device, lengths, 272, d_out, dtype, column_major=column_major)
        x, weights = inside_nan(x, margin), inside_nan(weights, margin)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sparge.SlowPathWarning)
            out = sparge.segment_gemm(
                x, weights, seg_lens=lengths, weight_column_major=column_major
            )
        yield out
    x, weights = operands(device, lengths, 272, 144, FP8[0], column_major=True)
    scales = [torch.ones(shape, device=device) for shape in ((len(x), 3), (4, 2, 3))]
    pairs = zip((x, weights), scales, strict=True)
    yield sparge.segment_gemm(*pairs, seg_lens=lengths, weight_column_major=True)


def triton(device):
    yield from attention(device, backend="triton")
    yield from masks(device, backend="triton")
    qkv = make_qkv(device, 130, 330, heads=1)
    yield sparge.attention(*qkv, sparge.Budget(0.5), is_causal=True, q_offset=200, backend="triton")


FAMILIES = {
    family.__name__: family
    for family in (
        blockmap,
        attention,
        masks,
        variants,
        eight_bit,
        budget,
        within,
        keys,
        token_masks,
        backward,
        paged,
        mla,
        indexer,
        gemm,
        triton,
    )
}


def visit(name, device, *, is_dry=False):
    """The names of the kernels that a family launches. Its plans must not exist yet."""
    with (
        mock.patch.object(gpu_of(device), "compute_units", COMPUTE_UNITS),
        watching(device, is_dry=is_dry) as seen,
    ):
        for index, result in enumerate(FAMILIES[name](device)):
            assert is_dry or result.cpu().isfinite().all(), f"Result {index} of {name}"
    return seen.kernels


def spell_out_orderings():
    """Rewrites the ring's kernels to keep the same order by means that racecheck knows."""
    for name, short, spelt_out in ORDERINGS:
        assert kernel_files()[name].count(short) == 1, (name, short)
        kernel_files()[name] = kernel_files()[name].replace(short, spelt_out)


def main(names):
    if names[:1] == ["--for-racecheck"]:
        names = names[1:]
        spell_out_orderings()
    if names == ["--list"]:
        print(*FAMILIES)
        return
    if unknown := [name for name in names if name not in FAMILIES]:
        sys.exit(f"There is no family {unknown[0]}. Choose from {', '.join(FAMILIES)}.")
    if not torch.cuda.is_available():
        sys.exit("The tour needs a GPU, and torch finds none.")
    for name in names or FAMILIES:
        open_device.cache_clear()  # So that no family launches through another's plans
        print(f"{name}:", *sorted(visit(name, "cuda")), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
