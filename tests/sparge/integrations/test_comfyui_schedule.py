"""The second node, and what both nodes keep dense and tell ComfyUI, on a mock of its model."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import sparge
from sparge._dropin.steps import StepTracker
from sparge.integrations import comfyui
from sparge.integrations._comfyui_memory import call_bytes
from sparge.integrations._comfyui_tokens import OVER_AUDIO, UNKNOWN_PLACES
from tests.sparge.integrations.comfyui_mock import SIGMAS, K, Model, Network, Q, V

NODES = comfyui.NODE_CLASS_MAPPINGS.values()
ONE_STEP, EVERY_STEP = SIGMAS[-2:], {"method": "Budget", "start_percent": 0}


def node(model=None, kind=comfyui.SpargeSparseAttention, **settings):
    """With the defaults that ComfyUI would send."""
    inputs = kind.INPUT_TYPES()["required"]
    given = {x: y[1]["default"] for x, y in inputs.items() if x not in ("model", "method")}
    given |= {"method": inputs["method"][0][0], "min_tokens": 256}
    if kind is comfyui.SpargeAttention:
        given |= {"dense_steps": 0, "dense_layers": 0}
    return kind().patch(model or Model(), **given | settings)[0]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO)
    return caplog


def test_by_default_it_is_within_from_a_fifth_of_the_way(sparse_calls):
    node().sample()
    assert [call.blocks for call in sparse_calls] == [sparge.Within(0.05)] * 6


def test_the_report_says_why_each_call_was_not_sparse(log):
    node(method="Budget", end_percent=0.5, dense_layers="1").sample()
    assert log.messages[0].splitlines()[1:6] == [
        "     2 sparse, at a mean density of 0.250",
        "     2 dense: its step is before start_percent",
        "     2 dense: its layer is in dense_layers",
        "     2 dense: its step is after end_percent",
        "     8 passed on: it is too short to gain. See min_tokens",
    ]


def test_a_percentage_stands_for_a_sigma_of_the_model_that_samples(sparse_calls):
    model = node(method="Budget")
    model.model.model_sampling.percent_to_sigma = lambda x: (1 - x) / 2  # As a later node shifts it
    model.sample()
    assert len(sparse_calls) == 2


def test_a_start_of_0_takes_any_sigma(sparse_calls):
    node(**EVERY_STEP).sample(torch.tensor([14.6, 0]))
    assert len(sparse_calls) == 2


@pytest.mark.parametrize(
    ("text", "sparse"),
    [(" ", 2), ("1", 1), ("0;1,", 0), ("0 - 1", 0), ("1\N{EN DASH}99999999999\r\n", 1)],
)
@pytest.mark.filterwarnings("ignore:No attention call was sparse")
def test_lists_of_layers(text, sparse, sparse_calls):
    node(**EVERY_STEP, dense_layers=text).sample(ONE_STEP)
    assert len(sparse_calls) == sparse


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dense_layers": "0, first"}, "dense_layers has 'first'"),
        ({"dense_layers": "0, -1"}, "dense_layers has '-1'"),
        ({"dense_layers": "0 -1"}, "dense_layers has '-1'"),
        ({"dense_layers": "3-1"}, "rising ranges"),
        ({"dense_layers": "0.5"}, "dense_layers has '0.5'"),
        ({"start_percent": 20, "end_percent": 100}, "from 0 to 1"),
        ({"start_percent": 0.5, "end_percent": 0.5}, "the start below the end"),
        ({"reuse_steps": -1}, "reuse_steps is -1"),
        ({"method": "dense"}, "Within"),
    ],
)
def test_bad_inputs_raise_before_sampling(settings, message):
    with pytest.raises(ValueError, match=message):
        node(**settings)


def test_a_layer_that_the_model_lacks_is_reported(log):
    node(dense_layers="0, 2").sample(ONE_STEP)
    assert "dense_layers names layer 2, but the last layer is 1." in log.text


def test_the_node_shows_each_report_with_the_cause_of_no_sparse_call(monkeypatch):
    shown = []
    instance = SimpleNamespace(send_progress_text=lambda *x: shown.append(x))
    server = SimpleNamespace(PromptServer=SimpleNamespace(instance=instance))
    monkeypatch.setitem(sys.modules, "server", server)
    model = node(start_percent=0.9, unique_id="7")
    cause = "No attention call was sparse: its step is before start_percent. Keep fewer"
    for _ in range(2):
        with pytest.warns(sparge.SlowPathWarning, match=cause):
            model.sample(ONE_STEP)
    assert [(cause in text, node_id) for text, node_id in shown] == [(True, "7")] * 2


@pytest.mark.parametrize(
    ("method", "steps", "reuse_steps", "branches", "found"),
    [
        ("Within", 3, 0, (0,), 3),
        ("Budget", 20, 0, (0,), 20),
        ("Within", 20, 0, (0, 1), 10),
        pytest.param("Within", 19, 0, (0,), 19, marks=pytest.mark.full("it has many steps")),
        pytest.param("Within", 60, 0, (0,), 15, marks=pytest.mark.full("it has many steps")),
        ("Within", 2, 1, (0, 1), 4),
        ("Budget", 2, 2, (0, 1, 0, 1), 2),  # Two windows of a video must not share an order.
    ],
)
def test_how_many_orders_a_layer_finds(
    method, steps, reuse_steps, branches, found, sparse_calls, monkeypatch
):
    monkeypatch.setattr("sparge._select.selectors.SAMPLES", 0)  # Or so few queries would be dense.
    model = node(method=method, start_percent=0, reuse_steps=reuse_steps, dense_layers="0")
    model.sample(torch.linspace(1, 0, steps + 1), branches=branches)
    assert [call.blocks.order for call in sparse_calls].count(None) == found


def test_a_kept_order_of_single_keys_holds_one_row_of_keys(sparse_calls):
    blocks = sparge.Budget(granularity="key")
    model, _ = comfyui.enable(Model(), blocks, min_tokens=256, reuse_steps=2)
    out = model.sample(SIGMAS[-3:])[0]
    assert sparse_calls[-1].blocks.order.k.untyped_storage().nbytes() == 4 * 256
    assert torch.equal(out, sparge.attention(Q, K, V, blocks))


def test_each_thread_counts_its_own_layers():
    steps = StepTracker(print)
    steps.begin(0), steps.next_layer()
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(lambda: steps.begin(0) or [steps.next_layer() for _ in "abc"]).result()
    assert (theirs, steps.next_layer()) == ([0, 1, 2], 1)


@pytest.mark.parametrize("kind", NODES)
def test_blocks_that_get_no_options_are_reached_and_left_as_they_were(kind, sparse_calls):
    model = node(kind=kind)
    model.model_options["transformer_options"]["ar_state"] = {}
    model.sample(ONE_STEP)
    assert len(sparse_calls) == 2
    assert not any(x._forward_pre_hooks for x in model.model.diffusion_model.blocks)


def network_in(package, **members):
    return type("Network", (Network,), {"__module__": f"comfy.ldm.{package}.model", **members})


@pytest.mark.parametrize(
    ("package", "flipped", "ranges"),
    [
        ("wan", None, ()),
        ("hunyuan_video", False, ((0, 27),)),
        ("hunyuan_video", True, ((-27, None),)),
        ("novel", None, ((0, 20), (-20, None))),
    ],
)
def test_the_prompt_stays_dense(package, flipped, ranges, sparse_calls):
    network = network_in(package, double_blocks=[SimpleNamespace(flipped_img_txt=flipped)])
    conds = {"context": torch.empty(1, 20, 8), "clip_fea": torch.empty(1, 7, 8)}
    node(Model(network=network)).sample(ONE_STEP, **conds)
    assert sparse_calls[0].blocks.dense_ranges == ranges


@pytest.mark.filterwarnings("ignore:No attention call was sparse")
@pytest.mark.parametrize("kind", NODES)
def test_audio_stays_dense(kind, sparse_calls, log):
    segments = [(0, 9, "text"), (9, 40, "cond"), (40, 44, "ref_audio"), (44, 50, "audio")]
    layout = SimpleNamespace(segments=[*segments, (50, 256, "video")], seq_len=256)
    node(kind=kind).sample(ONE_STEP, minimax_payload={"layout": layout})
    assert [x.blocks.dense_ranges for x in sparse_calls] == [((0, 9), (40, 50))] * 2
    layout.seq_len = 300
    node(kind=kind).sample(ONE_STEP, minimax_payload={"layout": layout})
    node(kind=kind).sample(ONE_STEP, latent_shapes=[(1, 4, 9, 32, 32), (1, 8, 256)])
    assert len(sparse_calls) == 2
    assert UNKNOWN_PLACES in log.messages[1] and OVER_AUDIO in log.messages[2]


@pytest.mark.parametrize("kind", NODES)
def test_comfyui_is_told_the_workspace_while_it_samples(kind):
    def added(**settings):
        (model := node(kind=kind, method="Budget", **settings)).sample(ONE_STEP)
        assert "memory_required" not in vars(model.model)
        return model.memory - 1000

    heads = Q.shape[1]
    assert added() == call_bytes(sparge.Budget(), heads, 256, True, False)
    is_auto = kind is comfyui.SpargeSparseAttention  # Which leaves single keys in 16 bits
    assert added(eight_bit=True) == call_bytes(sparge.Budget(), heads, 256, is_auto, not is_auto)
    orders = 2 if kind is comfyui.SpargeSparseAttention else 4  # Of two layers and two branches
    assert added(reuse_steps=2) - added() == orders * heads * 256 * 4
    with pytest.warns(sparge.SlowPathWarning, match="too few"):
        assert added(min_tokens=8192) == 0


@pytest.mark.parametrize(
    ("blocks", "heads", "tokens", "by_keys", "mib"),
    [
        (sparge.Within(), 40, 75_600, True, 492),
        (sparge.Budget(), 16, 2**15, False, 430),
        (sparge.Within(), 16, 2**17, False, 2620),
    ],
)
def test_the_estimate_covers_the_workspaces_in_the_manual(blocks, heads, tokens, by_keys, mib):
    assert mib <= call_bytes(blocks, heads, tokens, by_keys, False) / 2**20 <= 1.1 * mib


def test_sparge_allocates_outside_comfyui_s_malloc_graph(monkeypatch, sparse_calls):
    inside = []

    @contextmanager
    def pause_malloc_graph():
        before = len(sparse_calls)
        yield
        inside.extend(sparse_calls[before:])

    module = SimpleNamespace(pause_malloc_graph=pause_malloc_graph)
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", module)
    node().sample(ONE_STEP)
    assert len(inside) == 2
