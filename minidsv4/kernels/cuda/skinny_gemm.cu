// out = activation(x · weightᵀ + bias) for a few bfloat16 rows, at the speed of memory. The weight
// is bfloat16, FP8 with a scale for each row, or a stack of MXFP4 experts.
//
// Tiling. A persistent kernel: the CTAs take tiles of BLOCK_M rows of x and BLOCK_N weight rows in
// turn. With so few rows all the time goes into reading the weight, so nearly all of an SM's shared
// memory is one deep pipeline of loads, which runs on from tile to tile. The warps are specialised:
//   - one producer loads the weight with TMA, in swizzled boxes of BLOCK_N rows and BOX_BYTES;
//   - three producers load the rows of x, with one bulk copy for each row and stage;
//   - eight consumers dequantise in registers and run mma.sync. WARPS_N of them lie side by side
//     along N, and WARPS_K such groups split K. The epilogue adds their sums in shared memory.
// The weight is mma's A operand and x its B operand, so that x is padded only to 8 rows. The order
// of K in a sum is free, so a lane reads 16 adjacent bytes of a weight row, and the channels of x
// that go with them, without any shuffle.
//
// PDL. The weight does not depend on earlier kernels, so the pipeline fills while they still run.
// The next kernel may start only after they have ended. That is why the routes are complete at
// launch if another GEMM has run since they were made.
//
// The launcher defines:
//   WEIGHT_BITS                 16, 8 or 4
//   BLOCK_M, BLOCK_N
//   BOX_BYTES, BOXES_PER_STAGE  their product is BLOCK_K, in bytes of a weight row
//   ENDS_WITH_HALF_BOX          whether a weight row's last box is only half full
//   MAX_TILE_ROWS               at least min(m, BLOCK_M); fewer rows leave room for more stages

#include "dequantize.cuh"
#include "gemm_common.cuh"
#include "pipeline.cuh"

constexpr bool IS_FP8 = WEIGHT_BITS == 8;
constexpr bool IS_FP4 = WEIGHT_BITS == 4;
constexpr bool IS_ROUTED = IS_FP4;
constexpr int EXPANSION = 16 / WEIGHT_BITS;  // bytes of x for each byte of a weight row

constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;
constexpr int WEIGHT_PRODUCER_WARP = CONSUMER_WARPS;
constexpr int FIRST_X_PRODUCER_WARP = WEIGHT_PRODUCER_WARP + 1;
constexpr int X_PRODUCER_WARPS = 3;
constexpr int NUM_THREADS = (FIRST_X_PRODUCER_WARP + X_PRODUCER_WARPS) * WARP_SIZE;
constexpr int MAX_REGISTERS = BLOCK_M > 8 ? 120 : 96;
constexpr int EPILOGUE_BARRIER = 1;  // a named barrier of the consumers

// A consumer warp's share of a tile, in fragments of 16 weight rows and of 8 rows of x.
constexpr int N_FRAGMENTS = 2;
constexpr int M_FRAGMENTS = BLOCK_M / 8;
constexpr int WARP_N = 16 * N_FRAGMENTS;
constexpr int WARPS_N = BLOCK_N / WARP_N;
constexpr int WARPS_K = CONSUMER_WARPS / WARPS_N;

// In one *step* along K, the four lanes of a quad read one chunk each of a weight row. A chunk of
// MXFP4 is one block, so it has one scale.
constexpr int CHUNKS_PER_STEP = 4;
constexpr int STEP_BYTES = CHUNKS_PER_STEP * CHUNK_BYTES;
constexpr int STEPS_PER_BOX = BOX_BYTES / STEP_BYTES;
constexpr int STEPS_PER_STAGE = BOXES_PER_STAGE * STEPS_PER_BOX;

static_assert(BOX_BYTES == SWIZZLE_BYTES);
static_assert(BLOCK_M % 8 == 0 && BLOCK_M <= WARP_SIZE, "each lane looks up one output row");
static_assert(STEPS_PER_STAGE % WARPS_K == 0);
static_assert(WARPS_N * WARP_N == BLOCK_N && WARPS_N * WARPS_K == CONSUMER_WARPS);

