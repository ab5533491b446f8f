"""`arch/mma/wmma.h`, built for the CPU. A thread plays each lane, and NumPy plays WMMA.

The layouts are those of AMD's matrix instruction calculator, for v_wmma_f32_16x16x16_f16 in wave32.
"""

import ctypes
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sparge._runtime.jit.source import ROOT
from tests.compilers import run_clang

WAVE_HEADER = """
#define DEVICE inline
#define UNROLL_FOR for
using u32 = unsigned;
extern "C" {
int (*lane_index)();
u32 (*shuffle)(u32, int);
void (*wmma)(const void*, const void*, void*);
}
enum class Element { F16, BF16 };
template <bool, class, class Half> using conditional_t = Half;
template <class T, int N> using Registers = T __attribute__((ext_vector_type(N)));
using Vec128 = Registers<u32, 4>;
inline u32 float_to_bits(float x) { return __builtin_bit_cast(u32, x); }
inline float bits_to_float(u32 x) { return __builtin_bit_cast(float, x); }
inline float exchange(float x, int mask) {
  return bits_to_float(shuffle(float_to_bits(x), lane_index() ^ mask));
}
inline u32 opaque(u32 x) { return x; }
inline void sched_barrier() {}
template <class T, class Sums> Sums played(T a, T b, Sums c) { return wmma(&a, &b, &c), c; }
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 played
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 played
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 played
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 played
"""
MAIN = """
#include "arch/mma/wmma.h"
extern "C" void multiply(float (&sums)[4][2], const Vec128 (&x)[4], const Vec128& y) {
  sparge::mma_strip<Element::F16>(sums, x, y);
}
"""


def view(address, dtype, count):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class Wave:
    def __init__(self, generation):
        self.is_rdna4, self.own = generation == 12, threading.local()
        self._barrier, self._values = threading.Barrier(32, timeout=60), [None] * 32

    def of_all_lanes(self, value):
        self._values[self.own.lane] = value
        self._barrier.wait()
        values = np.array(self._values)
        self._barrier.wait()
        return values

    def matrix(self, address):
        lanes = self.of_all_lanes(view(address, np.float16, 8 if self.is_rdna4 else 16))
        if self.is_rdna4:
            return np.hstack([lanes[:16], lanes[16:]]).astype(np.float32)
        return np.where(lanes[:16] == lanes[16:], lanes[:16], np.nan).astype(np.float32)

    def wmma(self, a, b, c):
        half, column = divmod(self.own.lane, 16)
        rows = 8 * half + np.arange(8) if self.is_rdna4 else 2 * np.arange(8) + half
        view(c, np.float32, 8)[:] += (self.matrix(a) @ self.matrix(b).T)[rows, column]


@pytest.mark.parametrize("generation", [11, 12])
def test_each_lane_gets_its_products(amd_tools, tmp_path, generation):
    (tmp_path / "arch").mkdir()
    (tmp_path / "arch/wave.h").write_text(WAVE_HEADER)
    command = ["clang-22", "-x", "c++", "-std=c++17", "-shared", "-fPIC", "-nostdlib", "-O1"]
    command += ["-fuse-ld=lld", f"-D__GFX{generation}__", f"-I{tmp_path}", f"-I{ROOT}"]
    subprocess.run([*command, "-o", tmp_path / "strip.so", "-"], input=MAIN.encode(), check=True)

    library, wave = ctypes.CDLL(tmp_path / "strip.so"), Wave(generation)
    word, pointer = ctypes.c_uint32, ctypes.c_void_p
    callbacks = {
        "lane_index": ctypes.CFUNCTYPE(word)(lambda: wave.own.lane),
        "shuffle": ctypes.CFUNCTYPE(word, word, word)(lambda x, at: int(wave.of_all_lanes(x)[at])),
        "wmma": ctypes.CFUNCTYPE(None, pointer, pointer, pointer)(wave.wmma),
    }
    for name, callback in callbacks.items():
        pointer.in_dll(library, name).value = ctypes.cast(callback, pointer).value

    rng = np.random.default_rng(0)
    x, y = (rng.integers(-9, 10, shape).astype(np.float16) for shape in ((4, 8, 32), (8, 32)))
    expected = 1 + x.astype(np.float32) @ y.astype(np.float32).T

    def play(lane):
        wave.own.lane, (quarter, row) = lane, divmod(lane, 8)
        columns, sums = slice(8 * quarter, 8 * quarter + 8), np.ones((4, 2), np.float32)
        arrays = sums, x[:, row, columns].copy(), y[row, columns].copy()
        library.multiply(*(pointer(array.ctypes.data) for array in arrays))
        np.testing.assert_array_equal(sums, expected[:, row, 2 * quarter : 2 * quarter + 2])

    with ThreadPoolExecutor(32) as lanes:
        list(lanes.map(play, range(32)))


LAYOUT_USES = """
#include "attention/logits.h"
#include "attention/mask.h"
using namespace sparge;
struct Config {
  static constexpr int TILE_KEYS = 64;
  static constexpr auto QK_ELEMENT = Element::%s;
};
struct Layout {
  static constexpr int ROWS = 1, N = %d, CONTIGUOUS = N;
  DEVICE static constexpr int column_of(int i) { return i / N * 2 * N + i %% N; }
  DEVICE static int first_column() { return thread_index() / 16 * N; }
};
DEVICE void use(float (&scores)[8]) {
  KeyScales<Config, Layout> scales(nullptr);
  add_log_weights<Layout>(scores, nullptr, 1);
}
"""


@pytest.mark.parametrize(
    ("element", "contiguous", "refusal"),
    [("F16", 1, "read in pairs"), ("INT8", 8, "must interleave")],
    ids=["RDNA 3", "RDNA 4"],
)
def test_attention_refuses_a_layout_that_it_would_misread(amd_tools, element, contiguous, refusal):
    """Each half of a wave has every second group of columns: 4 for MFMA, but 1 or 8 for WMMA."""
    flags = "--offload-arch=gfx1201", "-std=c++17", "-fsyntax-only"
    run_clang(LAYOUT_USES % (element, 4), *flags)
    with pytest.raises(AssertionError, match=refusal):
        run_clang(LAYOUT_USES % (element, contiguous), *flags)
