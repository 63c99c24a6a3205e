// out = activation(x · weightᵀ + bias) for few rows, at the speed of memory. Either both operands
// are bfloat16, or x is FP8 and the weight is FP8 or MXFP4 experts, each with its scales.
//
// Sums. An output is one chain of wgmmas along K, in order, whatever the tile. The kernels for many
// rows make the same chain, so a row's bits do not depend on the step that it is in.
//
// Tiling. The weight is a stack of *matrices* of n rows: the experts, or a projection's groups. A
// persistent kernel: the CTAs take tiles of BLOCK_M rows of x and BLOCK_N weight rows in turn. All
// the time goes into reading the weight, so nearly all of an SM's shared memory is one deep
// pipeline of loads, which runs on from tile to tile. The warps are specialised:
//   - one producer loads the weight with TMA, in swizzled boxes of BLOCK_N rows;
//   - two producers gather the rows of x with cp.async;
//   - a consumer warpgroup multiplies each 64 weight rows.
// The weight is wgmma's A operand and x its B operand, so that x is padded only to 8 rows. A narrow
// weight reaches all SMs by a BLOCK_N below 64. Then wgmma reads on past the box, and past the
// tile's rows of x, but those sums are never stored.
//
// Rounding. In a step of one row, x comes as bfloat16 and the consumers round it. That saves a
// kernel, and leaves the stages to the weight. With more rows, each CTA would repeat too much.
//
// PDL. The weight does not depend on earlier kernels, so the pipeline fills while they still run.
// The next kernel may start only after they have ended. That is why the routes are complete at
// launch if another GEMM has run since they were made.
//
// The launcher defines:
//   WEIGHT_BITS       16, 8 or 4
//   BLOCK_M, BLOCK_N
//   BOXES_PER_STAGE
//   FLOAT32_OUTPUT
//   ROUNDS_X          whether the consumers round x
//   ROW_WIDTH         K, for FP4 and with ROUNDS_X, which keep whole rows in shared memory; else 0

#include "fp4_to_fp8.cuh"
#include "gemm_common.cuh"
#include "lone_row.cuh"
#include "pipeline.cuh"

constexpr bool IS_FP4 = WEIGHT_BITS == 4;
constexpr bool IS_ROUTED = IS_FP4;
constexpr bool IS_SCALED = WEIGHT_BITS < 16;

// A *k tile* is SWIZZLE_BYTES of a row of x, and a box is as many bytes of a weight row.
constexpr int K_TILES_PER_BOX = IS_FP4 ? 2 : 1;
constexpr int K_TILES_PER_STAGE = BOXES_PER_STAGE * K_TILES_PER_BOX;

// For FP4.
constexpr int SCALES_PER_BOX = K_TILES_PER_BOX * SCALES_PER_K_TILE;
constexpr int SCALES_PER_ROW = ROW_WIDTH / SCALE_BLOCK;
constexpr bool HAS_HALF_BOX = SCALES_PER_ROW % SCALES_PER_BOX;  // at a row's end

constexpr int CONSUMER_WARPGROUPS = cdiv(BLOCK_N, WGMMA_M);
constexpr int CONSUMER_THREADS = CONSUMER_WARPGROUPS * WARPGROUP_SIZE;
constexpr int CONSUMER_WARPS = CONSUMER_THREADS / WARP_SIZE;
constexpr int WEIGHT_PRODUCER_WARP = CONSUMER_WARPS;
constexpr int FIRST_X_PRODUCER = (WEIGHT_PRODUCER_WARP + 1) * WARP_SIZE;
constexpr int X_PRODUCER_THREADS = 2 * WARP_SIZE;
constexpr int NUM_THREADS = FIRST_X_PRODUCER + (ROUNDS_X ? 0 : X_PRODUCER_THREADS);
constexpr int MAX_REGISTERS = BLOCK_M > 64 ? 144 : BLOCK_M > 16 ? 120 : 104;

static_assert(BLOCK_M % 8 == 0 && BLOCK_N % 8 == 0, "the swizzle repeats after eight rows");
static_assert(!IS_FP4 || BLOCK_N == WGMMA_M || BLOCK_N == 2 * WGMMA_M);

