"""Tuned thresholds: their files, and finding them."""

import pytest
import torch
from torch.nn import ModuleDict, ModuleList

import sparge
from sparge import compat
from sparge.compat import SparseAttentionMeansim, load_sparse_attention_state_dict
from tests.inputs import make_qkv
from tests.supports import require_feature
from tests.truth import relative_l1

on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


def model_with(layers, device="cpu"):
    attention = ModuleList(SparseAttentionMeansim() for _ in range(layers))
    return ModuleDict({"linear": torch.nn.Linear(1, 1), "blocks": attention}).to(device).bfloat16()


def thresholds(layers):
    """As SpargeAttn stores them."""
    return {
        f"blocks.{layer}.{name}": torch.tensor(values)
        for layer in range(layers)
        for name, values in {
            "is_sparse": [True, False],
            "cdfthreshd": [0.9574 - layer / 100, 1],
            "simthreshd1": [-0.9375, 1],
            "simthreshd2": [0.0, 0.0],
            "pvthreshd": [2.1484, 49.9707],
        }.items()
    }


@on_host_and_gpu
def test_a_file_loads_and_its_thresholds_are_used(device, tmp_path):
    """The name of layer 1 is the start of that of layer 10."""
    require_feature(device, "pvthreshd")
    torch.save(state := thresholds(11), tmp_path / "tuned.pt")
    model = model_with(11, device)
    assert load_sparse_attention_state_dict(model, tmp_path / "tuned.pt") is model
    again = compat.extract_sparse_attention_state_dict(model)
    torch.testing.assert_close(again, state, rtol=0, atol=0, check_device=False)

    qkv = make_qkv(device, 512)
    given = {name: state[f"blocks.1.{name}"] for name in ("simthreshd1", "cdfthreshd", "pvthreshd")}
    expected = compat.spas_sage2_attn_meansim_cuda(*qkv, attention_sink=True, **given)
    out, sparsity = model.blocks[1](*qkv, return_sparsity=True)
    assert torch.equal(out, expected)
    assert 0 < sparsity < 0.5


def test_a_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"blocks.0.cdfthreshd": Trap()}, tmp_path / "tuned.pt")
    with pytest.raises(ValueError, match="holds more than tensors"):
        compat.load_thresholds(tmp_path / "tuned.pt")
    assert not (tmp_path / "sprung").exists()


def test_bad_files_change_nothing(tmp_path):
    model, path = model_with(2), tmp_path / "tuned.pt"
    for state, message in (
        (thresholds(1), r"lack blocks\.1\.simthreshd1"),
        (thresholds(3), r"blocks\.2\.cdfthreshd, which has no module"),
        (thresholds(2) | {"blocks.1.pvthreshd": 5.0}, "must map names to tensors"),
        ([1, 2], "must map names to tensors"),
    ):
        torch.save(state, path)
        with pytest.raises(ValueError, match=message):
            load_sparse_attention_state_dict(model, str(path))
    for damaged in (path.read_bytes()[:200], b"", b"version https://git-lfs"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            load_sparse_attention_state_dict(model, path)
    with pytest.raises(RuntimeError, match="has no thresholds"):
        model.blocks[0](*make_qkv("cpu", 8))


@on_host_and_gpu
def test_tuning_keeps_each_head_of_each_input_within_its_error(device):
    require_feature(device, "pvthreshd")
    module, inputs = SparseAttentionMeansim(l1=0.04, pv_l1=0.05), []
    for seed in range(2):
        noise = torch.randn(3, 1, 2, 512, 64, generator=torch.Generator().manual_seed(seed))
        noise[:2, 0, 0] += 7 * torch.eye(64)[torch.arange(512) // 128]  # Head 0 attends locally.
        inputs.append([*noise.to(device, torch.bfloat16)])
        exact = module(*inputs[-1], tune_mode=True)
        assert torch.equal(exact, sparge.attention(*inputs[-1]))
    assert module.is_sparse.tolist() == [True, False]
    for qkv in inputs:
        out, sparsity = module(*qkv, return_sparsity=True)
        assert sparsity > 0.1
        for ours, exact in zip(out[0], sparge.attention(*qkv)[0], strict=True):
            assert relative_l1(ours, exact) < 0.05


@pytest.mark.parametrize(
    ("rule", "loose", "tight"), [("cosine", 0.5, 0.99999), ("rmse", 1.0, 1e-4)]
)
def test_cosine_and_rmse_rules_with_the_tune_mode_variable(rule, loose, tight, monkeypatch):
    monkeypatch.setenv("TUNE_MODE", "1")
    qkv, found = [x.transpose(1, 2) for x in make_qkv("cpu", 256, heads=1)], []
    for limit in (loose, tight):
        limits = {"cos_sim" if rule == "cosine" else "rmse": limit}
        module = SparseAttentionMeansim(rule, tune_pv=False, **limits)
        assert module(*qkv, tensor_layout="NHD").shape == qkv[0].shape
        assert module.pvthreshd.tolist() == [50]
        found.append(module.cdfthreshd.item())
    assert found[0] < found[1]
