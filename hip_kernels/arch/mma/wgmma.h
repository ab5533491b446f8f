// Hopper's wgmma: its register layouts, its shared-memory descriptors and the instruction.
#pragma once
#include "arch/bytes.h"
#include "arch/mma/mma_sync.h"
#include "arch/swizzle.h"

namespace sparge {

constexpr int WARPGROUP = 128;                // Threads
constexpr int MMA_ROWS = 64, MMA_DEPTH = 16;  // Depths and columns here count 16-bit words.

// The Layout (see attention/softmax.h) of an accumulator. A warp has 16 rows. Lane l holds rows l /
// 4 and l / 4 + 8, and of every 8 columns the two from 2 * (l % 4) on.
struct AccumulatorLayout {
  static constexpr int ROWS = 2, LANES_IN_ROW = 4, CONTIGUOUS = 2;
  DEVICE static constexpr int row_of(int i) { return i / 2 % 2; }
  DEVICE static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  DEVICE static int first_column() { return thread_index() % LANES_IN_ROW * 2; }
  DEVICE static int query(int row) {
    return thread_index() / WAVE * 16 + row * 8 + lane_index() / LANES_IN_ROW;
  }
  template <class Op>
  DEVICE static float reduce_row(float x) {
    return reduce<Op, LANES_IN_ROW>(x);
  }
};

// A thread's part of a 64 x 16 A operand: eight accumulator registers, packed in order.
struct Fragment {
  u32 pairs[4];

  // A warp loads its 16 x 16 elements from shared memory. Each lane addresses 16 bytes.
  DEVICE static Fragment ldmatrix(u32 address) {
    Fragment a;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.pairs[0]), "=r"(a.pairs[1]), "=r"(a.pairs[2]), "=r"(a.pairs[3])
                 : "r"(address) : "memory");
    return a;
  }

  DEVICE void stmatrix(u32 address) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" :
                 : "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(address)
                 : "memory");
  }

  // The address for both: lanes 0 to 15 give the rows of columns 0-7, and the others of 8-15.
  template <class Matrix>
  DEVICE static u32 address_in(Matrix matrix, int first_row, int step) {
    const int row = first_row + lane_index() % 16;
    return matrix.address_of(row, step * MMA_DEPTH + lane_index() / 16 * 8);
  }
};

// Transposes a 4 x 4 matrix of words, of which each of four adjacent lanes holds a row.
DEVICE void transpose_among_lanes(Vec128& words) {
  UNROLL_FOR (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = thread_index() & bit;
    UNROLL_FOR (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = shuffle_xor(upper ? words[i] : words[i | bit], bit);
      words[i] = upper ? received : words[i];
      words[i | bit] = upper ? words[i | bit] : received;
    }
  }
}

// Stores a thread's R-th row. `pair(i)` gives registers i and i + 1, packed. The row's four lanes
// exchange pairs, so that each stores 16 bytes at once.
template <int R, int N, class Pair>
DEVICE void store_pairs(void* row, int columns, Pair pair) {
  using Layout = AccumulatorLayout;
  UNROLL_FOR (int first = 0; first < N; first += 16) {
    Vec128 words;
    UNROLL_FOR (int i = 0; i < 4; ++i) words[i] = pair(first + 2 * R + 4 * i);
    transpose_among_lanes(words);
    const int vec = Layout::column_of(first) / VEC_ELEMENTS + thread_index() % Layout::LANES_IN_ROW;
    if (vec * VEC_ELEMENTS < columns) static_cast<Vec128*>(row)[vec] = words;
  }
}

// In a cluster, an address has the workgroup's rank in its top byte. A descriptor must not.
template <int ROWS>
struct ClusterMatrix : SwizzledMatrix<ROWS> {
  DEVICE u64 descriptor(int row, int column) const {
    return SwizzledMatrix<ROWS>{this->address & 0xffffff}.descriptor(row, column);
  }
};

// An 8-bit matrix in shared memory, in the layout of `core_matrix_index`.
template <int ROW_BYTES>
struct ByteMatrix {
  u32 address;

  DEVICE u32 address_of(int row, int column) const {
    return address + core_matrix_index<ROW_BYTES>(row, column / VEC_ELEMENTS) * VEC_BYTES;
  }

