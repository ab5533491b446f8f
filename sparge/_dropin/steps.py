"""Tracks the current denoising step, guidance branch and layer of a generation."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

TIME_NAMES = ("timestep", "timesteps", "t", "sigma")


class StepTracker:
    """The forward passes of one step are its guidance branches."""

    def __init__(self) -> None:
        self.generation = -1
        self.reset()

    def reset(self) -> None:
        self.generation += 1
        self.step = self._layers = 0
        self.branch: tuple[Hashable, int] = None, 0
        self._passes: Counter[Hashable] = Counter()
        self._time: float | None = None
        self._is_rising: bool | None = None

    def next_layer(self) -> int:
        self._layers += 1
        return self._layers - 1

    def begin(self, step: int, name: Hashable = None) -> None:
        """Begins a forward pass. Its branch is `(name, this step's earlier passes so named)`."""
        if step != self.step:
            self._passes.clear()
        self.step, self._layers, self.branch = step, 0, (name, self._passes[name])
        self._passes[name] += 1

    def begin_at(self, time: float | None, name: Hashable = None) -> None:
        """Begins a forward pass at this timestep.

        A new timestep begins a step, and a change of direction begins a generation. With no
        timestep, each forward pass that reached a layer counts as one step.
        """
        if time is None:
            return self.begin(self.step + (self._layers > 0), name)
        moves = self._time is not None and time != self._time
        is_rising = self._time is not None and time > self._time
        if moves and self._is_rising not in (None, is_rising):
            self.reset()
            moves = False
        self._time, self._is_rising = time, is_rising if moves else self._is_rising
        return self.begin(self.step + moves, name)


class ForwardArgument:
    """Finds one argument of a module's `forward`, under any of its names."""

    def __init__(self, module: Module, names: Sequence[str]) -> None:
        forward = type(getattr(module, "_orig_mod", module)).forward
        parameters = list(inspect.signature(forward).parameters)[1:]
        self._name = next((name for name in names if name in parameters), names[0])
        self._position = parameters.index(self._name) if self._name in parameters else None

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._position is not None and self._position < len(args):
            return args[self._position]
        return kwargs.get(self._name)


def step_hook(steps: StepTracker, model: Module, name: Hashable = None) -> Callable[..., None]:
    """A forward pre-hook (`with_kwargs`) for `begin_at`. Reading the timestep synchronizes."""
    argument = ForwardArgument(model, TIME_NAMES)

    @torch.compiler.disable
    def hook(_: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        time = argument.find(args, kwargs)
        if isinstance(time, torch.Tensor):
            time = time.max().item()  # Conditioning tokens, such as a first frame, have time 0.
        steps.begin_at(time if isinstance(time, (int, float)) else None, name)

    return hook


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
