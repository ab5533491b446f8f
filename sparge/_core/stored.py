"""The form in which pickle and torch.save keep a public object."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

State = dict[str, Any]


class Stored:
    """Its state is a dict of built-in values, arrays and other such objects, with a version.

    By default those are its attributes, which its constructor takes and checks. To change the dict,
    append a migration to the class's `_MIGRATIONS`, which also raises its version.
    """

    _MIGRATIONS: ClassVar[tuple[Callable[[State], State], ...]] = ()  # From 1 to 2, 2 to 3, ...

    def __getstate__(self) -> State:
        return {"format_version": 1 + len(self._MIGRATIONS), **self._state()}

    def __setstate__(self, state: State) -> None:
        state, newest = dict(state), 1 + len(self._MIGRATIONS)
        if (version := state.pop("format_version", None)) not in range(1, newest + 1):
            raise ValueError(
                f"This {type(self).__name__} is stored in format {version!r}, but this sparge "
                f"reads formats up to {newest}. Upgrade sparge."
            )
        for migrate in self._MIGRATIONS[version - 1 :]:
            state = migrate(state)
        self._restore(**state)

    def _state(self) -> State:
        return vars(self)

    def _restore(self, *args: Any, **state: Any) -> None:
        type(self).__init__(self, *args, **state)


def publish(module: str) -> None:
    """Makes `module` the home of all in its `__all__`, so that pickles name no private module."""
    names = vars(sys.modules[module])
    for name in names["__all__"]:
        if not isinstance(names[name], ModuleType):
            names[name].__module__ = module
