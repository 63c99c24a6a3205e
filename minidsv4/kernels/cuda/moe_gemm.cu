// out = activation(x · weightᵀ + bias) for many FP8 rows and a stack of MXFP4 experts, on the FP8
// tensor cores.
//
// Tiling. A persistent kernel: the CTAs take tiles of up to BLOCK_M of one expert's rows and
// BLOCK_N weight rows in turn. One producer warpgroup loads BLOCK_K channels for each pipeline
// stage, with cp.async because the rows of x are gathered. Two consumer warpgroups take 64 weight
// rows each, and convert them as fp4_to_fp8.cuh describes. x is wgmma's B operand, so a tile that is
// not full costs only the 64-row *slices* that it uses, and a large BLOCK_M spreads the cost of the
// conversion. The sums are those of skinny_gemm.cu, bit for bit.
//
// The launcher defines BLOCK_M, HAS_SWIGLU, HAS_BIAS and PAIRS_PER_X_ROW.

#include "fp4_to_fp8.cuh"
#include "gemm_common.cuh"
#include "pipeline.cuh"

constexpr int CONSUMER_WARPGROUPS = 2;
constexpr int CONSUMER_THREADS = CONSUMER_WARPGROUPS * WARPGROUP_SIZE;
constexpr int NUM_THREADS = CONSUMER_THREADS + WARPGROUP_SIZE;
constexpr int CONSUMER_REGISTERS = 208;
constexpr int PRODUCER_REGISTERS = 88;

constexpr int BLOCK_N = CONSUMER_WARPGROUPS * WGMMA_M;  // the weights are wgmma's A operand
constexpr int BLOCK_K = SWIZZLE_BYTES;
constexpr int STAGES = 5;
constexpr int SLICE_ROWS = 64;
constexpr int ACC_PER_SLICE = WGMMA_M * SLICE_ROWS / WARPGROUP_SIZE;
static_assert(BLOCK_M == 4 * SLICE_ROWS, "a full tile is the widest wgmma");

struct __align__(8) RowInfo {
  int out_row;
  float x_scale;
};

// What the producer hands to the consumers once for each tile.
struct __align__(16) TileInfo {
  RowInfo rows[BLOCK_M];
  u8 max_scales[BLOCK_N];  // E8M0
};

// The list of row tiles follows it in shared memory.
struct SharedStorage {
  u8 x[STAGES][BLOCK_M * BLOCK_K];  // swizzled
  u8 weight[STAGES][BLOCK_N][BLOCK_K / 2];
  u8 scales[STAGES][BLOCK_N][SCALES_PER_K_TILE];
  // Tiles use these in turn. They need no barrier, because a tile has more k tiles than there are
  // stages: by the time that the producer has loaded it, the consumers have left the one before.
  TileInfo tile_infos[2];
  E4m3Table e4m3_table;
  Pipeline<STAGES> pipeline;
  int num_row_tiles;
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));
EXPORT_TO_HOST(shared_bytes_per_tile, sizeof(RowTile));

// Producer and consumers walk through the same tiles in the same order.
struct TileScheduler {
  SharedStorage& smem;
  const RowTile* row_tiles;
  int num_n_tiles;
  int num_k_tiles;

  // Calls visit(row tile, first weight row, tile info, first pipeline iteration) for each of this
  // CTA's tiles.
  template <class Visitor>
  DEVICE void for_each_tile(Visitor visit) const {
    int wave = 0;
    for (int index = blockIdx.x; index < smem.num_row_tiles * num_n_tiles; index += gridDim.x) {
      visit(row_tiles[index / num_n_tiles], index % num_n_tiles * BLOCK_N,
            smem.tile_infos[wave % 2], wave * num_k_tiles);
      wave++;
    }
  }
};

// Converts the thread's block of weight rows `weight_row` and the next, for each wgmma of a stage.
// `t` is the lane's place in its quad.
DEVICE void load_weight_fragments(WeightFragments& fragments, const SharedStorage& smem, int stage,
                                  int weight_row, int t, const int (&max_scales)[2]) {
  PRAGMA_UNROLL
  for (int row_half = 0; row_half < 2; row_half++) {
    const uint4 block = ((const uint4*)smem.weight[stage][weight_row + row_half])[t];
    const int scale = smem.scales[stage][weight_row + row_half][t];
    const uint2 table_row = smem.e4m3_table.row_for(scale, max_scales[row_half]);
    convert_block(fragments, row_half, block, table_row);
  }
  fence_fragments(fragments);
}

