"""The one-file report of `sparge-doctor --report` and `scripts/check-mi300`."""

import datetime
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import click

import sparge
from sparge._attention.args import PRECISIONS
from sparge._attention.first_use import SWITCH
from sparge._core.files import write_atomically
from sparge._runtime.device import open_device
from sparge._runtime.operands import asked_loop
from sparge._support import BACKWARD, missing_features
from sparge.bench.command import plain_errors
from sparge.bench.machine import MEANINGLESS, Machine, find_machine
from sparge.bench.step import STEP_SECONDS, Step, run

LACKING = "this back end lacks it on this GPU"


Results = dict[Step, tuple[bool, str]]  # Whether each passed, and its output


def gpu_steps(machine: Machine, vendor: str) -> list[Step]:
    """The interpreter gets the same steps, at sizes that it can finish."""
    arch, main_loop = open_device(vendor, 0).arch, asked_loop(machine.backend)
    # At 128K a dense call takes a desktop's GPU seconds, after which Windows may reset it.
    short, long = "8k", "8k,32k"
    longest = "8k,32k,128k" if arch.mma in ("mfma", "wgmma") else long
    latents = product = ""
    if machine.interpreted:
        latents, product = "--seqlen 64 --topk 32 --heads 16", "--rows 40 --d-in 16"
        short = "200 --heads 1"
        long = longest = "64,200 --heads 1"

    def lacks(feature: str) -> str:
        return LACKING * (feature in missing_features(arch, main_loop))

    def needs(package: str, feature: str = "") -> str:
        return lacks(feature) or ("" if find_spec(package) else f"needs {package}")

    variants = [
        Step("A quarter of the blocks", "--topk 0.25"),
        Step("Causal", "--topk 0.25 --causal"),
        Step("Head size 64", "--topk 0.25 --head-dim 64 --dtype fp16"),
        *(Step(f"In {x}", f"--topk 0.25 --precision {x}", obstacle=lacks(x)) for x in PRECISIONS),
        Step("Budget", "--density 0.25"),
    ]
    bench = f"sparge.bench --backend {machine.backend}"
    checked = f"{bench} --seqlen {short} --check"
    timed = bench + " --peers" * bool(find_spec("torch"))
    # The longest length takes most of a report's time, so only each kind of selector gets it.
    lengths = [longest, *[long] * (len(variants) - 2), longest]
    second_path = f"sparge.bench --backend triton --seqlen {short} --topk 0.25 --check"
    mla = f"sparge.bench mla --backend {vendor} {latents}"
    indexer = f"sparge.bench indexer --backend {vendor} {latents}"
    gemm = f"sparge.bench segment-gemm --backend {vendor} {product}"
    return [
        *(
            x._replace(title=f"{x.title}, against the host", command=f"{checked} {x.command}")
            for x in variants
        ),
        *(
            x._replace(title=f"{x.title}, timed", command=f"{timed} --seqlen {n} {x.command}")
            for x, n in zip(variants, lengths, strict=True)
        ),
        Step(
            "The backward pass",
            f"{checked} --topk 0.25 --backward",
            obstacle=needs("torch", BACKWARD),
        ),
        Step("Triton", second_path, obstacle=needs("triton")),
        Step("MLA decoding", mla, obstacle=needs("torch", "MLA")),
        Step("MLA prefill", f"{mla} --prefill", obstacle=needs("torch", "MLA")),
        Step("Indexer", indexer, obstacle=needs("torch", "the indexer")),
        Step("Segment GEMM", gemm, obstacle=needs("torch", "the segment GEMM")),
    ]


def as_markdown(heading: str, planned: Sequence[Step], done: Results) -> str:
    verdicts = {step: f"skipped: {step.obstacle}" for step in planned if step.obstacle}
    verdicts |= {step: "passed" if passed else "FAILED" for step, (passed, _) in done.items()}
    lines = [heading, "", "| step | result |", "| --- | --- |"]
    lines += [f"| {step.title} | {verdicts.get(step, 'not run')} |" for step in planned]
    for step, (_, output) in done.items():
        shown = [f"$ python -m {step.command}", *output.splitlines()]
        lines += ["", f"## {step.title}", "", *(f"    {line}" for line in shown)]
    return "\n".join(lines) + "\n"


@plain_errors()
def write_report(
    report: Path,
    vendor: str,
    backend: str,
    version: str = f"version {sparge.__version__}",
    extend: Callable[[list[Step], Machine], list[Step]] = lambda steps, _: steps,
) -> None:
    """Brings the file up to date after each step. `extend` adds steps that need a clone."""
    if not report.parent.is_dir():
        raise ValueError(f"Cannot write {report}: {report.parent} does not exist.")
    doctor = Step("Machine", f"sparge._doctor --backend {backend}")
    heading = f"{datetime.date.today()}, {version}, {platform.platform()}."
    name, planned = "no usable GPU", [doctor]
    if machine := _usable_gpu(backend):
        name = machine.name
        planned += extend(gpu_steps(machine, vendor), machine)
        heading += f" {MEANINGLESS}" * machine.interpreted
    heading = f"# sparge on {name}\n\n{heading}"

    done: Results = {}
    write_atomically(report, as_markdown(heading, planned, done).encode())
    for number, step in enumerate(planned, 1):
        click.echo(f"\n[{number}/{len(planned)}] {step.title}")
        if step.obstacle:
            click.echo(f"Skipped: {step.obstacle}")
            continue
        # If the first-use check fails, the later steps must still show what is wrong.
        done[step] = run(step) if step is doctor else run(step, STEP_SECONDS, **{SWITCH: "0"})
        write_atomically(report, as_markdown(heading, planned, done).encode())
    click.echo(f"\nWrote {report}")
    if failed := [step.title for step, (passed, _) in done.items() if not passed]:
        raise click.ClickException(f"Failed: {'; '.join(failed)}.")


def _usable_gpu(backend: str) -> Machine | None:
    """Where there is none, the doctor's step says why."""
    with suppress(RuntimeError, ImportError, OSError):
        if (machine := find_machine(backend)).backend != "host":
            return machine
    return None
