"""Random calls of `attention`, its backward pass and `blockmap`, against float64 and the host."""

import dataclasses
import inspect
from itertools import pairwise

import pytest
import torch

import sparge
from tests.stress.attention_cases import Call
from tests.stress.forms import token_masks_of
from tests.stress.seeds import Case, assert_cases, over_seeds
from tests.stress.strides import assert_nan_around, scattered
from tests.stress.variants import Variant
from tests.truth import assert_gradients, assert_result, assert_same_map
from tests.truth.calls import assert_density, rule_of
from tests.truth.gradients import noise_like
from tests.varlen import blocks_of, options_of, sequences

pytestmark = pytest.mark.filterwarnings(r"ignore:(.|The output) is copied (to out )?on each call")
VARIANTS, MAP_VARIANTS = 1000, 14
GRADIENTS = "dq", "dk", "dv"


def hosts_map(call, rule):
    q, k = (x.contiguous() for x in call.qkv[:2])
    return sparge.blockmap(q, k, backend="host", **rule_of(rule, call.options | call.varlen))


def each_sequence(call, used):
    """The slices of q, k and v, the tensors, the blocks and the options that the truth takes."""
    if not call.bounds:
        yield [slice(None)] * 3, call.qkv, used, call.options
        return
    keys = [slice(*x) for x in pairwise(call.bounds["cu_seqlens_k"])]
    for b, queries, alone in sequences(call.qkv, call.bounds):
        is_chosen = call.kind not in ("BlockMap", "Selection")
        own = blocks_of(used, b % len(used.block_map) if used else b, *alone[:2], is_chosen)
        masks = token_masks_of(b, alone[0].shape[2], alone[1].shape[2], call.options)
        yield [queries, keys[b], keys[b]], alone, own, options_of(b, call.options) | masks


def assert_forward(case, call, out, lse, used):
    has_no_keys = torch.ones(out.shape[2], dtype=torch.bool, device=out.device)
    for (queries, *_), qkv, own, options in each_sequence(call, used):
        results = {"lse": lse[:, :, queries], "errors": case.errors}
        assert_result(out[:, :, queries], *qkv, own, **results, **options)
        has_no_keys[queries] = False
    assert not out[:, :, has_no_keys].any()
    assert "sinks" in call.options or lse[:, :, has_no_keys].isneginf().all()


def assert_same_without_extras(case, call, blocks, out):
    """With no LSE and no stats, and perhaps into the caller's array."""
    room = call.as_given(scattered(case.rng, torch.zeros_like(out)))
    given = case.rng.choice([None, room])
    case.note(out=given)
    again = call.attend(blocks, out=given)
    assert torch.equal(call.as_bhsd(again), out)
    if given is not None:
        assert again is given
        assert_nan_around(given)


def gradients_of(call, blocks, d_out, d_lse, **wanted):
    leaves = call.operands = [x.detach().requires_grad_() for x in call.operands]
    out, lse, _ = call.results(blocks, **wanted)
    pairs = [(out, d_out)] + [(lse, d_lse)] * (d_lse is not None)
    results, seeds = zip(*pairs, strict=True)
    return [*map(call.as_bhsd, torch.autograd.grad(results, leaves, seeds))]


def float32_residues(qkv, d_out, scale):
    """What float32's rounding of dP - delta may leave of dQ and of dK."""
    q, k, v, d_out = (x.float().nan_to_num() for x in (*qkv, d_out))
    of_ds = 2.0**-22 * d_out.norm(dim=3).max() * v.norm(dim=3).max()
    of_ds *= q.shape[3] ** -0.5 if scale is None else abs(scale)
    queries_of_key = q.shape[2] * q.shape[1] // k.shape[1]
    return of_ds * k.abs().max(), of_ds * q.abs().max() * queries_of_key**0.5


def assert_backward(case, call, blocks, out, lse, used):
    """The rows of dO that belong to no sequence hold NaN."""
    noise = noise_like(out, case.data_seed).masked_fill(call.qkv[0][..., :1].isnan(), torch.nan)
    d_out = scattered(case.rng, noise)
    d_lse = case.rng.choice([None, noise_like(lse, case.data_seed + 1)])
    case.note(d_out=d_out, d_lse=d_lse)
    ours = gradients_of(call, blocks, d_out, d_lse)
    errors, rest = [case.errors_of[x] for x in GRADIENTS], [x.clone() for x in ours]
    for spans, qkv, own, options in each_sequence(call, used):
        parts = [x[:, :, span] for x, span in zip(ours, spans, strict=True)]
        seeds = [x if x is None else x[:, :, spans[0]] for x in (d_out, d_lse)]
        errors[0].residue, errors[1].residue = float32_residues(qkv, seeds[0], options["scale"])
        assert_gradients(parts, qkv, own, *seeds, errors=errors, **options)
        for x, span in zip(rest, spans, strict=True):
            x[:, :, span] = 0
    assert not any(x.any() for x in rest)
    if case.device != "cpu":
        hosts = gradients_of(call, used, d_out, d_lse, backend="host")
        for gathered, *pair in zip(errors, ours, hosts, strict=True):
            gathered.add_host(*pair)


def check_attention(case):
    call = Call(case, variant := Variant.draw(case.seed % VARIANTS))
    case.note(blocks=(blocks := call.draw_blocks()))
    out, lse, stats = call.results(blocks)
    assert not out.isnan().any()
    assert_same_without_extras(case, call, blocks, out)
    if call.kind == "MeanSim":
        assert_same_map(stats.blocks, hosts_map(call, blocks))
    if call.kind == "BlockMap":
        assert_same_map(stats.blocks, blocks)
    if not call.bounds:
        assert_density(stats, *call.qkv[:2], blocks, **call.options)
    assert_forward(case, call, out, lse, stats.blocks)
    if case.device != "cpu":
        hosts_out, hosts_lse, _ = call.results(stats.blocks, backend="host")
        assert torch.equal(lse.isneginf(), hosts_lse.isneginf())
        case.errors.add_host(out, hosts_out)
    if variant.trains:
        assert_backward(case, call, blocks, out, lse, stats.blocks)


def check_blockmap(case):
    """Only the dtype, the head size and having a token mask are compiled in."""
    fixed, rng = Variant.draw(case.seed % MAP_VARIANTS), case.rng
    free = {name: rng.random() < 0.5 for name in ("masked", "positive", "has_softcap")}
    free |= {"blkq": rng.choice([64, 128]), "paged": False}
    call = Call(case, dataclasses.replace(fixed, **free))
    case.note(**vars(rule := call.draw_rule()))
    ours = sparge.blockmap(*call.operands[:2], **rule_of(rule, call.arguments))
    hosts = hosts_map(call, rule)
    assert_same_map(ours, hosts)
    assert ours.density == hosts.density


@over_seeds(0.78, VARIANTS)
def test_attention(device, seeds):
    assert_cases(check_attention, device, seeds)


@over_seeds(0.04, MAP_VARIANTS)
def test_blockmap(device, seeds):
    assert_cases(check_blockmap, device, seeds)


def test_every_option_is_drawn():
    drawn = {"q", "k", "v", "blocks", "return_lse", "return_stats", "out"}  # By the checks above
    for seed in range(40):
        drawn.update(Call(Case("cpu", seed), Variant.draw(seed)).arguments)
    assert drawn == {*inspect.signature(sparge.attention).parameters}