// Dequantised values are left too small, and the epilogue's ACC_SCALE makes up for it. FP4 values
// are 2^64 too small, which leaves room for scales from 2^-60 to 2^65. FP8 values stay raw, and x,
// which has fewer values, makes up for 2^90 of their 2^120.
constexpr int FP4_SHIFT = 64;
constexpr int FP8_X_SHIFT = 90;
constexpr int FP8_SHIFT = E4M3_RAW_SHIFT - FP8_X_SHIFT;
constexpr float pow2(int exponent) { return exponent == 0 ? 1 : 2 * pow2(exponent - 1); }
constexpr int QUANTIZED_SHIFT = IS_FP4 ? FP4_SHIFT : FP8_SHIFT;
constexpr float ACC_SCALE = WEIGHT_BITS == 16 ? 1 : pow2(QUANTIZED_SHIFT);

// Shared memory holds a SharedStorage, then the stages of x, then the list of row tiles. Rows of x
// and of `partial_sums` are padded by 16 bytes against bank conflicts.
template <int NUM_STAGES>
struct SharedStorageOf {
  u8 weight[NUM_STAGES][BOXES_PER_STAGE][BLOCK_N * BOX_BYTES];
  // Only FP4 has scales here. Two rows keep what follows aligned.
  u8 scales[NUM_STAGES][BOXES_PER_STAGE][IS_FP4 ? BLOCK_N : 2][BOX_BYTES / CHUNK_BYTES];
  float partial_sums[WARPS_K][BLOCK_M][BLOCK_N + 4];
  Pipeline<NUM_STAGES> pipeline;
  alignas(16) int num_row_tiles;
};

constexpr int X_ROW_PITCH = BOXES_PER_STAGE * BOX_BYTES * EXPANSION + 16;
constexpr int MAX_X_STAGE_BYTES = MAX_TILE_ROWS * X_ROW_PITCH;

// The rest of the SM's shared memory is for the small kernels that run meanwhile.
constexpr int SHARED_BUDGET = 204 * 1024;
constexpr int STAGE_BYTES =
    sizeof(SharedStorageOf<2>) - sizeof(SharedStorageOf<1>) + MAX_X_STAGE_BYTES;
constexpr int STAGES_IN_BUDGET =
    (SHARED_BUDGET - sizeof(SharedStorageOf<1>::partial_sums)) / STAGE_BYTES;
constexpr int STAGES = STAGES_IN_BUDGET > 2 ? STAGES_IN_BUDGET : 2;
using SharedStorage = SharedStorageOf<STAGES>;

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage) + STAGES * MAX_X_STAGE_BYTES);
EXPORT_TO_HOST(shared_bytes_per_tile, sizeof(RowTile));

// The stages of x, each [min(m, BLOCK_M), X_ROW_PITCH].
struct XStages {
  u8* start;
  int stage_bytes;

  DEVICE u8* row(int stage, int row) const {
    return start + stage * stage_bytes + row * X_ROW_PITCH;
  }
};

// The length of a weight row, in three units.
struct KExtent {
  int num_boxes;
  int num_k_tiles;  // of BLOCK_K, one for each pipeline iteration
  int num_steps;
};

// Every warp walks through the same tiles in the same order.
struct TileScheduler {
  int m;
  int num_n_tiles;
  int num_tiles;
  const RowTile* row_tiles;
  const int* pairs;
  const int* slots;

  // Calls visit(row tile, first weight row) for each of this CTA's tiles.
  template <class Visitor>
  DEVICE void for_each_tile(Visitor visit) const {
    int m_tile = (int)blockIdx.x / num_n_tiles;
    int n_tile = (int)blockIdx.x % num_n_tiles;
    PRAGMA_NO_UNROLL
    for (int index = blockIdx.x; index < num_tiles; index += gridDim.x) {
      visit(row_tile(m_tile), n_tile * BLOCK_N);
      // This takes less code than another division.
      PRAGMA_NO_UNROLL
      for (n_tile += gridDim.x; n_tile >= num_n_tiles; n_tile -= num_n_tiles) {
        m_tile++;
      }
    }
  }

  DEVICE RowTile row_tile(int m_tile) const {
    if constexpr (IS_ROUTED) {
      return row_tiles[m_tile];
    } else {
      return {0, (short)min(BLOCK_M, m - m_tile * BLOCK_M), m_tile * BLOCK_M};
    }
  }

  // The row of `out` for a row of the tile. Rows past the tile's end repeat its last.
  DEVICE int out_row(RowTile tile, int row) const {
    const int index = tile.first_row + min(row, tile.num_rows - 1);
    return IS_ROUTED ? pairs[(i64)tile.expert * m + index] : index;
  }
};

