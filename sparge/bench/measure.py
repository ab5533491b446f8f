"""Measures the time and the error of attention on one input."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

import sparge
from host_ref.budget.blocks import BLKK, BLKQ
from sparge._attention.problem import Problem, describe
from sparge._core.arrays import Array, from_numpy, is_gpu, to_numpy
from sparge._core.shapes import as_bhsd
from sparge.bench.check import check, check_selection, relative_l1
from sparge.bench.inputs import Inputs
from sparge.bench.machine import Machine
from sparge.bench.progress import progress
from sparge.bench.timing import Call

OWN_DENSE = "sparge, dense"
Selector = sparge.MeanSim | sparge.Budget | sparge.Within


class Workload:
    """An input on the machine that measures it, with its exact result.

    That result and the peers are computed without `precision` and `pvthreshd`, and for FP8 from the
    real values in bfloat16.
    """

    def __init__(
        self, machine: Machine, inputs: Inputs, precision: str | None, pvthreshd: float | None
    ) -> None:
        self.precision, self.pvthreshd = precision, pvthreshd
        self.machine, self.inputs, self.layout = machine, inputs, inputs.layout
        qkv, scales = _on(machine, inputs), inputs.fp8_scales
        self.real = inputs.cast("bfloat16") if scales else inputs
        self._real_qkv = _on(machine, self.real) if scales else qkv
        self.problem = describe(qkv, self.layout, inputs.is_causal, inputs.scale, machine.backend)
        options: dict[str, Any] = {
            "layout": self.layout,
            "is_causal": inputs.is_causal,
            "scale": inputs.scale,
            "backend": machine.backend,
        }
        self._dense: Callable[..., Any] = partial(sparge.attention, *self._real_qkv, **options)
        self._call: Callable[..., Any] = partial(sparge.attention, *qkv, **options | scales)
        options |= {name: x for name, x in scales.items() if name != "scale_v"}
        self.blockmap: Callable[..., Any] = partial(sparge.blockmap, *qkv[:2], **options)
        with progress(1, "exact result"):
            self._exact = self.on_host(self._dense())

    def attend(self, blocks: Any, return_stats: bool = False) -> Any:
        try:
            return self._call(
                blocks,
                return_stats=return_stats,
                precision=self.precision,
                pvthreshd=self.pvthreshd,
            )
        except sparge.UnsupportedError as error:
            if not self.problem.is_fp8:
                raise
            raise sparge.UnsupportedError(f"{error} To cast them, pass --dtype bf16.") from error

    def on_host(self, out: Array) -> Array:
        return as_bhsd(to_numpy(out), self.layout)

    def error(self, out: Array) -> float:
        return relative_l1(self.on_host(out), self._exact)

    def peers(
        self, blocks: sparge.BlockMap | None = None, density: float = 1
    ) -> tuple[dict[str, Call], dict[str, Call], list[str]]:
        """Dense peers, sparse peers, and why any is missing. Slow-building ones need `blocks`."""
        problem, own = self.problem, {OWN_DENSE: self._dense}
        if problem.place is None:
            return own, {}, ["torch's kernels were not timed: they need torch on this device."]
        from sparge.bench import peers

        qkv = [as_bhsd(x, self.layout) for x in self._real_qkv]
        options = problem.is_causal, problem.scale
        dense = peers.dense_peers(qkv, *options)
        sparse: dict[str, Call] = {}
        notes: list[str] = []
        if blocks is not None and not is_gpu(problem.place):
            notes.append("FlexAttention is timed only on a GPU.")
        elif blocks is not None:
            flex = partial(peers.flex_attention, qkv, blocks, *options)
            try_peer("FlexAttention", flex, sparse, notes)
            if problem.backend == "hip":
                try_peer("AITER", partial(peers.aiter_attention, qkv, *options), dense, notes)
                vsa = partial(peers.aiter_vsa, qkv, blocks, density, *options)
                try_peer("AITER VSA", vsa, sparse, notes)
        return dense | own, sparse, notes

    def time(self, calls: Mapping[Any, Call]) -> dict[Any, float]:
        return self.machine.time(calls, rounds=7 if is_gpu(self.machine.place) else 3)

    def figures(self, dense_ms: dict[str, float], notes: list[str]) -> dict[str, Any]:
        """The figures that every report has, under their JSON keys."""
        machine, problem = self.machine, self.problem
        fastest = min(dense_ms, key=dense_ms.__getitem__)
        return {
            "device": machine.name,
            "backend": machine.backend,
            "interpreted": machine.interpreted,
            "input": self.inputs.label,
            "batch": problem.batch,
            "heads": problem.q_heads,
            "kv_heads": problem.kv_heads,
            "seqlen": problem.sq,
            "seqlen_k": problem.sk,
            "head_dim": problem.dim,
            "dtype": problem.dtype,
            "layout": self.layout,
            "causal": problem.is_causal,
            "scale": problem.scale,
            "precision": self.precision,
            "pvthreshd": self.pvthreshd,
            "dense": fastest,
            "dense_ms": dense_ms[fastest],
            "notes": [*self.inputs.notes, *machine.notes, *notes],
        }


def _on(machine: Machine, inputs: Inputs) -> list[Array]:
    return [from_numpy(np.require(x, requirements="C"), machine.place) for x in inputs.arrays]


def measure(
    workload: Workload, selector: Selector, with_peers: bool, with_check: bool
) -> tuple[dict[str, Any], sparge.BlockMap, Any]:
    """The figures, under their JSON keys, the block map, and the call's stats."""
    with progress(2, "first runs") as step:
        out, stats = workload.attend(selector, return_stats=True)
        blocks = _plain_map(workload, stats.blocks)
        step()
        dense, sparse, notes = workload.peers(blocks if with_peers else None, stats.density)

    ours: dict[str, Call] = {
        "attention": partial(workload.attend, stats.blocks),
        "whole": partial(workload.attend, selector),
    }
    if isinstance(selector, sparge.MeanSim):
        fields = asdict(selector)
        ours["map"] = partial(workload.blockmap, **fields)
    else:
        goal = selector.density if isinstance(selector, sparge.Budget) else selector.rel_l1
        fields = {"goal": goal, "blkq": BLKQ, "blkk": BLKK, "dense_ranges": selector.dense_ranges}
    ms = workload.time(ours | dense | sparse)

    figures = workload.figures({name: ms[name] for name in dense}, notes)
    figures |= {
        "selector": type(selector).__name__,
        **fields,
        "density": stats.density,
        "map_ms": ms.get("map", max(ms["whole"] - ms["attention"], 0)),
        "attention_ms": ms["attention"],
        "total_ms": ms["whole"],
        "tflops": stats.density * dense_flops(workload.problem) / ms["attention"] / 1e9,
        "speedup": figures["dense_ms"] / ms["whole"],
        "rel_l1": workload.error(out),
    }
    if with_peers:
        figures["peers_ms"] = {name: ms[name] for name in dense | sparse}
    if with_check:
        options = workload.problem.is_causal, workload.problem.scale, workload.precision
        out, given = workload.on_host(out), workload.inputs
        if isinstance(stats.blocks, sparge.Selection):  # It computes FP8 inputs in 16 bits.
            arrays = workload.real.bhsd
            figures["check"] = check_selection(arrays, out, stats.blocks, selector, *options)
        else:
            rule = fields if stats.blocks else {"topk": 1.0}  # A `Within` that ran dense
            figures["check"] = check(given.bhsd, out, blocks, rule, *options, given.fp8_scales)
    return figures, blocks, stats


def _plain_map(workload: Workload, used: Any) -> sparge.BlockMap:
    """The blocks that a call used, as a `BlockMap` for a plot or a peer."""
    if isinstance(used, sparge.Selection):
        return sparge.BlockMap.from_mask(used.block_map, blkq=used.blkq, blkk=used.blkk)
    return used or workload.blockmap(topk=1.0)


def try_peer(
    name: str, prepare: Callable[[], Call], calls: dict[str, Call], notes: list[str]
) -> None:
    """Adds the peer to `calls` if it runs, and otherwise the reason to `notes`."""
    try:
        call = prepare()
        call()
    except Exception as error:  # Peers build their kernels here, and fail in ways of their own.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        notes.append(f"{name} could not run: {reason}")
    else:
        calls[name] = call


def dense_flops(problem: Problem) -> float:
    """`2 * batch * heads * (dim + v_dim)` for each unmasked pair of a query and a key."""
    sq, sk = problem.sq, problem.sk
    pairs = np.minimum(np.arange(1, sq + 1), sk).sum() if problem.is_causal else sq * sk
    return 2.0 * problem.batch * problem.q_heads * float(pairs) * (problem.dim + problem.v_dim)