using WeightStage = u8[BOXES_PER_STAGE][BLOCK_N * SWIZZLE_BYTES];
using XStage = u8[K_TILES_PER_STAGE][BLOCK_M * SWIZZLE_BYTES];
using RoundedRow = LoneRow<ROUNDS_X ? ROW_WIDTH : SWIZZLE_BYTES, CONSUMER_THREADS, IS_FP4>;
constexpr int X_K_TILE_BYTES = (ROUNDS_X ? 1 : BLOCK_M) * SWIZZLE_BYTES;

// Scales come with a tile's first stage. A consumer that loaded them itself would stall there.
// Those of FP4 are consecutive in memory, so one bulk copy brings each of these two arrays.
struct __align__(16) Fp4Scales {
  u8 blocks[BLOCK_N][IS_FP4 ? SCALES_PER_ROW : 1];
  u8 max_scales[BLOCK_N];
};

// An SM sets aside 196 KiB of shared memory for this kernel, or 228 if it needs more. Other kernels
// can start only in what it leaves of that, and a step of few rows waits for the side streams.
constexpr int SHARED_BUDGET = (BLOCK_M <= 16 ? 180 : 204) * 1024;
constexpr int STAGE_BYTES = sizeof(WeightStage) + (ROUNDS_X ? 0 : sizeof(XStage));

// Tiles use the buffers of FP4 scales in turn. These need no barrier: with so many, the producer
// cannot reach a buffer's next tile before the consumers have released the last one's stages.
constexpr int STAGES_PER_TILE = IS_FP4 ? cdiv(ROW_WIDTH / SWIZZLE_BYTES, K_TILES_PER_STAGE) : 1;
constexpr int MAX_STAGES = SHARED_BUDGET / STAGE_BYTES;
constexpr int SCALE_BUFFERS = IS_FP4 ? 1 + cdiv(MAX_STAGES - 1, STAGES_PER_TILE) : 1;

constexpr int UNSTAGED_BYTES = sizeof(RoundedRow) + SCALE_BUFFERS * sizeof(Fp4Scales);
constexpr int STAGES = (SHARED_BUDGET - UNSTAGED_BYTES) / STAGE_BYTES;

// The list of row tiles follows it in shared memory.
struct __align__(1024) SharedStorage {
  WeightStage weight[STAGES];
  union {  // this is also what wgmma reads past the last box
    XStage x[ROUNDS_X ? 1 : STAGES];
    RoundedRow lone_row;
  };
  float x_scales[STAGES][BLOCK_M];
  Fp4Scales fp4_scales[SCALE_BUFFERS];
  E4m3Table e4m3_table;
  Pipeline<STAGES> pipeline;
  int num_row_tiles;

  // x as wgmma's B operand, for a stage that starts at this k tile.
  DEVICE i64 x_descriptor(int stage, int first_k_tile) const {
    if constexpr (ROUNDS_X) {
      const i64 row = make_vector_descriptor(lone_row.runs);
      return advance_descriptor(row, first_k_tile * X_K_TILE_BYTES);
    }
    return make_descriptor(x[stage]);
  }
};

constexpr int ROWS_PAST_LAST_BOX = CONSUMER_WARPGROUPS * WGMMA_M - BLOCK_N;
static_assert(sizeof(SharedStorage::x) >= ROWS_PAST_LAST_BOX * SWIZZLE_BYTES);

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));
EXPORT_TO_HOST(shared_bytes_per_tile, sizeof(RowTile));

DEVICE int scale_buffer(u32 iteration) { return iteration / STAGES_PER_TILE % SCALE_BUFFERS; }

// Every warp walks through the same tiles and stages in the same order.
struct TileScheduler {
  int m;
  int n;
  int num_k_tiles;
  int num_matrices;
  int num_row_tiles;
  const RowTile* row_tiles;
  const int* pairs;
  const int* slots;