// Each lane copies one stage's scales of every 32nd weight row, starting with `lane_scales`' row.
DEVICE void load_fp4_scales(SharedStorage& smem, int stage, const u8* lane_scales, int first_box,
                            KExtent k, int lane) {
  // Half a box at the end leaves every other row aligned to only one step's scales.
  constexpr int STEPS_PER_COPY = ENDS_WITH_HALF_BOX ? 1 : STEPS_PER_BOX;
  const int first_step = STEPS_PER_BOX * first_box;
  PRAGMA_UNROLL
  for (int row = 0; row < BLOCK_N; row += WARP_SIZE) {
    PRAGMA_UNROLL
    for (int step = 0; step < STEPS_PER_STAGE; step += STEPS_PER_COPY) {
      if (first_step + step < k.num_steps) {
        u8* box_scales = smem.scales[stage][step / STEPS_PER_BOX][row + lane];
        const u8* row_scales = lane_scales + (row * k.num_steps + first_step) * CHUNKS_PER_STEP;
        cp_async_ca<STEPS_PER_COPY * CHUNKS_PER_STEP>(
            box_scales + step % STEPS_PER_BOX * CHUNKS_PER_STEP,
            row_scales + step * CHUNKS_PER_STEP);
      }
    }
  }
}

// Lane i loads box i of each stage.
DEVICE void weight_producer(SharedStorage& smem, const TileScheduler& scheduler, KExtent k,
                            const TensorMap& weight, const u8* scales, int n, int lane) {
  int iteration = 0;
  scheduler.for_each_tile([&](RowTile tile, int first_n) {
    const int first_row = (scheduler.slots ? scheduler.slots[tile.expert] : tile.expert) * n + first_n;
    const u8* lane_scales = scales + ((i64)first_row + lane) * k.num_steps * CHUNKS_PER_STEP;
    PRAGMA_NO_UNROLL
    for (int first_box = 0; first_box < k.num_boxes; first_box += BOXES_PER_STAGE) {
      const int stage = smem.pipeline.stage(iteration);
      const int num_boxes = min(BOXES_PER_STAGE, k.num_boxes - first_box);
      smem.pipeline.producer_acquire(iteration);
      if (lane == 0) {
        smem.pipeline.producer_expect_tx(iteration, num_boxes * BOX_BYTES * BLOCK_N);
      }
      __syncwarp();
      if (lane < num_boxes) {
        // The weight is read once, so it should not push activations and code out of the L2 cache.
        cp_async_bulk_tensor_2d_evict_first(smem.weight[stage][lane], weight,
                                            (first_box + lane) * BOX_BYTES, first_row,
                                            smem.pipeline.full_barrier(iteration));
      }
      if constexpr (IS_FP4) {
        load_fp4_scales(smem, stage, lane_scales, first_box, k, lane);
        smem.pipeline.producer_commit_cp_async(iteration);
      }
      iteration++;
    }
  });
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  cp_async_wait_all();
}

// A tile's rows are dealt out to the three warps in turn, and a lane loads one of them.
DEVICE void x_producer(SharedStorage& smem, XStages x_stages, const TileScheduler& scheduler,
                       KExtent k, const u8* x, int x_stride_bytes, int pairs_per_x_row,
                       int n_per_group, int warp, int lane) {
  const int row = X_PRODUCER_WARPS * lane + warp - FIRST_X_PRODUCER_WARP;
  int iteration = 0;
  scheduler.for_each_tile([&](RowTile tile, int first_n) {
    const int x_row = scheduler.out_row(tile, row) / pairs_per_x_row;
    const u8* src = x + (i64)x_row * x_stride_bytes;
    const int group = first_n / n_per_group;
    src += group * k.num_steps * STEP_BYTES * EXPANSION;
    // The consumers need no wait of their own, as they write nothing before x has arrived.
    if (iteration == 0) {
      griddepcontrol_wait();
    }
    PRAGMA_NO_UNROLL
    for (int first_box = 0; first_box < k.num_boxes; first_box += BOXES_PER_STAGE) {
      const int num_steps = min(STEPS_PER_STAGE, k.num_steps - STEPS_PER_BOX * first_box);
      const int row_bytes = num_steps * STEP_BYTES * EXPANSION;
      smem.pipeline.producer_acquire(iteration);
      if (lane == 0) {
        const int warp_rows = (tile.num_rows + (X_PRODUCER_WARPS - 1) - row) / X_PRODUCER_WARPS;
        smem.pipeline.producer_expect_tx(iteration, warp_rows * row_bytes);
      }
      __syncwarp();
      if (row < tile.num_rows) {
        cp_async_bulk(x_stages.row(smem.pipeline.stage(iteration), row),
                      src + first_box * BOX_BYTES * EXPANSION, row_bytes,
                      smem.pipeline.full_barrier(iteration));
      }
      iteration++;
    }
  });
}

