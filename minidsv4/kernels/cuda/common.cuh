// What every kernel needs. NVRTC has no standard headers, so the types are spelled out.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

using bf16 = u16;    // its bits
using bf16x2 = u32;  // two in one register, the first in the low half

#define DEVICE __device__ __forceinline__
#define PRAGMA_UNROLL _Pragma("unroll")
// A short kernel spends much of its time fetching its own code, so some loops are best left rolled.
#define PRAGMA_NO_UNROLL _Pragma("unroll 1")

// Sets the field `name` of compiler.py's `CompiledKernel`, by which the kernel is launched.
#define EXPORT_TO_HOST(name, value) extern "C" __device__ const int exported_##name = (value)

constexpr int WARP_SIZE = 32;
constexpr int WARPGROUP_SIZE = 128;
constexpr u32 ALL_LANES = ~0u;

// Tells the compiler that all lanes have the same value, so that a branch on it cannot diverge.
DEVICE int warp_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

DEVICE constexpr int cdiv(int a, u32 b) { return (a + b - 1) / b; }

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The 128-byte swizzle, which TMA writes and wgmma reads. A tile's rows have 128 bytes, or eight
// chunks of 16 bytes. Chunk c of row r stands in place c ^ (r % 8), which avoids bank conflicts.
constexpr int SWIZZLE_BYTES = 128;
constexpr int CHUNK_BYTES = 16;

DEVICE int swizzled_offset(int row, int chunk) {
  return row * SWIZZLE_BYTES + (chunk ^ (row % 8)) * CHUNK_BYTES;
}