  // Calls visit(row tile, first row of the matrix) for each of this CTA's tiles. With ROUNDS_X they
  // are adjacent, so that they share their row of x.
  template <class Visitor>
  DEVICE void for_each_tile(Visitor visit) const {
    const int num_n_tiles = cdiv(n, BLOCK_N);
    const int num_tiles = num_row_tiles * num_n_tiles;
    const int num_waves = cdiv(num_tiles, gridDim.x);
    const u32 first = ROUNDS_X ? blockIdx.x * num_waves : blockIdx.x;
    const u32 end = ROUNDS_X ? min(num_tiles, first + num_waves) : num_tiles;
    const u32 stride = ROUNDS_X ? 1 : gridDim.x;
    PRAGMA_NO_UNROLL
    for (u32 index = first; index < end; index += stride) {
      const int m_tile = index / num_n_tiles;
      const RowTile tile = IS_ROUTED ? row_tiles[m_tile] : RowTile{(short)m_tile, (short)m, 0};
      visit(tile, (index - m_tile * num_n_tiles) * BLOCK_N);
    }
  }

  // Calls visit(first k tile, number of k tiles) for each stage of a tile, and counts `iteration`.
  template <class Visitor>
  DEVICE void for_each_stage(int& iteration, Visitor visit) const {
    PRAGMA_NO_UNROLL
    for (int first = 0; first < num_k_tiles; first += K_TILES_PER_STAGE) {
      visit(first, min(K_TILES_PER_STAGE, num_k_tiles - first));
      iteration++;
    }
  }

  // Where the tile's matrix starts among the rows of the stack.
  DEVICE int matrix_start(RowTile tile) const {
    return (slots ? slots[tile.expert] : tile.expert) * n;
  }

  // The row of `out` for a row of the tile. Rows past the tile's end repeat its last.
  DEVICE int out_row(RowTile tile, int row) const {
    const int index = tile.first_row + min(row, tile.num_rows - 1);
    return IS_ROUTED ? pairs[(i64)tile.expert * m + index] : index * num_matrices + tile.expert;
  }
};

// Lane i loads box i of each stage.
DEVICE void weight_producer(SharedStorage& smem, const TileScheduler& scheduler,
                            const TensorMap& weight, const u8* scales, const u8* max_scales,
                            int lane) {
  int iteration = 0;
  scheduler.for_each_tile([&](RowTile tile, int first_n) {
    const i64 first_row = scheduler.matrix_start(tile) + first_n;
    Fp4Scales& tile_scales = smem.fp4_scales[scale_buffer(iteration)];
    scheduler.for_each_stage(iteration, [&](int first_k_tile, int num_k_tiles) {
      const int stage = smem.pipeline.stage(iteration);
      const u32 full = smem.pipeline.full_barrier(iteration);
      const int first_box = first_k_tile / K_TILES_PER_BOX;
      const int num_boxes = cdiv(num_k_tiles, K_TILES_PER_BOX);
      const bool loads_scales = IS_FP4 && first_k_tile == 0;
      smem.pipeline.producer_acquire(iteration);
      if (lane == 0) {
        const int box_bytes = num_boxes * BLOCK_N * SWIZZLE_BYTES;
        const int scale_bytes = loads_scales ? sizeof(Fp4Scales) : 0;
        smem.pipeline.producer_expect_tx(iteration, box_bytes + scale_bytes);
      }
      __syncwarp();
      // The weight is read once, so it should not push activations and code out of the L2 cache.
      if (lane < num_boxes) {
        cp_async_bulk_tensor_2d_evict_first(smem.weight[stage][lane], weight,
                                            (first_box + lane) * SWIZZLE_BYTES, first_row, full);
      }
      if (loads_scales && lane == WARP_SIZE - 1) {
        const u8* blocks = scales + first_row * SCALES_PER_ROW;
        cp_async_bulk_evict_first(tile_scales.blocks, blocks, sizeof(tile_scales.blocks), full);
        cp_async_bulk_evict_first(tile_scales.max_scales, max_scales + first_row, BLOCK_N, full);
      }
    });
  });
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
}

// x, as the kernel is given it.
struct Input {
  const u8* values;
  int stride_bytes;
  const float* scales;
  int pairs_per_row;

