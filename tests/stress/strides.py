"""Tensors that lie in memory in random ways."""

import torch


def scattered(rng, x, broadcast=()):
    """A view of x's values with its outer axes in any order, and NaN between and around them.

    One in five is misaligned or has gaps in its rows. The `broadcast` axes repeat their first item.
    """
    shape = x.shape
    for axis in broadcast:
        x = x.narrow(axis, 0, 1)
    if rng.random() < 0.25:
        return x.contiguous().expand(shape)
    is_unaligned = rng.random() < 0.2
    margins = [0, 1, 3, 4] if is_unaligned else [0, 0, 16, 48]
    strides = [rng.choice([1, 1, 2]) if is_unaligned else 1] * x.ndim
    extent = x.shape[-1] * strides[-1] + rng.choice(margins)
    for axis in rng.sample(range(x.ndim - 1), x.ndim - 1):
        strides[axis] = extent
        extent *= x.shape[axis] + rng.choice([0, 0, 1, 2] if x.shape[axis] > 3 else [0, 0, 1])
    start = rng.choice(margins)
    size = (start + extent + 256) * x.element_size()
    room = torch.full((size,), 0xFF, dtype=torch.uint8, device=x.device).view(x.dtype)
    return room.as_strided(x.shape, strides, start).copy_(x).expand(shape)


def assert_nan_around(x):
    """Of a view from `scattered` that holds no NaN."""
    room = x.new_empty(0).set_(x.untyped_storage())
    assert int((~room.isnan()).sum()) == x.numel(), "Something wrote outside it."


def list_or_tensor(rng, device, values, dtypes=(torch.int32, torch.int64)):
    """As a list, or as a tensor on the device."""
    dtype = rng.choice([None, *dtypes])
    return values if dtype is None else torch.tensor(values, dtype=dtype, device=device)
