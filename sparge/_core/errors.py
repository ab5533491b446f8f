"""The errors and the warning that are ours. Everything else is a built-in exception."""


class OutOfMemoryError(RuntimeError, MemoryError):
    """A call needs more memory than there is. Nothing was computed."""


class UnsupportedError(ValueError, RuntimeError, TypeError):
    """No kernel on this GPU supports the call, which is otherwise valid. Nothing was computed."""


class SlowPathWarning(UserWarning):
    """The result is right, but it took a slower way than it could have."""