// Adds one stage's products, and waits for them.
template <int SLICES>
DEVICE void wgmma_stage(float (&acc)[SLICES * ACC_PER_SLICE], const WeightFragments& weight,
                        const u8* x_tile) {
  const i64 x = make_descriptor(x_tile);
  fence_proxy_async();
  fence_accumulator(acc);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int step = 0; step < WGMMAS_PER_K_TILE; step++) {
    if constexpr (SLICES * SLICE_ROWS == BLOCK_M) {
      wgmma_e4m3_rs<BLOCK_M>(acc, weight[step], advance_descriptor(x, step * WGMMA_K_BYTES));
    } else {
      PRAGMA_UNROLL
      for (int slice = 0; slice < SLICES; slice++) {
        const i64 x_slice = advance_descriptor(x, slice * SLICE_ROWS * BLOCK_K);
        wgmma_e4m3_rs<SLICE_ROWS>(acc + slice * ACC_PER_SLICE, weight[step],
                                  advance_descriptor(x_slice, step * WGMMA_K_BYTES));
      }
    }
  }
  wgmma_commit_and_wait();
  fence_accumulator(acc);
}

// Where a tile's results go, and what happens to them on the way.
struct Output {
  u8* out;
  int n;
  int first_n;
  int num_rows;
  SwiGLU swiglu;
  const bf16x2* bias;  // the expert's
};

// Applies the scales, the bias and the activation, and stores straight from the registers.
template <int SLICES>
DEVICE void epilogue(const float (&acc)[SLICES * ACC_PER_SLICE], const TileInfo& info,
                     const Output& output, int weight_row, int t, const int (&max_scales)[2]) {
  const float scales[] = {E4m3Table::row_scale(max_scales[0]), E4m3Table::row_scale(max_scales[1])};
  const int column_x2 = (output.first_n + weight_row) / 2;
  const float2 bias = bf16x2_to_float2(HAS_BIAS ? output.bias[column_x2] : 0);
  // Two adjacent columns give one bfloat16 through SwiGLU, or else two.
  constexpr int X2_BYTES = HAS_SWIGLU ? sizeof(bf16) : sizeof(bf16x2);
  u8* out_column = output.out + column_x2 * X2_BYTES;

  PRAGMA_UNROLL
  for (int j = 0; j < SLICES * ACC_PER_SLICE / 2; j++) {
    // acc[i] and acc[i + 2] are the thread's two weight rows, for the tile's row 2t + row_offset.
    const int i = acc_index(j, 0);
    const int row_offset = acc_column(i);
    const RowInfo row = (info.rows + 2 * t)[row_offset];
    const float first = acc[i] * scales[0] * row.x_scale + bias.x;
    const float second = acc[i + 2] * scales[1] * row.x_scale + bias.y;
    const bf16x2 result =
        HAS_SWIGLU ? cvt_bf16x2(output.swiglu(first, second), 0) : cvt_bf16x2(first, second);
    u8* dst = out_column + (i64)row.out_row * (output.n / 2 * X2_BYTES);
    // Behind a branch, each store would hold up the next.
    st_global_if_less<X2_BYTES>(dst, result, row_offset, output.num_rows - 2 * t);
  }
}

// One tile, of whose rows the first SLICES * SLICE_ROWS are computed.
template <int SLICES>
DEVICE void consume_tile(SharedStorage& smem, const TileInfo& info, int first_iteration,
                         int num_k_tiles, const Output& output) {
  // The thread's two rows of A are adjacent weight rows, so that it has a gate and its up.
  const int weight_row = threadIdx.x / 4 * 2;
  const int t = threadIdx.x % 4;
  float acc[SLICES * ACC_PER_SLICE] = {};

  // The largest scales arrive with the tile's first stage.
  smem.pipeline.consumer_wait(first_iteration);
  const int max_scales[] = {info.max_scales[weight_row], info.max_scales[weight_row + 1]};

  // While one warpgroup converts, the other keeps the tensor cores busy. Converting ahead would
  // need a second set of fragments, guarded as in skinny_gemm.cu: a running wgmma reads its own.
  const int end_iteration = first_iteration + num_k_tiles;
  for (int iteration = first_iteration; iteration < end_iteration; iteration++) {
    const int stage = smem.pipeline.stage(iteration);
    smem.pipeline.consumer_wait(iteration);
    WeightFragments weight;
    load_weight_fragments(weight, smem, stage, weight_row, t, max_scales);
    wgmma_stage<SLICES>(acc, weight, smem.x[stage]);
    smem.pipeline.consumer_release(iteration);
  }
  epilogue<SLICES>(acc, info, output, weight_row, t, max_scales);
}

