"""`Arbiter`: decides for each of a model's calls who computes it, and with which blocks."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from host_ref.geometry import count_blocks
from sparge._attention.variants import PRECISIONS
from sparge._core.checks import as_integer, check_choice
from sparge._core.errors import SlowPathWarning
from sparge._dropin.attn_mask import Reading, read_mask
from sparge._dropin.call import Call, Served, is_recorded, obstacle, serve, warn_of_fallback
from sparge._dropin.density import density_of
from sparge._dropin.router import MIN_TOKENS, TOO_SHORT
from sparge._dropin.stats import Stats
from sparge._dropin.steps import StepTracker
from sparge._select.order import TokenOrder
from sparge._select.results import BlockMap, Selection
from sparge._select.selectors import Budget, MeanSim, Within

MOST_BRANCHES = 32  # That keep orders. A model at one timestep would add branches without end.
SELECTORS = MeanSim, Budget, Within
Prompt = tuple[int, int]  # The tokens to keep dense at the start and at the end
NO_PROMPT = 0, 0


class Arbiter:
    """Its arguments are those of `patch`. Users hold it through a `Router`."""

    def __init__(
        self,
        blocks: Any,
        *,
        min_tokens: int = MIN_TOKENS,
        reuse_steps: int = 1,
        precision: str | None = None,
    ) -> None:
        self._blocks = blocks if _is_function(blocks) else check_blocks(blocks, "blocks is")
        self.min_tokens = _at_least("min_tokens", min_tokens, 0)
        self._reuse_steps = _at_least("reuse_steps", reuse_steps, 1)
        if precision is not None:
            check_choice("precision", precision, PRECISIONS)
        self._precision = precision
        self._orders: dict[Hashable, tuple[int, Hashable, TokenOrder]] = {}
        self._generation = 0  # That of the orders
        self.clock, self.tally = StepTracker(), Stats()

    def reset(self) -> None:
        self.clock.reset()
        self._orders.clear()

    @property
    def reuses(self) -> bool:
        return self._reuse_steps > 1

    @property
    def is_scheduled(self) -> bool:
        return _is_function(self._blocks)

    @property
    def needs_clock(self) -> bool:
        return self.is_scheduled or self.reuses

    def is_short(self, call: Call) -> bool:
        sq, sk = call.query.shape[-2], call.key.shape[-2]
        return sk < self.min_tokens or 4 * sq < self.min_tokens

    def attend(
        self,
        call: Call,
        layer: int | None = None,
        prompt: Prompt = NO_PROMPT,
        want_lse: bool = False,
    ) -> Served | None:
        """`None` if the caller must pass it on. Without `layer`, the long calls are counted."""
        if call.query.ndim >= 2 and not call.query.is_nested and self.is_short(call):
            self.tally.add_passed_on(TOO_SHORT)
            return None
        call = call.after_autocast()
        layer = self.clock.next_layer() if layer is None else layer
        reading = obstacle(call) or read_mask(call)
        blocks = self.blocks_at(layer, self.clock.step)
        if isinstance(blocks, (BlockMap, Selection)) and not _is_made_for(blocks, call):
            reading = "the given map is for other lengths"
        if isinstance(reading, str):
            self.pass_on(reading)
            return None
        if prompt != NO_PROMPT and isinstance(blocks, SELECTORS):
            ends = [(0, prompt[0])] * (prompt[0] > 0) + [(-prompt[1], None)] * (prompt[1] > 0)
            blocks = replace(blocks, dense_ranges=(*blocks.dense_ranges, *ends))
        return self.compute(call, reading, blocks, layer, want_lse)

    def pass_on(self, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self.tally.add_passed_on(reason)
        warn_of_fallback(reason)

    def blocks_at(self, layer: int, step: Any) -> Any:
        if not self.is_scheduled:
            return self._blocks
        return check_blocks(self._blocks(layer, int(step)), "The function for blocks returned")

    def exactly(self, call: Call, reading: Reading, reason: str, want_lse: bool = False) -> Served:
        served = serve(call, None, *reading, want_lse)
        if not torch.compiler.is_compiling():
            self.tally.add_dense(reason)
        return served

    def compute(
        self, call: Call, reading: Reading, blocks: Any, layer: int, want_lse: bool = False
    ) -> Served:
        if blocks is None and self.is_scheduled:
            return self.exactly(call, reading, "blocks is None for its layer and step", want_lse)
        reading = Reading({**reading.options, "precision": self._precision}, reading.queries)
        if blocks is None:
            return self.exactly(call, reading, "blocks is None", want_lse)
        if is_recorded(call.query):
            if not torch.compiler.is_compiling():
                self.tally.add_sparse(None)
            return serve(call, blocks, *reading, want_lse)

        if self.reuses and isinstance(blocks, (Budget, Within)) and blocks.order is None:
            served = self._serve_reusing(call, reading, blocks, layer, want_lse)
        else:
            served = serve(call, blocks, *reading, want_lse, want_stats=True)
        self.tally.add_sparse(density_of(served.stats.blocks, isinstance(blocks, SELECTORS)))
        return served

    def _serve_reusing(
        self, call: Call, reading: Reading, blocks: Budget | Within, layer: int, want_lse: bool
    ) -> Served:
        if self._generation != self.clock.generation:
            self._generation, self._orders = self.clock.generation, {}
        q, step, slot = call.query, self.clock.step, (layer, self.clock.branch)
        kind = q.shape, call.key.shape, q.device, blocks.dense_ranges, *reading.options
        found_at, found_for, order = self._orders.get(slot, (step, None, None))
        if found_for == kind and 0 < step - found_at < self._reuse_steps:
            return serve(call, replace(blocks, order=order), *reading, want_lse, want_stats=True)
        served = serve(call, blocks, *reading, want_lse, want_stats=True)
        if self.clock.branch[1] >= MOST_BRANCHES:
            warnings.warn(
                f"The model is called more than {MOST_BRANCHES} times in one step, and sparge "
                "keeps no orders for the further calls. Call the router's reset() between "
                "generations, or leave reuse_steps at 1.",
                SlowPathWarning,
                stacklevel=1,
            )
        elif served.stats.order is not None:
            self._orders[slot] = step, kind, served.stats.order
        return served


def check_blocks(blocks: Any, what: str) -> Any:
    if blocks is None or isinstance(blocks, (*SELECTORS, BlockMap, Selection)):
        return blocks
    raise TypeError(
        f"{what} {blocks!r}, but sparge needs None, a selector such as Budget(0.25), or a BlockMap."
    )


def _is_function(blocks: Any) -> bool:
    return callable(blocks) and not isinstance(blocks, type)


def _at_least(name: str, value: Any, least: int) -> int:
    if (number := as_integer(name, value)) < least:
        raise ValueError(f"{name} is {number}, but must be {least} or more.")
    return number


def _is_made_for(blocks: BlockMap | Selection, call: Call) -> bool:
    sides = (call.query, blocks.blkq), (call.key, blocks.blkk)
    return tuple(blocks.block_map.shape[2:]) == tuple(
        count_blocks(x.shape[-2], n) for x, n in sides
    )
