// A few bfloat16 rows through FP8 weights with a scale per row, or through FP4 experts, at the speed of memory.
//
// A block takes OUTPUTS weight rows and up to 8 * TILES input rows. Weights stream through STAGES buffers of CHUNK
// bytes a row, are unpacked in registers, and are the 16 x 16 operand of the tensor cores. The order of channels in a
// sum is free, so each lane takes 16 adjacent bytes of a row and the inputs that go with them.
// The channels are shared out among DEPTH warps, and among the blocks of a cluster.
//
// Set by the caller: FP4, TILES, STAGES, CHUNK, DEPTH, WIDTH (warps side by side), SLABS (16 weight rows, per warp).

constexpr int THREADS = 32 * WIDTH * DEPTH, OUTPUTS = 16 * SLABS * WIDTH, ROWS = 8 * TILES;
constexpr int PIECES = CHUNK / 16;      // of 16 bytes, in a weight row's chunk
constexpr int SPREAD = FP4 ? 4 : 2;     // pieces of input for each of them
constexpr int STEPS = CHUNK / 64;       // a warp's four lanes per row take 64 bytes at a time
constexpr int WEIGHT_BYTES = OUTPUTS * (CHUNK + (FP4 ? PIECES : 0));
constexpr int PITCH = OUTPUTS + 4;      // of the sums in shared memory

DEVICE void multiply(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE float2 load_from_block(const float* p, int rank) {
  float2 value;
  asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %2, %3; ld.shared::cluster.v2.f32 {%0,%1}, [a]; }"
               : "=f"(value.x), "=f"(value.y) : "r"(shared_address(p)), "r"(rank) : "memory");
  return value;
}

// Odd rows swap their halves of every 128 bytes, so that two rows read together meet no bank conflict.
DEVICE int swizzled(int row, int piece) { return (piece ^ (row & 1) << 2) * 16; }

