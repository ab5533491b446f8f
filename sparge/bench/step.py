"""One step of a report: a command that runs in a process of its own, for a limited time."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import psutil

STEP_SECONDS = 3600  # Enough for AITER to build its kernels
POLL_SECONDS, DYING_SECONDS = 0.2, 5


class Step(NamedTuple):
    title: str
    command: str  # After `python -m`
    proof: str = ""  # A pattern that the output must hold, since pytest succeeds when all skip
    obstacle: str = ""  # Why it cannot run here, if so
    folder: Path | None = None  # Where it runs


def run(step: Step, seconds: float = STEP_SECONDS, **variables: str) -> tuple[bool, str]:
    """Whether it passed, and its output. A fault on the GPU ends only its own process.

    It writes to a file: a pipe would stay open for as long as any process that it started.
    """
    command = [sys.executable, "-u", "-m", *shlex.split(step.command)]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"} | variables
    deadline, printed = time.monotonic() + seconds, b""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        log = Path(scratch, "output")
        with log.open("wb") as writer, log.open("rb") as reader:
            process = subprocess.Popen(
                command, cwd=step.folder, env=environment, stdout=writer, stderr=writer
            )
            try:
                while process.returncode is None and time.monotonic() < deadline:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(POLL_SECONDS)
                    click.echo(news := reader.read(), nl=False)
                    printed += news
            finally:
                if is_late := process.returncode is None:
                    _end(process)
    lines = printed.decode(errors="replace").splitlines()
    lines = [x for x in lines if x.strip() and not re.search(r"\d%\|", x)]  # No progress bars
    lines += [f"Ended after {seconds:g} s"] * is_late
    lines += [f"Exit status {process.returncode}"] * bool(process.returncode)
    output = "\n".join(lines)
    return not process.returncode and bool(re.search(step.proof, output)), output


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it started, which may hold the GPU."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
    psutil.wait_procs(descendants, DYING_SECONDS)
