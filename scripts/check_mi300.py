"""What `scripts/check-mi300` runs, and its report."""

import datetime
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from sparge._core.files import write_atomically
from sparge.bench.command import plain_errors
from sparge.bench.machine import MEANINGLESS, find_machine

ROOT = Path(__file__).resolve().parents[1]
BENCH = "sparge.bench --backend hip --peers"
STEP_SECONDS = 3600  # Enough for AITER to build its kernels


class Step(NamedTuple):
    title: str
    command: str  # After `python -m`
    proof: str = ""  # A pattern that the output must hold, since pytest succeeds when all skip


def steps(interpreted: bool) -> list[Step]:
    """The interpreter gets the same steps, at sizes that it can finish."""
    tests, short, long, tiles = "--full -m gpu", "8k", "8k,32k,128k", ""
    latents = product = ""
    if interpreted:
        latents, product = "--seqlen 64 --topk 32 --heads 16", "--rows 40 --d-in 16"
        tests, short, long = "--full -m interpreted -k grouped", "200 --heads 1", "64,200 --heads 1"
        tiles = "--seqlen 128 --heads 1 --head-dim 64 --blkq 128"
    return [
        Step("Machine", "sparge._doctor --backend hip"),
        # A worker that a fault ends is replaced, and its test is named.
        Step(
            "GPU tests", f"pytest -q --tb=short -n 1 --max-worker-restart 20 {tests}", r"\d+ passed"
        ),
        Step("Checked against the host", f"{BENCH} --seqlen {short} --check"),
        Step("A quarter of the blocks", f"{BENCH} --seqlen {long} --topk 0.25"),
        Step("Causal", f"{BENCH} --seqlen {long} --topk 0.25 --causal"),
        Step("Head size 64", f"{BENCH} --seqlen {long} --topk 0.25 --head-dim 64 --dtype fp16"),
        Step("8 bits", f"{BENCH} --seqlen {long} --topk 0.25 --precision int8_fp8"),
        Step("Budget", f"{BENCH} --seqlen {long} --density 0.25"),
        Step("Triton", f"sparge.bench --backend triton --seqlen {short} --topk 0.25 --check"),
        Step("MLA decoding", f"sparge.bench mla --backend hip {latents}"),
        Step("MLA prefill", f"sparge.bench mla --backend hip --prefill {latents}"),
        Step("Segment GEMM", f"sparge.bench segment-gemm --backend hip {product}"),
        Step("Tile configurations", f"benchmarks.tiles {tiles}"),
    ]


def run(step: Step, seconds: float = STEP_SECONDS) -> tuple[bool, str]:
    """In a process of its own, since a fault on the GPU ends the process."""
    lines = []
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *shlex.split(step.command)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def end(reason: str = "") -> None:
        lines.append(reason)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    deadline = threading.Timer(seconds, end, [f"Ended after {seconds:g} s\n"])
    deadline.start()
    try:
        for line in process.stdout or ():
            if line.strip() and not re.search(r"\d%\|", line):  # Not a progress bar
                click.echo(line, nl=False)
                lines.append(line)
        process.wait()
    finally:
        deadline.cancel()
        end()
    if process.returncode:
        lines.append(f"Exit status {process.returncode}\n")
    output = "".join(lines)
    return not process.returncode and bool(re.search(step.proof, output)), output


def as_markdown(heading: str, planned: list[Step], done: dict[Step, tuple[bool, str]]) -> str:
    verdicts = {step: "passed" if passed else "FAILED" for step, (passed, _) in done.items()}
    lines = [heading, "", "| step | result |", "| --- | --- |"]
    lines += [f"| {step.title} | {verdicts.get(step, 'not run')} |" for step in planned]
    for step, (_, output) in done.items():
        shown = [f"$ python -m {step.command}", *output.splitlines()]
        lines += ["", f"## {step.title}", "", *(f"    {line}" for line in shown)]
    return "\n".join(lines) + "\n"


@click.command("scripts/check-mi300")
@click.option(
    "--report",
    type=click.Path(path_type=Path, dir_okay=False),
    default="mi300-report.md",
    show_default=True,
    help="Where to write. It is brought up to date after each step.",
)
def main(report: Path) -> None:
    """Run the GPU tests, the benchmark beside its peers, and a search of tile configurations."""
    with plain_errors():
        if not report.parent.is_dir():
            raise ValueError(f"Cannot write {report}: {report.parent} does not exist.")
        try:
            machine = find_machine("hip")
        except RuntimeError:
            name, interpreted, planned = "no usable GPU", False, steps(False)[:1]
        else:
            name, interpreted = machine.name, machine.interpreted
            planned = steps(interpreted)
        version = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty")
        heading = f"# sparge on {name}\n\n{datetime.date.today()}, commit {version}."
        heading += f" {MEANINGLESS}" * interpreted

        done: dict[Step, tuple[bool, str]] = {}
        for number, step in enumerate(planned, 1):
            click.echo(f"\n[{number}/{len(planned)}] {step.title}")
            done[step] = run(step)
            write_atomically(report, as_markdown(heading, planned, done).encode())
    click.echo(f"\nWrote {report}")
    if failed := [step.title for step, (passed, _) in done.items() if not passed]:
        raise click.ClickException(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(prog_name=main.name)
