"""`enable` and the first node on a mock of ComfyUI's model, since CI has no checkout of ComfyUI."""

import logging
from types import SimpleNamespace

import pytest
import torch

import sparge
from sparge._dropin.router import DENSE_BY_SCHEDULE, TOO_SHORT
from sparge._runtime.arch import arch_of
from sparge.integrations import comfyui
from tests.sparge.integrations.comfyui_mock import SIGMAS, K, Model, Q, V

SELECTOR = sparge.MeanSim(topk=0.25)


def enable(model, log=None):
    def blocks(layer, step):
        if log is not None and layer == 0:
            log.append(step)
        return SELECTOR if step else None

    return comfyui.enable(model, blocks, min_tokens=256)


def sage(keys):
    """As KJNodes' patch, it neither looks for an earlier override nor calls ComfyUI's function."""
    return lambda _: lambda _, q, k, *x, **y: keys.append(k.shape[2]) or torch.zeros_like(q)


@pytest.mark.parametrize("place", ["before", "after", "launch flag"])
def test_sage_gets_the_dense_steps_and_the_short_calls(place):
    keys, model = [], Model()
    if place == "launch flag":
        model = Model(lambda *x, **y: sage(keys)(None)(None, *x, **y))
    model, router = enable(model.with_override(sage(keys)) if place == "before" else model)
    model = model.with_override(sage(keys)) if place == "after" else model
    for _ in range(2):
        assert all(torch.equal(x, sparge.attention(Q, K, V, SELECTOR)) for x in model.sample())
    assert keys == ([256, 20] * 2 + [20] * 6) * 2
    assert router.report() == sparge.Report(12, 0.25, {}, {DENSE_BY_SCHEDULE: 4, TOO_SHORT: 16})


def test_with_no_other_attention_sparge_computes_the_dense_steps():
    model, router = enable(Model())
    model.sample()
    assert router.report().dense == {DENSE_BY_SCHEDULE: 2}


def test_a_later_override_takes_not_even_the_first_long_call():
    model, router = comfyui.enable(Model(), SELECTOR, min_tokens=256)
    outs = model.with_override(sage([])).sample(SIGMAS[-2:])
    assert all(torch.equal(x, sparge.attention(Q, K, V, SELECTOR)) for x in outs)
    assert router.report() == sparge.Report(2, 0.25, {}, {TOO_SHORT: 2})


@pytest.mark.parametrize("chains", [False, True])
def test_a_later_override_that_changes_the_arguments_still_does(chains):
    def negate_v(previous):
        def override(original, q, k, v, *args, **kwargs):
            if chains:
                return previous(original, q, k, -v, *args, **kwargs)
            return original(q, k, -v, *args, **kwargs)

        return override

    model, router = enable(Model())
    outs = model.with_override(negate_v).sample()
    assert all(torch.equal(x, sparge.attention(Q, K, -V, SELECTOR)) for x in outs)
    assert router.report() == sparge.Report(6, 0.25, {DENSE_BY_SCHEDULE: 2}, {TOO_SHORT: 8})


@pytest.mark.parametrize("changes_models", [False, True])
def test_steps_go_on_through_a_split_run(changes_models):
    log = []
    first = enable(Model(), log)[0]
    second = enable(Model(), log)[0] if changes_models else first
    first.sample(SIGMAS[:2])
    second.sample(SIGMAS[1:3], adds_noise=False)
    second.sample(SIGMAS[2:], adds_noise=False)
    second.sample(SIGMAS[2:], adds_noise=False)  # ComfyUI has the earlier results in its cache.
    second.sample(SIGMAS[2:])  # From picture to picture, which is a new generation
    assert log == [0, 1, 2, 3, 2, 3, 0, 1]


def test_each_log_has_its_own_sampler_s_calls(caplog):
    rules = [sparge.MeanSim(topk=x) for x in (0.25, 0.5)]
    model, router = comfyui.enable(Model(), lambda *_: rules[0], min_tokens=256)
    with caplog.at_level(logging.INFO):
        model.sample(), rules.pop(0), model.sample(SIGMAS[2:])
    assert caplog.messages == [
        str(sparge.Report(calls, density, {}, {TOO_SHORT: calls}, (256 * density + 20) / 276))
        for calls, density in ((8, 0.25), (4, 0.5))
    ]
    assert router.report().sparse == 12


def node(**settings):
    inputs = comfyui.SpargeAttention.INPUT_TYPES()["required"]
    defaults = {name: x[1]["default"] for name, x in inputs.items() if len(x) > 1}
    return comfyui.SpargeAttention().patch(Model(), **defaults | settings)[0]


@pytest.mark.parametrize(
    ("settings", "selector"),
    [
        ({"method": "Budget"}, sparge.Budget(0.25)),
        ({"method": "MeanSim top-k"}, SELECTOR),
        ({"method": "Within"}, sparge.Within(0.05)),
        ({"method": "Within", "eight_bit": True}, sparge.Within(0.06)),
        ({"method": "Within", "amount": 0.1}, sparge.Within(0.1)),
    ],
)
def test_each_method_has_its_own_default(settings, selector, sparse_calls, caplog):
    node(**settings, min_tokens=256).sample(SIGMAS[2:])
    assert [call.blocks for call in sparse_calls] == [selector]
    assert not caplog.messages


def test_a_program_that_gives_no_amount_gets_the_method_s_default(sparse_calls):
    for method in ("Within", "Budget"):
        patched = comfyui.SpargeAttention().patch(Model(), method, min_tokens=256)[0]
        patched.sample(SIGMAS[2:])
    assert [call.blocks for call in sparse_calls] == [sparge.Within(0.05), sparge.Budget(0.25)]


def test_within_with_the_amount_of_a_budget_is_reported(caplog):
    node(method="Within", amount=0.25)
    assert "aims for an error of 25%" in caplog.text


def test_the_dense_method_takes_8_bits():
    outs = node(method="dense", eight_bit=True, min_tokens=256).sample(SIGMAS[-2:])
    assert torch.equal(outs[1], sparge.attention(Q, K, V, precision="int8_fp8"))


def test_a_gpu_without_fp8_takes_int8(monkeypatch, sparse_calls):
    model = Model()
    model.load_device = torch.device("cuda", 1)
    gpus = {1: SimpleNamespace(arch=arch_of("gfx1100"))}
    monkeypatch.setattr("sparge._support.open_device", lambda _, index: gpus[index])
    patched = comfyui.SpargeAttention().patch(model, "Within", min_tokens=256, eight_bit=True)[0]
    patched.sample(SIGMAS[2:])
    (call,) = sparse_calls
    assert (call.blocks, call.options["precision"]) == (sparge.Within(0.05), "int8")


def test_a_generation_with_no_sparse_call_warns_once():
    with pytest.warns(sparge.SlowPathWarning, match="too few for min_tokens=8192") as caught:
        node(method="Budget").sample()
    assert len(caught) == 1
