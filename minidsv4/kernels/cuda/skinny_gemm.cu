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
// PDL. The weight does not depend on earlier kernels, so the pipeline fills while they still run.
// The next kernel may start only after they have ended. That is why the routes are complete at
// launch if another GEMM has run since they were made.
//
// The launcher defines:
//   WEIGHT_BITS       16, 8 or 4
//   BLOCK_M, BLOCK_N
//   BOXES_PER_STAGE
//   SCALE_COPY_BYTES  for FP4: 4, 8 or 16, which divides the scales of a row and of a stage
//   FLOAT32_OUTPUT

#include "fp4_to_fp8.cuh"
#include "gemm_common.cuh"
#include "pipeline.cuh"

constexpr bool IS_FP4 = WEIGHT_BITS == 4;
constexpr bool IS_ROUTED = IS_FP4;
constexpr bool IS_SCALED = WEIGHT_BITS < 16;

// A *k tile* is SWIZZLE_BYTES of a row of x, and a box is as many bytes of a weight row.
constexpr int K_TILES_PER_BOX = IS_FP4 ? 2 : 1;
constexpr int K_TILES_PER_STAGE = BOXES_PER_STAGE * K_TILES_PER_BOX;
constexpr int SCALES_PER_STAGE = K_TILES_PER_STAGE * SCALES_PER_K_TILE;

constexpr int CONSUMER_WARPGROUPS = (BLOCK_N + WGMMA_M - 1) / WGMMA_M;
constexpr int CONSUMER_WARPS = CONSUMER_WARPGROUPS * WARPGROUP_SIZE / WARP_SIZE;
constexpr int WEIGHT_PRODUCER_WARP = CONSUMER_WARPS;
constexpr int FIRST_X_PRODUCER = (WEIGHT_PRODUCER_WARP + 1) * WARP_SIZE;
constexpr int X_PRODUCER_THREADS = 2 * WARP_SIZE;
constexpr int NUM_THREADS = FIRST_X_PRODUCER + X_PRODUCER_THREADS;
constexpr int MAX_REGISTERS = BLOCK_M > 64 ? 144 : BLOCK_M > 8 ? 104 : 88;

static_assert(BLOCK_M % 8 == 0 && BLOCK_N % 8 == 0, "the swizzle repeats after eight rows");
static_assert(!IS_FP4 || BLOCK_N == WGMMA_M || BLOCK_N == 2 * WGMMA_M);

struct __align__(1024) Stage {
  u8 weight[BOXES_PER_STAGE][BLOCK_N * SWIZZLE_BYTES];
  u8 x[K_TILES_PER_STAGE][BLOCK_M * SWIZZLE_BYTES];
};

// A consumer that loaded these itself would stall at the start of every tile.
struct __align__(16) StageScales {
  u8 blocks[IS_FP4 ? BLOCK_N : 1][IS_FP4 ? SCALES_PER_STAGE : CHUNK_BYTES];
  // These two come only with a tile's first stage.
  u8 largest_blocks[IS_FP4 ? BLOCK_N : CHUNK_BYTES];
  float x[BLOCK_M];
};

// The rest of the SM's shared memory is for the small kernels that run meanwhile.
constexpr int SHARED_BUDGET = 204 * 1024;
constexpr int STAGES = SHARED_BUDGET / (sizeof(Stage) + sizeof(StageScales));