DEVICE void consumer(SharedStorage& smem, const TileScheduler& scheduler, const bf16x2* bias,
                     u8* out, int n, SwiGLU swiglu) {
  scheduler.for_each_tile([&](RowTile tile, int first_n, const TileInfo& info, int iteration) {
    const int num_slices = warp_uniform((tile.num_rows + SLICE_ROWS - 1) / SLICE_ROWS);
    const Output output = {out, n, first_n, tile.num_rows, swiglu, bias + tile.expert * n / 2};
    if (num_slices == 1) {
      consume_tile<1>(smem, info, iteration, scheduler.num_k_tiles, output);
    } else if (num_slices == 2) {
      consume_tile<2>(smem, info, iteration, scheduler.num_k_tiles, output);
    } else if (num_slices == 3) {
      consume_tile<3>(smem, info, iteration, scheduler.num_k_tiles, output);
    } else {
      consume_tile<4>(smem, info, iteration, scheduler.num_k_tiles, output);
    }
  });
}

// In one *pass*, each producer thread copies one chunk.
constexpr int X_CHUNKS = BLOCK_K / CHUNK_BYTES;  // of a row in a stage
constexpr int X_ROWS_PER_PASS = WARPGROUP_SIZE / X_CHUNKS;
constexpr int X_PASSES = BLOCK_M / X_ROWS_PER_PASS;
constexpr int WEIGHT_CHUNKS = BLOCK_K / 2 / CHUNK_BYTES;
constexpr int WEIGHT_ROWS_PER_PASS = WARPGROUP_SIZE / WEIGHT_CHUNKS;
constexpr int WEIGHT_PASSES = BLOCK_N / WEIGHT_ROWS_PER_PASS;

// Where a producer thread's copies of a tile's first k tile come from.
struct CopySources {
  const u8* weight;  // in the first pass
  const u8* scales;  // the thread has one weight row's
  const u8* x;
  u32 x_offsets[X_PASSES];
};

DEVICE void load_stage(SharedStorage& smem, int iteration, const CopySources& src, int k_tile,
                       int k, int num_rows, int thread) {
  const int stage = smem.pipeline.stage(iteration);
  smem.pipeline.producer_acquire(iteration);
  PRAGMA_UNROLL
  for (int pass = 0; pass < WEIGHT_PASSES; pass++) {
    // Each `/ 2` turns FP4 channels into bytes.
    cp_async_cg(smem.weight[stage][WEIGHT_ROWS_PER_PASS * pass] + thread * CHUNK_BYTES,
                src.weight + (WEIGHT_ROWS_PER_PASS / 2 * pass * k + BLOCK_K / 2 * k_tile));
  }
  cp_async_ca<SCALES_PER_K_TILE>(smem.scales[stage][thread],
                                 src.scales + SCALES_PER_K_TILE * k_tile);
  PRAGMA_UNROLL
  for (int pass = 0; pass < X_PASSES; pass++) {
    u8* first_pass_dst = smem.x[stage] + swizzled_offset(thread / X_CHUNKS, thread % X_CHUNKS);
    cp_async_cg(first_pass_dst + pass * X_ROWS_PER_PASS * BLOCK_K,
                src.x + BLOCK_K * k_tile + src.x_offsets[pass], X_ROWS_PER_PASS * pass < num_rows);
  }
  smem.pipeline.producer_commit_cp_async(iteration);
}

