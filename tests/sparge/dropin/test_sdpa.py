"""`sparge.scaled_dot_product_attention` does what torch's does."""

import random

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

import sparge
from sparge import scaled_dot_product_attention as ours
from sparge._dropin import devices
from sparge._masks import dense
from sparge._runtime.arch import arch_of
from tests.inputs import make_qkv, random_map

on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


def assert_like_torch(q, k, v, mask=None, **options):
    """A fallback would warn, and that is an error here."""
    out = ours(q, k, v, mask, **options)
    if mask is not None and mask.dtype != torch.bool:
        mask = mask == 0
    exact = theirs(
        *(x.cpu().double() for x in (q, k, v)), mask if mask is None else mask.cpu(), **options
    )
    assert (out.shape, out.dtype, out.device) == (exact.shape, q.dtype, q.device)
    torch.testing.assert_close(out.cpu().double(), exact, atol=0.02, rtol=0.02)
    return out


def test_it_has_the_arguments_of_torch(device):
    q, k, v = make_qkv(device, 150, 200, heads=4, kv_heads=2, v_dim=32)
    assert_like_torch(q, k, v, is_causal=True, scale=0.05, enable_gqa=True)
    assert_like_torch(q, k[:, :1], v[:, :1])
    assert_like_torch(q[0, :2], k[0], v[0])
    assert_like_torch(q[0, 0], k[0, 0], v[0, 0])
    by_name = ours(query=q, key=k, value=v, attn_mask=None, dropout_p=0.0, enable_gqa=True)
    assert torch.equal(by_name, ours(q, k, v, None, 0.0, False, None, True))


def test_blocks_reach_the_kernel_and_the_output_has_the_strides_of_q(device):
    qkv = make_qkv(device, 300)
    transposed = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv]
    for blocks in (sparge.MeanSim(topk=0.25), random_map(*qkv[:2])):
        expected = sparge.attention(*qkv, blocks)
        for inputs in (qkv, transposed):
            out = ours(*inputs, blocks=blocks)
            assert torch.equal(out, expected)
            assert out.stride() == inputs[0].stride()


