"""Random calls of `attention` against float64, and of `blockmap` against the host."""

import dataclasses

import pytest
import torch

import sparge
from tests.stress.attention_cases import Call, Variant
from tests.stress.seeds import assert_cases, over_seeds
from tests.truth import assert_result, assert_same_map
from tests.truth.calls import assert_density, rule_of
from tests.varlen import blocks_of, options_of, sequences

pytestmark = pytest.mark.filterwarnings("ignore:. is copied on each call")
VARIANTS, MAP_VARIANTS = 84, 14


def hosts_map(call, rule):
    q, k = (x.cpu().contiguous() for x in call.qkv[:2])
    options = rule_of(rule, call.options | call.varlen)
    return sparge.blockmap(
        q,
        k,
        backend="host",
        **{n: x.cpu() if torch.is_tensor(x) else x for n, x in options.items()},
    )


def assert_varlen(call, out, lse, used, is_chosen, errors):
    unused = torch.ones(out.shape[2], dtype=torch.bool, device=out.device)
    for b, queries, alone in sequences(call.qkv, call.bounds):
        own = blocks_of(used, b % len(used.block_map) if used else b, *alone[:2], is_chosen)
        options = options_of(b, call.options)
        assert_result(
            out[:, :, queries], *alone, own, lse=lse[:, :, queries], errors=errors, **options
        )
        unused[queries] = False
    assert not out[:, :, unused].any()
    assert lse[:, :, unused].isneginf().all()


def check_attention(case):
    call = Call(case, Variant.draw(case.seed % VARIANTS))
    case.note(blocks=(blocks := call.draw_blocks()))
    out, lse, stats = call.attend(blocks, return_lse=True, return_stats=True)
    assert out.is_contiguous()
    assert not out.isnan().any()
    assert torch.equal(call.attend(blocks), out), "Without the LSE and the stats, it differs."
    out = out if call.layout == "BHSD" else out.transpose(1, 2)
    if call.kind == "MeanSim":
        assert_same_map(stats.blocks, hosts_map(call, blocks))
    if call.kind == "BlockMap":
        assert_same_map(stats.blocks, blocks)
    if call.varlen:
        assert_varlen(call, out, lse, stats.blocks, call.kind != "BlockMap", case.errors)
    else:
        assert_result(out, *call.qkv, stats.blocks, lse=lse, errors=case.errors, **call.options)
        assert_density(stats, *call.qkv[:2], blocks, **call.options)


def check_blockmap(case):
    """Only the dtype and the head size are compiled in."""
    fixed, rng = Variant.draw(case.seed % MAP_VARIANTS), case.rng
    free = {name: rng.random() < 0.5 for name in ("masked", "positive", "has_softcap")}
    call = Call(case, dataclasses.replace(fixed, blkq=rng.choice([64, 128]), **free))
    case.note(**vars(rule := call.draw_rule()))
    options = rule_of(rule, call.options | call.varlen)
    ours = sparge.blockmap(*call.given()[:2], layout=call.layout, **options)
    hosts = hosts_map(call, rule)
    assert_same_map(ours, hosts)
    assert ours.density == hosts.density


@over_seeds(0.7, VARIANTS)
def test_attention(device, seeds):
    assert_cases(check_attention, device, seeds)


@over_seeds(0.12, MAP_VARIANTS)
def test_blockmap(device, seeds):
    assert_cases(check_blockmap, device, seeds)
