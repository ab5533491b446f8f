"""`sparge-bench mla`, `indexer` and `segment-gemm`. They import torch only when they run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import click

from sparge._core.arrays import is_gpu
from sparge._core.extras import from_extra
from sparge._runtime.operands import BACKENDS
from sparge.bench import report
from sparge.bench.command import GEMM_DTYPES, POSITIVE, plain_errors, seqlen_option
from sparge.bench.machine import Machine, find_machine

CACHES = ("bf16", "fp16", "fp8")


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)
    command = click.option("--backend", type=click.Choice(BACKENDS), default="auto")(command)
    return click.option("--seed", type=click.IntRange(0, 2**63), default=0)(command)


def _run(args: Mapping[str, Any], cases: Callable[[Machine], Iterable[Any]]) -> None:
    """Times and prints each of the cases, for a command with `common_options`."""
    results: list[dict[str, Any]] = []
    with plain_errors():
        with from_extra("torch"):
            import torch

            from sparge.bench.op_benchmark import as_text, measure

        torch.manual_seed(args["seed"])
        machine = find_machine(args["backend"])
        for case in cases(machine):
            figures = measure(machine, case.benchmark())
            if not args["as_json"]:
                click.echo("\n" * bool(results) + as_text(figures))
            results.append(figures)
    if args["as_json"]:
        click.echo(report.as_json(results))


@click.command("mla")
@click.option("--prefill", is_flag=True, help="Time flash_mla_sparse_fwd, and not decoding.")
@click.option("--batch", type=POSITIVE, help="Sequences.  [default: 128 on a GPU, else 1]")
@click.option("--queries", type=POSITIVE, help="Per sequence.  [default: 2; GPU prefill: 4096]")
@click.option("--heads", type=POSITIVE, default=128)
@seqlen_option("Tokens of each sequence")
@click.option("--topk", type=click.IntRange(0), default=2048, help="0 decodes over every token.")
@click.option("--cache", type=click.Choice(CACHES), help="[default: fp8; prefill: bf16]")
@click.option("--dim", type=click.Choice([576, 512]), default=576, help="512 is DeepSeek-V4's.")
@common_options
def mla(**args: Any) -> None:  # fmt: skip
    """Measure sparse MLA beside torch, and beside FlashMLA where it is installed."""
    prefill, topk = args["prefill"], args["topk"]
    if topk > (shortest := min(args["seqlen"])):
        raise click.UsageError(f"--topk is {topk}, but there are only {shortest} tokens.")
    if prefill and (not topk or args["batch"] not in (None, 1)):
        raise click.UsageError("--prefill takes one sequence, and a --topk of 1 or more.")

    def cases(machine: Machine) -> Iterator[Any]:
        from sparge.bench.mla import Case, Shape

        on_gpu = is_gpu(machine.place)
        batch = args["batch"] or (128 if on_gpu and not prefill else 1)
        queries = args["queries"] or (4096 if on_gpu and prefill else 2)
        cache = args["cache"] or ("bf16" if prefill else "fp8")
        for seqlen in args["seqlen"]:
            sizes = batch, queries, args["heads"], seqlen, topk
            yield Case(machine, Shape(prefill, *sizes, cache, args["dim"]))

    _run(args, cases)


@click.command("indexer")
@click.option("--batch", type=POSITIVE, help="Decode so many sequences, from a paged cache.")
@click.option("--queries", type=POSITIVE, help="Per sequence.  [default: 2; GPU prefill: 4096]")
@click.option("--heads", type=click.IntRange(1, 64), default=64)
@seqlen_option("Keys of each sequence")
@click.option("--topk", type=click.IntRange(0), default=0, help="0 times the logits alone.")
@common_options
def indexer(**args: Any) -> None:  # fmt: skip
    """Measure the indexer of sparse MLA beside torch."""

    def cases(machine: Machine) -> Iterator[Any]:
        from sparge.bench.indexer import Case, Shape

        is_large = is_gpu(machine.place) and not args["batch"]
        queries = args["queries"] or (4096 if is_large else 2)
        for seqlen in args["seqlen"]:
            sizes = args["batch"] or 1, queries, args["heads"], seqlen, args["topk"]
            yield Case(machine, Shape(bool(args["batch"]), *sizes))

    _run(args, cases)


@click.command("segment-gemm")
@click.option("--segments", type=POSITIVE, default=8, help="Each has a weight of its own.")
@click.option("--rows", type=click.IntRange(1, 2**29), help="[default: 32768 on a GPU, else 512]")
@click.option("--d-in", type=POSITIVE, help="[default: 4096 on a GPU, else 256]")
@click.option("--d-out", type=POSITIVE, help="[default: as --d-in]")
@click.option("--dtype", type=click.Choice(list(GEMM_DTYPES)), default="bf16")
@click.option(
    "--column-major/--row-major",
    default=None,
    help="The weights' layout.  [default: row-major; FP8: column-major]",
)
@click.option("--block-scales", is_flag=True, help="Scale blocks of FP8, as DeepSeek's models do.")
@common_options
def segment_gemm(**args: Any) -> None:  # fmt: skip
    """Measure segment_gemm beside torch's grouped and plain products."""
    is_fp8 = args["dtype"].startswith("e")
    if args["block_scales"] and not is_fp8:
        raise click.UsageError("--block-scales needs FP8. Pass --dtype e4m3.")

    def cases(machine: Machine) -> Iterator[Any]:
        from sparge.bench.gemm import Case, Shape

        rows, d_in = (32768, 4096) if is_gpu(machine.place) else (512, 256)
        rows, d_in, dtype = args["rows"] or rows, args["d_in"] or d_in, args["dtype"]
        column_major = is_fp8 if args["column_major"] is None else args["column_major"]
        sizes = args["segments"], rows, d_in, args["d_out"] or d_in
        yield Case(machine, Shape(*sizes, dtype, column_major, args["block_scales"]))

    _run(args, cases)
