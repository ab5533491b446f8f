"""Decides for each of a model's SDPA calls whether sparge computes it, and with which blocks."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from host_ref.geometry import count_blocks
from host_ref.token_mask import EMPTY
from sparge._attention.args import PRECISION_CHOICES
from sparge._classify.token_mask import TokenMask
from sparge._core.checks import as_flag, as_integer, check_choice
from sparge._core.errors import SlowPathWarning
from sparge._dropin.call import SdpaCall, SdpaResult, is_in_graph, run_sparge, warn_of_fallback
from sparge._dropin.checkpointing import is_in_reentrant_checkpoint
from sparge._dropin.density import Density, density_of
from sparge._dropin.diagnosis import Diagnosis
from sparge._dropin.prompt import NO_PROMPT, Prompt, PromptRanges
from sparge._dropin.router import ALL_DENSE, DENSE_BY_SCHEDULE, FEW_QUERIES, MIN_TOKENS, TOO_SHORT
from sparge._dropin.stats import Stats
from sparge._dropin.steps import StepTracker
from sparge._dropin.training import Replay, for_training
from sparge._dropin.work import is_too_short, work_of
from sparge._masks.dense import ParsedMask
from sparge._select.order import TokenOrder
from sparge._select.results import BlockMap, Selection
from sparge._select.selectors import Budget, MeanSim, Within
from sparge._select.summary import KeySummary, summarized

MAX_BRANCHES = 32  # Bounds the cached token orders when a model is always called at one timestep.
SELECTORS = MeanSim, Budget, Within
GIVEN = BlockMap, Selection, TokenMask
MAY_DIFFER = (
    "its recomputation could differ, since its attn_mask is float or its checkpoint hides its ctx. "
    "Use torch's checkpoint with use_reentrant=False"
)


class Dense(NamedTuple):
    """An integration's function for `blocks` returns this in place of `None`, to give a reason."""

    reason: str


