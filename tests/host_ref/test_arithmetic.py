"""The specified arithmetic is accurate, and has the properties that the kernels rely on."""

import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np

import host_ref
from host_ref.pooling import mean_key, pool
from host_ref.quantize import round_e4m3, round_keys
from host_ref.selection import EXP_BITS, capped, fixed_point_exp


def test_fixed_point_exp_is_accurate_and_monotonic():
    rng = np.random.default_rng(0)
    # Runs of neighbouring floats around each point where the power of two changes.
    edges = (-np.log(2) * np.arange(1, 33)).astype(np.float32).view(np.int32)
    runs = (edges[:, None] + np.arange(-50, 50, dtype=np.int32)).view(np.float32)
    spread = -np.exp(rng.uniform(-25, 4, 500_000))
    score = np.sort(np.r_[runs.ravel(), spread, 0].astype(np.float32))
    exp = fixed_point_exp(score, np.float32(0))
    assert (np.diff(exp) >= 0).all()
    assert (exp[0], exp[-1]) == (0, 2**EXP_BITS)
    np.testing.assert_allclose(exp, np.exp(score.astype(float)) * 2**EXP_BITS, rtol=2e-6, atol=1)


def test_pooling_is_the_mean_and_the_mean_cosine():
    x = np.random.default_rng(0).normal(1, 1, (150, 72)).astype(np.float32)
    x[70] = 0
    pooled = pool(x, 64)
    for i, block in enumerate(np.split(x.astype(float), [64, 128])):
        unit = block / np.maximum(np.linalg.norm(block, axis=1, keepdims=True), 1e-300)
        np.testing.assert_allclose(pooled.rows[i], block.mean(0), rtol=1e-6)
        np.testing.assert_allclose(pooled.similarity[i], (unit @ unit.T).mean(), rtol=1e-6)
    np.testing.assert_allclose(
        mean_key(x, 64, np.ones(150, bool)), x.mean(0, dtype=float), rtol=1e-6
    )


def test_the_cap_of_a_score_follows_tanh_and_never_passes_the_cap():
    score = np.r_[np.linspace(-400, 400, 100_001), np.inf, -np.inf].astype(np.float32)
    np.testing.assert_allclose(capped(score, 50), 50 * np.tanh(score / 50), rtol=1e-4)
    assert np.abs(capped(score, 50)).max() <= 50


def test_rounding_to_e4m3_matches_ml_dtypes():
    """Every value, every tie between two, and the neighbours of both."""
    values = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    x = np.r_[values, (values[1:] + values[:-1]) / 2]
    x = np.r_[x, -x, np.nextafter(x, 0), np.nextafter(x, 448)]
    assert (round_e4m3(x) == x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)).all()


def test_an_outlier_coarsens_only_the_keys_that_share_its_scale():
    k = np.ones((64, 8), np.float32)
    k[41, 0] = 1000
    assert np.flatnonzero(round_keys(k)[:, 1] == 0).tolist() == [32, 33, 40, 41, 48, 49, 56, 57]


def test_no_whole_attention_matrix_is_held():
    x = np.random.default_rng(0).standard_normal((1, 1, 8192, 8), np.float32)
    tracemalloc.start()
    host_ref.attention(x, x, x, masks=[host_ref.Mask(8192, np.ones(8192, bool), is_causal=True)])
    host_ref.blockmap(x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8192**2 / 4


def test_it_imports_nothing_from_sparge():
    code = "import sys; sys.modules['sparge'] = None; import host_ref"
    subprocess.run([sys.executable, "-c", code], check=True)
