"""The targets of sparse MLA, its indexer and the segment GEMM. Calls are replayed from graphs."""

from collections.abc import Iterator
from dataclasses import replace

import torch

import sparge
from benchmarks.targets.compare import K, Result
from sparge.bench import gemm
from sparge.bench import indexer as indexer_bench
from sparge.bench.machine import Machine
from sparge.bench.mla import Case, Shape
from sparge.bench.op_benchmark import MATMUL_FLOP, big_matmul, time_calls
from sparge.bench.timing import Call

DECODING = Shape(False, batch=128, queries=2, heads=128, seqlen=32 * K, topk=2048, cache="fp8")
PREFILL = Shape(True, batch=1, queries=4096, heads=128, seqlen=8 * K, topk=2048, cache="bf16")
INDEXER = indexer_bench.Shape(False, batch=1, queries=4096, heads=64, seqlen=64 * K)


def mla(machine: Machine) -> Iterator[Result]:
    torch.manual_seed(0)
    prefills = [(replace(PREFILL, seqlen=tokens), 0.92) for tokens in (8 * K, 32 * K, 128 * K)]
    for shape, target in ((DECODING, 0.62), *prefills):
        for dim in (576, 512):
            case = Case(machine, replace(shape, dim=dim))
            what = f"MLA {'prefill' if shape.prefill else 'decode'}, {dim}, {shape.seqlen // K}K"
            yield _share_of_matmul(machine, what, case.bind(sparge.mla), case.flop, target)

    case = Case(machine, replace(DECODING, batch=1))
    split, whole = (case.bind(sparge.mla, split_keys=x) for x in (True, False))
    ms = time_calls(machine, {"split": split, "whole": whole})
    detail = f"{1e3 * ms['split']:.1f} against {1e3 * ms['whole']:.1f} us"
    yield Result("MLA decode, batch 1 / with no splitting", ms["whole"] / ms["split"], 4, detail)


def indexer(machine: Machine) -> Iterator[Result]:
    torch.manual_seed(0)
    case = indexer_bench.Case(machine, INDEXER)
    yield _share_of_matmul(machine, "indexer's logits", case.bind(0), case.flop, 1.2)


def segment_gemm(machine: Machine) -> Iterator[Result]:
    torch.manual_seed(0)
    first = gemm.Shape(8, 32 * K, 4096, 4096)
    for shape, target in ((first, 1), (gemm.Shape(64, 32 * K, 2048, 1536), 1.1)):
        case = gemm.Case(machine, shape)
        ms = time_calls(machine, {"ours": case.ours, "theirs": case.grouped_mm})
        what = f"segment GEMM, {shape.segments} segments / {gemm.GROUPED_MM}"
        yield _rate_ratio(what, ms, case.flop, case.flop, target)

    def with_same_segments(shape: gemm.Shape) -> gemm.Case:
        torch.manual_seed(0)
        return gemm.Case(machine, shape)

    fp8, bf16 = map(with_same_segments, (replace(first, dtype="e4m3", column_major=True), first))
    ms = time_calls(machine, {"ours": fp8.ours, "theirs": bf16.ours})
    yield _rate_ratio("segment GEMM, 8 segments, e4m3 / bfloat16", ms, bf16.flop, bf16.flop, 1.6)

    case = with_same_segments(replace(fp8.shape, block_scales=True))
    yield _share_of_matmul(machine, "segment GEMM, block scales", case.ours, case.flop, 1.5)


def _share_of_matmul(machine: Machine, what: str, call: Call, flop: int, goal: float) -> Result:
    ms = time_calls(machine, {"ours": call, "theirs": big_matmul()})
    return _rate_ratio(f"{what} / 8192^3 matmul", ms, flop, MATMUL_FLOP, goal)


def _rate_ratio(what: str, ms: dict[str, float], flop: int, peer_flop: int, goal: float) -> Result:
    ours, theirs = flop / ms["ours"] / 1e9, peer_flop / ms["theirs"] / 1e9
    detail = f"{ours:.0f} / {theirs:.0f} TFLOP/s, {ms['ours']:.3f} ms"
    return Result(what, ours / theirs, goal, detail)
