// Many FP8 rows through FP4 experts, on the FP8 tensor cores.
//
// A unit of work is 128 weight rows and a tile of up to ROWS input rows; blocks take units in turn. The third warpgroup
// fetches 128 channels at a time. The other two turn 64 weight rows each into FP8, in registers, by a look-up that also
// applies the block's scale relative to the row's largest. That is exact unless they are more than 2^14 apart.
// A lane's 16 bytes are one scale's block, so the caller reorders each 128 inputs as the tensor cores then need them.
//
// Set by the caller: GATED; BIASED; how many PAIRS have the same input row. A row has over STAGES * 128 channels.

constexpr int ROWS = 256, STAGES = 5;

struct __align__(16) Unit {
  int2 target_and_factor[ROWS];
  u8 exponent[128];  // of each weight row's largest scale
};

struct Memory {
  u8 inputs[STAGES][ROWS * 128], weights[STAGES][128][64], scales[STAGES][128][4];
  Unit units[2];
  uint2 table[32];  // E2M1's magnitudes times 2^(6 - i), in E4M3
  Ring<STAGES> ring;
  int tiles, padding;
};  // then the list of tiles

DEVICE void to_e4m3(u32 word, uint2 table, u32& low, u32& high) {
  const u32 magnitudes = word & 0x77777777;
  low = permute(table.x, table.y, magnitudes) | permute(word << 4, word, 0x5140) & 0x80808080;
  high = permute(table.x, table.y, magnitudes >> 16) | permute(word << 4, word, 0x7362) & 0x80808080;
}

