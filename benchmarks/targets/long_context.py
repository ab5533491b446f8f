"""The targets of sparse MLA and of segment GEMM. Calls are replayed from graphs."""

from collections.abc import Iterator
from dataclasses import replace

import sparge
from benchmarks.targets.compare import K, Result
from sparge.bench import gemm
from sparge.bench.contest import MATMUL_FLOP, big_matmul, time_calls
from sparge.bench.machine import Machine
from sparge.bench.mla import Case, Shape

DECODING = Shape(False, batch=128, queries=2, heads=128, seqlen=32 * K, topk=2048, cache="fp8")
PREFILL = Shape(True, batch=1, queries=4096, heads=128, seqlen=8 * K, topk=2048, cache="bf16")


def mla(machine: Machine) -> Iterator[Result]:
    import torch

    torch.manual_seed(0)
    prefills = [(replace(PREFILL, seqlen=tokens), 0.75) for tokens in (8 * K, 32 * K, 128 * K)]
    for shape, target in ((DECODING, 0.5), *prefills):
        case = Case(machine, shape)
        ms = time_calls(machine, {"ours": case.through(sparge.mla), "matmul": big_matmul()})
        ours, theirs = case.flop / ms["ours"] / 1e9, MATMUL_FLOP / ms["matmul"] / 1e9
        what = (
            f"MLA {'prefill' if shape.prefill else 'decode'}, {shape.seqlen // K}K / 8192^3 matmul"
        )
        detail = f"{ours:.0f} / {theirs:.0f} TFLOP/s, {ms['ours']:.3f} ms"
        yield Result(what, ours / theirs, target, detail)

    case = Case(machine, replace(DECODING, batch=1))
    ms = time_calls(
        machine,
        {"split": case.through(sparge.mla), "whole": case.through(sparge.mla, split_keys=False)},
    )
    detail = f"{1e3 * ms['split']:.1f} against {1e3 * ms['whole']:.1f} us"
    yield Result("MLA decode, batch 1 / with no splitting", ms["whole"] / ms["split"], 4, detail)


def segment_gemm(machine: Machine) -> Iterator[Result]:
    import torch

    torch.manual_seed(0)
    first = gemm.Shape(8, 32 * K, 4096, 4096)
    for shape, target in ((first, 1), (gemm.Shape(64, 32 * K, 2048, 1536), 1.1)):
        case = gemm.Case(machine, shape)
        ms = time_calls(machine, {"ours": case.ours, "theirs": case.grouped_mm})
        yield _ratio(
            f"segment GEMM, {shape.segments} segments / {gemm.GROUPED_MM}", case, ms, target
        )

    def with_the_same_cuts(shape: gemm.Shape) -> gemm.Case:
        torch.manual_seed(0)
        return gemm.Case(machine, shape)

    narrow, wide = map(with_the_same_cuts, (replace(first, dtype="e4m3", column_major=True), first))
    ms = time_calls(machine, {"ours": narrow.ours, "theirs": wide.ours})
    yield _ratio("segment GEMM, 8 segments, e4m3 / bfloat16", wide, ms, 1.6)


def _ratio(what: str, case: gemm.Case, ms: dict[str, float], target: float) -> Result:
    ours, theirs = (case.flop / ms[name] / 1e9 for name in ("ours", "theirs"))
    detail = f"{ours:.0f} / {theirs:.0f} TFLOP/s, {ms['ours']:.3f} ms"
    return Result(what, ours / theirs, target, detail)