// Where a consumer thread stands in the tile.
struct ConsumerLayout {
  int k_split;     // of WARPS_K
  int quad;        // lane / 4
  int t;           // lane % 4
  int weight_row;  // the first of the lane's weight rows, which are 8 apart
};

using Accumulator = float[N_FRAGMENTS][M_FRAGMENTS][4];
using WeightFragments = bf16x2[2 * N_FRAGMENTS][4 * EXPANSION];  // a chunk of each of those rows

DEVICE void load_weight_fragments(WeightFragments& fragments, const SharedStorage& smem, int stage,
                                  int step, ConsumerLayout layout) {
  const int box = step / STEPS_PER_BOX;
  const int chunk = step % STEPS_PER_BOX * CHUNKS_PER_STEP + layout.t;
  PRAGMA_UNROLL
  for (int r = 0; r < 2 * N_FRAGMENTS; r++) {
    // Rows that are 8 apart have the same swizzle.
    const u8* first = smem.weight[stage][box] + swizzled_offset(layout.weight_row, chunk);
    const uint4 packed = *(const uint4*)(first + r * 8 * BOX_BYTES);
    const u32 words[] = {packed.x, packed.y, packed.z, packed.w};
    if constexpr (IS_FP4) {
      const u8 scale = smem.scales[stage][box][layout.weight_row + 8 * r][chunk];
      const bf16x2 factor = pow2_bf16x2(scale + (E2M1_RAW_SHIFT - FP4_SHIFT));
      PRAGMA_UNROLL
      for (int i = 0; i < 4; i++) {
        dequantize_e2m1x8(words[i], factor, fragments[r] + EXPANSION * i);
      }
    } else {
      PRAGMA_UNROLL
      for (int i = 0; i < 4 * EXPANSION; i++) {
        const u32 word = words[i / EXPANSION];
        fragments[r][i] = IS_FP8 ? e4m3x2_to_raw(word, i % 2) : word;
      }
    }
  }
}

