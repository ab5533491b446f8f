"""`spas_sage_attn.autotune`: a module with thresholds for each head, and their files."""

import os
import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from sparge._core.checks import check_choice
from sparge.compat import _tuning as tuning
from sparge.compat._translate import as_call, attend, attend_to_tune
from sparge.compat.core import spas_sage2_attn_meansim_cuda

__all__ = [
    "SparseAttentionMeansim",
    "extract_sparse_attention_state_dict",
    "load_sparse_attention_state_dict",
    "load_thresholds",
]

_NEEDED = ("simthreshd1", "cdfthreshd", "pvthreshd")
_STORED = ("is_sparse", "simthreshd2", *_NEEDED)  # The first two have no effect on a call.
_MIN_SPARSITY = 0.1  # A head that skips less is made dense.


class SparseAttentionMeansim(Module):
    """Attention with tuned thresholds. Load them, or call it with `tune_mode=True` first.

    Args:
        sim_rule: Which of `l1`, `cos_sim` ("cosine") and `rmse` limits the choice of blocks.
        pv_l1: The relative L1 error up to which `pvthreshd` may then go, with `tune_pv`.
        rearrange_kwargs: Has no effect, as in SpargeAttn.
    """

    def __init__(
        self,
        sim_rule: str = "l1",
        l1: float = 0.07,
        pv_l1: float = 0.08,
        cos_sim: float = 0.98,
        rmse: float = 0.07,
        rearrange_kwargs: Mapping[str, Any] = {},
        tune_pv: bool = True,
    ) -> None:
        super().__init__()
        check_choice("sim_rule", sim_rule, ("l1", "cosine", "rmse"))
        if not (0 <= l1 < pv_l1 and cos_sim <= 1 and rmse >= 0):
            raise ValueError("The limits must have 0 <= l1 < pv_l1, cos_sim <= 1 and rmse >= 0.")
        self.sim_rule, self.l1, self.pv_l1 = sim_rule, l1, pv_l1
        self.cos_sim, self.rmse, self.tune_pv = cos_sim, rmse, tune_pv
        self.rearrange_kwargs = rearrange_kwargs
        self.head_num: int | None = None
        self.tuning_sparsity: Tensor | None = None
        self.num_data_passed = 0
        self._findings: tuple[Tensor, ...] = ()  # A plain tuple, so pickles name no private class
        for name in _STORED:
            self.register_parameter(name, None)

    @torch.no_grad()
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        tensor_layout: str = "HND",
        tune_mode: bool = False,
        smooth_k: bool = True,
        return_sparsity: bool = False,
    ) -> Any:
        """With `tune_mode` or the variable `TUNE_MODE`, it tunes and gives the exact output."""
        options = mask, 0.0, is_causal, scale
        if tune_mode or os.environ.get("TUNE_MODE"):
            call = as_call(q, k, v, tensor_layout, *options)
            exact = attend(call, None, False, tuning.MAX_PVTHRESHD, "HND", torch.float32, False)
            self._tune(partial(attend_to_tune, call, smooth_k), exact)
            exact = (exact.transpose(1, 2) if tensor_layout == "NHD" else exact).to(q.dtype)
            return (exact, 0.0) if return_sparsity else exact
        if self.cdfthreshd is None:
            raise RuntimeError(
                "This module has no thresholds. Call load_sparse_attention_state_dict, or run it "
                "once with tune_mode=True."
            )
        return spas_sage2_attn_meansim_cuda(
            *(q, k, v, *options, smooth_k),
            self.simthreshd1,
            self.cdfthreshd,
            self.pvthreshd,
            attention_sink=True,
            tensor_layout=tensor_layout,
            return_sparsity=return_sparsity,
        )

    def _store(self, values: Mapping[str, Tensor]) -> None:
        for name, x in values.items():
            setattr(self, name, Parameter(x, requires_grad=False))
        self.head_num = len(values["cdfthreshd"])

    def _tune(self, trial: tuning.Trial, exact: Tensor) -> None:
        def l1(out: Tensor) -> Tensor:
            return (out - exact).abs().sum((0, 2, 3)) / exact.abs().sum((0, 2, 3))

        def is_close(out: Tensor) -> Tensor:
            if self.sim_rule == "l1":
                return l1(out) < self.l1
            ours, truth = (x.transpose(0, 1).flatten(1).float() for x in (out, exact))
            if self.sim_rule == "cosine":
                return torch.cosine_similarity(ours, truth) > self.cos_sim
            return (ours - truth).square().mean(1).sqrt() < self.rmse

        pv_check = (lambda out: l1(out) < self.pv_l1) if self.tune_pv else None
        found = tuning.search(trial, is_close, pv_check, exact.new_ones(exact.shape[1]))
        if self._findings:
            found = found.merged(tuning.SearchResult(*self._findings))
        self._findings = tuple(found)
        similarity, cdf, pv, self.tuning_sparsity = found.best()
        is_sparse = self.tuning_sparsity > _MIN_SPARSITY
        self._store(
            {
                "is_sparse": is_sparse,
                "simthreshd1": similarity.where(is_sparse, 1),
                "simthreshd2": torch.zeros_like(similarity),
                "cdfthreshd": cdf.where(is_sparse, 1),
                "pvthreshd": pv,
            }
        )
        self.num_data_passed += 1


