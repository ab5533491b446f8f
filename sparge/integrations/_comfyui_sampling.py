"""The wrappers around a ComfyUI model's sampler and its forward pass."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from sparge._dropin.router_impl import RouterImpl
from sparge._dropin.stats import Snapshot
from sparge.integrations._comfyui_memory import Workspace
from sparge.integrations._comfyui_override import KEY, OVERRIDE, TOKENS, Override
from sparge.integrations._comfyui_schedule import SIGMA_TOLERANCE, Schedule, default_reuse_steps
from sparge.integrations._comfyui_tokens import find_tokens
from sparge.integrations._hooks import MethodHook

# For each sigma above 0 at which a sampler has stopped, the steps up to there. All models share
# this, since a split run may change models, and ComfyUI may repeat only its second part.
_STEPS_UP_TO: dict[float, int] = {}


class Sampling:
    """Connects a router to `model`, a clone of a `ModelPatcher`, in place of any earlier router.

    Args:
        selector: That of the sparse calls, for the estimate of their memory.
        schedule: The router's function for `blocks`, if it must be told the sigma.
        shares_orders: A token order serves all guidance branches.
        chooses_reuse: Each sampler's number of steps sets `reuse_steps`.
        node_id: The node that shows the report.
    """

    def __init__(
        self,
        model: Any,
        router: RouterImpl,
        selector: Any,
        schedule: Schedule | None = None,
        *,
        shares_orders: bool = False,
        chooses_reuse: bool = False,
        node_id: str | None = None,
    ) -> None:
        self._router, self._selector = router, selector
        self._schedule, self._chooses_reuse, self._node_id = schedule, chooses_reuse, node_id
        router.shares_orders = shares_orders
        options = model.model_options.setdefault("transformer_options", {})
        options[KEY] = id(router)  # Disables any earlier override of ours
        self._override, self._first_step = Override(router, options.get(OVERRIDE), id(router)), 0
        options[OVERRIDE] = self._override.function
        for kind, method in (("outer_sample", self._sample), ("apply_model", self._apply_model)):
            model.remove_wrappers_with_key(kind, KEY)
            # A deep copy of the model would copy a method's object, but keeps a function.
            model.add_wrapper_with_key(kind, KEY, lambda *x, _run=method, **y: _run(*x, **y))

    def _sample(
        self, run: Any, noise: Tensor, latent: Any, sampler: Any, sigmas: Tensor, *x: Any, **y: Any
    ) -> Any:
        router = self._router
        self._first_step = 0 if noise.any() else _STEPS_UP_TO.get(float(sigmas[0]), 0)
        if self._first_step == 0:
            router.end_generation()
        if self._chooses_reuse:
            router.reuse_steps = default_reuse_steps(len(sigmas) - 1)
        if self._schedule:
            self._schedule.begin_sampling()
        self._override.begin_sampling()
        before, goes_on = router.stats.snapshot(with_density=True), False
        shape = (y.get("latent_shapes") or [noise.shape])[0]  # With audio, `noise` is packed.
        try:
            with self._with_workspace(run.class_obj.model_patcher, shape):
                result = run(noise, latent, sampler, sigmas, *x, **y)
            if goes_on := bool(sigmas[-1] > 0):
                _STEPS_UP_TO[float(sigmas[-1])] = self._first_step + len(sigmas) - 1
            return result
        finally:
            self._report(before)
            router.forget_steps() if goes_on else router.end_generation()

    @contextmanager
    def _with_workspace(self, patcher: Any, latent: Sequence[int]) -> Iterator[None]:
        """By `memory_required`, ComfyUI offloads weights and batches the guidance branches.

        It asks before it applies a patcher's object patches, so one of those would come too late.
        """
        network = patcher.model.diffusion_model
        workspace = Workspace(self._router, self._selector, network, latent, patcher.load_device)

        def memory_required(theirs: Any, input_shape: Any, *args: Any, **kwargs: Any) -> float:
            return theirs(input_shape, *args, **kwargs) + workspace.bytes_at(input_shape[0])

        hook = MethodHook(patcher.model, "memory_required", memory_required)
        try:
            yield
        finally:
            hook.remove()

    def _apply_model(self, run: Any, *args: Any, **conds: Any) -> Any:
        x, sigmas, concat, context, control, options = args
        router, network = self._router, run.class_obj.diffusion_model
        router.diagnosis.has_run = True
        if router.needs_steps:
            sigma, branch = sigmas.max().item(), tuple(options.get("cond_or_uncond", ()))
            router.steps.begin(self._first_step + _step(sigma, options), branch)
            if self._schedule:
                self._schedule.begin_pass(sigma, run.class_obj.model_sampling)
        ours = {
            KEY: options.get(KEY),
            TOKENS: find_tokens(network, context, conds),
            OVERRIDE: self._override.with_later(options.get(OVERRIDE)),
        }
        with ExitStack() as hooks:
            if "ar_state" in options:  # The causal Wan then gives its blocks no options.
                for block in network.blocks:
                    hook = partial(_add_options, ours)
                    hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            return run(x, sigmas, concat, context, control, options | ours, **conds)

    def _report(self, before: Snapshot) -> None:
        notes = [self._schedule and self._schedule.missing_layers()]
        if sys.exc_info()[0] is None:  # Python shows the same warning only once.
            notes.append(self._router.diagnosis.cause())
        report = self._router.stats.snapshot(with_density=True).since(before).report()
        text = "\n".join([str(report), *(f"{x}." for x in notes if x)])
        logging.info("%s", text)
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server is not None and self._node_id is not None:
            server.send_progress_text(text, self._node_id)


def _add_options(options: dict[str, Any], _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, {"transformer_options": options, **kwargs}


def _step(sigma: float, options: dict[str, Any]) -> int:
    """The index of the last scheduled sigma that is >= `sigma`, which may lie between two."""
    if (schedule := options.get("sample_sigmas")) is None:
        return 0
    return max(int((schedule >= (1 - SIGMA_TOLERANCE) * sigma).sum()) - 1, 0)
