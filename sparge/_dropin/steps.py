"""Tracks the current denoising step, guidance branch and layer of a generation."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

TIME_NAMES = ("timestep", "timesteps", "t", "sigma", "vision_timesteps")


class Times(NamedTuple):
    """The timesteps of one pass. Conditioning tokens, such as a keyframe's, fix one of the two."""

    greatest: float
    least: float

    @property
    def is_uniform(self) -> bool:
        return self.greatest == self.least

    def is_same_step(self, other: "Times") -> bool:
        """A guidance branch may lack the conditioning tokens."""
        may_differ = self.is_uniform or other.is_uniform
        return self.greatest == other.greatest and (may_differ or self.least == other.least)


class StepTracker:
    """The forward passes of one step are its guidance branches."""

    def __init__(self, on_reversal: Callable[[], None]) -> None:
        self.generation, self._on_reversal = -1, on_reversal
        self._blocks: list[dict[int, int]] = []  # For each block, the layers of its model's blocks
        self.reset()

    def reset(self) -> None:
        self.generation += 1
        self.step = 0
        # Those of each thread's pass: ComfyUI runs the branches of a step on several GPUs at once.
        self._layers: Counter[int] = Counter()
        self.branch: tuple[Hashable, int] = None, 0
        self._passes: Counter[Hashable] = Counter()
        self._times: Times | None = None
        self._is_rising: bool | None = None

    def next_layer(self) -> int:
        self._layers[thread := threading.get_ident()] += 1
        return self._layers[thread] - 1

    def add_blocks(self, count: int) -> range:
        """Handles for the blocks of one model, to be passed to `layer_of`."""
        self._blocks += [{}] * count
        return range(len(self._blocks) - count, len(self._blocks))

    def layer_of(self, block: int) -> int:
        """Blocks count in the order of first use, and keep their numbers if a cache skips some."""
        layers = self._blocks[block]
        return layers.setdefault(block, len(layers))

    def begin(self, step: int, name: Hashable = None) -> None:
        """Begins a forward pass. Its branch is `(name, this step's earlier passes so named)`."""
        if step != self.step:
            self._passes.clear()
        self.step, self.branch = step, (name, self._passes[name])
        self._layers[threading.get_ident()] = 0
        self._passes[name] += 1

    def begin_at(self, times: Times | None, name: Hashable = None) -> None:
        """Begins a forward pass at these timesteps.

        A new timestep begins a step, and a change of direction begins a generation. With no
        timestep, each forward pass that reached a layer counts as one step.
        """
        if times is None:
            return self.begin(self.step + (self._layers[threading.get_ident()] > 0), name)
        last, self._times = self._times, times
        if last is None or times.is_same_step(last):
            return self.begin(self.step, name)
        is_rising = times > last
        if self._is_rising in (None, is_rising):
            self._is_rising = is_rising
            return self.begin(self.step + 1, name)
        self.reset()
        self.begin_at(times, name)
        return self._on_reversal()


def forward_parameters(module: Module) -> list[str]:
    """Their names. A subclass whose `forward` only hands `*args` on has those of its base."""
    for kind in type(getattr(module, "_orig_mod", module)).__mro__:
        if forward := getattr(kind, "forward", None):
            parameters = list(inspect.signature(forward).parameters.values())[1:]
            if not parameters or parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
                return [x.name for x in parameters]
    return []


class ForwardArgument:
    """Finds one argument of a module's `forward`, under any of its names."""

    def __init__(self, module: Module, names: Sequence[str]) -> None:
        parameters = forward_parameters(module)
        self._name = next((name for name in names if name in parameters), names[0])
        self._position = parameters.index(self._name) if self._name in parameters else None

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._position is not None and self._position < len(args):
            return args[self._position]
        return kwargs.get(self._name)


def step_hook(steps: StepTracker, model: Module, name: Hashable = None) -> Callable[..., None]:
    """A forward pre-hook (`with_kwargs`) for `begin_at`. Reading the timestep synchronizes."""
    return partial(_begin_pass, steps, ForwardArgument(model, TIME_NAMES), name)


@torch.compiler.disable
def _begin_pass(
    steps: StepTracker, argument: ForwardArgument, name: Hashable, _: Module, *inputs: Any
) -> None:
    time = argument.find(*inputs)
    if isinstance(time, torch.Tensor):
        least, greatest = torch.stack(time.detach().aminmax()).tolist()
        steps.begin_at(Times(greatest, least), name)
    else:
        steps.begin_at(Times(time, time) if isinstance(time, (int, float)) else None, name)


def check_model(model: Any) -> None:
    if model is not None and not isinstance(model, Module):
        raise TypeError(
            f"model must be a torch.nn.Module or None, not {type(model).__name__}. For a pipeline, "
            "pass the transformer or the UNet."
        )


@contextmanager
def track_steps(steps: StepTracker, model: Module | None) -> Iterator[None]:
    """Tracks the forward passes of `model`, or else those of this thread's outermost modules."""
    if model is not None:
        with model.register_forward_pre_hook(step_hook(steps, model), with_kwargs=True):
            yield
        return
    thread, depth = threading.get_ident(), 0

    def move(by: int) -> None:
        nonlocal depth
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            if depth == 0 and by > 0:
                steps.begin_at(None)
            depth = max(depth + by, 0)

    with (
        modules.register_module_forward_pre_hook(lambda *_: move(1)),
        modules.register_module_forward_hook(lambda *_: move(-1), always_call=True),
    ):
        yield
