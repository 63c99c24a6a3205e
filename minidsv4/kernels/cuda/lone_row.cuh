// A GEMM's only row of x, which each CTA rounds to FP8 for itself and keeps in shared memory.
// The values and the scale have the bits that triton/rounding.py gives them.
#pragma once

#include "dequantize.cuh"

// The CTA's first THREADS threads do the rounding. REORDER gives the order of fp4_to_fp8.cuh.
template <int WIDTH, int THREADS, bool REORDER>
struct __align__(16) LoneRow {
  static constexpr int WARPS = THREADS / WARP_SIZE;
  static constexpr int CHUNKS = WIDTH * sizeof(bf16) / CHUNK_BYTES;
  static constexpr int CHUNKS_PER_THREAD = cdiv(CHUNKS, THREADS);
  static constexpr int BARRIER = 1;

  // A *run* is four adjacent channels. wgmma reads on past the last: see `make_vector_descriptor`.
  u32 runs[(WIDTH + 7 * CHUNK_BYTES) / 4];
  u32 warp_maxima[WARPS];

  // Replaces the row with the bfloat16 `row`, and returns its scale.
  DEVICE float quantize(const uint4* row) {
    uint4 chunks[CHUNKS_PER_THREAD];
    PRAGMA_UNROLL
    for (int i = 0; i < CHUNKS_PER_THREAD; i++) {
      const int chunk = i * THREADS + threadIdx.x;
      chunks[i] = chunk < CHUNKS ? row[chunk] : uint4{};
    }

    const int scale_code = choose_scale(chunks);
    const float reciprocal = pow2_float(2 * EXPONENT_BIAS - scale_code);
    PRAGMA_UNROLL
    for (int i = 0; i < CHUNKS_PER_THREAD; i++) {
      const int chunk = i * THREADS + threadIdx.x;
      if (chunk < CHUNKS) {
        runs[run_index(2 * chunk)] = quantize_run(chunks[i].x, chunks[i].y, reciprocal);
        runs[run_index(2 * chunk + 1)] = quantize_run(chunks[i].z, chunks[i].w, reciprocal);
      }
    }
    fence_proxy_async();
    bar_sync(BARRIER, THREADS);
    return pow2_float(scale_code);
  }

 private:
  // As E8M0. Past its barrier, no warp multiplies the earlier row any more.
  DEVICE int choose_scale(const uint4 (&chunks)[CHUNKS_PER_THREAD]) {
    constexpr float E4M3_MAX = 448;
    bf16x2 maxima = 0;
    PRAGMA_UNROLL
    for (int i = 0; i < CHUNKS_PER_THREAD; i++) {
      maxima = max_abs_bf16x2(maxima, max_abs_bf16x2(chunks[i].x, chunks[i].y));
      maxima = max_abs_bf16x2(maxima, max_abs_bf16x2(chunks[i].z, chunks[i].w));
    }
    const float2 pair = bf16x2_to_float2(maxima);
    const float own_max = fmaxf(fabsf(pair.x), fabsf(pair.y));
    // Positive floats have the order of their bits.
    warp_maxima[threadIdx.x / WARP_SIZE] = __reduce_max_sync(ALL_LANES, __float_as_uint(own_max));
    bar_sync(BARRIER, THREADS);

    float amax = 1e-30f;  // a row of zeros needs a scale too
    PRAGMA_UNROLL
    for (int warp = 0; warp < WARPS; warp++) {
      amax = fmaxf(amax, __uint_as_float(warp_maxima[warp]));
    }
    return ceil_to_e8m0(amax / E4M3_MAX);
  }

  // The code of the smallest power of two that is at least x. Any mantissa bit carries over.
  DEVICE static int ceil_to_e8m0(float x) { return (__float_as_int(x) + 0x7FFFFF) >> 23; }

  DEVICE static u32 quantize_run(bf16x2 first, bf16x2 second, float factor) {
    const float2 low = bf16x2_to_float2(first);
    const float2 high = bf16x2_to_float2(second);
    return cvt_e4m3x2(low.x * factor, low.y * factor) |
           cvt_e4m3x2(high.x * factor, high.y * factor) << 16;
  }

  // Reordering transposes each 32 runs from [4, 8] to [8, 4].
  DEVICE static u32 run_index(u32 run) {
    return REORDER ? run / 32 * 32 + run % 8 * 4 + run / 8 % 4 : run;
  }
};
