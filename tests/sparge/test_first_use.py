"""The first-use check, in the interpreter and on a GPU that poses as a family that never ran."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import sparge
from sparge._attention import first_use
from sparge._attention.backward import first_use as backward_first_use
from sparge._attention.kernels import TritonLoop
from sparge._attention.problem import describe
from sparge._core.arrays import numpy_dtype
from sparge._runtime.arch import COMPILED, MEASURED, arch_of
from sparge._runtime.device import open_device
from sparge._runtime.jit import cache
from tests.inputs import BACKEND, make_qkv
from tests.isa import mock, runtime
from tests.isa.code_object import read_kernels
from tests.isa.faults import find, rewritten
from tests.sparge.backward.calls import gradients_of
from tests.supports import require_feature
from tests.truth import assert_attention

X = np.ones((1, 1, 8, 64), np.float16)
NON_BLOCKING, RELAXED = 1, 2


def forget():
    """As in a new process."""
    first_use._failures.clear()
    first_use.check_first_use.cache_clear()
    backward_first_use.check_first_use.cache_clear()


@pytest.fixture(autouse=True)
def checks(monkeypatch, tmp_path):
    """Turns the check on, with a cache of its own. Fills with the samples that are compared."""
    compared, compare = [], first_use._measure

    def cached_apart(name, source, toolchain, build):
        with monkeypatch.context() as patch:
            shared = cache.cache_directory

            def build_with_shared_kernels():
                patch.setattr(cache, "cache_directory", shared)
                return build()

            patch.setattr(cache, "cache_directory", lambda: tmp_path)
            return cache.cached_build(name, source, toolchain, build_with_shared_kernels)

    monkeypatch.setenv(first_use.SWITCH, "1")
    monkeypatch.setattr(first_use, "cached_build", cached_apart)
    monkeypatch.setattr(first_use, "_measure", lambda *x: compared.append(x[2]) or compare(*x))
    forget()
    yield compared
    forget()


def pose(monkeypatch, device, state=COMPILED):
    opened = open_device(BACKEND[device], 0)
    monkeypatch.setattr(opened, "arch", opened.arch._replace(state=state))
    return device


@pytest.fixture
def new_gpu(gpu, monkeypatch):
    return pose(monkeypatch, gpu)


def leave_out_exponentials(monkeypatch, name, which):
    def read_faulty(image):
        kernels = read_kernels(image)
        if kernel := kernels.get(name):
            chosen = which(find(kernel, "v_exp_f32"))
            texts = {exp: exp.text.replace("v_exp_f32", "v_mov_b32") for exp in chosen}
            return kernels | {name: rewritten(kernel, texts)}
        return kernels

    monkeypatch.setattr(runtime, "read_kernels", read_faulty)


@pytest.fixture
def faulty(hip_runtime, monkeypatch):
    leave_out_exponentials(monkeypatch, "attention", lambda found: [found[len(found) // 2]])


def test_it_runs_once_and_its_result_outlasts_the_process(hip_runtime, checks, tmp_path):
    for tokens in 8, 5:
        assert (sparge.attention(X[:, :, :tokens], X, X, backend="hip") == 1).all()
        forget()
    assert len(checks) == len([*tmp_path.iterdir()]) == 1
    assert [x.kernel for x in hip_runtime.launches].count("attention") == 3


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_paged_call_checks_the_kernel_that_reads_pages(hip_runtime, checks, dtype):
    pool, table = X.astype(numpy_dtype(dtype)), np.zeros((1, 2), np.int32)
    out = sparge.attention(X[:, :, :1], pool, pool, block_table=table, sinks=-99, backend="hip")
    assert (out == 1).all()
    (sample,) = checks
    assert sample.problem.kv.table_entries
    assert (sample.problem.kv.fp8_dtype or "float16") == dtype


def test_another_runtime_is_checked_again(hip_runtime, monkeypatch, checks):
    sparge.attention(X, X, X, backend="hip")
    forget()
    monkeypatch.setattr(hip_runtime, "hipRuntimeGetVersion", lambda to: None)  # Version 0
    sparge.attention(X, X, X, backend="hip")
    assert len(checks) == 2


def test_a_seeded_fault_is_refused_each_time(faulty, hip_runtime, monkeypatch, checks):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'failed its first-use.*Pass backend="triton"'):
            sparge.attention(X, X, X, backend="hip")
        forget()
    assert len(checks) == 1
    assert [x.kernel for x in hip_runtime.launches].count("attention") == 1  # Only the check's
    monkeypatch.setenv(first_use.SWITCH, "0")
    sparge.attention(X, X, X, backend="hip")


def test_the_second_path_works_after_a_failure(hip_runtime, monkeypatch, checks):
    with monkeypatch.context() as patch:
        patch.setitem(first_use.TOLERANCE, "float16", 0)
        with pytest.raises(RuntimeError, match="failed its first-use check"):
            sparge.attention(X, X, X, backend="hip")
    assert (sparge.attention(X, X, X, backend="triton") == 1).all()
    assert len(checks) == 2


def test_a_launch_that_fails_is_named_and_not_kept(hip_runtime, monkeypatch, tmp_path):
    monkeypatch.setattr(hip_runtime, "hipModuleLaunchKernel", lambda *_: runtime.LAUNCH_FAILURE)
    with pytest.raises(RuntimeError, match=r'could not run.*LaunchFailure.*backend="triton"'):
        sparge.attention(X, X, X, backend="hip")
    assert (hip_runtime.capture_mode, hip_runtime.streams, [*tmp_path.iterdir()]) == (0, {}, [])


def test_what_is_left_is_named(monkeypatch):
    plain = replace(describe([X] * 3, "BHSD", False, None, "host"), backend="hip")
    arch, tuned = arch_of("gfx942"), object()
    assert 'pass backend="hip", or' in first_use._second_path(arch, TritonLoop, plain)
    quantized = replace(plain, option_items=(("precision", "int8_fp8"),))
    assert "lacks a feature" in first_use._second_path(arch, tuned, quantized)
    monkeypatch.setattr(first_use, "KERNELS", [TritonLoop])
    assert "Instead, use torch's own" in first_use._second_path(arch, TritonLoop, plain)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "not installed. Use torch's own" in first_use._second_path(arch, tuned, plain)


def test_a_nan_or_one_wrong_query_is_too_much():
    expected = np.random.default_rng(0).standard_normal((1, 2, first_use.QUERIES, 64))
    for wrong in np.nan, 0:
        out = expected.copy()
        out[0, 1, 77] = wrong
        assert not first_use.worst_error(out, expected) <= first_use.TOLERANCE["bfloat16"]


def test_a_switch_that_is_neither_on_nor_off(hip_runtime, monkeypatch):
    monkeypatch.setenv(first_use.SWITCH, "no")
    with pytest.raises(ValueError, match=first_use.SWITCH):
        sparge.attention(X, X, X, backend="hip")


def test_a_family_that_has_run_is_not_checked(any_gpu, monkeypatch, checks):
    sparge.attention(*make_qkv(pose(monkeypatch, any_gpu, MEASURED), 8))
    assert not checks


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"dim": 8}, {}),
        ({"dim": 72, "v_dim": 136, "dtype": torch.float16}, {"scale": -0.1}),
        ({}, {"kv_lens": [5], "softcap": 30.0}),
        ({}, {"pvthreshd": [1.0, 2.0]}),
        ({}, {"precision": "int8_fp8"}),
        ({"dtype": torch.float8_e4m3fn}, {"scale_k": 2.0}),
        ({"dtype": torch.float8_e5m2}, {}),
        ({}, {"blocks": sparge.MeanSim(topk=0.5, blkq=64)}),
    ],
    ids=str,
)
def test_it_runs_the_calls_own_kernel(any_gpu, monkeypatch, checks, shape, options):
    """And passes with room to spare."""
    device = open_device(BACKEND[pose(monkeypatch, any_gpu)], 0)
    programs, bind = [], type(device).bind

    def spy(self, program, kernel, *rest):
        programs.extend([program] * (kernel == "attention"))
        return bind(self, program, kernel, *rest)

    # On the device itself, undoing this would leave a method that hides later tests' spies.
    monkeypatch.setattr(type(device), "bind", spy)
    monkeypatch.setattr(first_use, "TOLERANCE", {k: x / 2 for k, x in first_use.TOLERANCE.items()})
    monkeypatch.setattr(first_use, "TOLERANCE_IN_8_BITS", first_use.TOLERANCE_IN_8_BITS / 2)
    first_use.plan_attention.cache_clear()
    sparge.attention(*make_qkv(any_gpu, 8, **shape), **options)
    assert (len(checks), len(programs), len({*programs})) == (1, 2, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"score_mod": lambda score, b, h, q, k: score + 0.01 * (q - k)},
        {"blocks": sparge.Budget(0.5, granularity="block")},
        {"blocks": sparge.Budget(0.5, granularity="key")},
        {"cu_seqlens_q": [0, 50, 200], "cu_seqlens_k": [0, 70, 200]},
    ],
    ids=["score_mod", "block means", "key lists", "varlen"],
)
@pytest.mark.every_entry
def test_it_changes_no_result(any_gpu, monkeypatch, checks, options):
    qkv = make_qkv(pose(monkeypatch, any_gpu), 200, heads=1)
    out = sparge.attention(*qkv, **options)
    assert len(checks) == 1
    assert torch.equal(out, sparge.attention(*qkv, **options))


def test_threads_wait_for_one_check(any_gpu, monkeypatch, checks):
    pose(monkeypatch, any_gpu)
    monkeypatch.setitem(first_use.TOLERANCE, "float16", 0)

    def call(tokens):
        with pytest.raises(RuntimeError, match="failed its first-use check"):
            sparge.attention(X[:, :, :tokens], X, X, backend=BACKEND[any_gpu])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(2, 6)))
    assert len(checks) == 1


def test_it_keeps_to_what_hip_allows_during_a_capture(gfx942, hip_runtime, monkeypatch):
    """Only relaxed mode may allocate, free and wait, and only a non-blocking stream joins none."""
    modes, flags = set(), set()

    def watch(name, has_stream):
        def watched(*arguments):
            modes.add(hip_runtime.capture_mode)
            flags.update([hip_runtime.streams.get(arguments[-1])] * has_stream)
            return getattr(runtime.Runtime, name)(hip_runtime, *arguments)

        monkeypatch.setattr(hip_runtime, name, watched)

    for name in "Malloc", "Free", "MemcpyHtoDAsync", "MemcpyDtoHAsync", "StreamSynchronize":
        watch(f"hip{name}", has_stream=name not in ("Malloc", "Free"))
    sparge.attention(*make_qkv(gfx942, 8))
    *theirs, own = hip_runtime.launches
    assert (modes, flags) == ({RELAXED}, {NON_BLOCKING})
    assert own.stream == mock.STREAM and theirs and not {0, own.stream} & {x.stream for x in theirs}
    assert (hip_runtime.capture_mode, hip_runtime.streams) == (0, {})


def test_without_torch(hip_runtime, monkeypatch, tmp_path):
    code = "import sys; sys.modules['torch'] = None; import sparge, numpy as np\n"
    code += "x = np.ones((1, 1, 8, 64), np.float16); sparge.attention(x, x, x, backend='hip')"
    monkeypatch.setenv("SPARGE_LOG", "1")
    monkeypatch.setenv("SPARGE_CACHE_DIR", str(tmp_path))
    for launches in 2, 1:
        run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert (run.returncode, run.stderr.count("launching attention")) == (0, launches)


@pytest.mark.slow
def test_under_torch_compile(any_gpu, monkeypatch, checks):
    qkv = make_qkv(pose(monkeypatch, any_gpu), 8)
    torch._dynamo.reset()
    out = torch.compile(sparge.attention, backend="aot_eager", fullgraph=True)(*qkv)
    assert len(checks) == 1
    assert_attention(out, *qkv)


@pytest.mark.every_case
@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_within_a_capture(new_gpu, checks, mode):
    qkv, graph = make_qkv(new_gpu, 300), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        out = sparge.attention(*qkv)
    assert len(checks) == 1
    for to, x in zip(qkv, make_qkv(new_gpu, 300, seed=1), strict=True):
        to.copy_(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    names = [x.name for x in profile.events()]
    assert names.count("attention") <= 1 and not any("memcpy" in x.lower() for x in names)
    assert_attention(out, *qkv)


def test_while_another_thread_captures(new_gpu, checks):
    qkv, counter = make_qkv(new_gpu, 300), torch.zeros(1, device=new_gpu)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def on_stream(function, *arguments):
        with torch.cuda.stream(stream):
            return function(*arguments)

    with ThreadPoolExecutor(1) as pool:
        # It keeps a segment of torch's allocator, whose own malloc would end the capture.
        kept = pool.submit(on_stream, torch.zeros_like, counter).result()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="global"):
            counter += 1
            out = pool.submit(on_stream, sparge.attention, *qkv).result()
    graph.replay()
    torch.cuda.synchronize()
    assert (len(checks), counter.item(), kept.item()) == (1, 1, 0)
    assert_attention(out, *qkv)


def test_a_failure_within_a_capture_leaves_it_whole(new_gpu, monkeypatch):
    monkeypatch.setitem(first_use.TOLERANCE, "bfloat16", 0)
    qkv, counter = make_qkv(new_gpu, 300), torch.zeros(1, device=new_gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="failed its first-use check"):
            sparge.attention(*qkv)
        counter += 1
    graph.replay()
    assert counter.item() == 1


@pytest.mark.one_case
@pytest.mark.parametrize("masks", [{"kv_lens": 5}, {}], ids=["masked", "plain"])
@pytest.mark.parametrize("device", ["gpu", "gfx942"], indirect=True)
def test_the_backward_pass_is_checked_too(device, monkeypatch, masks, tmp_path):
    require_feature(device, "the backward pass")
    qkv = make_qkv(pose(monkeypatch, device), 8, heads=1, dtype=torch.float16)
    for _ in range(2):
        gradients_of(sparge.attention, qkv, **masks)
        forget()
    assert len([*tmp_path.iterdir()]) == 2


@pytest.mark.full("the interpreter is slow")
def test_a_seeded_fault_in_the_backward_pass_is_refused(hip_runtime, monkeypatch):
    leave_out_exponentials(monkeypatch, "attention_backward", lambda found: found[-1:])
    with pytest.raises(RuntimeError, match="The backward pass failed its first-use check"):
        gradients_of(sparge.attention, make_qkv("cpu", 8, heads=1), backend="hip")