  // The row that gives this row of `out`.
  DEVICE u32 row(u32 out_row) const { return IS_ROUTED ? out_row / pairs_per_row : out_row; }
};

// In one *pass*, each thread copies one chunk of each k tile.
DEVICE void x_producer(SharedStorage& smem, const TileScheduler& scheduler, const Input& x,
                       int thread) {
  constexpr int CHUNKS_PER_ROW = SWIZZLE_BYTES / CHUNK_BYTES;
  constexpr int ROWS_PER_PASS = X_PRODUCER_THREADS / CHUNKS_PER_ROW;
  constexpr int PASSES = BLOCK_M / ROWS_PER_PASS;
  const int first_row = thread / CHUNKS_PER_ROW;
  const int chunk = thread % CHUNKS_PER_ROW;

  int iteration = 0;
  scheduler.for_each_tile([&](RowTile tile, int) {
    u32 x_rows[PASSES];
    PRAGMA_UNROLL
    for (int pass = 0; pass < PASSES; pass++) {
      x_rows[pass] = x.row(scheduler.out_row(tile, first_row + pass * ROWS_PER_PASS));
    }
    griddepcontrol_wait();
    scheduler.for_each_stage(iteration, [&](int first_k_tile, int num_k_tiles) {
      const int stage = smem.pipeline.stage(iteration);
      const u32 offset = first_k_tile * SWIZZLE_BYTES + chunk * CHUNK_BYTES;
      smem.pipeline.producer_acquire(iteration);
      PRAGMA_UNROLL
      for (int pass = 0; pass < PASSES; pass++) {
        const int row = first_row + pass * ROWS_PER_PASS;
        const u8* src = x.values + (x_rows[pass] * x.stride_bytes + offset);
        PRAGMA_UNROLL
        for (int k_tile = 0; k_tile < K_TILES_PER_STAGE; k_tile++) {
          cp_async_cg(smem.x[stage][k_tile] + swizzled_offset(row, chunk),
                      src + k_tile * SWIZZLE_BYTES, row < tile.num_rows && k_tile < num_k_tiles);
        }
        if (IS_SCALED && first_k_tile == 0 && chunk == 0) {
          cp_async_ca<sizeof(float)>(smem.x_scales[stage] + row, x.scales + x_rows[pass]);
        }
      }
      smem.pipeline.producer_commit_cp_async(iteration);
    });
  });
  cp_async_wait_all();
}

// A consumer thread has two weight rows, for two of every eight rows of x.
constexpr int ROWS_PER_THREAD = BLOCK_M / 4;
using Accumulator = float[2 * ROWS_PER_THREAD];

// The first of the two adjacent weight rows that the thread stores. For SwiGLU they are a gate and
// its up.
DEVICE int first_weight_row() {
  const int warp_start = threadIdx.x / WARP_SIZE * 16;
  const int quad = threadIdx.x % WARP_SIZE / 4;
  if constexpr (IS_FP4) {
    // Two quads read together. Rows four apart are swizzled into different banks.
    return warp_start + quad / 4 * 8 + quad % 2 * 4 + (quad & 2);
  } else {
    return warp_start + quad % 2 * 8 + quad / 2 * 2;
  }
}

// wgmma gives a thread weight rows 8 apart. An exchange with the next quad makes them adjacent.
DEVICE void pair_adjacent_rows(Accumulator& acc) {
  const bool is_odd_quad = threadIdx.x / 4 % 2;
  PRAGMA_UNROLL
  for (int j = 0; j < ROWS_PER_THREAD; j++) {
    float& first = acc[acc_index(j, 0)];
    float& second = acc[acc_index(j, 1)];
    const float received = __shfl_xor_sync(ALL_LANES, is_odd_quad ? first : second, 4);
    first = is_odd_quad ? received : first;
    second = is_odd_quad ? second : received;
  }
}

