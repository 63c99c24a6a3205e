// The arithmetic that sparse_mla.cu and sparse_mla_cluster.cu share, so that both give a row the
// same bits. Besides these steps, each sums its products 16 channels or 16 keys at a time, in their
// order, and wgmma and mma.sync round such a step alike.
#pragma once

#include "sparse_mla_common.cuh"
#include "wgmma.cuh"

// Dequantising, with the values in their true order.

// One chunk of FP4 is two blocks, and gives 32 values.
DEVICE void dequantize_fp4_chunk(uint4 chunk, u32 two_scales, bf16x2* values) {
  const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  const u32 each_scale_twice = prmt(two_scales, 0, 0x1100);
  bf16x2 scales[2];
  dequantize_e4m3x4(each_scale_twice, pow2_bf16x2(EXPONENT_BIAS + E4M3_RAW_SHIFT), scales);
  PRAGMA_UNROLL
  for (int w = 0; w < 4; w++) {
    const bf16x2 factor =
        mul_bf16x2(scales[w / 2], pow2_bf16x2(EXPONENT_BIAS + E2M1_RAW_SHIFT - KV_SHIFT));
    dequantize_e2m1x8(words[w], factor, values + 4 * w);
  }
}

// One chunk of FP8 gives 16 values.
DEVICE void dequantize_fp8_chunk(uint4 chunk, u32 scale, bf16x2* values) {
  const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  PRAGMA_UNROLL
  for (int w = 0; w < 4; w++) {
    dequantize_e4m3x4(words[w], pow2_bf16x2(scale + (E4M3_RAW_SHIFT - KV_SHIFT)), values + 2 * w);
  }
}

// Two chunks of the tail are 16 values already. They only need to be shifted like the rest.
DEVICE void scale_tail_chunks(uint4 first, uint4 second, bf16x2* values) {
  const bf16x2 words[] = {first.x,  first.y,  first.z,  first.w,
                          second.x, second.y, second.z, second.w};
  PRAGMA_UNROLL
  for (int w = 0; w < 8; w++) {
    values[w] = mul_bf16x2(words[w], pow2_bf16x2(EXPONENT_BIAS - KV_SHIFT));
  }
}

// The softmax. A warp has 16 heads. In S and O a thread has two of them, 8 apart, which it shares
// with the other three lanes of its quad. See wgmma.cuh for the layout.

constexpr int WARP_HEADS = 16;
constexpr int S_SIZE = WARP_HEADS * BLOCK_KEYS / WARP_SIZE;  // a thread's scores of a tile

// Any reference near the largest score will do. Keeping it until a score exceeds it by this much
// saves most rescalings of O.
constexpr float RESCALE_THRESHOLD = 8;

// A number for each of a thread's two heads.
struct __align__(8) HeadPair {
  float values[2];

  DEVICE float& operator[](int h) { return values[h]; }
  DEVICE float operator[](int h) const { return values[h]; }
};

// Over this lane's columns only.
DEVICE HeadPair max_scores(const float (&s)[S_SIZE]) {
  HeadPair tile_max = {MASKED, MASKED};
  PRAGMA_UNROLL
  for (int i = 0; i < S_SIZE; i++) {
    tile_max[acc_row_half(i)] = fmaxf(tile_max[acc_row_half(i)], s[i]);
  }
  return tile_max;
}

// A tile takes three steps. Only the first and the last, which are short, must follow the order of
// the tiles.
struct OnlineSoftmax {
  HeadPair reference;  // at most RESCALE_THRESHOLD below the largest scaled score so far
  HeadPair sum;        // of 2^(score - reference), over this lane's columns only

  // Lanes 0 and 1 of each quad bring the sinks of its two heads.
  DEVICE explicit OnlineSoftmax(float lane_sink) {
    PRAGMA_UNROLL
    for (int h = 0; h < 2; h++) {
      reference[h] = fmaxf(__shfl_sync(ALL_LANES, lane_sink, h, 4), MASKED);
      // A quad's lanes share the sink's term of 1. Without a sink, the sum must still not be 0.
      sum[h] = reference[h] > MASKED ? 0.25f : 1e-30f;
    }
  }

  // Returns the factors for the sums and for O, which are 1 unless the reference moves.
  DEVICE HeadPair raise_reference(HeadPair tile_max) {
    HeadPair rescale = {1, 1};
    const bool exceeds = tile_max[0] * SOFTMAX_SCALE > reference[0] + RESCALE_THRESHOLD ||
                         tile_max[1] * SOFTMAX_SCALE > reference[1] + RESCALE_THRESHOLD;
    if (__any_sync(ALL_LANES, exceeds)) {
      PRAGMA_UNROLL
      for (int h = 0; h < 2; h++) {
        PRAGMA_UNROLL
        for (int distance = 1; distance < 4; distance *= 2) {
          tile_max[h] = fmaxf(tile_max[h], __shfl_xor_sync(ALL_LANES, tile_max[h], distance));
        }
        const float new_reference = fmaxf(tile_max[h] * SOFTMAX_SCALE, reference[h]);
        rescale[h] = exp2f(reference[h] - new_reference);
        reference[h] = new_reference;
      }
    }
    return rescale;
  }

  // Turns S into P in place, and returns its sums.
  DEVICE HeadPair exponentiate(float (&s)[S_SIZE]) const {
    HeadPair tile_sum = {};
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE; i++) {
      s[i] = exp2f(fmaf(s[i], SOFTMAX_SCALE, -reference[acc_row_half(i)]));
      tile_sum[acc_row_half(i)] += s[i];
    }
    return tile_sum;
  }

  DEVICE void add(HeadPair rescale, HeadPair tile_sum) {
    PRAGMA_UNROLL
    for (int h = 0; h < 2; h++) {
      sum[h] = fmaf(sum[h], rescale[h], tile_sum[h]);
    }
  }

  // After the last tile: completes the sums, and returns the factors that normalise O.
  DEVICE HeadPair finish() {
    PRAGMA_UNROLL
    for (int h = 0; h < 2; h++) {
      PRAGMA_UNROLL
      for (int distance = 1; distance < 4; distance *= 2) {
        sum[h] += __shfl_xor_sync(ALL_LANES, sum[h], distance);
      }
    }
    return {KV_SCALE / sum[0], KV_SCALE / sum[1]};
  }

  // After `finish`. In base e.
  DEVICE float lse(int h) const { return (reference[h] + log2f(sum[h])) / LOG2E; }
};

template <int N>
DEVICE void rescale_output(float (&o)[N], HeadPair rescale) {
  if (__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1)) {
    PRAGMA_UNROLL
    for (int i = 0; i < N; i++) {
      o[i] *= rescale[acc_row_half(i)];
    }
  }
}
