"""The interpreter catches each fault that is seeded into our own attention kernel."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import sparge
from sparge._attention.kernels.warp import choose_config
from sparge._runtime.arch import arch_of
from sparge._runtime.jit import hiprtc
from sparge._runtime.support import SUPPORT
from tests.isa import interpreter, mock, runtime
from tests.isa.code_object import Fault, read_kernels
from tests.isa.faults import find, rewritten


@pytest.fixture
def kernel(amd_tools):
    program = choose_config(128, 128, 128).program("float16")
    return read_kernels(hiprtc.binary(program, "gfx942"))["attention"]


@pytest.fixture
def fault_in(hip_runtime, monkeypatch, capsys):
    """Runs a kernel in the place of ours, over three tiles. Gives the fault, if any."""

    def run(kernel):
        monkeypatch.setattr(
            runtime, "read_kernels", lambda x: read_kernels(x) | {"attention": kernel}
        )
        mock.reset(devices=1)
        x = np.ones((1, 1, 170, 128), np.float16)
        try:
            sparge.attention(x[:, :, :100], x, x, backend="hip")
        except RuntimeError as error:
            assert "hipErrorLaunchFailure while launching attention" in str(error)
            return capsys.readouterr().err
        return ""

    return run


def test_the_kernel_itself_is_clean(kernel, fault_in):
    assert fault_in(kernel) == ""


def test_each_barrier_is_needed(kernel, fault_in):
    barriers = find(kernel, "s_barrier")
    assert len(barriers) == 3
    for barrier in barriers:
        assert "missing barrier" in fault_in(rewritten(kernel, {barrier: "s_nop 0"}))


def test_each_wait_among_the_mfmas_is_tight(kernel, fault_in):
    """Letting one more transfer stay in flight is a fault."""
    waits = [
        x
        for x, after in pairwise(kernel.instructions)
        if x.name == "s_waitcnt" and re.match("v_mfma|s_barrier|v_perm", after.name)
    ]
    assert len(waits) > 25
    for wait in waits:
        looser = re.sub(r"\d+", lambda count: str(int(count[0]) + 1), wait.text)
        assert "missing wait" in fault_in(rewritten(kernel, {wait: looser})), hex(wait.address)


def test_each_barrier_and_each_wait_for_loads_to_lds_is_needed(gfx950, fault_in):
    program = choose_config(128, 128, 128, arch=arch_of("gfx950")).program("float16")
    kernel = read_kernels(hiprtc.binary(program, "gfx950"))["attention"]
    barriers, waits = find(kernel, "s_barrier"), find(kernel, r"s_waitcnt vmcnt\(8\)")
    assert (fault_in(kernel), len(barriers), len(waits)) == ("", 3, 3)
    for barrier in barriers:
        assert "missing" in fault_in(rewritten(kernel, {barrier: "s_nop 0"}))
    for wait in waits:
        looser = wait.text.replace("vmcnt(8)", "vmcnt(9)")
        assert "missing" in fault_in(rewritten(kernel, {wait: looser})), hex(wait.address)


def test_a_scalar_load_needs_a_wait_for_all(kernel, fault_in):
    first = find(kernel, r"s_waitcnt lgkmcnt\(0\)")[0]
    assert "missing wait" in fault_in(rewritten(kernel, {first: "s_waitcnt lgkmcnt(1)"}))


def test_a_store_to_lds_that_is_left_out(kernel, fault_in):
    """The first is made twice, so that the waits still count right."""
    first, second, *_ = find(kernel, "ds_write2_b64")
    astray = f"{second.text.partition(' offset')[0]} offset{first.text.partition(' offset')[2]}"
    assert "LDS that nothing wrote" in fault_in(rewritten(kernel, {second: astray}))


def test_lds_that_is_too_small(kernel, fault_in):
    descriptor = kernel.descriptor | {"group_segment_fixed_size": 2**15 - 4}
    assert "out of bounds: LDS" in fault_in(replace(kernel, descriptor=descriptor))


def test_a_load_and_a_store_out_of_bounds(kernel, fault_in):
    stores = {
        x: f"{x.text.partition(' offset')[0]} offset:2048" for x in find(kernel, "global_store")
    }
    assert "out of bounds: no allocation" in fault_in(rewritten(kernel, stores))
    # The ranges of the buffers then pass the end of the tail tile.
    bounds = {x: x.text.replace("s_min", "s_max") for x in find(kernel, r"s_min_i32 .*, 64$")}
    assert "out of bounds: no allocation" in fault_in(rewritten(kernel, bounds))


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v_sin_f16_e32 v0, v1", "`v_sin_f16_e32 v0, v1`: unknown opcode"),
        ("v_add_f32_e64 v0, v1, v2 mul:2", "unknown modifier mul"),
        ("v_mfma_f32_32x32x8_f16 v[0:15], v[0:1], v[0:1], 0 blgp:1", "unknown modifier blgp"),
    ],
)
def test_what_is_unknown_fails_even_where_it_never_runs(kernel, fault_in, text, message):
    assert message in fault_in(rewritten(kernel, {kernel.instructions[-1]: text}))


def test_a_wave_that_hangs(kernel, fault_in, monkeypatch):
    monkeypatch.setattr(interpreter, "MAX_STEPS", 10_000)
    assert "hang" in fault_in(rewritten(kernel, {kernel.instructions[0]: "s_branch 65535"}))


def test_code_for_another_target(amd_tools):
    with pytest.raises(Fault, match="not a code object for gfx942"):
        read_kernels(hiprtc.binary(SUPPORT, "gfx1102"))
