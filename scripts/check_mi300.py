"""What `scripts/check-mi300` runs: the doctor's report, with the steps that need a clone."""

import shlex
import subprocess
from pathlib import Path

import click

from sparge.bench.checkup import write_report
from sparge.bench.machine import Machine
from sparge.bench.step import Step

ROOT = Path(__file__).resolve().parents[1]


def with_tests_and_tiles(steps: list[Step], machine: Machine) -> list[Step]:
    tests, tiles = "-m gpu", ""
    if machine.interpreted:
        tests, tiles = (
            "-m interpreted -k grouped",
            "--seqlen 128 --heads 1 --head-dim 64 --blkq 128",
        )
    # A worker that a fault ends is replaced, and its test is named.
    pytest = f"pytest -q --tb=short -n 1 --max-worker-restart 20 --full {tests}"
    return [
        Step("GPU tests", pytest, r"\d+ passed", folder=ROOT),
        *steps,
        Step("Tile configurations", f"benchmarks.tiles {tiles}", folder=ROOT),
    ]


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
    commit = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty")
    write_report(report, "hip", "hip", f"commit {commit}", with_tests_and_tiles)


if __name__ == "__main__":
    main(prog_name=main.name)
