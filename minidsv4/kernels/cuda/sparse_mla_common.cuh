// What the kernels of sparse multi-head latent attention share. Each row attends to a sink, to the
// entries of its sliding window and to its selected entries. An entry is key and value at once, for
// all heads, and is dequantised on its way from the pool. The entries' formats are:
//   V4.1's window     512 E4M3, and an E8M0 scale for each 32
//   V4.1's selected   512 E2M1, and an E4M3 scale for each 16
//   V4_FORMAT, both   448 E4M3, and an E8M0 scale for each 64; then a *tail* of 64 bfloat16
//
// The launcher defines BLOCK_HEADS, BLOCK_KEYS, HEAD_DIM and V4_FORMAT.
#pragma once

#include "dequantize.cuh"

constexpr int HEAD_BYTES = HEAD_DIM * sizeof(bf16);

constexpr int V4_TAIL = 64;  // channels, like a block
constexpr int V4_ENTRY_BYTES = HEAD_DIM - V4_TAIL + V4_TAIL * sizeof(bf16);
constexpr i64 V4_ENTRY_SCALES = HEAD_DIM / V4_TAIL - 1;

// Entries are dequantised 2^8 too small, so that each scale's factor fits a bfloat16.
constexpr int KV_SHIFT = 8;
constexpr float KV_SCALE = 1 << KV_SHIFT;

// The softmax works in base 2.
constexpr float LOG2E = 1.44269504f;
constexpr float RSQRT_HEAD_DIM = 0.04419417382f;
constexpr float SOFTMAX_SCALE = KV_SCALE * LOG2E * RSQRT_HEAD_DIM;
constexpr float MASKED = -1e30f;  // finite, so that differences of it are not NaN

// As `SparseKV` of ops/attention.py.
struct SparseKV {
  const u8* data;
  const u8* scales;
  const int* slots;
  int slots_per_row;
};
