// wgmma: a warpgroup's acc [64, N] += A [64, K] · B [K, N], where K is 32 bytes.
//
// Warp w of the warpgroup has rows 16w to 16w + 15 of the accumulator. In lane 4 * quad + t,
// acc[i] is row 16w + quad + 8 * acc_row_half(i), and column 2t + acc_column(i).
#pragma once

#include "common.cuh"

constexpr int WGMMA_M = 64;
constexpr int WGMMA_K_BYTES = 32;
constexpr int WGMMAS_PER_K_TILE = SWIZZLE_BYTES / WGMMA_K_BYTES;

DEVICE int acc_row_half(int i) { return i / 2 % 2; }
DEVICE int acc_column(int i) { return i / 4 * 8 + i % 2; }
// The i of a thread's j-th column, in one of its two rows.
DEVICE int acc_index(int j, int row_half) { return j / 2 * 4 + 2 * row_half + j % 2; }

// The matrix descriptor of a swizzled tile in shared memory. Its fields count units of 16 bytes.
// `leading_byte_offset` leads to the next tile, for a transposed operand wider than one tile.
DEVICE i64 make_descriptor(const void* tile, int leading_byte_offset = 0) {
  constexpr i64 STRIDE_BYTE_OFFSET = 8 * SWIZZLE_BYTES;  // from eight rows to the next eight
  constexpr i64 SWIZZLE_128B = 1;
  return (shared_address(tile) >> 4) | (leading_byte_offset >> 4 << 16) |
         (STRIDE_BYTE_OFFSET >> 4 << 32) | (SWIZZLE_128B << 62);
}

// The descriptor of an operand of eight rows, whose first is a plain array. Without a swizzle, a
// chunk of each row makes up 128 consecutive bytes. These overlap here, so the other rows are junk.
DEVICE i64 make_vector_descriptor(const void* vector) {
  constexpr i64 LEADING_BYTE_OFFSET = CHUNK_BYTES;  // from a row's chunk to its next
  return (shared_address(vector) >> 4) | (LEADING_BYTE_OFFSET >> 4 << 16);
}

DEVICE i64 advance_descriptor(i64 descriptor, int num_bytes) { return descriptor + num_bytes / 16; }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the wgmmas since the last.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups but the latest PENDING.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int PENDING = 0>
DEVICE void wgmma_commit_and_wait() {
  wgmma_commit();
  wgmma_wait<PENDING>();
}

// wgmma writes its accumulator behind the compiler's back. This emits nothing, but keeps the
// compiler from moving the accumulator's uses across it.
template <int N>
DEVICE void fence_accumulator(float (&acc)[N]) {
  PRAGMA_UNROLL
  for (int i = 0; i < N; i++) {
    asm volatile("" : "+f"(acc[i])::"memory");
  }
}

// clang-format off
#define ACC_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define ACC_8(i) ACC_4(i), ACC_4(i + 4)
#define ACC_16(i) ACC_8(i), ACC_8(i + 8)
#define ACC_32(i) ACC_16(i), ACC_16(i + 16)
#define ACC_64(i) ACC_32(i), ACC_32(i + 32)
#define ACC_128(i) ACC_64(i), ACC_64(i + 64)
#define OPERANDS_4 "%0,%1,%2,%3"
#define OPERANDS_8 OPERANDS_4 ",%4,%5,%6,%7"
#define OPERANDS_16 OPERANDS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define OPERANDS_32 OPERANDS_16 "," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OPERANDS_64 OPERANDS_32 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OPERANDS_128 OPERANDS_32 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// clang-format on

// The immediates that end each instruction are scale-d, scale-a and scale-b, which are all 1, and
// for bfloat16 whether A and B are transposed. Each takes N / 2 floats of `acc`.

// RS: A is in registers, and B in shared memory. Lane 4 * quad + t holds k = 4t to 4t + 3 of row
// `quad` in a[0] and of row quad + 8 in a[1]. In a[2] and a[3], k is 16 higher.

#define WGMMA_E4M3_RS(n, num_acc, a_and_b)                                  \
  if constexpr (N == n) {                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3" \
                 " {" OPERANDS_##num_acc "}, " a_and_b ", 1, 1, 1;"         \
                 : ACC_##num_acc(0)                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));     \
  }

template <int N>
DEVICE void wgmma_e4m3_rs(float* acc, const u32 (&a)[4], i64 b) {
  static_assert(N >= 8 && 256 % N == 0);
  WGMMA_E4M3_RS(8, 4, "{%4, %5, %6, %7}, %8")
  WGMMA_E4M3_RS(16, 8, "{%8, %9, %10, %11}, %12")
  WGMMA_E4M3_RS(32, 16, "{%16, %17, %18, %19}, %20")
  WGMMA_E4M3_RS(64, 32, "{%32, %33, %34, %35}, %36")
  WGMMA_E4M3_RS(128, 64, "{%64, %65, %66, %67}, %68")
  WGMMA_E4M3_RS(256, 128, "{%128, %129, %130, %131}, %132")
}

// In bfloat16 a register has half as many k. Unless `accumulate`, the product replaces `acc`.
DEVICE void wgmma_m64n64k16_bf16_rs(float* acc, const u32 (&a)[4], i64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred scale_d;"
      "  setp.ne.s32 scale_d, %37, 0;"
      "  wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
      "  {" OPERANDS_32 "}, {%32, %33, %34, %35}, %36, scale_d, 1, 1, 0; }"
      : ACC_32(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)accumulate));
}

// SS: both are in shared memory. A tile's rows run along K, unless it is transposed.

#define WGMMA_SS(n, num_acc, a_and_b)                                       \
  if constexpr (N == n && IS_E4M3) {                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3" \
                 " {" OPERANDS_##num_acc "}, " a_and_b ", 1, 1, 1;"         \
                 : ACC_##num_acc(0)                                         \
                 : "l"(a), "l"(b));                                         \
  } else if constexpr (N == n) {                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16" \
                 " {" OPERANDS_##num_acc "}, " a_and_b ", 1, 1, 1, 0, 0;"   \
                 : ACC_##num_acc(0)                                         \
                 : "l"(a), "l"(b));                                         \
  }

// Both operands are E4M3, or else bfloat16.
template <int N, bool IS_E4M3>
DEVICE void wgmma_ss(float* acc, i64 a, i64 b) {
  static_assert(N >= 8 && 128 % N == 0);
  WGMMA_SS(8, 4, "%4, %5")
  WGMMA_SS(16, 8, "%8, %9")
  WGMMA_SS(32, 16, "%16, %17")
  WGMMA_SS(64, 32, "%32, %33")
  WGMMA_SS(128, 64, "%64, %65")
}

DEVICE void wgmma_m64n128k16_bf16_ss_transposed_b(float* acc, i64 a, i64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
      " {" OPERANDS_64 "}, %64, %65, 1, 1, 1, 0, 1;"
      : ACC_64(0)
      : "l"(a), "l"(b));
}