DEVICE void producer(SharedStorage& smem, const TileScheduler& scheduler, const u8* weight,
                     const u8* scales, const u8* max_scales, int n, int k, const u8* x,
                     const float* x_scales, int capacity, const int* pairs, const int* slots,
                     int thread) {
  scheduler.for_each_tile([&](RowTile tile, int first_n, TileInfo& info, int iteration) {
    const i64 first_row = (i64)(slots ? slots[tile.expert] : tile.expert) * n + first_n;
    const int* tile_pairs = pairs + (i64)tile.expert * capacity + tile.first_row;
    // Rows past the tile's end repeat its last.
    auto pair_of = [&](int row) { return tile_pairs[min(row, tile.num_rows - 1)]; };

    CopySources src;
    src.weight = weight + (first_row + thread / WEIGHT_CHUNKS) * (k / 2) +
                 thread % WEIGHT_CHUNKS * CHUNK_BYTES;
    src.scales = scales + (first_row + thread) * (k / SCALE_BLOCK);
    src.x = x;

    // All loads are issued before any is used, so that their latencies overlap.
    u32 x_pairs[X_PASSES];
    PRAGMA_UNROLL
    for (int pass = 0; pass < X_PASSES; pass++) {
      x_pairs[pass] = pair_of(X_ROWS_PER_PASS * pass + thread / X_CHUNKS);
    }
    constexpr int ROWS_PER_THREAD = BLOCK_M / WARPGROUP_SIZE;
    RowInfo rows[ROWS_PER_THREAD];
    PRAGMA_UNROLL
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      rows[i].out_row = pair_of(thread + WARPGROUP_SIZE * i);
    }
    PRAGMA_UNROLL
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      rows[i].x_scale = x_scales[rows[i].out_row / PAIRS_PER_X_ROW];
    }
    PRAGMA_UNROLL
    for (int pass = 0; pass < X_PASSES; pass++) {
      src.x_offsets[pass] = x_pairs[pass] / PAIRS_PER_X_ROW * k + thread % X_CHUNKS * CHUNK_BYTES;
    }

    if (thread < BLOCK_N / CHUNK_BYTES) {
      cp_async_cg(info.max_scales + CHUNK_BYTES * thread,
                  max_scales + first_row + CHUNK_BYTES * thread);
    }
    // Only the epilogue needs `rows`, so the first stages do not wait for their loads. The arrivals
    // of the later stages publish them.
    constexpr int EARLY_K_TILES = STAGES - 1;
    for (int k_tile = 0; k_tile < EARLY_K_TILES; k_tile++) {
      load_stage(smem, iteration + k_tile, src, k_tile, k, tile.num_rows, thread);
    }
    PRAGMA_UNROLL
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
      info.rows[thread + WARPGROUP_SIZE * i] = rows[i];
    }
    __threadfence_block();
    for (int k_tile = EARLY_K_TILES; k_tile < scheduler.num_k_tiles; k_tile++) {
      load_stage(smem, iteration + k_tile, src, k_tile, k, tile.num_rows, thread);
    }
  });
  griddepcontrol_launch_dependents();
  cp_async_wait_all();
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) moe_gemm(
    const u8* weight,       // E2M1 [num_experts, n, k]
    const u8* scales,       // E8M0 [num_experts, n, k / SCALE_BLOCK]
    const u8* max_scales,   // E8M0 [num_experts, n] the largest of each row
    const bf16x2* bias,     // bfloat16 [num_experts, n], if HAS_BIAS
    int n,                  // a multiple of BLOCK_N
    int k,                  // a multiple of BLOCK_K, and more than STAGES * BLOCK_K
    const u8* x,            // E4M3 [pairs / PAIRS_PER_X_ROW, k], reordered
    const float* x_scales,  // one for each row of x
    int capacity,
    u8* out,      // bfloat16 [pairs, n], or [pairs, n / 2] if HAS_SWIGLU
    float limit,  // of SwiGLU, like the next two
    float alpha,
    float up_shift,
    const int* counts,  // [num_experts] the pairs that each has
    int num_experts,
    const int* pairs,  // [num_experts, capacity] those pairs, each a row of out
    const int* slots   // [num_experts] each one's place in the stack; null if they are in order
) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  RowTile* row_tiles = (RowTile*)(shared_memory + sizeof(SharedStorage));
  const int thread = threadIdx.x % WARPGROUP_SIZE;
  const int warpgroup = warp_uniform(threadIdx.x / WARPGROUP_SIZE);
  const TileScheduler scheduler = {smem, row_tiles, n / BLOCK_N, k / BLOCK_K};

  // Each warpgroup does one part of the set-up.
  if (threadIdx.x == CONSUMER_THREADS) {
    smem.pipeline.init(WARPGROUP_SIZE, CONSUMER_THREADS / WARP_SIZE);
  }
  if (warpgroup == 1) {
    smem.e4m3_table.fill(thread);
  }
  griddepcontrol_wait();
  if (threadIdx.x < WARP_SIZE) {
    list_row_tiles<BLOCK_M>(counts, num_experts, row_tiles, smem.num_row_tiles);
  }
  __syncthreads();

  if (warpgroup < CONSUMER_WARPGROUPS) {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    consumer(smem, scheduler, bias, out, n, {limit, alpha, up_shift});
  } else {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    producer(smem, scheduler, weight, scales, max_scales, n, k, x, x_scales, capacity, pairs,
             slots, thread);
  }
}
