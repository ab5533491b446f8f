"""The token order of `Budget` and `Within`."""

import math

import numpy as np
import pytest
import torch

import sparge
from host_ref.budget.blocks import BLKQ, stratified_sample
from host_ref.budget.order import CALIBRATION_TOKENS, PROBES, order_queries
from sparge._attention.args import AttentionArgs
from sparge._attention.checks import describe_call
from sparge._attention.inputs import send_inputs
from sparge._core.arrays import to_numpy
from sparge._masks.spec import NO_MASK
from sparge._runtime.session import open_session
from sparge._select.budget.order import OrderPlan
from sparge.bench.inputs import synthetic
from tests.inputs import clustered_qkv, make_qkv, sized


def order_of(qkv, dense_ranges=(), **options):
    budget = sparge.Budget(0.01, dense_ranges=dense_ranges, granularity="block")
    return sparge.attention(*qkv, budget, return_stats=True, **options)[1].order


def order_queries_alone(qkv):
    """The order on the tensors' own back end, and the bytes of its workspace."""
    args = AttentionArgs("BHSD", None, "auto", NO_MASK)
    problem = describe_call(qkv, args)
    if problem.backend == "host":
        return torch.from_numpy(order_queries(*map(to_numpy, qkv[:2]), (), None)), 0
    with open_session(problem.backend, problem.place) as session:
        plan = OrderPlan(session.device, problem, (), orders_keys=False)
        order = session.empty(qkv[0].shape[:3], "int32")
        inputs = send_inputs(session, problem, qkv, args)
        workspace = session.scratch(plan.workspace_bytes)
        plan.launch(session.stream, inputs, (order.data_ptr(), 0), workspace)
        return session.deliver(order), plan.workspace_bytes


def whole_numbers(device, sq, sk, **shape):
    """Their logits are exact. One half has themes in its given order, the other is shuffled."""
    qkv = [(2 * x).round() for x in make_qkv(device, sq, sk, **shape)]
    generator = torch.Generator().manual_seed(0)
    for x in qkv:
        rest = x[:, :, x.shape[2] // 2 :]
        rest[:] = rest[:, :, torch.randperm(rest.shape[2], generator=generator)]
    return qkv


def assert_as_on_host(qkv, **options):
    ours, hosts = (order_of(qkv, backend=x, **options) for x in ("auto", "host"))
    assert torch.equal(ours.q, hosts.q)
    assert torch.equal(ours.k, hosts.k)


def spread(x, order):
    """The mean squared distance of one head's tokens from their blocks' means."""
    return float(x[order.long()].float().unflatten(0, (-1, BLKQ)).var(1).sum(1).mean())


@pytest.mark.every_entry
@pytest.mark.parametrize(("sq", "sk"), [(1, 513), (1300, 70), (200, 1024)])
def test_a_gpu_orders_as_the_host_does(any_gpu, sq, sk):
    assert_as_on_host(whole_numbers(any_gpu, sq, sk, heads=1))


@pytest.mark.every_case
@pytest.mark.parametrize(("sq", "sk"), [(8193, 40000), (140000, 600), (100, 270000)])
def test_long_sequences_are_ordered_as_on_the_host(gpu, sq, sk):
    assert_as_on_host(whole_numbers(gpu, sq, sk, heads=2, kv_heads=1, dim=128))


def test_each_sequence_has_the_stages_of_its_own_length(any_gpu):
    lengths = sized(any_gpu, [9000, 0, 8000, 400], [800, 500])
    qkv = whole_numbers(any_gpu, sized(any_gpu, 700, 9), lengths[0], batch=len(lengths), heads=1)
    keys = torch.arange(lengths[0], device=any_gpu)
    kept = (keys < torch.tensor(lengths, device=any_gpu)[:, None]) & (keys % 11 != 0)
    assert_as_on_host(qkv, dense_ranges=[(3, 20)], key_padding_mask=kept)


def test_queries_alone_are_ordered_as_on_the_host(any_gpu):
    qkv = whole_numbers(any_gpu, sized(any_gpu, 33000, 1100), 300, heads=sized(any_gpu, 3, 1))
    hosts = order_queries(*(to_numpy(x.cpu()) for x in qkv[:2]), (), None)
    assert np.array_equal(order_queries_alone(qkv)[0].cpu(), hosts)


@pytest.mark.parametrize("tokens", [4096, 65536])
def test_local_attention_is_no_worse_off_than_in_its_given_order(device, tokens):
    tokens = sized(device, tokens, 1024)
    arrays = synthetic(1, 1, 1, tokens, 128, "float16", "BHSD", 0).arrays
    qkv = [torch.from_numpy(x).to(device) for x in arrays]
    q, order = qkv[0][0, 0], order_queries_alone(qkv)[0][0, 0]
    assert spread(q, order) <= spread(q, torch.arange(tokens))


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_many_clusters_are_not_cut_to_pieces(device):
    """A block of tokens from many clusters has a spread of 80, and one from a single cluster 16."""
    generator = torch.Generator().manual_seed(0)
    cluster = torch.randperm(65536, generator=generator) % 128
    q = torch.randn(128, 64, generator=generator)[cluster]
    q = (q + 0.5 * torch.randn(q.shape, generator=generator)).to(device, torch.float16)
    assert spread(q, order_queries_alone([q[None, None]] * 3)[0][0, 0]) < 25


@pytest.mark.one_case
@pytest.mark.parametrize(
    ("spoilt", "samples", "value"),
    [(0, PROBES, math.nan), (1, PROBES, math.inf), (0, CALIBRATION_TOKENS, -math.inf)],
)
def test_a_token_that_is_not_finite_spoils_no_other(device, spoilt, samples, value):
    clean = clustered_qkv(device, tokens := sized(device, 2048, 512), heads=1)
    qkv = [x.clone() for x in clean]
    qkv[spoilt][0, 0, stratified_sample(samples, tokens)[5], 3] = value
    before, after = order_of(clean), order_of(qkv)
    assert spread(clean[0][0, 0], after.q[0, 0]) < 1.5 * spread(clean[0][0, 0], before.q[0, 0])
    assert spread(clean[1][0, 0], after.k[0, 0]) < 1.5 * spread(clean[1][0, 0], before.k[0, 0])


@pytest.mark.parametrize(("heads", "tokens"), [(40, 75600), (2, 2**20)])
def test_large_calls_need_little_memory(gpu, heads, tokens):
    q = torch.randn(1, heads, tokens, 128, device=gpu, dtype=torch.bfloat16)
    order, workspace_bytes = order_queries_alone([q] * 3)
    assert workspace_bytes < 400 * 2**20
    assert (order.sort().values == torch.arange(tokens, device=gpu)).all()
