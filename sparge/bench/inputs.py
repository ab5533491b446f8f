"""Q, K and V for a benchmark: synthetic, or read from a file."""

import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sparge._core.arrays import numpy_dtype
from sparge._core.memory import require_host_memory
from sparge._core.shapes import as_bhsd, to_bhsd
from sparge._dropin.capture import FORMAT_VERSION
from sparge.bench.progress import progress

DRIFT_TOKENS = 256  # A synthetic token resembles those within about this distance.
NOISE = 0.5


@dataclass(frozen=True)
class Inputs:
    label: str
    arrays: tuple[NDArray, ...]
    is_causal: bool = False
    scale: float | None = None


def synthetic(
    batch: int, heads: int, kv_heads: int, seqlen: int, dim: int, dtype: str, layout: str, seed: int
) -> Inputs:
    """Q and K are one slowly drifting vector plus noise, so attention is mostly local."""
    kind = numpy_dtype(dtype)
    size = (batch * 2 * (heads + kv_heads) * kind.itemsize + 24) * seqlen * dim
    require_host_memory(size, "The synthetic input")
    counts = heads, kv_heads, kv_heads
    arrays = tuple(np.empty(to_bhsd((batch, n, seqlen, dim), layout), kind) for n in counts)
    q, k, v = (as_bhsd(x, layout) for x in arrays)
    rng = np.random.default_rng(seed)

    def noise(rows: int = seqlen) -> NDArray:
        return rng.standard_normal((rows, dim), np.float32)

    knot, along = np.divmod(np.arange(seqlen), DRIFT_TOKENS)
    angle = (along * (math.pi / 2 / DRIFT_TOKENS)).astype(np.float32)[:, None]
    # A nearby key's logit is about log(seqlen), so local attention is as strong at any length.
    gain = math.sqrt(math.log(seqlen + 1) / math.sqrt(dim))
    with progress(batch * kv_heads, "making input") as step:
        for b, kv_head in np.ndindex(batch, kv_heads):
            knots = noise(knot[-1] + 2)
            drift = np.cos(angle) * knots[knot] + np.sin(angle) * knots[knot + 1]
            k[b, kv_head], v[b, kv_head] = gain * (drift + NOISE * noise()), noise()
            for h in range(kv_head * heads // kv_heads, (kv_head + 1) * heads // kv_heads):
                q[b, h] = gain * (drift + NOISE * noise())
            step()
    return Inputs("synthetic", arrays)


def load(path: Path) -> Inputs:
    """A safetensors or npz file with `q`, `k` and `v`, and perhaps `causal` and `scale`."""
    try:
        with path.open("rb") as file:
            is_npz = file.read(4) == b"PK\3\4"
        found = _read_npz(path) if is_npz else _read_safetensors(path)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _FORMAT_ERRORS as error:
        raise ValueError(f"Cannot read {path} as a safetensors or npz file: {error}") from error
    if (version := str(found.get("sparge_capture", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} is a capture of version {version!r}, but this sparge reads version "
            f"{FORMAT_VERSION}. Upgrade sparge."
        )
    if missing := [name for name in "qkv" if not isinstance(found.get(name), np.ndarray)]:
        raise ValueError(
            f"{path} must hold arrays named q, k and v, but lacks {', '.join(missing)}. "
            f"It holds: {', '.join(found) or 'nothing'}."
        )
    causal = str(found.get("causal", False)).strip().lower()
    if causal not in ("true", "false", "1", "0"):
        raise ValueError(f"{path} gives causal as {causal!r}, but it must be true or false.")
    try:
        scale = float(found["scale"]) if "scale" in found else None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} gives scale as {found['scale']!r}, not as a number.") from error
    return Inputs(str(path), tuple(found[name] for name in "qkv"), causal in ("true", "1"), scale)


_FORMAT_ERRORS = (
    SafetensorError, zipfile.BadZipFile, zlib.error, ValueError, TypeError, EOFError, AttributeError
)  # fmt: skip
_USED = ("q", "k", "v", "causal", "scale", "sparge_capture")


def _read_npz(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as file:
        size = sum(member.file_size for member in file.zip.infolist())
        require_host_memory(size, f"Reading {path}")
        found = {name: file[name] if name in _USED else None for name in file.files}
    if any(getattr(found.get(name), "dtype", None) == np.dtype("V2") for name in "qkv"):
        raise ValueError("npz does not record bfloat16. Save the arrays as safetensors.")
    return found


def _read_safetensors(path: Path) -> dict[str, Any]:
    numpy_dtype("bfloat16")  # Makes the name known to NumPy, where safetensors looks it up.
    require_host_memory(path.stat().st_size, f"Reading {path}")
    with safe_open(path, "np") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) if name in _USED else None for name in names}
        return (file.metadata() or {}) | tensors
