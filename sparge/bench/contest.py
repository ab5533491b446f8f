"""One of our operations beside its peers, on torch tensors: timing it, and printing the result."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import click

from sparge._core.arrays import is_gpu
from sparge._core.extras import from_extra
from sparge._runtime.operands import BACKENDS
from sparge.bench import report
from sparge.bench.command import plain_errors
from sparge.bench.machine import Machine, find_machine
from sparge.bench.timing import Call, device_ms

OURS = "sparge"
ROUNDS, TURN_MS = 6, 220  # In shorter turns, a call's time depends on the call before it.
MATMUL_SIDE, MATMUL_FLOP = 8192, 2 * 8192**3
GRAPH_MS = 0.5  # A replay lasts about as long at least, so that starting it does not count.


@dataclass
class Contest:
    shape: dict[str, Any]
    flop: int
    calls: dict[str, Call]  # Ours first
    measure_error: Callable[[], float]
    notes: list[str] = field(default_factory=list)

    def enter(self, name: str, call: Call) -> None:
        """Adds a peer, or says why it cannot run."""
        try:
            call()
            _call_without_waiting(call)
        except (AssertionError, AttributeError, ImportError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            self.notes.append(f"{name} was left out: {reason}")
        else:
            self.calls[name] = call


def _call_without_waiting(call: Call) -> None:
    """Raises if it waits for the device, which a graph could not capture."""
    import torch

    if not torch.cuda.is_available():
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(before)


def big_matmul() -> Call:
    """What this GPU's own library reaches at best."""
    import torch

    a, b = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, dtype=torch.bfloat16, device="cuda")
    return lambda: a @ b


def time_calls(machine: Machine, calls: Mapping[str, Call]) -> dict[str, float]:
    """Milliseconds. On a GPU the calls are replayed from graphs, as a server runs them."""
    if not is_gpu(machine.place):
        return machine.time(calls, 3)
    graphs = {name: _capture(call) for name, call in calls.items()}
    ms = machine.time({name: graph.replay for name, (graph, _) in graphs.items()}, ROUNDS, TURN_MS)
    return {name: ms[name] / repeats for name, (_, repeats) in graphs.items()}


def _capture(call: Call) -> tuple[Any, int]:
    import torch

    call()
    graph, repeats = torch.cuda.CUDAGraph(), max(round(GRAPH_MS / device_ms(call, 3)), 1)
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return graph, repeats


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)
    command = click.option("--backend", type=click.Choice(BACKENDS), default="auto")(command)
    return click.option("--seed", type=click.IntRange(0, 2**63), default=0)(command)


def hold(args: Mapping[str, Any], contests: Callable[[Machine], Iterable[Contest]]) -> None:
    """For a command with `common_options`."""
    results: list[dict[str, Any]] = []
    with plain_errors():
        with from_extra("torch"):
            import torch

        torch.manual_seed(args["seed"])
        machine = find_machine(args["backend"])
        for contest in contests(machine):
            figures = _measure(machine, contest)
            if not args["as_json"]:
                click.echo("\n" * bool(results) + _as_text(figures))
            results.append(figures)
    if args["as_json"]:
        click.echo(report.as_json(results))


def _measure(machine: Machine, contest: Contest) -> dict[str, Any]:
    yardstick = {"matmul": big_matmul()} if is_gpu(machine.place) else {}
    ms = time_calls(machine, contest.calls | yardstick)
    matmul_tflops = MATMUL_FLOP / ms.pop("matmul") / 1e9 if yardstick else None
    ours = ms.pop(OURS)
    return {
        "device": machine.name,
        "backend": machine.backend,
        "interpreted": machine.interpreted,
        "shape": contest.shape,
        "ms": ours,
        "tflops": contest.flop / ours / 1e9,
        "matmul_tflops": matmul_tflops,
        "peers_ms": ms,
        "rel_l1": contest.measure_error(),
        "notes": [*machine.notes, *contest.notes],
    }


def _as_text(f: dict[str, Any]) -> str:
    times = [(OURS, f"{f['ms']:.3f} ms, {f['tflops']:.3g} TFLOP/s")]
    for name, ms in f["peers_ms"].items():
        times.append(("peer", f"{ms:.3f} ms ({name}), {ms / f['ms']:.2f} times as long"))
    if rate := f["matmul_tflops"]:
        share = f"of which sparge reaches {f['tflops'] / rate:.2f}"
        times.append(("matmul", f"{rate:.3g} TFLOP/s at {MATMUL_SIDE}^3 in bfloat16, {share}"))
    lines = [
        ("device", f["device"]),
        ("back end", f["backend"]),
        ("shape", ", ".join(f"{name} {value}" for name, value in f["shape"].items())),
        *((name, text + " [meaningless]" * f["interpreted"]) for name, text in times),
        ("error", f"{f['rel_l1']:.4f} (relative L1 against float32, on a sample)"),
        *(("note", note) for note in f["notes"]),
    ]
    return report.as_table(lines)