// One unit, of whose input rows the first 64 * PARTS are computed.
template <int PARTS>
DEVICE void compute(Memory& m, const Unit& unit, int item, int chunks, int held, u8* out, int outputs, int first_output,
                    Gating gating, const u32* bias) {
  // A lane has two adjacent weight rows, and two input rows in every eight.
  const int row = threadIdx.x / 4 * 2, t = threadIdx.x % 4;
  float sums[32 * PARTS] = {};
  m.ring.wait_for(item);
  const int exponent[] = {unit.exponent[row], unit.exponent[row + 1]};
  // While one warpgroup converts, the other keeps the tensor cores busy. Converting ahead is unsafe: the assembler
  // would reuse the registers that a running product still reads.
  for (const int end = item + chunks; item < end; item++) {
    const int stage = (u32)item % STAGES;
    m.ring.wait_for(item);
    u32 a[4][4];
    UNROLL for (int r = 0; r < 2; r++) {
      const uint4 bytes = ((const uint4*)m.weights[stage][row + r])[t];
      const uint2 table = m.table[min(exponent[r] - m.scales[stage][row + r][t], 31)];
      const u32 words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
      UNROLL for (int step = 0; step < 4; step++) to_e4m3(words[step], table, a[step][r], a[step][2 + r]);
    }
    UNROLL for (int i = 0; i < 16; i++) asm volatile("" : "+r"(a[i / 4][i % 4]));
    const i64 inputs = tile_descriptor(m.inputs[stage]);
    show_to_tensor_cores(), pin(sums), open_products();
    UNROLL for (int step = 0; step < 4; step++) {
      const u32* w = a[step];
      if constexpr (PARTS == 4)
        asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" OPERANDS128 "},"
                     "{%128,%129,%130,%131}, %132, 1, 1, 1;"
                     : SUMS128(sums) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(inputs + 2 * step));
      else UNROLL for (int part = 0; part < PARTS; part++)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" OPERANDS32 "},"
                     "{%32,%33,%34,%35}, %36, 1, 1, 1;"
                     : SUMS32(sums, 32 * part)
                     : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(inputs + 512 * part + 2 * step));
    }
    wait_for_products(), pin(sums);
    m.ring.release(item);
  }
  const float scale[] = {__int_as_float(exponent[0] << 23) / 64, __int_as_float(exponent[1] << 23) / 64};
  const float2 offset = floats_of(BIASED ? bias[(first_output + row) / 2] : 0);
  // Each two adjacent outputs give one value through SwiGLU, or else a pair.
  constexpr int BYTES = GATED ? 2 : 4;
  out += (first_output + row) / 2 * BYTES;
  UNROLL for (int i = 0; i < 16 * PARTS; i++) {
    const int input = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    const int2 own = (unit.target_and_factor + 2 * t)[input];
    const float factor = __int_as_float(own.y);
    const float first = sums[at] * scale[0] * factor + offset.x, second = sums[at + 2] * scale[1] * factor + offset.y;
    const u32 result = GATED ? pair_of(swiglu(first, second, gating), 0) : pair_of(first, second);
    const u8* place = out + (i64)own.x * (outputs / 2 * BYTES);
    // As a branch, each of these would hold up the next.
    if (GATED) asm("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p st.global.u16 [%0], %1; }"
                   ::"l"(place), "r"(result), "r"(input), "r"(held - 2 * t));
    else asm("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p st.global.u32 [%0], %1; }"
             ::"l"(place), "r"(result), "r"(input), "r"(held - 2 * t));
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) experts(
    const u8* weights, const u8* scales, const u8* exponents, const u32* biases, int outputs, int inputs,
    const u8* x, const float* x_scales, int rows,
    u8* out, float limit, float slope, float shift, const int* count, int experts, const int* pairs) {
  extern __shared__ __align__(1024) u8 memory[];
  Memory& m = *(Memory*)memory;
  Tile* tiles = (Tile*)(memory + sizeof(Memory));
  const int thread = threadIdx.x % 128, group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const int columns = outputs / 128, chunks = inputs / 128;

  if (threadIdx.x == 256) m.ring.set_up(128, 8);
  if (group == 1) {
    const int code = thread % 4 * 2;
    const float unit = __int_as_float((127 + 6 - thread / 4) << 23), even = code ? 1 << (code / 2 - 1) : 0;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(((u16*)m.table)[thread]) : "f"((code ? 1.5f * even : 0.5f) * unit), "f"(even * unit));
  }
  wait_for_previous_kernel();
  if (threadIdx.x < 32) list_tiles<ROWS>(count, experts, tiles, m.tiles);
  __syncthreads();

  auto for_each_unit = [&](auto work) {
    for (int index = blockIdx.x, turn = 0; index < m.tiles * columns; index += gridDim.x, turn++)
      work(tiles[index / columns], index % columns * 128, m.units[turn % 2], turn * chunks);
  };
  if (group < 2) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    return for_each_unit([&](Tile tile, int first_output, const Unit& unit, int item) {
      const int parts = __shfl_sync(~0u, (tile.held + 63) / 64, 0);
      const Gating gating = {limit, slope, shift};
      const u32* bias = biases + tile.expert * outputs / 2;
      if (parts == 1) compute<1>(m, unit, item, chunks, tile.held, out, outputs, first_output, gating, bias);
      else if (parts == 2) compute<2>(m, unit, item, chunks, tile.held, out, outputs, first_output, gating, bias);
      else if (parts == 3) compute<3>(m, unit, item, chunks, tile.held, out, outputs, first_output, gating, bias);
      else compute<4>(m, unit, item, chunks, tile.held, out, outputs, first_output, gating, bias);
    });
  }

  asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
  for_each_unit([&](Tile tile, int first_output, Unit& unit, int item) {
    const i64 first_row = (i64)tile.expert * outputs + first_output;
    const int* targets = pairs + (i64)tile.expert * rows + tile.first;
    const u8* own_weights = weights + (first_row + thread / 4) * (inputs / 2) + thread % 4 * 16;
    const u8* own_scales = scales + (first_row + thread) * (inputs / 32);
    u32 sources[ROWS / 16];
    UNROLL for (int i = 0; i < ROWS / 16; i++) sources[i] = targets[min(16 * i + thread / 8, tile.held - 1)];
    int2 results[2];  // needed only at the unit's end, so nothing waits for them now
    UNROLL for (int i = 0; i < 2; i++) results[i].x = targets[min(thread + 128 * i, tile.held - 1)];
    UNROLL for (int i = 0; i < 2; i++) results[i].y = __float_as_int(x_scales[results[i].x / PAIRS]);
    UNROLL for (int i = 0; i < ROWS / 16; i++) sources[i] = sources[i] / PAIRS * inputs + thread % 8 * 16;
    auto fetch = [&](int chunk) {
      const int stage = (u32)(item + chunk) % STAGES;
      m.ring.wait_for_room(item + chunk);
      UNROLL for (int i = 0; i < 4; i++)
        copy16(m.weights[stage][32 * i] + thread * 16, own_weights + (16 * i * inputs + 64 * chunk));
      copy_few<4>(m.scales[stage][thread], own_scales + 4 * chunk);
      UNROLL for (int i = 0; i < ROWS / 16; i++)
        copy16(m.inputs[stage] + tile_offset(thread / 8, thread % 8) + i * 16 * 128, x + 128 * chunk + sources[i],
               16 * i < tile.held);
      m.ring.arrive_after_copies(item + chunk);
    };
    if (thread < 8) copy16(unit.exponent + 16 * thread, exponents + first_row + 16 * thread);
    for (int chunk = 0; chunk < 4; chunk++) fetch(chunk);
    UNROLL for (int i = 0; i < 2; i++) unit.target_and_factor[thread + 128 * i] = results[i];
    __threadfence_block();
    for (int chunk = 4; chunk < chunks; chunk++) fetch(chunk);
  });
  let_next_kernel_start();
  wait_for_copies();
}