// wgmma reads FP8 and bfloat16 weights straight from the stage.
DEVICE void multiply_stage(Accumulator& acc, const WeightStage& stage, i64 x, int num_k_tiles) {
  const int warpgroup = warp_uniform(threadIdx.x / WARPGROUP_SIZE);
  i64 weight = make_descriptor(stage[0] + warpgroup * WGMMA_M * SWIZZLE_BYTES);
  fence_accumulator(acc);
  PRAGMA_NO_UNROLL
  for (int k_tile = 0; k_tile < num_k_tiles; k_tile++) {
    wgmma_fence();
    PRAGMA_UNROLL
    for (int offset = 0; offset < SWIZZLE_BYTES; offset += WGMMA_K_BYTES) {
      wgmma_ss<BLOCK_M, IS_SCALED>(acc, advance_descriptor(weight, offset),
                                   advance_descriptor(x, offset));
    }
    weight = advance_descriptor(weight, sizeof(stage[0]));
    x = advance_descriptor(x, X_K_TILE_BYTES);
  }
  wgmma_commit_and_wait();
  fence_accumulator(acc);
}

// FP4 weights go through registers. Of each k tile, a thread has a block in each of its two rows.
struct Fp4Blocks {
  uint4 codes[2];
  uint2 table_rows[2];
};

// Where a consumer thread finds a stage's FP4 weights.
struct Fp4Stage {
  const WeightStage& boxes;
  const u8* scales;  // of the tile's first row, from the stage's first k tile on
  const int (&max_scales)[2];
  const E4m3Table& table;

  DEVICE Fp4Blocks load(int box, int box_half) const {
    const int block = box_half * SCALES_PER_K_TILE + threadIdx.x % 4;  // of the box
    Fp4Blocks blocks;
    PRAGMA_UNROLL
    for (int row_half = 0; row_half < 2; row_half++) {
      const int row = first_weight_row() + row_half;
      const int scale = scales[row * SCALES_PER_ROW + box * SCALES_PER_BOX + block];
      blocks.codes[row_half] = *(const uint4*)(boxes[box] + swizzled_offset(row, block));
      blocks.table_rows[row_half] = table.row_for(scale, max_scales[row_half]);
    }
    return blocks;
  }
};

// Returns once the k tile before this one has been multiplied, which frees that one's fragments.
DEVICE void start_fp4_k_tile(Accumulator& acc, WeightFragments& fragments, Fp4Blocks blocks, i64 x,
                             int k_tile) {
  PRAGMA_UNROLL
  for (int row_half = 0; row_half < 2; row_half++) {
    // This keeps the compiler from writing the fragments before they are free.
    uint2& table_row = blocks.table_rows[row_half];
    asm volatile("" : "+r"(table_row.x), "+r"(table_row.y));
    convert_block(fragments, row_half, blocks.codes[row_half], table_row);
  }
  fence_fragments(fragments);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int step = 0; step < WGMMAS_PER_K_TILE; step++) {
    const i64 x_step = advance_descriptor(x, k_tile * X_K_TILE_BYTES + step * WGMMA_K_BYTES);
    wgmma_e4m3_rs<BLOCK_M>(acc, fragments[step], x_step);
  }
  wgmma_commit_and_wait<1>();
}

// Each k tile is converted while the one before it is multiplied.
DEVICE void multiply_fp4_stage(Accumulator& acc, const Fp4Stage& stage, i64 x, int num_k_tiles) {
  const int num_full_boxes = num_k_tiles / K_TILES_PER_BOX;
  WeightFragments even_fragments;
  WeightFragments odd_fragments;
  fence_accumulator(acc);
  PRAGMA_NO_UNROLL
  for (int box = 0; box < num_full_boxes; box++) {
    const Fp4Blocks even = stage.load(box, 0);
    const Fp4Blocks odd = stage.load(box, 1);
    start_fp4_k_tile(acc, even_fragments, even, x, 2 * box);
    start_fp4_k_tile(acc, odd_fragments, odd, x, 2 * box + 1);
  }
  if (HAS_HALF_BOX && num_k_tiles % 2) {
    start_fp4_k_tile(acc, even_fragments, stage.load(num_full_boxes, 0), x, num_k_tiles - 1);
  }
  wgmma_wait<0>();
  fence_accumulator(acc);
}

// What happens to the sums, and where they go.
struct Epilogue {
  const float2* row_scales;  // of an FP8 weight
  const bf16x2* bias;
  SwiGLU swiglu;
  void* out;

