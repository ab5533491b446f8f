"""The `sparge-bench` command."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
import numpy as np
from click.core import ParameterSource

import sparge
from sparge._attention.args import PRECISIONS
from sparge._attention.problem import describe
from sparge._core.arrays import numpy_dtype
from sparge._core.dtypes import FP8_DTYPES, GPU_DTYPES, HOST_DTYPES
from sparge._core.extras import from_extra
from sparge._core.shapes import LAYOUTS, to_bhsd
from sparge._runtime.operands import BACKENDS
from sparge.bench import inputs, plots, report, subcommands
from sparge.bench.command import POSITIVE, escape_unprintable, plain_errors, seqlen_option
from sparge.bench.frontier import measure_frontier
from sparge.bench.machine import Machine, find_machine
from sparge.bench.measure import Selector, Workload, measure

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"} | {x: x for x in HOST_DTYPES}
INTERPRETED_TOKENS = 512  # The usual default would take hours there.
SYNTHETIC_OPTIONS = ("seqlen", "batch", "heads", "kv_heads", "head_dim", "seed")
RULE_OPTIONS = [x.name for x in fields(sparge.MeanSim) if x.name != "dense_ranges"]


def _parse_ranges(context: click.Context, option: click.Parameter, given: list[str]) -> list[Any]:
    ranges = []
    for text in given:
        try:
            start, stop = (int(x) if x.strip() else None for x in text.split(":"))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a range. Write 0:77 or -226:.") from None
        ranges.append((start, stop))
    return ranges


@click.group(
    commands=[subcommands.mla, subcommands.indexer, subcommands.segment_gemm],
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [OPTIONS]]",
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@seqlen_option("Tokens")
@click.option("--batch", type=POSITIVE, default=1, help="Sequences.")
@click.option("--heads", type=POSITIVE, help="Query heads.  [default: 16 on a GPU, 2 on the host]")
@click.option("--kv-heads", type=POSITIVE, help="Key and value heads.  [default: as --heads]")
@click.option("--head-dim", type=POSITIVE, default=128, help="The head size.")
@click.option("--dtype", type=click.Choice(list(DTYPES)), help="[default: bf16, or the file's]")
@click.option("--layout", type=click.Choice(LAYOUTS), help="[default: BHSD, or the file's]")
@click.option("--causal/--no-causal", default=None, help="[default: no, or as the file says]")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the synthetic input.")
@click.option(
    "--input",
    "path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Real q, k and v in a safetensors, npz or .pt file, in place of synthetic ones.",
)
@click.option("--density", type=float, help="Use Budget with this share of the blocks.")
@click.option("--rel-l1", type=float, help="Use Within with this error.")
@click.option(
    "--frontier",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Plot error against time for each method.  [default file: --plot's, or frontier.png]",
)
@click.option(
    "--dense-range",
    "dense_ranges",
    multiple=True,
    callback=_parse_ranges,
    metavar="START:STOP",
    help="Keep these tokens dense, such as -226: for the last 226. It may be repeated.",
)
@click.option(
    "--simthreshd1",
    type=float,
    help="Keep blocks no more self-similar than this.  [default: 0.6; off with --topk]",
)
@click.option("--cdfthreshd", type=float, default=0.98, help="Keep this share of the attention.")
@click.option("--topk", type=float, help="Keep this share of the blocks instead.")
@click.option("--blkq", type=int, default=128, help="Rows in a Q block: 64 or 128.")
@click.option("--blkk", type=int, default=64, help="Rows in a K block: 64 or 128.")
@click.option("--attention-sink", is_flag=True, help="Always keep the first K block.")
@click.option("--smooth-k", is_flag=True, help="Subtract the mean key before pooling.")
@click.option("--as-spargeattn", is_flag=True, help="Read the thresholds as SpargeAttn does.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="Round to 8 bits.")
@click.option("--pvthreshd", type=float, help="Skip tiles this far below the row maximum, in log2.")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto")
@click.option(
    "--peers", is_flag=True, help="List each dense kernel, and time FlexAttention and AITER too."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON: an object, or a sweep's list.")
@click.option(
    "--plot",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="Draw the block map (of the last length) into a picture such as map.png.",
)
@click.option("--backward", is_flag=True, help="Also time the backward pass. It needs torch.")
@click.option("--check", is_flag=True, help="Compare with the host back end and with float64.")
@click.version_option(sparge.__version__)
def main(**args: Any) -> None:  # fmt: skip
    """Measure the speed and the error of block-sparse attention on this machine."""
    escape_unprintable()
    if command := click.get_current_context().invoked_subcommand:
        _refuse([*args], f"stands before {command}. Put that command first.")
        return
    results: list[dict[str, Any]] = []
    with plain_errors():
        selector, frontier = _selector(args), args["frontier"] is not None
        if args["check"]:
            _refuse(["pvthreshd"], "does not go with --check: back ends drop different tiles.")
        picture = args["plot"]
        if frontier:
            picture = Path(args["frontier"] or picture or "frontier.png")
        if picture:
            plots.picture_format(picture)
        machine = find_machine(args["backend"])
        for given in _from_file(args, machine) if args["path"] else _synthetic(args, machine):
            if args["causal"] is not None:
                given = replace(given, is_causal=args["causal"])
            workload = Workload(machine, given, args["precision"], args["pvthreshd"])
            if frontier:
                figures = measure_frontier(workload, tuple(selector.dense_ranges))
            else:
                figures, blocks = _measure(workload, selector, args)
            if not args["as_json"]:
                click.echo("\n" * bool(results) + report.as_text(figures))
            results.append(figures)
        if args["as_json"]:
            click.echo(report.as_json(results))
        if frontier:
            plots.plot_frontier(figures, picture)
            click.echo(f"The frontier is drawn in {picture}.", err=True)
        elif picture:
            plots.plot_map(blocks, picture)
    passes = [x for figures in results for x in (figures, figures.get("backward")) if x]
    if args["check"] and not all(x["check"]["passed"] for x in passes):
        raise click.ClickException("The check failed.")


def _measure(
    workload: Workload, selector: Selector, args: dict[str, Any]
) -> tuple[dict[str, Any], sparge.BlockMap]:
    if not args["backward"]:
        return measure(workload, selector, args["peers"], args["check"])[:2]
    with from_extra("torch"):
        from sparge._dropin.training import for_training
        from sparge.bench.backward import measure_backward
    if workload.problem.is_fp8:
        raise TypeError("FP8 inputs have no backward pass. To cast them, pass --dtype bf16.")
    figures, blocks, stats = measure(workload, for_training(selector), args["peers"], args["check"])
    peer_map = blocks if args["peers"] else None
    figures["backward"], notes = measure_backward(workload, stats, peer_map, args["check"])
    figures["notes"] += notes
    return figures, blocks


def _selector(args: dict[str, Any]) -> Selector:
    if args["backward"]:
        _refuse(["pvthreshd", "frontier"], "does not go with --backward.")
    if args["frontier"] is not None:
        others = ["density", "rel_l1", *RULE_OPTIONS, "peers", "check"]
        _refuse([*others, *["plot"] * bool(args["frontier"])], "does not go with --frontier.")
    if args["density"] is not None:
        _refuse(["rel_l1", *RULE_OPTIONS], "is for another selector. Leave it out with --density.")
        return sparge.Budget(args["density"], dense_ranges=args["dense_ranges"])
    if args["rel_l1"] is not None:
        _refuse(RULE_OPTIONS, "is for another selector. Leave it out with --rel-l1.")
        return sparge.Within(args["rel_l1"], dense_ranges=args["dense_ranges"])
    return sparge.MeanSim(**{field.name: args[field.name] for field in fields(sparge.MeanSim)})


def _refuse(names: Sequence[str], reason: str) -> None:
    context = click.get_current_context()
    flags = {option.name: option.opts[0] for option in context.command.params}
    for name in names:
        if context.get_parameter_source(name) != ParameterSource.DEFAULT:
            raise click.UsageError(f"{flags[name]} {reason}")


def _check_dtypes(dtypes: set[str], machine: Machine) -> None:
    allowed = HOST_DTYPES if machine.backend == "host" else GPU_DTYPES
    if len(dtypes) > 1 or not dtypes <= {*allowed, *FP8_DTYPES}:
        raise TypeError(
            f"The input is {' and '.join(sorted(dtypes))}, but the {machine.backend} back end "
            f"takes one of {', '.join(allowed)} and FP8. Pass --dtype bf16 or --dtype fp16."
        )


def _from_file(args: dict[str, Any], machine: Machine) -> Iterator[inputs.Inputs]:
    _refuse(SYNTHETIC_OPTIONS, "is for synthetic input. Leave it out with --input.")
    given = inputs.load(args["path"], args["layout"])
    if args["dtype"]:
        given = given.cast(DTYPES[args["dtype"]])
    _check_dtypes({x.dtype.name for x in given.arrays}, machine)
    yield given


def _synthetic(args: dict[str, Any], machine: Machine) -> Iterator[inputs.Inputs]:
    batch, dim, layout = args["batch"], args["head_dim"], args["layout"] or "BHSD"
    heads = args["heads"] or (1 if machine.interpreted else 2 if machine.backend == "host" else 16)
    source = click.get_current_context().get_parameter_source("seqlen")
    is_default = source is ParameterSource.DEFAULT
    lengths = [INTERPRETED_TOKENS] if machine.interpreted and is_default else args["seqlen"]
    kv_heads, dtype = args["kv_heads"] or heads, DTYPES[args["dtype"] or "bf16"]
    _check_dtypes({dtype}, machine)
    # Refuse a bad shape before spending time on the input.
    shapes = [to_bhsd((batch, n, max(lengths), dim), layout) for n in (heads, kv_heads)]
    placeholders = [np.broadcast_to(np.zeros((), numpy_dtype(dtype)), shape) for shape in shapes]
    describe(placeholders, layout, False, None, machine.backend)
    for seqlen in lengths:
        yield inputs.synthetic(batch, heads, kv_heads, seqlen, dim, dtype, layout, args["seed"])
