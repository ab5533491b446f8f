"""Captures: a model's Q, K and V in a file that `sparge-bench --input` reads."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import index
from pathlib import Path
from typing import Any

import numpy as np

from sparge._attention.problem import describe
from sparge._core.arrays import Array, has_values, to_numpy, with_four_axes
from sparge._core.checks import as_flag, as_real
from sparge._core.extras import from_extra
from sparge._core.files import write_atomically
from sparge._core.shapes import as_bhsd

FORMAT_VERSION = 1  # A file that names none is of version 1.


def save_capture(
    path: str | os.PathLike[str],
    q: Array,
    k: Array,
    v: Array,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    layout: str = "BHSD",
) -> None:
    """Write the arguments of one call to `attention` as a safetensors file, in BHSD."""
    from safetensors.numpy import save

    scale = None if scale is None else as_real("scale", scale)
    problem = describe((q, k, v), layout, as_flag("is_causal", is_causal), scale, "host")
    if problem.is_fp8:
        raise TypeError(
            f"q is {problem.dtype}, but a capture holds no scales. Save the real values in 16 bits."
        )
    arrays = [np.ascontiguousarray(as_bhsd(to_numpy(x), layout)) for x in (q, k, v)]
    notes = {
        "sparge_capture": str(FORMAT_VERSION),
        "causal": str(problem.is_causal).lower(),
        "scale": repr(problem.scale),
    }
    write_atomically(Path(path), save(dict(zip("qkv", arrays, strict=True)), notes))


@contextmanager
def capture(
    folder: str | os.PathLike[str], calls: Iterable[int] | None = None
) -> Iterator[list[Path]]:
    """Save what a torch model passes to `scaled_dot_product_attention` within this block.

    Args:
        folder: Gets `call_0000.safetensors` and so on. No file in it is replaced.
        calls: The calls to save, counted from 0, or `None` for all.

    Yields:
        The list of the files, which grows as they are written.
    """
    with from_extra("torch"):
        from sparge._dropin.flex import FlexCall
        from sparge._dropin.intercept import SdpaMode

    try:
        wanted = None if calls is None else {index(number) for number in calls}
    except TypeError:
        raise TypeError(f"calls must be a list of integers or None, not {calls!r}.") from None
    if wanted is not None and min(wanted, default=-1) < 0:
        raise ValueError(f"calls is {sorted(wanted)}, but must name calls, counted from 0.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    saved: list[Path] = []
    seen = 0

    def save_and_run(call: Any) -> Any:
        nonlocal seen
        if isinstance(call, FlexCall):
            return call.run_torch()
        number, seen = seen, seen + 1
        if wanted is None or number in wanted:
            path = Path(folder) / f"call_{number:04}.safetensors"
            if path.exists():
                raise FileExistsError(f"{path} exists. Delete it, or name another folder.")
            try:
                _save_call(path, call)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"Cannot capture call {number}. {error} Or leave it out with calls=[...]."
                ) from error
            saved.append(path)
        return call.run_torch()

    with SdpaMode(save_and_run):
        yield saved
    if not seen:
        raise RuntimeError(
            "Nothing was captured: no code called scaled_dot_product_attention. In transformers, "
            'load the model with attn_implementation="sdpa". For any other kernel, call '
            "sparge.save_capture where the model has its q, k and v."
        )
    if missed := sorted(number for number in wanted or () if number >= seen):
        raise ValueError(f"Calls {missed} were not captured: there were only {seen}, from 0 on.")


def _save_call(path: Path, call: Any) -> None:
    if not all(map(has_values, call[:3])):
        raise ValueError("Its tensors are fake or wrapped, as by torch.func. Run the plain model.")
    if call.dropout_p:
        raise ValueError("It has dropout, which sparge lacks. Call model.eval() first.")
    parsed = call.parse_mask()
    options = {} if isinstance(parsed, str) else parsed.options
    keys = options.get("key_padding_mask")
    is_plain = not isinstance(parsed, str) and parsed.active_queries is None
    is_plain = is_plain and parsed.is_padding_or_causal
    if not is_plain or options.get("q_offset") or not (keys is None or keys.all()):
        raise ValueError(
            "It has a mask or bias other than the causal one, which a capture cannot hold. "
            "Run one sequence, with no padding and no cache."
        )
    call = call.after_autocast().with_whole_batch()
    qkv = [with_four_axes(x).flatten(0, -4) for x in call[:3]]
    is_causal = call.is_causal or options.get("is_causal", False)
    save_capture(path, *qkv, is_causal=is_causal, scale=call.scale)