  // Stores two adjacent columns, or their SwiGLU. `offset` counts such twos.
  DEVICE void store(i64 offset, float first, float second) const {
    if constexpr (FLOAT32_OUTPUT) {
      ((float2*)out)[offset] = {first, second};
    } else if (swiglu.limit > 0) {
      ((bf16*)out)[offset] = (bf16)cvt_bf16x2(swiglu(first, second), 0);
    } else {
      ((bf16x2*)out)[offset] = cvt_bf16x2(first, second);
    }
  }
};

DEVICE void consumer(SharedStorage& smem, const TileScheduler& scheduler, const Input& x,
                     const Epilogue& epilogue) {
  const int n = scheduler.n;
  const int t = threadIdx.x % 4;
  auto tile_row = [&](int j) { return 2 * t + acc_column(acc_index(j, 0)); };
  int iteration = 0;
  int lone_row_index = -1;  // of the row of x that is in shared memory
  float lone_row_scale = 1;
  scheduler.for_each_tile([&](RowTile tile, int first_n) {
    // All that the epilogue needs is loaded before the main loop, which hides the latency.
    const bool has_columns = first_weight_row() < min(BLOCK_N, n - first_n);
    const int column = has_columns ? first_n + first_weight_row() : 0;
    const int column_pair = (tile.expert * n + column) / 2;
    float2 scales = WEIGHT_BITS == 8 ? epilogue.row_scales[column_pair] : float2{1, 1};
    const bf16x2 packed_bias = epilogue.bias ? epilogue.bias[column_pair] : 0;
    u32 out_rows[ROWS_PER_THREAD];
    PRAGMA_UNROLL
    for (int j = 0; j < ROWS_PER_THREAD; j++) {
      out_rows[j] = scheduler.out_row(tile, tile_row(j));
    }

    const int x_row = ROUNDS_X ? warp_uniform(x.row(out_rows[0])) : 0;
    if (ROUNDS_X && x_row != lone_row_index) {
      lone_row_index = x_row;
      const uint4* values = (const uint4*)(x.values + x_row * x.stride_bytes);
      griddepcontrol_wait();
      lone_row_scale = smem.lone_row.quantize(values);
    }

    smem.pipeline.consumer_wait(iteration);
    const Fp4Scales& fp4_scales = smem.fp4_scales[scale_buffer(iteration)];
    int max_scales[2] = {};
    if constexpr (IS_FP4) {
      max_scales[0] = fp4_scales.max_scales[first_weight_row()];
      max_scales[1] = fp4_scales.max_scales[first_weight_row() + 1];
    }
    const float* staged_scales = smem.x_scales[smem.pipeline.stage(iteration)];
    float x_scales[ROWS_PER_THREAD];
    PRAGMA_UNROLL
    for (int j = 0; j < ROWS_PER_THREAD; j++) {
      x_scales[j] = ROUNDS_X ? lone_row_scale : IS_SCALED ? staged_scales[tile_row(j)] : 1;
    }

    Accumulator acc = {};
    scheduler.for_each_stage(iteration, [&](int first_k_tile, int num_k_tiles) {
      const int stage = smem.pipeline.stage(iteration);
      const i64 x_operand = smem.x_descriptor(stage, first_k_tile);
      smem.pipeline.consumer_wait(iteration);
      if (!ROUNDS_X) {  // after cp.async
        fence_proxy_async();
      }
      if constexpr (IS_FP4) {
        const u8* scales = fp4_scales.blocks[0] + first_k_tile * SCALES_PER_K_TILE;
        const Fp4Stage weight = {smem.weight[stage], scales, max_scales, smem.e4m3_table};
        multiply_fp4_stage(acc, weight, x_operand, num_k_tiles);
      } else {
        multiply_stage(acc, smem.weight[stage], x_operand, num_k_tiles);
      }
      smem.pipeline.consumer_release(iteration);
    });

    if constexpr (IS_FP4) {
      scales = {E4m3Table::row_scale(max_scales[0]), E4m3Table::row_scale(max_scales[1])};
    } else {
      pair_adjacent_rows(acc);
    }
    const float2 bias = bf16x2_to_float2(packed_bias);
    PRAGMA_UNROLL
    for (int j = 0; j < ROWS_PER_THREAD; j++) {
      if (has_columns && tile_row(j) < tile.num_rows) {
        const u32 out_row = IS_ROUTED ? out_rows[j] : scheduler.out_row(tile, tile_row(j));
        const float first = acc[acc_index(j, 0)] * scales.x * x_scales[j] + bias.x;
        const float second = acc[acc_index(j, 1)] * scales.y * x_scales[j] + bias.y;
        epilogue.store((i64)out_row * (n / 2) + column / 2, first, second);
      }
    }
  });
}

