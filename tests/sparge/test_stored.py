"""Objects in files. `data/stored_1.*` hold `samples()` in format 1. No file there may change."""

import copy
import io
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import sparge
from sparge.compat import SparseAttentionMeansim, core
from tests.inputs import make_qkv

DATA = Path(__file__).parents[1] / "data"
KINDS = [x for x in map(vars(sparge).get, sparge.__all__) if isinstance(x, type)]


def every_operation(table):
    def score_mod(s, b, h, q, k, kv_head):
        bits = ((q & k) | (q ^ ~k)) << 1 >> 2
        rounded = (s / 2).floor() + s.ceil() + s.round() + (-s).maximum(s).minimum(table[h, -1])
        curves = s.tanh() + s.sigmoid() + s.sin() + s.cos() + s.exp() * s.exp2()
        roots = sum(getattr(abs(s) + 1, name)() for name in ("log", "log2", "log1p", "sqrt"))
        keep = ((q == k) | (q != b) & (q < k) | (k <= kv_head)) & s.bool()
        return (rounded + curves - roots + (abs(s) + 1) ** 0.3).where(keep, bits // 3 % 5 + s.int())

    return sparge.ScoreMod(score_mod)


def samples(array):
    """`array` turns a NumPy array into the kind to store. No choice here depends on a method."""
    q, k = (array(np.ones((2, 1, n, 8), np.float32)) for n in (130, 260))
    padding = array(np.arange(260)[None] >= 64)
    masks = {"is_causal": True, "q_offset": [0, 70], "window_size": (200, None)}
    order = sparge.TokenOrder(*(array(np.arange(n, dtype=np.int32)[None, None]) for n in (3, 5)))
    packed = {"cu_seqlens_q": [0, 10, 130], "cu_seqlens_k": [0, 200, 260]}
    return {
        "map": sparge.BlockMap.from_mask(array(np.eye(2, 3, dtype=bool)), blkq=64, blkk=128),
        "masked": sparge.blockmap(q, k, topk=0.5, kv_lens=250, key_padding_mask=padding, **masks),
        "packed": sparge.blockmap(q[:1], k[:1], topk=0.5, **packed),
        "selection": sparge.Selection(array(np.ones((1, 1, 1, 1), np.uint8)), order),
        "stats": sparge.attention(q, k, k, sparge.Budget(1), return_stats=True, **masks)[1],
        "rule": sparge.MeanSim(topk=[0.5, None], blkq=64, smooth_k=True, dense_ranges=[(-9, None)]),
        "budget": sparge.Budget(0.3, order=order),
        "within": sparge.Within(0.1, dense_ranges=[(0, 7)]),
        "hook": every_operation(array(np.array([[0, 0.5]], np.float32))),
        "report": sparge.Report(3, 0.25, {"a reason": 1}, {}),
        "gemm": sparge.SegmentGEMMWrapper(None, "host"),
    }


def contents(x):
    """Its attributes at any depth, as values that can be compared. A ScoreMod gives its results."""
    if isinstance(x, sparge.ScoreMod):
        return contents(
            sparge.attention(*[y / 4 for y in make_qkv("cpu", 9, heads=1)], score_mod=x)
        )
    if isinstance(x, (np.ndarray, torch.Tensor)):
        return type(x), x.dtype, x.tolist()
    if isinstance(x, tuple):
        return type(x), [contents(item) for item in x]
    if isinstance(x, dict):
        return {name: contents(item) for name, item in x.items()}
    return (type(x), contents(vars(x))) if type(x) in KINDS else x


def named_in(x):
    """The modules that a pickle of it names."""
    modules = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(x))).load()
    return modules


def test_torch_reads_format_1_and_runs_no_other_code():
    with torch.serialization.safe_globals(KINDS):
        stored = torch.load(DATA / "stored_1.pt", weights_only=True)
    assert contents(stored) == contents(samples(torch.from_numpy))


def test_pickle_reads_format_1():
    stored = pickle.loads((DATA / "stored_1.pickle").read_bytes())
    assert contents(stored) == contents(samples(np.asarray))


def test_pickle_reads_a_report_in_format_2():
    stored = pickle.loads((DATA / "report_2.pickle").read_bytes())
    assert contents(stored) == contents(sparge.Report(3, 0.25, {"a reason": 1}, {}, 0.5))