  // With no swizzle, the strides are those of core matrices: along a row, and down.
  DEVICE u64 descriptor(int row, int column) const {
    constexpr u64 GROUP_STEP = u64(core_matrix_index<ROW_BYTES>(CORE_ROWS, 0)) << 32;
    constexpr u32 VEC_STEP = core_matrix_index<ROW_BYTES>(0, 1) << 16;
    return GROUP_STEP |
           (address / 16 + VEC_STEP + core_matrix_index<ROW_BYTES>(row, column / VEC_ELEMENTS));
  }
};

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int N>
DEVICE void fence_operand(float (&x)[N]) {
  UNROLL_FOR (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}

template <int N>
DEVICE void fence_operand(int (&x)[N]) {
  UNROLL_FOR (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// Waits until at most PENDING committed groups are incomplete.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

template <int PENDING, class T, int N>
DEVICE void wgmma_wait(T (&result)[N]) {
  wgmma_wait<PENDING>();
  fence_operand(result);
}

// Inline PTX must spell out every register. The inputs follow the N / 2 accumulator registers.
#define SPARGE_D8(C, i) \
  C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define SPARGE_D32(C, i) \
  SPARGE_D8(C, i), SPARGE_D8(C, i + 8), SPARGE_D8(C, i + 16), SPARGE_D8(C, i + 24)
#define SPARGE_D_8(C) C(d[0]), C(d[1]), C(d[2]), C(d[3])
#define SPARGE_D_64(C) SPARGE_D32(C, 0)
#define SPARGE_D_128(C) SPARGE_D_64(C), SPARGE_D32(C, 32)
#define SPARGE_D_256(C) SPARGE_D_128(C), SPARGE_D32(C, 64), SPARGE_D32(C, 96)
#define SPARGE_NAMES_8 "%0, %1, %2, %3"
#define SPARGE_NAMES_64                                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPARGE_NAMES_128                                                                    \
  SPARGE_NAMES_64                                                                           \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPARGE_NAMES_256                                                                       \
  SPARGE_NAMES_128                                                                             \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "  \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SPARGE_WGMMA_OF(TYPES, C, N, INPUT_NAMES, ...)                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" SPARGE_NAMES_##N \
               "}, " INPUT_NAMES ";" : SPARGE_D_##N(C)                            \
               : __VA_ARGS__, "l"(b), "n"(int(ACCUMULATE)), "n"(int(TRANSPOSE_B)))
// Only float types take sign arguments, and only 16-bit ones can be transposed.
#define SPARGE_WGMMA(N, NAMES, TRANSPOSES, ...)                                              \
  if constexpr (ELEMENT == Element::BF16)                                                    \
    SPARGE_WGMMA_OF("k16.f32.bf16.bf16", "+f", N, NAMES ", 1, 1, " TRANSPOSES, __VA_ARGS__); \
  else if constexpr (ELEMENT == Element::F16)                                                \
    SPARGE_WGMMA_OF("k16.f32.f16.f16", "+f", N, NAMES ", 1, 1, " TRANSPOSES, __VA_ARGS__);   \
  else if constexpr (ELEMENT == Element::INT8)                                               \
    SPARGE_WGMMA_OF("k32.s32.s8.s8", "+r", N, NAMES, __VA_ARGS__);                           \
  else if constexpr (ELEMENT == Element::E4M3)                                               \
    SPARGE_WGMMA_OF("k32.f32.e4m3.e4m3", "+f", N, NAMES ", 1, 1", __VA_ARGS__);              \
  else if constexpr (A_ELEMENT == Element::E4M3)                                             \
    SPARGE_WGMMA_OF("k32.f32.e4m3.e5m2", "+f", N, NAMES ", 1, 1", __VA_ARGS__);              \
  else SPARGE_WGMMA_OF("k32.f32.e5m2.e5m2", "+f", N, NAMES ", 1, 1", __VA_ARGS__)
#define SPARGE_A "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3])

// d = a b, or d += a b. The descriptor b is N x 16 like K, or with TRANSPOSE_B 16 x N like V.
// A_ELEMENT matters only if b is E5M2.
template <Element ELEMENT, int N, bool ACCUMULATE, bool TRANSPOSE_B, Element A_ELEMENT = ELEMENT>
struct Wgmma {
  static_assert(N == 8 || N == 64 || N == 128 || N == 256);

  template <class T>
  DEVICE static void run(T* d, const Fragment& a, u64 b) {
    static_assert(N <= 128);
    if constexpr (N == 8) SPARGE_WGMMA(8, "{%4, %5, %6, %7}, %8, %9", "%10", SPARGE_A);
    if constexpr (N == 64) SPARGE_WGMMA(64, "{%32, %33, %34, %35}, %36, %37", "%38", SPARGE_A);
    if constexpr (N == 128) SPARGE_WGMMA(128, "{%64, %65, %66, %67}, %68, %69", "%70", SPARGE_A);
  }

  template <class T>
  DEVICE static void run(T* d, u64 a, u64 b) {
    if constexpr (N == 64) SPARGE_WGMMA(64, "%32, %33, %34", "0, %35", "l"(a));
    if constexpr (N == 128) SPARGE_WGMMA(128, "%64, %65, %66", "0, %67", "l"(a));
    if constexpr (N == 256) SPARGE_WGMMA(256, "%128, %129, %130", "0, %131", "l"(a));
  }
};

}  // namespace sparge