extern "C" __global__ void __maxnreg__(MAX_REGISTERS) skinny_gemm(
    const __grid_constant__ TensorMap weight,  // [matrices * n, K]
    const u8* block_scales,                    // FP4: E8M0 [matrices * n, K / SCALE_BLOCK]
    const u8* row_scales,  // FP8: float32 [matrices * n]; FP4: E8M0, the largest of each row
    const bf16x2* bias,    // bfloat16 [num_matrices, n], or null
    int num_matrices,
    int n,  // even; for FP4, a multiple of BLOCK_N
    int num_k_tiles,
    const u8* x,  // [rows * groups, K], or with routing [pairs / pairs_per_x_row, K]
    int x_stride_bytes,
    const float* x_scales,  // one for each row of x, if that is FP8; for FP4, x is then reordered
    int m,        // the rows, at most BLOCK_M; with routing, the room in an expert's list of pairs
    void* out,    // [rows * groups or pairs, n], or half as wide after SwiGLU
    float limit,  // of SwiGLU, like the next two; 0 for no activation
    float alpha,
    float up_shift,
    const int* counts,  // [num_matrices] the pairs that each expert has; null without routing
    const int* pairs,   // [num_matrices, m] those pairs, each a row of out; null without routing
    const int* slots,   // [num_matrices] each expert's place in the stack; null if it is its id
    int pairs_per_x_row,
    int routes_ready_at_launch  // whether those three may be read before griddepcontrol.wait
) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  RowTile* row_tiles = (RowTile*)(shared_memory + sizeof(SharedStorage));
  const int thread = threadIdx.x;
  const int warp = warp_uniform(thread / WARP_SIZE);

  if (thread == WEIGHT_PRODUCER_WARP * WARP_SIZE) {
    // One lane announces TMA's bytes, and each producer of x arrives too.
    constexpr int PRODUCER_ARRIVALS = 1 + NUM_THREADS - FIRST_X_PRODUCER;
    smem.pipeline.init(PRODUCER_ARRIVALS, CONSUMER_WARPS);
    prefetch_tensormap(weight);
  }
  if (IS_FP4 && thread < WARPGROUP_SIZE) {
    smem.e4m3_table.fill(thread);
  }
  if (!routes_ready_at_launch) {
    griddepcontrol_wait();
  }
  if (IS_ROUTED && warp == 0) {
    list_row_tiles<BLOCK_M>(counts, num_matrices, row_tiles, smem.num_row_tiles);
  }
  __syncthreads();

  const int num_row_tiles = IS_ROUTED ? smem.num_row_tiles : num_matrices;
  const TileScheduler scheduler = {m,         n,     num_k_tiles, num_matrices, num_row_tiles,
                                   row_tiles, pairs, slots};
  const Input input = {x, x_stride_bytes, x_scales, pairs_per_x_row};
  if (warp < CONSUMER_WARPS) {
    const SwiGLU swiglu = {limit, alpha, up_shift};
    consumer(smem, scheduler, input, {(const float2*)row_scales, bias, swiglu, out});
  } else if (warp == WEIGHT_PRODUCER_WARP) {
    weight_producer(smem, scheduler, weight, block_scales, row_scales, thread % WARP_SIZE);
  } else if (!ROUNDS_X) {
    x_producer(smem, scheduler, input, thread - FIRST_X_PRODUCER);
  }
}
