// From FP8 and FP4 to bfloat16, with integer instructions.
//
// A code's sign, exponent and mantissa bits are moved into those fields of a bfloat16 as they are.
// That leaves the exponent's bias wrong, so this *raw* value is the true one times a fixed power of
// two, for subnormals too. Callers fold the correction into a multiplication that they need anyway.
#pragma once

#include "ptx.cuh"

constexpr int EXPONENT_BIAS = 127;  // of float32, bfloat16 and E8M0

// true value = raw value * 2^SHIFT
constexpr int E4M3_RAW_SHIFT = EXPONENT_BIAS - 7;
constexpr int E2M1_RAW_SHIFT = EXPONENT_BIAS - 1;

// 2^(biased_exponent - EXPONENT_BIAS). An E8M0 scale is such an exponent.
DEVICE float pow2_float(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

// The same in both halves, whose exponent fields start at bits 7 and 23.
DEVICE bf16x2 pow2_bf16x2(u32 biased_exponent) { return biased_exponent * 0x00800080; }

DEVICE float2 bf16x2_to_float2(bf16x2 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

// The raw values of the two E4M3 codes in the low (0) or high (1) half of a word.
DEVICE bf16x2 e4m3x2_to_raw(u32 codes, int half) {
  const u32 sign_extended = prmt(codes, 0, half ? 0xB3A2 : 0x9180);  // each to 16 bits
  // Exponent and mantissa move to bits 10 to 4. Of the sign's copies, only bit 15 is kept.
  return (sign_extended << 4) & 0x87F087F0;
}

// Four E4M3 codes to out[0] and out[1]: their raw values times `factor`.
DEVICE void dequantize_e4m3x4(u32 codes, bf16x2 factor, bf16x2* out) {
  PRAGMA_UNROLL
  for (int half = 0; half < 2; half++) {
    out[half] = mul_bf16x2(e4m3x2_to_raw(codes, half), factor);
  }
}

// Eight E2M1 codes to out[0] ... out[3]: their raw values times `factor`.
DEVICE void dequantize_e2m1x8(u32 codes, bf16x2 factor, bf16x2* out) {
  const u32 even = codes & 0x0F0F0F0F;
  const u32 odd = (codes >> 4) & 0x0F0F0F0F;
  PRAGMA_UNROLL
  for (int i = 0; i < 4; i++) {
    // Byte i of `even` and of `odd`, each zero-extended to 16 bits: selector 8 copies a clear bit.
    const u32 two_codes = prmt(even, odd, 0x8480 + 0x0101 * i);
    // The product holds each code twice, shifted by 6 and by 12. The mask keeps the magnitude of
    // the first copy (bits 8 to 6), and the sign of the second (bit 15).
    const bf16x2 raw = (two_codes * 0x1040) & 0x81C081C0;
    out[i] = mul_bf16x2(raw, factor);
  }
}

// The *strided* forms take fewer instructions, but out[i] gets the values i and i + 4 of the eight.

DEVICE void dequantize_e4m3x8_strided(u32 first_codes, u32 last_codes, bf16x2 factor, bf16x2* out) {
  PRAGMA_UNROLL
  for (int i = 0; i < 4; i++) {
    const u32 sign_extended = prmt(first_codes, last_codes, 0xC480 + 0x1111 * i);
    out[i] = mul_bf16x2((sign_extended << 4) & 0x87F087F0, factor);
  }
}

DEVICE void dequantize_e2m1x8_strided(u32 codes, bf16x2 factor, bf16x2* out) {
  // In each half, the two codes of one byte are spread out: their magnitudes go to bits 8 to 6 and
  // 4 to 2, and their signs to bits 15 and 11. One code is then in place, and one 4 bits below it.
  constexpr u32 MAGNITUDES = 0x01DC01DC;
  const u32 spread[] = {lop3_select(MAGNITUDES, codes << 2, prmt(codes, 0, 0x2104)),
                        lop3_select(MAGNITUDES, codes >> 6, codes)};
  PRAGMA_UNROLL
  for (int byte = 0; byte < 2; byte++) {
    out[2 * byte] = mul_bf16x2((spread[byte] << 4) & 0x81C081C0, factor);
    out[2 * byte + 1] = mul_bf16x2(spread[byte] & 0x81C081C0, factor);
  }
}