class RouterImpl:
    """The implementation behind a public `Router`. Its arguments are those of `patch`."""

    def __init__(
        self,
        blocks: Any,
        *,
        min_tokens: int = MIN_TOKENS,
        reuse_steps: int = 1,
        precision: str | None = None,
        train: bool = False,
    ) -> None:
        self.trains, self.replay = as_flag("train", train), Replay()
        self.is_scheduled = callable(blocks) and not isinstance(blocks, type)  # f(layer, step)
        self._blocks = blocks if self.is_scheduled else self._checked(blocks, "blocks is")
        self.min_tokens = _at_least("min_tokens", min_tokens, 0)
        self.reuse_steps = _at_least("reuse_steps", reuse_steps, 1)
        if self.trains and self.reuses_orders:
            raise ValueError(
                f"reuse_steps is {reuse_steps}, but in training each pass has other inputs. With "
                "train=True, leave it at 1."
            )
        self.needs_steps = self.is_scheduled or self.reuses_orders
        # Between branches that differ only in their name. An integration sets it if it names the
        # guidance branches, which denoise one latent, and leaves tiles and windows to be counted.
        self.shares_orders = False
        if precision is not None:
            check_choice("precision", precision, PRECISION_CHOICES)
        self.precision = precision
        self._orders: dict[Hashable, tuple[int, Hashable, TokenOrder]] = {}
        self._generation = 0  # The generation that `_orders` belongs to
        self._prompt_ranges, self.stats = PromptRanges(), Stats(self.trains)
        self.diagnosis = Diagnosis(self.stats, self.min_tokens)
        self.steps = StepTracker(on_reversal=self.diagnosis.end_generation)

    @property
    def reuses_orders(self) -> bool:
        return self.reuse_steps > 1

    def forget_steps(self) -> None:
        self.steps.reset()
        self._orders.clear()

    def end_generation(self) -> None:
        self.forget_steps()
        self.diagnosis.end_generation()

    def end_run(self) -> None:
        """As `end_generation`, where a model must have run: it also warns if no call ever came."""
        self.diagnosis.has_run |= self.stats.is_empty
        self.end_generation()

    def is_short(self, call: SdpaCall, parsed: ParsedMask | None = None) -> bool:
        return is_too_short(call, self.min_tokens, parsed)

    def attend(
        self,
        call: SdpaCall,
        block: int | None = None,
        prompt: Prompt = NO_PROMPT,
        want_lse: bool = False,
        *,
        allows_8_bits: bool = True,
        passes_on_dense: bool = False,
    ) -> SdpaResult | None:
        """Returns `None` if the caller must fall back.

        Args:
            block: From `steps.add_blocks`. Without it, each call that is not short is a layer.
            passes_on_dense: Fall back where the function for `blocks` returns `None`.
        """
        layer = None if block is None else self.steps.layer_of(block)
        has_lengths = min(call.query.ndim, call.key.ndim) >= 2 and not call.query.is_nested
        if has_lengths and self.is_short(call):
            self._pass_on_short(call)
            return None
        call = call.after_autocast()
        parsed = self._fallback_reason(call) or call.parse_mask()
        if not isinstance(parsed, str) and self.is_short(call, parsed):
            if parsed.is_padding_or_causal:
                self._pass_on_short(call, parsed)
                return None
            self.diagnosis.see(call, is_short=True)  # SDPA would compute the hidden blocks too.
            return self.run_dense(call, parsed, TOO_SHORT, want_lse)
        if has_lengths:
            self.diagnosis.see(call, is_short=False)
        choose = partial(self._choose, layer, prompt)
        layer, blocks = self.replay.same(choose) if self.trains else choose()
        if isinstance(blocks, GIVEN):
            parsed = misfit(blocks, call, parsed) or parsed
        if isinstance(parsed, str):
            self.record_fallback(call, parsed)
            return None
        if passes_on_dense and isinstance(blocks, Dense):
            self.stats.add("passed_on", blocks.reason, work_of(call, parsed))
            return None
        if not allows_8_bits:
            parsed = ParsedMask({**parsed.options, "precision": None}, parsed.active_queries)
        return self.compute(call, parsed, blocks, layer, want_lse)

    def _checked(self, blocks: Any, what: str) -> Any:
        blocks = check_blocks(blocks, what)
        return for_training(blocks) if self.trains else blocks

    def _fallback_reason(self, call: SdpaCall) -> str | None:
        if not self.trains:
            return call.fallback_reason()

        def may_differ() -> bool:
            is_unsure = call.has_float_mask and is_in_reentrant_checkpoint()
            return is_unsure or self.replay.would_miss_recomputation()

        is_unsafe = self.replay.same(may_differ)
        reason = call.fallback_reason(must_be_ours=call.has_backward(), trains=True)
        return reason or (MAY_DIFFER if is_unsafe else None)

    def _choose(self, layer: int | None, prompt: Prompt) -> tuple[int, Any]:
        layer = self.steps.next_layer() if layer is None else layer
        return layer, self.with_prompt(self.blocks_at(layer, self.steps.step), prompt)

    def with_prompt(self, blocks: Any, prompt: Prompt) -> Any:
        if prompt is NO_PROMPT or not isinstance(blocks, SELECTORS):
            return blocks
        return replace(blocks, dense_ranges=(*blocks.dense_ranges, *self._prompt_ranges(prompt)))

    def _pass_on_short(self, call: SdpaCall, parsed: ParsedMask | None = None) -> None:
        self.diagnosis.see(call, is_short=True)
        self.stats.add("passed_on", TOO_SHORT, work_of(call, parsed))

    def pass_on(self, call: SdpaCall, reason: str) -> None:
        """Counts a long call that an integration keeps dense, and that is no layer."""
        self.diagnosis.see(call, is_short=False)
        self.stats.add("passed_on", reason, work_of(call))

    def record_fallback(self, call: SdpaCall, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self.stats.add("passed_on", reason, work_of(call))
        warn_of_fallback(reason)

    def record_dense(self, call: SdpaCall, reason: str, parsed: ParsedMask | None = None) -> None:
        if not torch.compiler.is_compiling():
            self.stats.add("dense", reason, work_of(call, parsed))

    def blocks_at(self, layer: int, step: Any) -> Any:
        if not self.is_scheduled:
            return self._blocks
        if (blocks := self._blocks(layer, int(step))) is None:
            blocks = Dense(DENSE_BY_SCHEDULE)
        if not isinstance(blocks, Dense):
            return self._checked(blocks, "The function for blocks returned")
        self.diagnosis.scheduled_reasons.add(blocks.reason)
        return blocks

    def run_dense(
        self, call: SdpaCall, parsed: ParsedMask, reason: str, want_lse: bool = False
    ) -> SdpaResult:
        result = run_sparge(call, None, parsed, want_lse)
        self.record_dense(call, reason, parsed)
        return result

    def compute(
        self, call: SdpaCall, parsed: ParsedMask, blocks: Any, layer: int, want_lse: bool = False
    ) -> SdpaResult:
        if isinstance(blocks, Dense):
            return self.run_dense(call, parsed, blocks.reason, want_lse)
        parsed = ParsedMask({"precision": self.precision, **parsed.options}, parsed.active_queries)
        if blocks is None:
            return self.run_dense(call, parsed, ALL_DENSE, want_lse)
        if is_in_graph(call.query):
            if not torch.compiler.is_compiling():
                self.stats.add_sparse(None)
            return run_sparge(call, blocks, parsed, want_lse)

        if self.reuses_orders and isinstance(blocks, (Budget, Within)) and blocks.order is None:
            return self._run_with_cached_order(call, parsed, blocks, layer, want_lse)
        return self._run_and_count(call, parsed, blocks, want_lse)[0]

    def _run_and_count(
        self, call: SdpaCall, parsed: ParsedMask, blocks: Any, want_lse: bool
    ) -> tuple[SdpaResult, TokenOrder | None]:
        """Also returns the call's token order. Nothing else reads a call's stats."""
        result = run_sparge(call, summarized(blocks), parsed, want_lse, want_stats=True)
        chosen, work = result.stats.blocks, work_of(call, parsed)
        # Programs count on a whole sequence being sparse, at a density of 1, however short it is.
        if isinstance(blocks, TokenMask):
            is_kept = torch.as_tensor(blocks.blocks) != EMPTY
            self.stats.add_sparse(Density(is_kept, is_kept.numel()), work)
        elif chosen is None and call.query.shape[-2] != call.key.shape[-2]:
            self.stats.add("dense", FEW_QUERIES, work)
        else:
            self.stats.add_sparse(density_of(chosen, isinstance(blocks, SELECTORS)), work)
        return result, result.stats.order

    def _run_with_cached_order(
        self, call: SdpaCall, parsed: ParsedMask, blocks: Any, layer: int, want_lse: bool
    ) -> SdpaResult:
        """For a `Budget` or `Within` with no order of its own."""
        if self._generation != self.steps.generation:
            self._generation, self._orders = self.steps.generation, {}
        q, step, (name, count) = call.query, self.steps.step, self.steps.branch
        key = layer, count, (q.shape, q.device) if self.shares_orders else name
        signature = q.shape, call.key.shape, q.device, blocks.dense_ranges, *parsed.options
        cached_step, cached_signature, order = self._orders.get(key, (step, None, None))
        least_age = 0 if self.shares_orders else 1
        if cached_signature == signature and least_age <= step - cached_step < self.reuse_steps:
            return self._run_and_count(call, parsed, replace(blocks, order=order), want_lse)[0]
        result, order = self._run_and_count(call, parsed, blocks, want_lse)
        if count >= MAX_BRANCHES:
            warnings.warn(
                f"The model is called more than {MAX_BRANCHES} times in one step, and sparge "
                "keeps no orders for the further calls. Call the router's reset() between "
                "generations, or leave reuse_steps at 1.",
                SlowPathWarning,
                stacklevel=1,
            )
        elif order is not None:
            if isinstance(result.stats.blocks, KeySummary):  # Each head's k is the identity.
                order = TokenOrder(order.q, order.k[:1, :1].clone().expand_as(order.k))
            self._orders[key] = step, signature, order
        return result


def check_blocks(blocks: Any, what: str) -> Any:
    if blocks is None or isinstance(blocks, (*SELECTORS, *GIVEN)):
        return blocks
    raise TypeError(
        f"{what} {blocks!r}, but sparge needs None, a selector such as Budget(0.25), a BlockMap "
        "or a TokenMask."
    )


def _at_least(name: str, value: Any, least: int) -> int:
    if (number := as_integer(name, value)) < least:
        raise ValueError(f"{name} is {number}, but must be {least} or more.")
    return number


def misfit(blocks: Any, call: SdpaCall, parsed: ParsedMask | str) -> str | None:
    """Why one of the `GIVEN` cannot serve this call."""
    sq, sk = call.query.shape[-2], call.key.shape[-2]
    if not isinstance(blocks, TokenMask):
        needed = count_blocks(sq, blocks.blkq), count_blocks(sk, blocks.blkk)
        fits = tuple(blocks.block_map.shape[2:]) == needed
        return None if fits else "the given map is for other lengths"
    if blocks.shape[2:] != (sq, sk):
        return "the given TokenMask is for other lengths"
    if isinstance(parsed, str):
        return None
    is_positional = any(parsed.options.get(x) for x in ("is_causal", "window_size", "score_mod"))
    if parsed.has_token_mask or (is_positional and blocks.order is not None):
        return "its own mask cannot be joined with the given TokenMask. Pass a selector"
    return None
