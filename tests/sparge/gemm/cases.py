"""Seeded operands of a segment GEMM, and its right answer."""

import torch

from tests.inputs import exact_in_fp8

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
PAIRS = [
    (torch.float16,) * 2,
    (torch.bfloat16,) * 2,
    *zip(FP8, (torch.bfloat16, torch.float16), strict=True),
]


def operands(
    device, lengths, d_in, d_out, dtype=torch.bfloat16, *, count=None, column_major=False, seed=0
):
    generator = torch.Generator().manual_seed(seed)
    shape = (d_out, d_in) if column_major else (d_in, d_out)
    x = torch.randn(sum(lengths), d_in, generator=generator)
    weights = torch.randn(count or len(lengths), *shape, generator=generator)
    return x.to(dtype).to(device), weights.to(dtype).to(device)


def scaled(device, lengths, d_in, d_out, dtype=FP8[0], column_major=True):
    """The two pairs, and the same values in float64."""
    generator, pairs, real = torch.Generator().manual_seed(1), [], []
    arrays = operands(device, lengths, d_in, d_out, dtype, column_major=column_major)
    for x, block in zip(arrays, (1, 128), strict=True):
        rows, columns = (
            torch.arange(n) // side for n, side in zip(x.shape[-2:], (block, 128), strict=True)
        )
        shape = *x.shape[:-2], rows[-1] + 1, columns[-1] + 1
        scales = torch.randn(shape, generator=generator).exp().to(device)
        x = exact_in_fp8(x.float()).to(dtype)
        pairs.append((x, scales))
        real.append(x.double() * scales[..., rows[:, None], columns])
    return pairs, real


def inside_nan(x, before=0, after=0, step=1):
    """A view of the same values, with NaN on both sides of each row and around the rows."""
    *outer, rows, columns = x.shape
    wide = x.new_empty(*outer, rows + 2, before + columns * step + after)
    wide.view(torch.uint8).fill_(0x80 if "fnuz" in str(x.dtype) else 0xFF)
    return wide[..., 1:-1, before : before + columns * step : step].copy_(x)


def assert_product(out, x, weights, lengths, indices=None, column_major=False):
    """Each element is float64's, rounded, save for what summing in the matrix unit loses.

    That is measured against the sum of the terms' sizes. Hopper keeps about 14 bits of a sum of FP8
    products over one step of 128.
    """
    matrices = weights.mT if column_major else weights
    assert (out.shape, out.device) == ((len(x), matrices.shape[2]), x.device)
    lost = 2**-12 if x.element_size() == 1 and out.is_cuda else 2**-20
    segments = zip(
        x.double().split(lengths), out.split(lengths), indices or range(len(lengths)), strict=True
    )
    for rows, result, index in segments:
        weight = matrices[index].double() if len(rows) else rows.new_empty(matrices.shape[1:])
        exact, sizes = rows @ weight, rows.abs() @ weight.abs()
        bound = (
            torch.finfo(out.dtype).eps / 2 * exact.abs()
            + lost * sizes * min(1, 128 / len(weight)) ** 0.5
        )
        assert ((result.double() - exact).abs() <= bound + torch.finfo(out.dtype).tiny).all()
