"""`precision="auto"`: where it takes 8 bits, and that the call is then the one with that value."""

from types import SimpleNamespace

import pytest
import torch

import sparge
from sparge._attention import forward, gains, precision
from sparge._runtime.arch import arch_of
from tests.inputs import make_qkv, random_map
from tests.variant_inputs import alibi

K = 1024
TOPK, BY_BLOCKS = sparge.MeanSim(topk=0.25), {"granularity": "block"}


@pytest.fixture
def choose(monkeypatch):
    """For a GPU of this target. Nothing is computed."""

    def choose(blocks=None, sq=32 * K, sk=None, dim=128, target="sm_90a", grad=False, **options):
        def attention(operands, selector, args, *_):
            chosen.append(args.precision)
            return None, None, ()

        gpu = SimpleNamespace(arch=arch_of(target))
        monkeypatch.setattr(gains, "open_device", lambda *_: gpu)
        monkeypatch.setattr(forward, "attention", attention)
        monkeypatch.setattr("sparge._attention.api.needs_dispatcher", lambda *_: False)
        x = torch.zeros((), dtype=options.pop("dtype", torch.float16), requires_grad=grad)
        qkv, chosen = [x.expand(1, 16, n, dim) for n in (sq, sk or sq, sk or sq)], []
        sparge.attention(*qkv, blocks, precision="auto", backend="cuda", **options)
        return chosen[0]

    return choose


@pytest.fixture
def always_pays(monkeypatch, device):
    """Any device then has Hopper's gain, at no cost."""
    if device == "cpu":
        monkeypatch.setattr(gains, "choose_backend", lambda *_: "cuda")
    monkeypatch.setattr(gains, "open_device", lambda *_: SimpleNamespace(arch=arch_of("sm_90a")))
    monkeypatch.setattr(gains, "asked_loop", lambda _: "auto")
    monkeypatch.setattr(precision, "COST_OF_TOKEN", 0)
    monkeypatch.setattr(precision, "COST_OF_LAUNCHES", 0)


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"is_causal": True},
        {"blocks": TOPK},
        {"blocks": TOPK, "dim": 64},
        {"blocks": sparge.Budget(0.25, **BY_BLOCKS)},
        {"blocks": sparge.Within(0.2, **BY_BLOCKS), "sq": 256 * K},
    ],
    ids=str,
)
@pytest.mark.every_case
def test_long_rows_take_8_bits(choose, call):
    assert choose(**call) == "int8_fp8"


@pytest.mark.parametrize(
    "call",
    [
        {"sq": 1 * K},
        {"sq": 1, "sk": 128 * K},
        {"sq": 128 * K, "sk": 512},
        {"sq": 512, "sk": 128 * K, "is_causal": True},
        {"window_size": (256, 256)},
        {"cu_seqlens_q": [*range(0, 32 * K + 1, K)], "cu_seqlens_k": [*range(0, 32 * K + 1, K)]},
        {"blocks": TOPK, "sq": 4 * K},
        {"blocks": sparge.MeanSim(topk=0.01)},
        {"blocks": sparge.Budget(0.25)},
        {"blocks": sparge.Within(0.2), "sq": 256 * K},
        {"blocks": sparge.Within(0.05, **BY_BLOCKS), "sq": 256 * K},
        {"softcap": 30.0},
        {"score_mod": alibi(torch.zeros(1, 16, 1, 1))},
        {"grad": True},
        {"dtype": torch.float8_e4m3fn},
        {"dim": 32},
    ],
    ids=lambda x: " ".join(x),
)
@pytest.mark.every_case
def test_other_calls_stay_in_16_bits(choose, call):
    assert choose(**call) is None


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        *((x, "int8") for x in ("sm_80", "sm_89", "sm_120")),
        *((x, "int8_fp8") for x in ("gfx942", "gfx1201")),
        *((x, None) for x in ("gfx90a", "gfx950", "gfx1100", "sm_100")),
    ],
)
def test_each_family(choose, target, expected):
    assert choose(target=target) == expected


@pytest.mark.parametrize(("blocks", "expected"), [(128, "int8_fp8"), (8, None)])
def test_a_map_is_judged_by_its_own_density(choose, blocks, expected):
    mask = (torch.arange(512) < blocks).expand(256, -1)
    assert choose(sparge.BlockMap.from_mask(mask, blkq=128, blkk=64)) == expected


def test_a_short_call_is_the_one_in_16_bits(device):
    qkv = make_qkv(device, 70, 200, heads=1)
    assert torch.equal(sparge.attention(*qkv, precision="auto"), sparge.attention(*qkv))


def test_a_call_that_takes_8_bits_is_the_one_that_asks_for_them(device, always_pays):
    qkv = make_qkv(device, 70, 200, heads=1)
    blocks = random_map(*qkv[:2])
    outs = [sparge.attention(*qkv, blocks, precision=x) for x in ("auto", "int8_fp8")]
    assert torch.equal(*outs)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_chooses_the_same(device, dynamic, always_pays):
    qkv = make_qkv(device, 300)
    for blocks in (TOPK, random_map(*qkv[:2]), sparge.Budget(0.5, **BY_BLOCKS)):
        torch.compiler.reset()
        attend = torch.compile(
            sparge.attention, fullgraph=True, dynamic=dynamic, backend="aot_eager"
        )
        expected = sparge.attention(*qkv, blocks, precision="int8_fp8")
        assert torch.equal(attend(*qkv, blocks, precision="auto"), expected)


def test_a_graph_captures_a_new_map_without_reading_it(gpu):
    qkv = make_qkv(gpu, 16 * K, heads=8, dim=128)
    blocks, graph = random_map(*qkv[:2]), torch.cuda.CUDAGraph()
    expected = sparge.attention(*qkv, blocks)
    with torch.cuda.graph(graph):
        out = sparge.attention(*qkv, blocks, precision="auto")
    graph.replay()
    assert torch.equal(out, expected)


def test_bad_input_gets_its_usual_error():
    q, k, v = make_qkv("cpu", 9)
    with pytest.raises(TypeError, match="k must be a torch tensor"):
        sparge.attention(q, None, v, precision="auto")
    with pytest.raises(ValueError, match="layout"):
        sparge.attention(q, k, v, precision="auto", layout="HBSD")
    with pytest.raises(ValueError, match="auto"):
        sparge.attention(q, k, v, precision="automatic")