@on_host_and_gpu
@pytest.mark.parametrize("seed", range(60))
def test_padding_and_causal_masks(device, seed, monkeypatch):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    monkeypatch.setattr(dense, "ELEMENTS_AT_ONCE", 5000)
    batch, sq, sk = rng.choice([1, 3]), rng.choice([1, 70, 130]), rng.choice([1, 70, 200])
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    if rng.random() < 0.7:
        mask = mask & (torch.rand(rng.choice([1, batch]), 1, 1, sk, generator=generator) < 0.7)
    if rng.random() < 0.4:
        mask = mask & (torch.rand(batch, 1, sq, 1, generator=generator) < 0.7)
    if rng.random() < 0.6:
        mask = mask & torch.ones(sq, sk, dtype=torch.bool).tril(rng.choice([0, sk - sq, -9, 20]))
    if rng.random() < 0.5:
        hidden = rng.choice([-torch.inf, torch.finfo(torch.bfloat16).min, -10000])
        mask = torch.where(mask, 0, hidden).bfloat16()
    mask = mask.to(device)
    mask = rng.choice([mask, mask.expand(batch, 2, sq, sk), mask.repeat(1, 2, 1, 1), mask[0, 0]])
    assert_like_torch(*make_qkv(device, sq, sk, batch=batch), mask)


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_one_changed_mask_element_counts(seed, is_additive, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(dense, "ELEMENTS_AT_ONCE", 1000)
    mask = torch.ones(2, 2, 40, 50, dtype=torch.bool).tril(rng.choice([0, 10, 99]))
    place = tuple(map(rng.randrange, mask.shape))
    if is_additive:
        mask = torch.where(mask, 0, -torch.inf)
    mask[place] = -3 if is_additive else ~mask[place]
    qkv = make_qkv("cpu", 40, 50, batch=2, dtype=torch.float32)
    torch.testing.assert_close(ours(*qkv, mask, scale=0.01), theirs(*qkv, mask, scale=0.01))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("sq", [70, 200, 230])
def test_a_causal_bias(device, bias, sq):
    qkv, mask = make_qkv(device, sq, 200), bias(sq, 200)
    out, exact = ours(*qkv, mask), theirs(*(x.cpu().double() for x in qkv), mask._materialize())
    torch.testing.assert_close(out.cpu().double(), exact, atol=0.02, rtol=0.02)
    with sparge.patch(None, min_tokens=0):
        assert torch.equal(theirs(*qkv, mask), out)


def test_a_causal_bias_of_other_lengths_is_left_to_torch():
    with pytest.warns(sparge.SlowPathWarning, match="not fit"), pytest.raises(RuntimeError):
        ours(*make_qkv("cpu", 70, 200), causal_lower_right(60, 200))


@pytest.mark.one_case
@pytest.mark.parametrize("blocks", [None, sparge.MeanSim(topk=0.5), sparge.Budget(0.5)], ids=str)
@pytest.mark.parametrize("v_batch", [1, 2])
def test_keys_and_values_with_a_batch_of_one(device, blocks, v_batch):
    q, k, v = make_qkv(device, 130, 200, batch=2)
    k, v = k[:1], v[:v_batch]
    expected = sparge.attention(q, k.repeat(2, 1, 1, 1), v.repeat(2 // v_batch, 1, 1, 1), blocks)
    assert torch.equal(ours(q, k, v, blocks=blocks), expected)
    with sparge.patch(blocks, min_tokens=0):
        assert torch.equal(theirs(q.transpose(1, 2).contiguous().transpose(1, 2), k, v), expected)


@on_host_and_gpu
def test_numbers_may_be_tensors(device):
    qkv, scale = make_qkv(device, 200), torch.tensor(0.125, device=device)
    for value in (0.125, 0.25):
        options = {"dropout_p": torch.tensor(0.0), "scale": scale.fill_(value)}
        expected = sparge.attention(*qkv, scale=value)
        assert torch.equal(ours(*qkv, **options), expected)
        with sparge.patch(None, min_tokens=0):
            assert torch.equal(theirs(*qkv, **options), expected)


class Subclass(torch.Tensor):
    pass


def unsupported(device):
    q, k, v = make_qkv(device, 64, batch=2)
    return {
        "gradient": ((q.clone().requires_grad_(), k, v), {}),
        "dropout": ((q, k, v), {"dropout_p": 0.5}),
        "float64": ((q.double(), k.double(), v.double()), {}),
        "head size": ((q[..., :20].clone(), k[..., :20].clone(), v), {}),
        "four axes": ((q[None], k[None], v[None]), {}),
        "batch": ((q[:1], k, v), {}),
        "subclass": ((q.as_subclass(Subclass), k, v), {}),
        "not finite": ((q, k, v), {"scale": torch.inf}),
    }


@on_host_and_gpu
@pytest.mark.parametrize("reason", unsupported("cpu"))
def test_an_unsupported_call_falls_back_with_a_warning(device, reason):
    args, kwargs = unsupported(device)[reason]
    torch.manual_seed(0)
    expected = theirs(*args, **kwargs)
    torch.manual_seed(0)
    with pytest.warns(sparge.SlowPathWarning, match=reason):
        out = ours(*args, **kwargs, blocks=sparge.Budget())
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert out.requires_grad == expected.requires_grad


def test_float32_on_a_gpu_goes_to_torch(gpu):
    qkv = make_qkv(gpu, 64, dtype=torch.float32)
    with pytest.warns(sparge.SlowPathWarning, match="float32"):
        assert torch.equal(ours(*qkv), theirs(*qkv))


def test_a_gpu_without_a_kernel_goes_to_torch(gpu, monkeypatch):
    monkeypatch.setattr(devices, "open_device", lambda *_: arch_of("sm_75"))
    monkeypatch.setattr(devices, "_probe_device", devices._probe_device.__wrapped__)
    qkv = make_qkv(gpu, 64)
    with pytest.warns(sparge.SlowPathWarning, match="no kernels.*sm_75.*sparge-doctor"):
        assert torch.equal(ours(*qkv), theirs(*qkv))


def test_another_kind_of_device_goes_to_torch():
    with pytest.warns(sparge.SlowPathWarning, match="on meta"):
        assert ours(*make_qkv("meta", 64)).is_meta


def test_errors():
    q, k, v = make_qkv("cpu", 64, heads=4, kv_heads=2)
    with pytest.raises(ValueError, match="torch takes no map: it has dropout"):
        ours(q, q, q, dropout_p=0.1, blocks=random_map(q, q))
    with pytest.raises(TypeError, match=r"blocks is 0\.25"):
        ours(q, q, q, blocks=0.25)
    with pytest.raises(TypeError, match="torch tensors"):
        ours(q.float().numpy(), q, q)
    for args in ((q, k, v), (q, q, q, torch.ones(3, 64, dtype=torch.bool))):
        with pytest.warns(sparge.SlowPathWarning), pytest.raises(RuntimeError, match="size"):
            ours(*args)


@on_host_and_gpu
def test_autocast(device):
    q, k, v = make_qkv(device, 200, dtype=torch.float32)
    cast, rule = [x.half() for x in (q, k, v)], sparge.MeanSim(topk=0.5)
    expected = sparge.attention(*cast, rule)

    def model(q, k, v):
        with torch.autocast(device, torch.float16):
            blocks = sparge.blockmap(q, k, topk=0.5)
            return ours(q, k, v, blocks=rule), sparge.attention(q, k, v, blocks)

    torch.compiler.reset()
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        for out in run(q, k, v.half()):
            torch.testing.assert_close(out, expected, rtol=0, atol=0)


@on_host_and_gpu
def test_it_compiles_once_for_all_lengths(device):
    def model(q, k, v, padding):
        return ours(q, k, v, padding[:, None, None], blocks=sparge.Budget(0.5))

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 300), ("fail_on_recompile", 450)):
        inputs = *make_qkv(device, tokens), torch.arange(tokens, device=device)[None] < 250
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), model(*inputs))


def test_compiled_code_warns_of_a_fallback_too():
    qkv = make_qkv("cpu", 64, dtype=torch.float64)
    torch.compiler.reset()
    with pytest.warns(sparge.SlowPathWarning, match="float64"):
        out = torch.compile(ours, fullgraph=True, backend="aot_eager")(*qkv)
    assert torch.equal(out, theirs(*qkv))
