import ctypes
import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

import sparge
from sparge._runtime import rocm
from sparge._runtime.device import open_device
from sparge._runtime.jit import hiprtc
from sparge._runtime.libraries import loaded_copies
from tests.compilers import ALL_COMPILERS, COMPILERS, require, require_amd_tools, require_hiprtc_for
from tests.inputs import BACKEND, INTERPRETED
from tests.isa import mock
from tests.isa.runtime import RUNTIME
from tests.isa.targets import TARGETS, chosen_target

pytest.register_assert_rewrite("tests.truth")
pytest_plugins = ["tests.cover", "tests.supports", "tests.tiers"]

ROOT = Path(__file__).parents[1]
CAPTURE_FOLDERS = ROOT / "tests/data", Path(os.environ.get("SPARGE_CAPTURES", os.devnull))
CAPTURES = [path for folder in CAPTURE_FOLDERS for path in sorted(folder.glob("*.safetensors"))]
EMULATED = chosen_target().name  # For the tests that take any device
# Tests compare with the truth themselves. Those of this check turn it on again.
os.environ.setdefault("SPARGE_FIRST_USE_CHECK", "0")
if target := os.environ.get("SPARGE_TEST_TARGET"):
    from tests.disguise import pose_as

    pose_as(target)


def pytest_itemcollected(item):
    """`-m gpu` and `-m interpreted` choose tests by where their kernels run."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    fixtures = {*item.fixturenames, *map(params.get, ("device", "any_gpu"))}
    if "gpu" in fixtures:
        item.add_marker("gpu")
    if fixtures & {*TARGETS, "hip_runtime"}:
        item.add_marker("interpreted")
    if item.path.parent.name == "integrations":  # They load frameworks, and run torch.compile.
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    """Long tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    """Spares the garbage collector the objects of torch and the other imports."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports leaks at exit.


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and torch finds none")
    try:
        open_device(BACKEND["cuda"], 0)
    except sparge.UnsupportedError as error:
        pytest.skip(str(error))
    yield "cuda"
    if torch.cuda.memory_reserved() > 2**32:  # The other workers share the GPU.
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def amd_tools():
    require_amd_tools()


@pytest.fixture(scope="session")
def mock_library(amd_tools, tmp_path_factory):
    """Loaded as torch loads its own, before sparge looks for one."""
    require(not mock.obstacle(), mock.obstacle())
    if loaded := loaded_copies(rocm.RUNTIME):  # As under scripts/emulate
        require(hasattr(ctypes.CDLL(loaded[0]), "is_mock"), "a real HIP runtime is loaded")
        return loaded[0]
    ctypes.CDLL(path := mock.build_library(tmp_path_factory.mktemp("hip")))
    return path


@pytest.fixture
def hip_runtime(mock_library, monkeypatch):
    """`backend="hip"` runs in the gfx942 interpreter, also in child processes."""
    monkeypatch.setenv("SPARGE_EMULATE_ARCH", "gfx942")
    monkeypatch.setenv("LD_PRELOAD", str(mock_library))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    mock.reset(devices=2)
    RUNTIME.compute_units = 2  # So that a few Q blocks already need a queue
    yield RUNTIME
    leaked = RUNTIME.allocations
    mock.reset(devices=0)
    assert not leaked


def interpreted_device(target):
    @pytest.fixture(name=target)
    def fixture(hip_runtime, monkeypatch):
        require_hiprtc_for(target)
        monkeypatch.setenv("SPARGE_EMULATE_ARCH", target)
        hip_runtime.target = target + TARGETS[target].features
        mock.treat_cpu_tensors_as_gpu_tensors(monkeypatch)
        return INTERPRETED

    return fixture


gfx942, gfx950, gfx90a, gfx1100, gfx1201 = map(interpreted_device, TARGETS)


@pytest.fixture(params=COMPILERS)
def compiler(request, amd_tools, monkeypatch):
    """Each AMD compiler in turn, which the HIP back end then uses too."""
    chosen = ALL_COMPILERS[request.param]
    require(getattr(chosen, "is_installed", True), f"needs {request.param}")
    monkeypatch.setattr(hiprtc, "binary", chosen)
    return chosen


@pytest.fixture(params=["cpu", "gpu", EMULATED])
def device(request):
    """The torch device of each back end."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture(params=["gpu", EMULATED])
def any_gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=CAPTURES, ids=lambda path: path.stem)
def capture(request):
    """Real q, k and v, and the options that they were used with."""
    with safe_open(request.param, "pt") as file:
        notes = file.metadata()
        options = {"is_causal": notes["causal"] == "true", "scale": float(notes["scale"])}
        return [file.get_tensor(name) for name in "qkv"], options


@pytest.fixture
def sparse_calls(monkeypatch):
    """Fills with the calls that a router makes with blocks."""
    calls, attention = [], sparge._attention.api.attention

    def spy(q, k, v, blocks, **options):
        results = attention(q, k, v, blocks, **options)
        if options["return_stats"]:
            given = getattr(blocks, "selector", blocks)
            calls.append(SimpleNamespace(blocks=given, options=options, stats=results[-1]))
        return results

    monkeypatch.setattr(sparge._attention.api, "attention", spy)
    return calls