def test_torch_reads_single_keys_and_they_give_the_same_result():
    """For two masks, the file has a `KeySelection` and every 8th row of its output."""
    with torch.serialization.safe_globals(KINDS):
        stored = torch.load(DATA / "keys_1.pt", weights_only=True)
    settings = {"dense_ranges": [(0, 3)], "dense_last_queries": 9, "granularity": "key"}
    assert stored["selectors"] == [sparge.Budget(0.4, **settings), sparge.Within(0.2, **settings)]
    assert len(stored["calls"]) == 2
    for options, selection, density, expected in stored["calls"]:
        out, stats = sparge.attention(*stored["qkv"], selection, return_stats=True, **options)
        assert stats.density == density < 0.8
        torch.testing.assert_close(out[:, :, ::8], expected)


def test_torch_reads_token_masks_and_they_give_the_same_result():
    """For each mask, the file has a map that was made under it and every 8th row of its output."""
    with torch.serialization.safe_globals(KINDS):
        stored = torch.load(DATA / "token_masks_1.pt", weights_only=True)
    assert len(stored["calls"]) == 3
    for mask, blocks, density, expected in stored["calls"]:
        assert blocks.__getstate__()["format_version"] == 2
        assert blocks.density == density < 1
        out = sparge.attention(*stored["qkv"], blocks, attn_mask=mask)
        torch.testing.assert_close(out[:, :, ::8], expected)


def test_what_is_written_now_is_read_back_and_names_only_public_modules():
    module = SparseAttentionMeansim(tune_pv=False)
    module(*make_qkv("cpu", 8, heads=1), tune_mode=True)
    made, others = samples(torch.from_numpy), [module, *sparge.mla.get_mla_metadata()]
    others += [partial(sparge.attention, is_causal=True), sparge.OutOfMemoryError()]
    others.append(sparge.token_mask((9, 9), mask_mod=lambda b, h, q, k: k < q, order=np.arange(9)))
    others += map(vars(core).get, core.__all__)
    ours = {x for x in named_in([made, others]) if x.startswith(("sparge", "host_ref"))}
    assert ours == {"sparge", "sparge.mla", "sparge.compat.autotune", "sparge.compat.core"}
    for again in pickle.loads(pickle.dumps(made)), copy.deepcopy(made):
        assert contents(again) == contents(made)


@pytest.mark.parametrize(
    "selector", [sparge.MeanSim(topk=0.5), sparge.Budget(0.5)], ids=["map", "selection"]
)
def test_a_map_as_numpy_arrays_is_read_without_torch(selector):
    qkv, padding = make_qkv("cpu", 300), torch.arange(300)[None] < 200
    blocks = sparge.attention(*qkv, selector, key_padding_mask=padding, return_stats=True)[1].blocks
    code = "import pickle, sys; sys.modules['torch'] = None\n"
    code += "print(pickle.load(sys.stdin.buffer).density)"
    found = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(blocks.to(None))
    )
    assert float(found) == blocks.density < 1


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(sparge.Budget, "_MIGRATIONS", (dict, dict))
        data = pickle.dumps(sparge.Budget())
    with pytest.raises(ValueError, match=r"Budget is stored in format 3.*Upgrade sparge"):
        pickle.loads(data)


def test_an_older_format_passes_through_each_later_migration(monkeypatch):
    def halve(state):
        return state | {"density": state["density"] / 2}

    def add_range(state):
        return state | {"dense_ranges": [(0, int(100 * state["density"]))]}

    files = []
    for migrations in (), (halve,), (halve, add_range):
        monkeypatch.setattr(sparge.Budget, "_MIGRATIONS", migrations)
        files.append(pickle.dumps(sparge.Budget(0.5)))
    assert [*map(pickle.loads, files)] == [
        sparge.Budget(0.25, dense_ranges=[(0, 25)]),
        sparge.Budget(0.5, dense_ranges=[(0, 50)]),
        sparge.Budget(0.5),
    ]


def test_a_map_is_still_written_in_format_1():
    """So the release 0.1.0 reads it."""
    state = samples(np.asarray)["masked"].__getstate__()
    masks = state["visibility"].pop("masks")
    diagonal = {"is_causal": True, "q_offset": (0, 70)}
    assert state["format_version"] == 1
    assert state["visibility"] == {"batch": 2, "sq": 130, "sk": 260, **diagonal}
    varlen = {f"{name}_{side}" for name in ("cu_seqlens", "max_seqlen") for side in "qk"}
    assert masks.keys() == {"kv_lens", "key_padding_mask", "window", *varlen}


def test_a_schedule_is_stored_empty_since_it_fits_only_one_gpu():
    metadata, _ = sparge.mla.get_mla_metadata()
    q, cache, indices = torch.ones(1, 1, 1, 576), torch.ones(1, 4, 1, 576), torch.zeros(1, 1, 1)
    sparge.mla.flash_mla_with_kvcache(q, cache, None, None, 512, metadata, indices=indices.int())
    assert metadata.have_initialized
    assert not pickle.loads(pickle.dumps(metadata)).have_initialized
