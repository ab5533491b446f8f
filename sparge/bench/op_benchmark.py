"""Times MLA, its indexer or a segment GEMM beside its peers, and formats the result."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sparge._core.arrays import is_gpu
from sparge.bench import report
from sparge.bench.machine import Machine
from sparge.bench.timing import LONG_BURST_MS, Call, device_ms

OURS = "sparge"
MATMUL_SIDE, MATMUL_FLOP = 8192, 2 * 8192**3
GRAPH_MS = 0.5  # A graph repeats its call for about this long, to hide the cost of its launch.


@dataclass
class OpBenchmark:
    shape: dict[str, Any]
    flop: int
    calls: dict[str, Call]  # Ours first
    measure_error: Callable[[], float]
    notes: list[str] = field(default_factory=list)

    def add_peer(self, name: str, call: Call) -> None:
        """Adds a peer, or says why it cannot run."""
        try:
            call()
            _call_without_sync(call)
        except (AssertionError, AttributeError, ImportError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            self.notes.append(f"{name} was left out: {reason}")
        else:
            self.calls[name] = call


def _call_without_sync(call: Call) -> None:
    """Raises if the call synchronizes, since a graph could not capture it."""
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
    """A large matmul in the vendor's library, which shows this GPU's peak rate."""
    a, b = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, dtype=torch.bfloat16, device="cuda")
    return lambda: a @ b


def time_calls(machine: Machine, calls: Mapping[str, Call]) -> dict[str, float]:
    """Milliseconds. On a GPU the calls are replayed from graphs, as a server runs them."""
    if not is_gpu(machine.place):
        return machine.time(calls, 3)
    graphs = {name: _capture(call) for name, call in calls.items()}
    ms = machine.time({name: x.replay for name, (x, _) in graphs.items()}, 6, LONG_BURST_MS)
    return {name: ms[name] / repeats for name, (_, repeats) in graphs.items()}


def _capture(call: Call) -> tuple[Any, int]:
    call()
    graph, repeats = torch.cuda.CUDAGraph(), max(round(GRAPH_MS / device_ms(call, 3)), 1)
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return graph, repeats


def measure(machine: Machine, benchmark: OpBenchmark) -> dict[str, Any]:
    matmul = {"matmul": big_matmul()} if is_gpu(machine.place) else {}
    ms = time_calls(machine, benchmark.calls | matmul)
    matmul_tflops = MATMUL_FLOP / ms.pop("matmul") / 1e9 if matmul else None
    ours = ms.pop(OURS)
    return {
        "device": machine.name,
        "backend": machine.backend,
        "interpreted": machine.interpreted,
        "shape": benchmark.shape,
        "ms": ours,
        "tflops": benchmark.flop / ours / 1e9,
        "matmul_tflops": matmul_tflops,
        "peers_ms": ms,
        "rel_l1": benchmark.measure_error(),
        "notes": [*machine.notes, *benchmark.notes],
    }


def as_text(f: dict[str, Any]) -> str:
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
