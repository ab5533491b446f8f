"""Optional packages."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    """An import that fails within this block, or this function, names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        cure = f'This part of sparge needs its {extra} extra: pip install "sparge[{extra}]".'
        if error.name == "torch":
            cure += " On an AMD GPU, install torch's ROCm build first."
        raise ModuleNotFoundError(f"{error}. {cure}", name=error.name) from None