extern "C" __global__ void __launch_bounds__(THREADS) matmul(
    const u8* x, int x_pitch, int rows, const u8* weights, const u8* scales, int outputs, int row_bytes,
    int group_outputs, u16* out, float limit, int cluster,
    const int* count, int experts, const int* pairs, int pairs_per_x, const float* factors) {
  extern __shared__ __align__(128) u8 memory[];
  int* targets = (int*)memory;
  int* sources = targets + 64;
  u8* stages = memory + 512;
  const int thread = threadIdx.x, warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  const int rank = blockIdx.x % cluster, first_output = blockIdx.x / cluster * OUTPUTS;
  const int stage_bytes = WEIGHT_BYTES + min(rows, ROWS) * CHUNK * SPREAD;
  const int all_chunks = (row_bytes + CHUNK - 1) / CHUNK;
  const int first_chunk = all_chunks * rank / cluster, chunks = all_chunks * (rank + 1) / cluster - first_chunk;

  let_next_kernel_start();
  int expert = 0, first = blockIdx.y * ROWS;
  if (FP4) {
    wait_for_previous_kernel();
    if (!find_tile<ROWS>(count, experts, blockIdx.y, expert, first)) return;
  }
  const int held = min(ROWS, (FP4 ? count[expert] : rows) - first);
  const i64 first_row = (i64)expert * outputs + first_output;
  weights += first_row * row_bytes;
  x += first_output / group_outputs * row_bytes * SPREAD;

  auto fetch_weights = [&](int chunk) {
    u8* stage = stages + chunk % STAGES * stage_bytes;
    const int start = (first_chunk + chunk) * CHUNK;
    UNROLL for (int j = 0; j < OUTPUTS * PIECES / THREADS; j++) {
      const int row = thread / PIECES + j * (THREADS / PIECES), piece = thread % PIECES;
      if (start + piece * 16 < row_bytes)
        copy16(stage + row * CHUNK + swizzled(row, piece), weights + (row * row_bytes + start + piece * 16));
    }
    if (FP4)
      for (int i = thread; i < OUTPUTS * STEPS; i += THREADS)
        if (const int at = start + i % STEPS * 64; at < row_bytes)
          copy4(stage + OUTPUTS * CHUNK + i * 4, scales + ((first_row + i / STEPS) * row_bytes + at) / 16);
  };
  auto fetch_inputs = [&](int chunk) {
    u8* stage = stages + chunk % STAGES * stage_bytes + WEIGHT_BYTES;
    const int start = (first_chunk + chunk) * CHUNK * SPREAD;
    for (u32 i = thread; i < held * PIECES * SPREAD; i += THREADS) {
      const u32 row = i / (PIECES * SPREAD), piece = i % (PIECES * SPREAD), within = piece % (4 * SPREAD);
      const int place = piece - within + within % SPREAD * 4 + within / SPREAD;  // the four lanes' pieces side by side
      if (start + piece * 16 < row_bytes * SPREAD)
        copy16(stage + row * CHUNK * SPREAD + swizzled(row, place), x + (i64)sources[row] * x_pitch + start + piece * 16);
    }
  };

  // Dense weights do not depend on the kernel before, so they are on their way while it runs.
  for (int chunk = 0; chunk < min(chunks, STAGES - 1); chunk++) fetch_weights(chunk);
  if (thread < held) {
    targets[thread] = FP4 ? pairs[(i64)expert * rows + first + thread] : first + thread;
    sources[thread] = targets[thread] / pairs_per_x;
  }
  __syncthreads();
  if (!FP4) wait_for_previous_kernel();
  for (int chunk = 0; chunk < STAGES - 1; chunk++) {
    if (chunk < chunks) fetch_inputs(chunk);
    commit_copies();
  }

  float sums[SLABS][TILES][4] = {};
  const int own_row = warp % WIDTH * SLABS * 16 + g;
  for (int chunk = 0; chunk < chunks; chunk++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    if (chunk + STAGES - 1 < chunks) fetch_weights(chunk + STAGES - 1), fetch_inputs(chunk + STAGES - 1);
    commit_copies();
    const u8* stage = stages + chunk % STAGES * stage_bytes;
    UNROLL for (int turn = 0; turn < STEPS / DEPTH; turn++) {
      const int step = turn * DEPTH + warp / WIDTH, piece = step * 4 + t;
      if ((first_chunk + chunk) * CHUNK + step * 64 >= row_bytes) break;
      u32 a[2 * SLABS][4 * SPREAD];
      UNROLL for (int half = 0; half < 2 * SLABS; half++) {
        const int row = own_row + 8 * half;
        const uint4 bytes = *(const uint4*)(stage + row * CHUNK + swizzled(row, piece));
        const u32 words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
        // FP4 values come out 2^64 too small, which leaves room for scales from 2^-60 to 2^65.
        const u32 factor = pair_of_exponent(FP4 ? stage[OUTPUTS * CHUNK + row * PIECES + piece] + 62 : 127 + 120);
        UNROLL for (int i = 0; i < 4; i++) (FP4 ? unpack_e2m1 : unpack_e4m3)(words[i], factor, a[half] + SPREAD * i);
      }
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        if (FP4 && tile && 8 * tile >= held) break;
        const int row = min(8 * tile + g, held - 1);
        UNROLL for (int i = 0; i < SPREAD; i++) {
          const uint4 b = *(const uint4*)(stage + WEIGHT_BYTES + row * CHUNK * SPREAD +
                                          swizzled(row, (step * SPREAD + i) * 4 + t));
          UNROLL for (int slab = 0; slab < SLABS; slab++) {
            const u32 *top = a[2 * slab] + 4 * i, *bottom = a[2 * slab + 1] + 4 * i;
            multiply(sums[slab][tile], top[0], bottom[0], top[1], bottom[1], b.x, b.y);
            multiply(sums[slab][tile], top[2], bottom[2], top[3], bottom[3], b.z, b.w);
          }
        }
      }
    }
  }

  __syncthreads();
  float* partial = (float*)stages;  // [DEPTH][ROWS][PITCH]
  UNROLL for (int slab = 0; slab < SLABS; slab++)
    UNROLL for (int tile = 0; tile < TILES; tile++)
      UNROLL for (int i = 0; i < 4; i++)
        partial[(warp / WIDTH * ROWS + 8 * tile + 2 * t + i % 2) * PITCH + own_row + 16 * slab + i / 2 * 8] =
            sums[slab][tile][i];
  cluster > 1 ? sync_cluster() : __syncthreads();
  for (int i = thread + rank * THREADS; i < held * OUTPUTS / 2; i += cluster * THREADS) {
    const int row = i / (OUTPUTS / 2), column = i % (OUTPUTS / 2) * 2;
    float2 scale = FP4 ? make_float2(0x1p64f, 0x1p64f) : *(const float2*)(scales + 4 * (first_row + column));
    float2 y = {0, 0};
    for (int block = 0; block < cluster; block++)
      UNROLL for (int depth = 0; depth < DEPTH; depth++) {
        const float* p = partial + (depth * ROWS + row) * PITCH + column;
        const float2 term = cluster > 1 ? load_from_block(p, block) : *(const float2*)p;
        y.x += term.x, y.y += term.y;
      }
    y.x *= scale.x, y.y *= scale.y;
    const float factor = factors ? factors[targets[row]] : 1;
    const i64 place = (i64)targets[row] * outputs + first_output + column;
    if (limit > 0) out[place / 2] = pair_of(swiglu(y.x, y.y, limit) * factor, 0);
    else *(u32*)(out + place) = pair_of(y.x * factor, y.y * factor);
  }
  if (cluster > 1) sync_cluster();  // the others may still read this block's sums
}