// The list of row tiles follows it in shared memory.
struct SharedStorage {
  Stage stages[STAGES];
  u8 past_last_box[(CONSUMER_WARPGROUPS * WGMMA_M - BLOCK_N) * SWIZZLE_BYTES + CHUNK_BYTES];
  StageScales scales[STAGES];
  E4m3Table e4m3_table;
  Pipeline<STAGES> pipeline;
  int num_row_tiles;
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));
EXPORT_TO_HOST(shared_bytes_per_tile, sizeof(RowTile));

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

  // Calls visit(row tile, first row of the matrix) for each of this CTA's tiles.
  template <class Visitor>
  DEVICE void for_each_tile(Visitor visit) const {
    const int num_n_tiles = cdiv(n, BLOCK_N);
    PRAGMA_NO_UNROLL
    for (u32 index = blockIdx.x; index < num_row_tiles * num_n_tiles; index += gridDim.x) {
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

// Lane i loads box i of each stage, and the FP4 scales of every 32nd weight row.
DEVICE void weight_producer(SharedStorage& smem, const TileScheduler& scheduler,
                            const TensorMap& weight, const u8* scales, const u8* max_scales,
                            int lane) {
  const int scales_per_row = scheduler.num_k_tiles * SCALES_PER_K_TILE;
  int iteration = 0;
  scheduler.for_each_tile([&](RowTile tile, int first_n) {
    const int first_row = scheduler.matrix_start(tile) + first_n;
    scheduler.for_each_stage(iteration, [&](int first_k_tile, int num_k_tiles) {
      const int stage = smem.pipeline.stage(iteration);
      const int first_box = first_k_tile / K_TILES_PER_BOX;
      const int num_boxes = cdiv(num_k_tiles, K_TILES_PER_BOX);
      smem.pipeline.producer_acquire(iteration);
      if (lane == 0) {
        smem.pipeline.producer_expect_tx(iteration, num_boxes * BLOCK_N * SWIZZLE_BYTES);
      }
      __syncwarp();
      if (lane < num_boxes) {
        // The weight is read once, so it should not push activations and code out of the L2 cache.
        cp_async_bulk_tensor_2d_evict_first(smem.stages[stage].weight[lane], weight,
                                            (first_box + lane) * SWIZZLE_BYTES, first_row,
                                            smem.pipeline.full_barrier(iteration));
      }
      if constexpr (IS_FP4) {
        const u8* src = scales + (i64)first_row * scales_per_row + first_k_tile * SCALES_PER_K_TILE;
        PRAGMA_UNROLL
        for (int round = 0; round < BLOCK_N / WARP_SIZE; round++) {
          const int row = round * WARP_SIZE + lane;
          PRAGMA_UNROLL
          for (int i = 0; i < SCALES_PER_STAGE; i += SCALE_COPY_BYTES) {
            if (i < num_k_tiles * SCALES_PER_K_TILE) {
              cp_async_ca<SCALE_COPY_BYTES>(smem.scales[stage].blocks[row] + i,
                                            src + row * scales_per_row + i);
            }
          }
        }
        if (first_k_tile == 0 && 4 * lane < BLOCK_N) {
          cp_async_ca<4>(smem.scales[stage].largest_blocks + 4 * lane,
                         max_scales + first_row + 4 * lane);
        }
        smem.pipeline.producer_commit_cp_async(iteration);
      }
    });
  });
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  cp_async_wait_all();
}

// In one *pass*, each thread copies one chunk of each k tile.
DEVICE void x_producer(SharedStorage& smem, const TileScheduler& scheduler, const u8* x,
                       int x_stride_bytes, const float* x_scales, int pairs_per_x_row,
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
      const u32 out_row = scheduler.out_row(tile, first_row + pass * ROWS_PER_PASS);
      x_rows[pass] = IS_ROUTED ? out_row / pairs_per_x_row : out_row;
    }
    griddepcontrol_wait();
    scheduler.for_each_stage(iteration, [&](int first_k_tile, int num_k_tiles) {
      Stage& stage = smem.stages[smem.pipeline.stage(iteration)];
      StageScales& scales = smem.scales[smem.pipeline.stage(iteration)];
      const u32 offset = first_k_tile * SWIZZLE_BYTES + chunk * CHUNK_BYTES;
      smem.pipeline.producer_acquire(iteration);
      PRAGMA_UNROLL
      for (int pass = 0; pass < PASSES; pass++) {
        const int row = first_row + pass * ROWS_PER_PASS;
        const u8* src = x + (x_rows[pass] * x_stride_bytes + offset);
        PRAGMA_UNROLL
        for (int k_tile = 0; k_tile < K_TILES_PER_STAGE; k_tile++) {
          cp_async_cg(stage.x[k_tile] + swizzled_offset(row, chunk), src + k_tile * SWIZZLE_BYTES,
                      row < tile.num_rows && k_tile < num_k_tiles);
        }
        if (IS_SCALED && first_k_tile == 0 && chunk == 0) {
          cp_async_ca<sizeof(float)>(scales.x + row, x_scales + x_rows[pass]);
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
DEVICE void multiply_stage(Accumulator& acc, const Stage& stage, int num_k_tiles) {
  const int warpgroup = warp_uniform(threadIdx.x / WARPGROUP_SIZE);
  i64 weight = make_descriptor(stage.weight[0] + warpgroup * WGMMA_M * SWIZZLE_BYTES);
  i64 x = make_descriptor(stage.x[0]);
  fence_accumulator(acc);
  PRAGMA_NO_UNROLL
  for (int k_tile = 0; k_tile < num_k_tiles; k_tile++) {
    wgmma_fence();
    PRAGMA_UNROLL
    for (int offset = 0; offset < SWIZZLE_BYTES; offset += WGMMA_K_BYTES) {
      wgmma_ss<BLOCK_M, IS_SCALED>(acc, advance_descriptor(weight, offset),
                                   advance_descriptor(x, offset));
    }
    weight = advance_descriptor(weight, sizeof(stage.weight[0]));
    x = advance_descriptor(x, sizeof(stage.x[0]));
  }
  wgmma_commit_and_wait();
  fence_accumulator(acc);
}

// FP4 weights go through registers. A row's last box may have only one k tile.
template <int K_TILES>
DEVICE void multiply_fp4_box(Accumulator& acc, const SharedStorage& smem, int stage, int box,
                             const int (&max_scales)[2]) {
  const int t = threadIdx.x % 4;
  const int first_k_tile = box * K_TILES_PER_BOX;
  WeightFragments fragments[K_TILES];
  PRAGMA_UNROLL
  for (int i = 0; i < K_TILES; i++) {
    PRAGMA_UNROLL
    for (int row_half = 0; row_half < 2; row_half++) {
      const int row = first_weight_row() + row_half;
      const int block = i * SCALES_PER_K_TILE + t;  // of the box
      const u8* codes = smem.stages[stage].weight[box] + swizzled_offset(row, block);
      const int scale = smem.scales[stage].blocks[row][first_k_tile * SCALES_PER_K_TILE + block];
      smem.e4m3_table.convert(fragments[i], row_half, *(const uint4*)codes, scale,
                              max_scales[row_half]);
    }
  }
  PRAGMA_UNROLL
  for (int i = 0; i < K_TILES; i++) {
    fence_fragments(fragments[i]);
  }

  fence_accumulator(acc);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int i = 0; i < K_TILES; i++) {
    const i64 x = make_descriptor(smem.stages[stage].x[first_k_tile + i]);
    PRAGMA_UNROLL
    for (int step = 0; step < WGMMAS_PER_K_TILE; step++) {
      wgmma_e4m3_rs<BLOCK_M>(acc, fragments[i][step], advance_descriptor(x, step * WGMMA_K_BYTES));
    }
  }
  wgmma_commit_and_wait();
  fence_accumulator(acc);
}

DEVICE void multiply_fp4_stage(Accumulator& acc, const SharedStorage& smem, int stage,
                               int num_k_tiles, const int (&max_scales)[2]) {
  const int num_full_boxes = num_k_tiles / K_TILES_PER_BOX;
  PRAGMA_NO_UNROLL
  for (int box = 0; box < num_full_boxes; box++) {
    multiply_fp4_box<K_TILES_PER_BOX>(acc, smem, stage, box, max_scales);
  }
  if (num_k_tiles % K_TILES_PER_BOX) {
    multiply_fp4_box<1>(acc, smem, stage, num_full_boxes, max_scales);
  }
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

DEVICE void consumer(SharedStorage& smem, const TileScheduler& scheduler,
                     const Epilogue& epilogue) {
  const int n = scheduler.n;
  const int t = threadIdx.x % 4;
  auto tile_row = [&](int j) { return 2 * t + acc_column(acc_index(j, 0)); };
  int iteration = 0;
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

    smem.pipeline.consumer_wait(iteration);
    const StageScales& first_scales = smem.scales[smem.pipeline.stage(iteration)];
    int max_scales[2] = {};
    if constexpr (IS_FP4) {
      max_scales[0] = first_scales.largest_blocks[first_weight_row()];
      max_scales[1] = first_scales.largest_blocks[first_weight_row() + 1];
    }
    float x_scales[ROWS_PER_THREAD];
    PRAGMA_UNROLL
    for (int j = 0; j < ROWS_PER_THREAD; j++) {
      x_scales[j] = IS_SCALED ? first_scales.x[tile_row(j)] : 1;
    }

    Accumulator acc = {};
    scheduler.for_each_stage(iteration, [&](int, int num_k_tiles) {
      const int stage = smem.pipeline.stage(iteration);
      smem.pipeline.consumer_wait(iteration);
      fence_proxy_async();
      if constexpr (IS_FP4) {
        multiply_fp4_stage(acc, smem, stage, num_k_tiles, max_scales);
      } else {
        multiply_stage(acc, smem.stages[stage], num_k_tiles);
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
    const u8* x,  // [rows * groups, K], or with routing [pairs / pairs_per_x_row, K], reordered
    int x_stride_bytes,
    const float* x_scales,  // one for each row of x, if it is FP8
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
    // One lane announces TMA's bytes, and each thread that uses cp.async arrives too.
    constexpr int PRODUCER_ARRIVALS = 1 + X_PRODUCER_THREADS + (IS_FP4 ? WARP_SIZE : 0);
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
  if (warp < CONSUMER_WARPS) {
    const SwiGLU swiglu = {limit, alpha, up_shift};
    consumer(smem, scheduler, {(const float2*)row_scales, bias, swiglu, out});
  } else if (warp == WEIGHT_PRODUCER_WARP) {
    weight_producer(smem, scheduler, weight, block_scales, row_scales, thread % WARP_SIZE);
  } else {
    const int x_thread = thread - FIRST_X_PRODUCER;
    x_producer(smem, scheduler, x, x_stride_bytes, x_scales, pairs_per_x_row, x_thread);
  }
}