def extract_sparse_attention_state_dict(model: Module, verbose: bool = False) -> dict[str, Tensor]:
    """The thresholds of every `SparseAttentionMeansim` in the model, for `torch.save`."""
    state: dict[str, Tensor] = {}
    for prefix, module in _tunable(model).items():
        state |= module.state_dict(prefix=prefix)
    if verbose:
        print("\n".join(state))
    return state


def load_sparse_attention_state_dict(
    model: Module, saved_state_dict: Any, multigpu: bool = False, verbose: bool = False
) -> Module:
    """Gives each `SparseAttentionMeansim` its thresholds, from a dict or from the path of a file.

    If any are missing or have no module, nothing is changed. With `multigpu` they stay where they
    are, and each call takes them to its device.
    """
    is_path = isinstance(saved_state_dict, (str, os.PathLike))
    state = load_thresholds(saved_state_dict) if is_path else _checked(saved_state_dict, "The dict")
    modules = _tunable(model)
    missing = [
        prefix + name for prefix in modules for name in _NEEDED if prefix + name not in state
    ]
    unused = sorted(set(state) - {prefix + name for prefix in modules for name in _STORED})
    if missing or unused:
        fault = f"lack {missing[0]}" if missing else f"hold {unused[0]}, which has no module"
        raise ValueError(
            f"The thresholds {fault}. Put a SparseAttentionMeansim into the same layers as when "
            "they were tuned."
        )
    first = None if multigpu else next(model.parameters(), None)
    device = None if first is None or first.is_meta else first.device
    for prefix, module in modules.items():
        names = [name for name in _STORED if prefix + name in state]
        module._store({name: state[prefix + name].to(device, copy=True) for name in names})
    if verbose:
        print("\n".join(state))
    return model


def load_thresholds(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Reads a `.pt` file of tuned thresholds to the CPU. No code in the file is run."""
    with open(path, "rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged file may raise nearly anything.
            is_refused = isinstance(error, pickle.UnpicklingError)
            raise ValueError(
                f"{path} is damaged{', or holds more than tensors' * is_refused}. Save the result "
                "of extract_sparse_attention_state_dict with torch.save."
            ) from error
    return _checked(state, str(path))


def _checked(state: Any, what: str) -> dict[str, Tensor]:
    is_right = isinstance(state, Mapping) and all(
        isinstance(name, str) and isinstance(x, Tensor) and x.ndim == 1 for name, x in state.items()
    )
    if not is_right or not state:
        raise ValueError(
            f"{what} must map names to tensors with one value for each head, as "
            "extract_sparse_attention_state_dict gives them."
        )
    return dict(state)


def _tunable(model: Module) -> dict[str, SparseAttentionMeansim]:
    """The tunable modules, by their prefix in a state dict."""
    return {
        f"{name}." if name else "": module
        for name, module in model.named_modules()
        if isinstance(module, SparseAttentionMeansim)
    }
