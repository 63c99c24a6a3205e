// MXFP4 weights as wgmma's A operand. Hopper has no FP4 wgmma, so they become FP8 in registers.
//
// Scales. The conversion is a table look-up that also applies a block's scale relative to the
// largest of its row. That is exact unless the two are more than 2^14 apart. The row's largest
// scale is left to the epilogue.
//
// The order of K. Lane t of a quad reads the 16 bytes of block t, so that it needs one scale, and
// gives each wgmma 8 of those channels. So x must come with each 128 channels reordered: channel
// 32t + 4i + j stands in place 16i + 4t + j, for t < 4, i < 8 and j < 4.
#pragma once

#include "dequantize.cuh"
#include "wgmma.cuh"

constexpr int SCALE_BLOCK = 32;                                 // MXFP4's channels for each scale
constexpr int SCALES_PER_K_TILE = SWIZZLE_BYTES / SCALE_BLOCK;  // one for each lane of a quad

// A thread's part of the A operands of one k tile.
using WeightFragments = u32[WGMMAS_PER_K_TILE][4];

// Eight E2M1 codes to E4M3, by one row of the table: the first four to `low`, the rest to `high`.
DEVICE void e2m1x8_to_e4m3(u32 codes, uint2 table_row, u32& low, u32& high) {
  // Without its sign, a code is a prmt selector into the row's eight bytes.
  const u32 magnitudes = codes & 0x77777777;
  // The odd codes' signs are the top bits of their bytes, and the even codes' are after a shift.
  // The second prmt interleaves the two.
  constexpr u32 SIGNS = 0x80808080;
  const u32 shifted = codes << 4;
  low = prmt(table_row.x, table_row.y, magnitudes) | (prmt(shifted, codes, 0x5140) & SIGNS);
  high = prmt(table_row.x, table_row.y, magnitudes >> 16) | (prmt(shifted, codes, 0x7362) & SIGNS);
}

// It lies in shared memory.
struct E4m3Table {
  // A row's largest scale counts as 2^6, the most by which E2M1's 6 still fits E4M3.
  static constexpr int SHIFT = 6;
  static constexpr int NUM_ROWS = 32;  // the last is all zeros, and stands for smaller scales too

  uint2 rows[NUM_ROWS];  // row i has E2M1's eight magnitudes times 2^(SHIFT - i)

  // For one warpgroup. Each thread writes two magnitudes: (0, 0.5), (1, 1.5), (2, 3) or (4, 6).
  DEVICE void fill(int thread) {
    static_assert(sizeof(rows) == 2 * WARPGROUP_SIZE);
    const int code = thread % 4 * 2;
    const float factor = pow2_float(EXPONENT_BIAS + SHIFT - thread / 4);
    const float even = code ? 1 << (code / 2 - 1) : 0;
    const float odd = code ? 1.5f * even : 0.5f;
    ((u16*)rows)[thread] = cvt_e4m3x2(even * factor, odd * factor);
  }

  // Scales are E8M0.
  DEVICE uint2 row_for(int scale, int max_scale) const {
    return rows[min((u32)(max_scale - scale), NUM_ROWS - 1)];
  }

  // What the sums of a converted weight row must be multiplied by.
  DEVICE static float row_scale(int max_scale) { return pow2_float(max_scale) / (1 << SHIFT); }
};

// The lane's block of its first or second weight row, which `row_half` says.
DEVICE void convert_block(WeightFragments& fragments, int row_half, uint4 block, uint2 table_row) {
  const u32 words[] = {block.x, block.y, block.z, block.w};
  PRAGMA_UNROLL
  for (int step = 0; step < WGMMAS_PER_K_TILE; step++) {
    u32(&fragment)[4] = fragments[step];
    e2m1x8_to_e4m3(words[step], table_row, fragment[row_half], fragment[2 + row_half]);
  }
}

// This keeps the compiler from moving any of the conversion in between the wgmmas.
DEVICE void fence_fragments(WeightFragments& fragments) {
  PRAGMA_UNROLL
  for (int i = 0; i < WGMMAS_PER_K_TILE * 4; i++) {
    asm volatile("" : "+r"(fragments[i / 4][i % 4]));
  }
}
