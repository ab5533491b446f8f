"""Has Triton compile kernels into a folder, for a target: the two arguments. Its choice of
instructions, layouts, waits and barriers owes nothing to our kernels or to the interpreter."""

import sys
from itertools import cycle, product
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

FOLDER, TARGET = sys.argv[1:]
IS_CDNA, OCP = TARGET.startswith("gfx9"), ("fp8e4nv", "fp8e5")
WAVE, SIDES = (64, (32, 16)) if IS_CDNA else (32, (16,))  # Of a matrix instruction
FLOAT8 = {"gfx942": ("fp8e4b8", "fp8e5b16"), "gfx950": OCP, "gfx1201": OCP}.get(TARGET, ())


@triton.jit
def matmul(a, b, out):
    """[M, 128] by [128, 64], with 64 rows for each workgroup."""
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, 128, 32):
        depth = first + tl.arange(0, 32)
        left, right = a + rows[:, None] * 128 + depth, b + depth[:, None] * 64 + columns
        total = tl.dot(tl.load(left), tl.load(right), total)
    tl.store(out + rows[:, None] * 64 + columns, total)


@triton.jit
def matmul_bytes(a, b, out):
    """As `matmul`, with the sums in the type of `out`."""
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((64, 64), out.dtype.element_ty)
    for first in range(0, 128, 64):
        depth = first + tl.arange(0, 64)
        left, right = a + rows[:, None] * 128 + depth, b + depth[:, None] * 64 + columns
        total = tl.dot(tl.load(left), tl.load(right), total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * 64 + columns, total)


@triton.jit
def convert(a, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(a + at).to(out.dtype.element_ty))


@triton.jit
def narrow_arithmetic(a, b, out):
    """Six results for each of 1024 pairs of 8-bit or 16-bit integers."""
    at = tl.arange(0, 1024)
    x, y = tl.load(a + at), tl.load(b + at)
    tl.store(out + at, x * y + x)
    tl.store(out + at + 1024, tl.maximum(x, y) - tl.minimum(x, y))
    tl.store(out + at + 2048, (x >> (y & 7)) ^ (x << 3))
    tl.store(out + at + 3072, tl.where(x < y, x, -y))
    tl.store(out + at + 4096, (x.to(tl.int32) * y >> 7).to(x.dtype))
    tl.store(out + at + 5120, (x.to(tl.float32) * 0.375).to(x.dtype))


@triton.jit
def attention(q, k, v, out, keys):
    """Of one head of size 64, with 128 queries for each workgroup."""
    rows, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64)
    queries = tl.load(q + rows[:, None] * 64 + columns)
    row_max, total = tl.full((128,), -1e30, tl.float32), tl.zeros((128,), tl.float32)
    sums = tl.zeros((128, 64), tl.float32)
    for first in range(0, keys, 64):
        at = first + tl.arange(0, 64)
        tile, real = at[:, None] * 64 + columns, at[:, None] < keys
        scores = tl.dot(queries, tl.load(k + tile, real, 0).T) * 0.125
        scores = tl.where(at[None, :] < keys, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        sums = tl.dot(p.to(queries.dtype), tl.load(v + tile, real, 0), sums * rescale[:, None])
        row_max, total = new_max, total * rescale + tl.sum(p, 1)
    tl.store(out + rows[:, None] * 64 + columns, (sums / total[:, None]).to(queries.dtype))


@triton.jit
def arithmetic(a, b, out):
    """Eight results for each of 256 pairs, through integer, float and double instructions."""
    at = tl.arange(0, 256)
    x, y = tl.load(a + at), tl.load(b + at)
    wide = x.to(tl.int64) * y
    tl.store(out + at, x // y)
    tl.store(out + at + 256, x % y)
    tl.store(out + at + 512, (x >> (y & 31)) ^ (x << 7) | (y >> 9 & 0x3FF))
    tl.store(out + at + 768, tl.minimum(tl.maximum(x, y), x + y))
    tl.store(out + at + 1024, (wide + x >> 19).to(tl.int32))
    tl.store(out + at + 1280, tl.floor(x.to(tl.float32) * 0.375).to(tl.int32))
    tl.store(out + at + 1536, tl.ceil(x.to(tl.float64) * 0.3).to(tl.int32))
    tl.store(out + at + 1792, tl.where(wide < 0, x & 0xFFFF, tl.abs(y)))


def build(function, element, result, side=SIDES[0]):
    """`element` is the type of all inputs, or such as "fp16+fp32" for those of the first two."""
    types = [f"*{x}" for x in element.split("+")]
    signature = dict(zip(function.arg_names, cycle(types))) | {"out": f"*{result}"}
    aligned = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
    attributes = {(index,): aligned for index, name in enumerate(signature) if name != "keys"}
    signature |= {"keys": "i32"} if "keys" in signature else {}
    source = triton.compiler.ASTSource(function, signature, attrs=attributes)
    options = {"num_warps": 4, "matrix_instr_nonkdim": side, "enable_fp_fusion": True}
    kernel = triton.compile(source, GPUTarget("hip", TARGET, WAVE), options)
    stem = Path(FOLDER) / f"{function.__name__}-{element}-{side}".removesuffix(f"-{SIDES[0]}")
    stem.with_suffix(".hsaco").write_bytes(kernel.asm["hsaco"])
    stem.with_suffix(".shared").write_text(str(kernel.metadata.shared))


if __name__ == "__main__":
    for element in ("fp16", "bf16"):
        for side in SIDES:
            build(matmul, element, "fp32", side)
        build(attention, element, element)
    build(arithmetic, "i32", "i32")
    for side in SIDES:
        build(matmul_bytes, "i8+i8", "i32", side)
        for pair in product(FLOAT8, FLOAT8):
            build(matmul_bytes, "+".join(pair), "fp32", side)
    for element in FLOAT8 if IS_CDNA else ():
        build(convert, f"fp32+{element}", element)
        build(convert, f"{element}+fp32", "fp32")
        build(convert, f"{element}+fp16", "fp16")
    for element in ("i8", "i16"):
        build(narrow_arithmetic, element, element)
