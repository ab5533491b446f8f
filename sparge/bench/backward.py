"""`--backward`: the time of the backward pass on a call's blocks, and its check."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sparge
from sparge._core.arrays import is_gpu, moved, to_numpy
from sparge._core.shapes import as_bhsd
from sparge.bench import peers
from sparge.bench.check import BLOCK_MEANS_TOLERANCE, SAMPLED_QUERIES, TOLERANCE, relative_l1
from sparge.bench.measure import OWN_DENSE, Workload, dense_flops, try_peer
from sparge.bench.timing import Call

FLOPS = 2.5  # Five products beside the forward pass's two, as FlashAttention counts


def measure_backward(
    workload: Workload, stats: Any, peer_map: sparge.BlockMap | None, with_check: bool
) -> tuple[dict[str, Any], list[str]]:
    """The figures, under their JSON keys, and why any peer is missing."""
    problem, machine = workload.problem, workload.machine
    device = machine.place or torch.device("cpu")
    leaves = [moved(x, device).requires_grad_() for x in workload.inputs.arrays]
    qkv = [as_bhsd(x, workload.layout) for x in leaves]
    blocks, masks = stats.blocks and stats.blocks.to(device), (problem.is_causal, problem.scale)
    attend = partial(sparge.attention, is_causal=problem.is_causal, scale=problem.scale)
    on_machine = partial(attend, *qkv, backend=machine.backend)
    ours = partial(on_machine, blocks, precision=workload.precision)

    dense, notes = {OWN_DENSE: peers.backward_of(on_machine, leaves)}, list[str]()
    forwards = peers.dense_peers(qkv, *masks) if machine.place else {}
    for name, forward in forwards.items():
        try_peer(name, partial(peers.backward_of, forward, leaves), dense, notes)
    sparse: dict[str, Call] = {}
    if peer_map is not None and is_gpu(machine.place):
        flex = partial(peers.flex_attention, qkv, peer_map, *masks)
        try_peer("FlexAttention", lambda: peers.backward_of(flex(), leaves), sparse, notes)
    ms = workload.time({"ours": peers.backward_of(ours, leaves)} | dense | sparse)

    fastest = min(dense, key=ms.__getitem__)
    figures: dict[str, Any] = {
        "ms": ms["ours"],
        "tflops": FLOPS * stats.density * dense_flops(problem) / ms["ours"] / 1e9,
        "dense": fastest,
        "dense_ms": ms[fastest],
        "speedup": ms[fastest] / ms["ours"],
    }
    if peer_map is not None:
        figures["peers_ms"] = {name: ms[name] for name in dense | sparse}
    if with_check:
        figures["check"] = _check(
            qkv, ours, partial(attend, *qkv, blocks, backend="host"), stats, *masks
        )
    return figures, [f"In the backward pass, {note}" for note in notes]


def _check(
    qkv: Sequence[Tensor], ours: Call, on_host: Call, stats: Any, is_causal: bool, scale: float
) -> dict[str, Any]:
    """The worst of dQ, dK and dV. Block means have no float64 form here."""
    out: Any = ours()
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)

    def gradients(of: Any, given: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(of, qkv, given.to(of), retain_graph=True)

    def error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        pairs = zip(found, expected, strict=True)
        return float(torch.tensor([relative_l1(*map(to_numpy, pair)) for pair in pairs]).max())

    errors = {"rel_l1_to_host": error(gradients(out, d_out), gradients(on_host(), d_out))}
    tolerance = 2 * TOLERANCE[to_numpy(d_out[0, 0, 0]).dtype.name]
    if isinstance(stats.blocks, sparge.Selection):
        tolerance += BLOCK_MEANS_TOLERANCE
    else:
        queries = (
            torch.linspace(0, out.shape[2] - 1, SAMPLED_QUERIES).long().unique().to(out.device)
        )
        exact = _float64(
            qkv, stats.blocks and stats.blocks.to(out.device), queries, is_causal, scale
        )
        sampled = torch.zeros_like(d_out).index_copy(2, queries, d_out[:, :, queries])
        truth = gradients(exact, d_out[:, :, queries])
        errors["rel_l1_to_float64"] = error(gradients(out, sampled), truth)
    return errors | {"tolerance": tolerance, "passed": all(x <= tolerance for x in errors.values())}


def _float64(
    qkv: Sequence[Tensor], blocks: Any, queries: Tensor, is_causal: bool, scale: float
) -> Tensor:
    """The output for these queries."""
    q, keys = qkv[0][:, :, queries].double(), torch.arange(qkv[1].shape[2], device=queries.device)
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in qkv[1:])
    allowed = (keys <= queries[:, None]) | (not is_causal)
    if blocks is not None:
        allowed = (
            allowed
            & blocks.block_map[:, :, queries // blocks.blkq][..., keys // blocks.blkk].bool()
        )
    return (scale * q @ k.mT).masked_fill(~allowed, -torch.inf).softmax(3) @ v
