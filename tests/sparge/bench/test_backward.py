"""`sparge-bench --backward`."""

import pytest

from sparge._attention.backward import host
from sparge._support import BACKWARD
from tests.inputs import BACKEND, sized
from tests.sparge.bench.test_cli import bench, figures
from tests.supports import require_feature


@pytest.mark.one_case
@pytest.mark.parametrize(
    "options",
    [
        "--topk 0.5 --causal --layout BSHD",
        "--density 0.5 --dtype fp16",
        "--rel-l1 0.1 --precision int8",
    ],
)
def test_it_times_and_checks(device, options):
    require_feature(device, BACKWARD)
    shape = "--seqlen", sized(device, 2200, 130), "--heads", 2, "--kv-heads", 1, "--head-dim", 64
    found = figures(*shape, "--backend", BACKEND[device], "--backward", "--check", *options.split())
    backward = found["backward"]
    assert backward["check"]["passed"] and backward["tflops"] > 0
    assert backward["speedup"] == backward["dense_ms"] / backward["ms"]
    assert ("rel_l1_to_float64" in backward["check"]) == (
        "topk" in options or found["density"] == 1
    )


def test_a_wrong_gradient_fails_the_check(monkeypatch):
    right = host.host_ref.attention_backward

    def wrong(*arrays, **options):
        dq, dk, dv = right(*arrays, **options)
        return dq, dk, dv[:, :, ::-1]

    monkeypatch.setattr(host.host_ref, "attention_backward", wrong)
    result = bench("--seqlen", 200, "--backend", "host", "--backward", "--check", "--peers")
    assert result.exit_code == 1
    assert "backward check FAILED" in result.stdout and "backward peer" in result.stdout


@pytest.mark.parametrize("option", ["--pvthreshd=5", "--frontier"])
def test_what_has_no_backward_pass_is_refused(option):
    result = bench("--backward", option)
    assert result.exit_code == 2 and "does not go with --backward" in result.stderr