// Adds one step's products of the weight fragments with every row of x.
DEVICE void mma_step(Accumulator& acc, const WeightFragments& weight, XStages x_stages, int stage,
                     int step, int num_rows, ConsumerLayout layout) {
  PRAGMA_UNROLL
  for (int mi = 0; mi < M_FRAGMENTS; mi++) {
    // Most experts' tiles are far from full.
    if (IS_ROUTED && mi > 0 && 8 * mi >= num_rows) {
      break;
    }
    const u8* x_row = x_stages.row(stage, min(8 * mi + layout.quad, num_rows - 1));
    PRAGMA_UNROLL
    for (int i = 0; i < EXPANSION; i++) {
      // Eight channels of x feed two mmas for each weight fragment.
      const int chunk = (step * CHUNKS_PER_STEP + layout.t) * EXPANSION + i;
      const uint4 loaded = ((const uint4*)x_row)[chunk];
      bf16x2 b[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      if constexpr (IS_FP8) {
        PRAGMA_UNROLL
        for (int j = 0; j < 4; j++) {
          b[j] = mul_bf16x2(b[j], pow2_bf16x2(EXPONENT_BIAS + FP8_X_SHIFT));
        }
      }
      PRAGMA_UNROLL
      for (int ni = 0; ni < N_FRAGMENTS; ni++) {
        const bf16x2* top = weight[2 * ni] + 4 * i;
        const bf16x2* bottom = weight[2 * ni + 1] + 4 * i;
        mma_m16n8k16_bf16(acc[ni][mi], top[0], bottom[0], top[1], bottom[1], b[0], b[1]);
        mma_m16n8k16_bf16(acc[ni][mi], top[2], bottom[2], top[3], bottom[3], b[2], b[3]);
      }
    }
  }
}

DEVICE void store_partial_sums(SharedStorage& smem, const Accumulator& acc, ConsumerLayout layout) {
  PRAGMA_UNROLL
  for (int ni = 0; ni < N_FRAGMENTS; ni++) {
    PRAGMA_UNROLL
    for (int mi = 0; mi < M_FRAGMENTS; mi++) {
      PRAGMA_UNROLL
      for (int i = 0; i < 4; i++) {
        const int row = 8 * mi + 2 * layout.t + i % 2;
        const int column = layout.weight_row + 16 * ni + i / 2 * 8;
        smem.partial_sums[layout.k_split][row][column] = acc[ni][mi][i];
      }
    }
  }
}

// In the epilogue a thread has two adjacent columns, which for SwiGLU are a gate and its up.
constexpr int THREADS_PER_ROW = BLOCK_N / 2;

// What a thread's epilogue needs from global memory. It is loaded before the main loop, which hides
// the latency.
struct EpilogueInputs {
  int tile_column;
  int column;
  int lane_out_row;  // lane i has the row of `out` for the tile's row i
  float2 scale;
  bf16x2 bias;
};

// Adds up the splits of K, applies the scale, the bias and the activation, and stores.
DEVICE void epilogue(const SharedStorage& smem, const EpilogueInputs& inputs, int num_rows,
                     bf16* out, int n, SwiGLU swiglu, int thread) {
  PRAGMA_NO_UNROLL
  for (int first_row = 0; first_row < num_rows; first_row += CONSUMER_THREADS / THREADS_PER_ROW) {
    const int row = first_row + thread / THREADS_PER_ROW;
    const i64 offset = (i64)__shfl_sync(ALL_LANES, inputs.lane_out_row, row) * n + inputs.column;
    if (row >= num_rows) {
      continue;
    }
    float2 y = {0, 0};
    PRAGMA_UNROLL
    for (int k_split = 0; k_split < WARPS_K; k_split++) {
      y.x += smem.partial_sums[k_split][row][inputs.tile_column];
      y.y += smem.partial_sums[k_split][row][inputs.tile_column + 1];
    }
    y.x = y.x * (inputs.scale.x * ACC_SCALE) + bf16x2_to_float2(inputs.bias).x;
    y.y = y.y * (inputs.scale.y * ACC_SCALE) + bf16x2_to_float2(inputs.bias).y;
    if (swiglu.limit > 0) {
      out[offset >> 1] = (bf16)cvt_bf16x2(swiglu(y.x, y.y), 0);
    } else {
      *(bf16x2*)(out + offset) = cvt_bf16x2(y.x, y.y);
    }
  }
}

DEVICE void consumer(SharedStorage& smem, XStages x_stages, const TileScheduler& scheduler,
                     KExtent k, const u8* scales, const bf16x2* bias, bf16* out, int n,
                     SwiGLU swiglu, int warp, int lane) {
  const int thread = threadIdx.x;
  ConsumerLayout layout;
  layout.k_split = warp / WARPS_N;
  layout.quad = lane / 4;
  layout.t = lane % 4;
  // Two quads read together. Rows four apart are swizzled into different banks.
  layout.weight_row = warp % WARPS_N * WARP_N + layout.quad / 2 + layout.quad % 2 * 4;
  const int tile_column = thread % THREADS_PER_ROW * 2;

  int iteration = 0;
  scheduler.for_each_tile([&](RowTile tile, int first_n) {
    EpilogueInputs inputs;
    inputs.tile_column = tile_column;
    inputs.column = first_n + tile_column;
    inputs.lane_out_row = scheduler.out_row(tile, lane);
    inputs.scale = IS_FP8 ? *(const float2*)(scales + 4 * inputs.column) : make_float2(1, 1);
    inputs.bias = bias ? bias[(tile.expert * n + inputs.column) / 2] : 0;

    Accumulator acc = {};
    PRAGMA_NO_UNROLL
    for (int k_tile = 0; k_tile < k.num_k_tiles; k_tile++) {
      smem.pipeline.consumer_wait(iteration);
      const int stage = smem.pipeline.stage(iteration);
      const int first_step = k_tile * STEPS_PER_STAGE;
      const int num_steps = min(STEPS_PER_STAGE, k.num_steps - first_step);
      auto multiply = [&](int step) {
        WeightFragments weight;
        load_weight_fragments(weight, smem, stage, step, layout);
        mma_step(acc, weight, x_stages, stage, step, tile.num_rows, layout);
      };
      if (num_steps == STEPS_PER_STAGE) {
        // Two warps a scheduler cannot hide latencies, so a full stage's steps are interleaved.
        PRAGMA_UNROLL
        for (int round = 0; round < STEPS_PER_STAGE / WARPS_K; round++) {
          multiply(layout.k_split + round * WARPS_K);
        }
      } else {
        PRAGMA_NO_UNROLL
        for (int step = layout.k_split; step < num_steps; step += WARPS_K) {
          multiply(step);
        }
      }
      smem.pipeline.consumer_release(iteration);
      iteration++;
    }

    // Other warps may still be reading the previous tile's partial sums.
    const bool had_previous_tile = iteration > k.num_k_tiles;
    if (had_previous_tile) {
      bar_sync(EPILOGUE_BARRIER, CONSUMER_THREADS);
    }
    store_partial_sums(smem, acc, layout);
    bar_sync(EPILOGUE_BARRIER, CONSUMER_THREADS);
    epilogue(smem, inputs, tile.num_rows, out, n, swiglu, thread);
  });
}

extern "C" __global__ void __maxnreg__(MAX_REGISTERS) skinny_gemm(
    const __grid_constant__ TensorMap weight,  // [num_experts * n, K]
    const u8* scales,    // FP8: float32 [n]; FP4: E8M0 [num_experts * n, K / 32]
    const bf16x2* bias,  // bfloat16 [num_experts, n], or null
    int n,
    int row_boxes,    // of a weight row
    int n_per_group,  // the weight rows that read the same group of x
    const u8* x,      // bfloat16 [rows, groups, K]
    int x_stride_bytes,
    int m,        // the rows of x; with routing, the length of an expert's list of pairs
    bf16* out,    // [rows or pairs, n], or [rows or pairs, n / 2] after SwiGLU
    float limit,  // of SwiGLU, like the next two; 0 for no activation
    float alpha,
    float up_shift,
    const int* counts,  // [num_experts] the pairs that each has; null without routing
    int num_experts,
    const int* pairs,  // [num_experts, m] those pairs, each a row of out; null without routing
    const int* slots,
    int pairs_per_x_row,
    int routes_ready_at_launch  // whether counts and pairs may be read before griddepcontrol.wait
) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  const int thread = threadIdx.x;
  const int warp = warp_uniform(thread / WARP_SIZE);
  const int lane = thread % WARP_SIZE;

  const XStages x_stages = {shared_memory + sizeof(SharedStorage), min(m, BLOCK_M) * X_ROW_PITCH};
  const int num_n_tiles = n / BLOCK_N;
  KExtent k;
  k.num_boxes = row_boxes;
  k.num_k_tiles = (row_boxes + BOXES_PER_STAGE - 1) / BOXES_PER_STAGE;
  k.num_steps = STEPS_PER_BOX * row_boxes - ENDS_WITH_HALF_BOX;
  RowTile* row_tiles = (RowTile*)(x_stages.start + STAGES * x_stages.stage_bytes);

  if (thread == WEIGHT_PRODUCER_WARP * WARP_SIZE) {
    // Each producer warp announces its TMA bytes. For FP4's scales, a warp's lanes all arrive too.
    constexpr int PRODUCER_ARRIVALS = 1 + X_PRODUCER_WARPS + (IS_FP4 ? WARP_SIZE : 0);
    smem.pipeline.init(PRODUCER_ARRIVALS, CONSUMER_WARPS);
    prefetch_tensormap(weight);
  }
  if (!routes_ready_at_launch) {
    griddepcontrol_wait();
  }
  if (IS_ROUTED && warp == 0) {
    list_row_tiles<BLOCK_M>(counts, num_experts, row_tiles, smem.num_row_tiles);
  }
  __syncthreads();

  const int num_m_tiles = IS_ROUTED ? smem.num_row_tiles : (m + BLOCK_M - 1) / BLOCK_M;
  const TileScheduler scheduler = {m, num_n_tiles, num_n_tiles * num_m_tiles, row_tiles, pairs, slots};
  if (warp == WEIGHT_PRODUCER_WARP) {
    weight_producer(smem, scheduler, k, weight, scales, n, lane);
  } else if (warp >= FIRST_X_PRODUCER_WARP) {
    x_producer(smem, x_stages, scheduler, k, x, x_stride_bytes, pairs_per_x_row, n_per_group, warp,
               lane);
  } else {
    const SwiGLU swiglu = {limit, alpha, up_shift};
    consumer(smem, x_stages, scheduler, k, scales, bias, out, n, swiglu, warp, lane);
  }
}
