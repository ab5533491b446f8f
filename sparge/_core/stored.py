"""The form in which pickle and torch.save keep a public object."""

from typing import Any

FORMAT_VERSION = 1


class Stored:
    """Its state is a dict of built-in values, arrays and other such objects, with a version.

    By default those are its attributes, which its constructor takes and checks. A release that
    changes the dict raises the version, and goes on reading the earlier ones.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("format_version", None)) != FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} is stored in format {version!r}, but this sparge "
                f"reads format {FORMAT_VERSION}. Upgrade sparge."
            )
        self._restore(**state)

    def _state(self) -> dict[str, Any]:
        return vars(self)

    def _restore(self, *args: Any, **state: Any) -> None:
        type(self).__init__(self, *args, **state)
