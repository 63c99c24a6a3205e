// The lightning indexer's scores: Σₕ weightₕ · relu(qₕ · key), for each of a row's entries. Queries
// and keys are 128 E2M1 with an E8M0 scale for each 32, which is exact in bfloat16.
//
// Tiling. A *run* is up to BLOCK_ROWS neighbouring rows with the same keys. Its queries stay in
// shared memory, in *panels* of 64 heads, which are wgmma's N. Each warpgroup takes a tile of 64
// keys at a time, which are its M: it dequantises them into registers, and multiplies them by each
// panel. A score's sums have the same order wherever its row and its key stand.
//
// Schedule. Only the device knows the rows' lengths, and they can differ a thousandfold. So the
// CTAs with one y share a block of rows, and each works out the cost of all its runs and takes an
// equal part of the total, as in Stream-K.
//
// The launcher defines NUM_HEADS, NUM_PANELS, PAGE_SIZE, and CANDIDATE_BLOCK, which is the entries
// in a block of candidates or 0.

#include "dequantize.cuh"
#include "wgmma.cuh"

constexpr int NUM_WARPGROUPS = 2;
constexpr int NUM_THREADS = NUM_WARPGROUPS * WARPGROUP_SIZE;
constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;

constexpr int BLOCK_KEYS = WGMMA_M;
constexpr int PANEL_HEADS = 64;
constexpr int PANEL_ROWS = PANEL_HEADS / NUM_HEADS;
constexpr int LANE_HEADS = PANEL_HEADS / 4;
constexpr int BLOCK_ROWS = CANDIDATE_BLOCK ? 1 : NUM_PANELS * PANEL_ROWS;
static_assert(NUM_HEADS == 32 || NUM_HEADS == 64, "a row's heads fill two or four lanes");
static_assert(NUM_PANELS * PANEL_HEADS <= NUM_THREADS, "a thread dequantises one head");

constexpr int NUM_BLOCKS = 4;  // of a vector. Each is one chunk of codes, and has one scale.
constexpr int K_STEPS = 8;
constexpr int HALF_PANEL_BYTES = PANEL_HEADS * SWIZZLE_BYTES;  // 64 channels

// Vectors are dequantised 2^24 too small, so that each scale's factor fits a bfloat16.
constexpr int SHIFT = 24;

struct Run {
  int num_rows;
  int num_keys;
  u32 cost_end;  // of this run and all before it
};

struct SharedStorage {
  u8 q[NUM_PANELS][2 * HALF_PANEL_BYTES];
  float weights[NUM_PANELS][4][LANE_HEADS + 4];  // the longer rows avoid bank conflicts
  Run runs[NUM_THREADS];                         // by first row
  u32 warp_costs[NUM_WARPS];
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));

// The schedule.

// Dequantising a tile takes about as long as multiplying it by one panel.
DEVICE u32 tile_cost(int num_rows) { return 1 + cdiv(num_rows, PANEL_ROWS); }

// A thread brings one row of the block, with the number of scores that it needs. Fills `smem.runs`,
// in which a row that starts no run has no cost.
DEVICE void find_runs(SharedStorage& smem, int request, int num_keys, int warp, int lane) {
  const int previous_request = __shfl_up_sync(ALL_LANES, request, 1);
  const bool starts_run = lane % BLOCK_ROWS == 0 || request != previous_request;
  const u32 later_starts = __ballot_sync(ALL_LANES, starts_run) >> lane >> 1;
  const int num_rows = later_starts ? __ffs(later_starts) : WARP_SIZE - lane;
  PRAGMA_UNROLL
  for (int distance = 1; distance < BLOCK_ROWS; distance *= 2) {
    const int other = __shfl_sync(ALL_LANES, num_keys, lane + distance);
    num_keys = distance < num_rows ? max(num_keys, other) : num_keys;
  }

  u32 cost_end = starts_run ? cdiv(num_keys, BLOCK_KEYS) * tile_cost(num_rows) : 0;
  PRAGMA_UNROLL
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, cost_end, distance);
    cost_end += lane >= distance ? earlier : 0;
  }
  if (lane == WARP_SIZE - 1) {
    smem.warp_costs[warp] = cost_end;
  }
  __syncthreads();
  cost_end += __reduce_add_sync(ALL_LANES, lane < warp ? smem.warp_costs[lane] : 0);
  smem.runs[threadIdx.x] = {num_rows, num_keys, cost_end};
  __syncthreads();
}

// Dequantising. A product takes channels in any order. Here lane t of a quad has block t of a key,
// as 16 pairs, and step s of wgmma takes pairs 2s and 2s + 1 of every block.

struct PackedBlock {
  uint4 codes;
  u32 scale;

  // Pairs 4 * word to 4 * word + 3.
  DEVICE void dequantize(int word, bf16x2* pairs) const {
    const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
    dequantize_e2m1x8_strided(words[word], pow2_bf16x2(scale + (E2M1_RAW_SHIFT - SHIFT)), pairs);
  }
};

struct PackedVectors {
  const uint4* codes;
  const u8* scales;

  DEVICE PackedBlock load(i64 vector, int block) const {
    return {codes[vector * NUM_BLOCKS + block], scales[vector * NUM_BLOCKS + block]};
  }
};

// A thread stores one head. Its column is such that lane t gets the panel's heads from 16t on.
DEVICE void store_head(SharedStorage& smem, const PackedBlock (&blocks)[NUM_BLOCKS], float weight) {
  const int panel = threadIdx.x / PANEL_HEADS;
  const int t = threadIdx.x % PANEL_HEADS / LANE_HEADS;
  const int i = threadIdx.x % LANE_HEADS;
  const int column = i / 2 * 8 + 2 * t + i % 2;
  smem.weights[panel][t][i] = weight * pow2_float(EXPONENT_BIAS + 2 * SHIFT);
  PRAGMA_UNROLL
  for (int word = 0; word < 4; word++) {
    bf16x2 pairs[NUM_BLOCKS][4];
    PRAGMA_UNROLL
    for (int block = 0; block < NUM_BLOCKS; block++) {
      blocks[block].dequantize(word, pairs[block]);
    }
    u8* half = smem.q[panel] + word / 2 * HALF_PANEL_BYTES;
    PRAGMA_UNROLL
    for (int j = 0; j < 4; j++) {
      *(uint4*)(half + swizzled_offset(column, word % 2 * 4 + j)) = {pairs[0][j], pairs[1][j],
                                                                     pairs[2][j], pairs[3][j]};
    }
  }
}

// Loads one of a lane's keys from each of its warpgroup's tiles. A key is three dependent loads
// away, so this is a software pipeline: each call of `advance` starts one load of each kind.
struct KeyStream {
  int column;           // of the scores, which `block_id` is for
  int block_id;         // with candidates
  int page = 0;         // of the key before; 0 is none
  int offset = 0;       // in that page
  PackedBlock packed;   // of the key before that; zeros without a page

  static constexpr int STRIDE = NUM_WARPGROUPS * BLOCK_KEYS;
  static constexpr u32 BLOCK = CANDIDATE_BLOCK ? CANDIDATE_BLOCK : 1;

  DEVICE KeyStream(int first_column, int end, const int* block_ids) : column(first_column) {
    load_block_id(end, block_ids);
  }

  DEVICE void load_block_id(int end, const int* block_ids) {
    block_id = CANDIDATE_BLOCK && column < end ? block_ids[column / BLOCK] : 0;
  }

  DEVICE void advance(int end, const int* block_ids, const int* pages, int max_pages,
                      const PackedVectors& keys, int t) {
    packed = page > 0 ? keys.load(page * PAGE_SIZE + offset, t) : PackedBlock{};
    const u32 entry = CANDIDATE_BLOCK ? block_id * BLOCK + column % BLOCK : column;
    page = column < end ? pages[min(entry / PAGE_SIZE, (u32)max_pages - 1)] : 0;
    offset = entry % PAGE_SIZE;
    column += STRIDE;
    load_block_id(end, block_ids);
  }
};

// Returns the score of key quad + 8 * (t % 2) of the warp's 16, for the row that has heads 16t on.
DEVICE float score_panel(const u32 (&keys)[K_STEPS][4], const SharedStorage& smem, int panel,
                         int t) {
  float logits[PANEL_HEADS / 2];
  const i64 q = make_descriptor(smem.q[panel]);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int step = 0; step < K_STEPS; step++) {
    const int offset = step / 4 * HALF_PANEL_BYTES + step % 4 * WGMMA_K_BYTES;
    wgmma_m64n64k16_bf16_rs(logits, keys[step], advance_descriptor(q, offset), step > 0);
  }
  float4 weights[LANE_HEADS / 4];
  PRAGMA_UNROLL
  for (int i = 0; i < LANE_HEADS / 4; i++) {
    weights[i] = ((const float4*)smem.weights[panel][t])[i];
  }
  wgmma_commit_and_wait();
  fence_accumulator(logits);

  float sums[2] = {};
  PRAGMA_UNROLL
  for (int i = 0; i < PANEL_HEADS / 2; i++) {
    const float weight = ((const float*)weights)[i / 4 * 2 + i % 2];
    sums[acc_row_half(i)] = fmaf(fmaxf(logits[i], 0), weight, sums[acc_row_half(i)]);
  }
  float score = t % 2 ? sums[1] : sums[0];
  score += __shfl_xor_sync(ALL_LANES, t % 2 ? sums[0] : sums[1], 1);
  if (PANEL_ROWS == 1) {
    score += __shfl_xor_sync(ALL_LANES, score, 2);
  }
  return score;
}

// The grid is (CTAs that share a block of rows, blocks of rows).
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 2) index_scores(
    const uint4* q_codes,        // [rows, NUM_HEADS, NUM_BLOCKS]
    const u8* q_scales,          // [rows, NUM_HEADS, NUM_BLOCKS]
    const float* head_weights,   // [rows, NUM_HEADS]
    const uint4* key_codes,      // [slots, NUM_BLOCKS]
    const u8* key_scales,        // [slots, NUM_BLOCKS]
    const int* page_table,       // [requests, max_pages]
    int max_pages,
    const i64* request_indices,  // [rows]
    const i64* counts,           // [rows]
    int min_count,               // rows with a lower count need no scores
    const int* candidates,       // [rows, max_blocks]; or null
    int max_blocks,
    float* scores,               // [rows, num_columns], of which whole tiles are written
    int num_columns,
    int num_rows,
    int rows_per_block           // at most NUM_THREADS
) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  const int warp = warp_uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  const int t = lane % 4;
  const PackedVectors queries = {q_codes, q_scales};
  const PackedVectors keys = {key_codes, key_scales};
  // Later rows have more keys, so they start first.
  const int block_start = (gridDim.y - 1 - blockIdx.y) * rows_per_block;
  // The next kernel is not let start early, since its CTAs would crowd into the first free SMs.
  griddepcontrol_wait();

  const bool has_row = threadIdx.x < min(rows_per_block, num_rows - block_start);
  const int count = has_row ? counts[block_start + threadIdx.x] : 0;
  const int request = has_row ? request_indices[block_start + threadIdx.x] : -1;
  if (!__syncthreads_or(count >= min_count)) {
    return;
  }
  find_runs(smem, request, count >= min_count ? count : 0, warp, lane);

  // This CTA has the tiles whose cost starts in [first_cost, last_cost).
  const u32 share = cdiv(smem.runs[NUM_THREADS - 1].cost_end, gridDim.x);
  const u32 last_cost = min((blockIdx.x + 1) * share, smem.runs[NUM_THREADS - 1].cost_end);
  for (u32 first_cost = blockIdx.x * share; first_cost < last_cost;) {
    // This barrier also keeps the run before from losing its queries.
    const int index = __syncthreads_count(smem.runs[threadIdx.x].cost_end <= first_cost);
    const Run run = smem.runs[index];
    const i64 row = block_start + index;
    const u32 run_start = index ? smem.runs[index - 1].cost_end : 0;
    const int start = cdiv(first_cost - run_start, tile_cost(run.num_rows)) * BLOCK_KEYS;
    const int share_end = cdiv(last_cost - run_start, tile_cost(run.num_rows));
    const int end = warp_uniform(min((i64)share_end * BLOCK_KEYS, (i64)run.num_keys));
    const int num_panels = warp_uniform(cdiv(run.num_rows, PANEL_ROWS));
    first_cost = warp_uniform(run.cost_end);
    if (warp_uniform(start) >= end) {
      continue;
    }

    const bool has_head = threadIdx.x < run.num_rows * NUM_HEADS;
    const i64 head = row * NUM_HEADS + (has_head ? threadIdx.x : 0);
    const float weight = head_weights[head];
    PackedBlock head_blocks[NUM_BLOCKS];
    PRAGMA_UNROLL
    for (int block = 0; block < NUM_BLOCKS; block++) {
      head_blocks[block] = queries.load(head, block);
    }

    const int* block_ids = candidates + row * max_blocks;
    const int* pages = page_table + request_indices[row] * max_pages;
    const int first_key = start + warp * 16 + lane / 4;
    KeyStream streams[] = {{first_key, end, block_ids}, {first_key + 8, end, block_ids}};
    auto advance = [&] {
      PRAGMA_UNROLL
      for (KeyStream& stream : streams) {
        stream.advance(end, block_ids, pages, max_pages, keys, t);
      }
    };
    advance();
    advance();
    if (has_head) {
      store_head(smem, head_blocks, weight);
    }
    fence_proxy_async();
    __syncthreads();

    const int lane_row = t * LANE_HEADS / NUM_HEADS;  // in its panel
    float* out = scores + (row + lane_row) * num_columns + first_key + t % 2 * 8;
    const int lane_panels = cdiv(run.num_rows - lane_row, PANEL_ROWS);
    const int first_tile = warp_uniform(start) + warp / 4 * BLOCK_KEYS;
    for (int tile = first_tile; tile < end; tile += KeyStream::STRIDE) {
      u32 fragments[K_STEPS][4];
      PRAGMA_UNROLL
      for (int e = 0; e < 2; e++) {
        PRAGMA_UNROLL
        for (int word = 0; word < 4; word++) {
          bf16x2 pairs[4];
          streams[e].packed.dequantize(word, pairs);
          PRAGMA_UNROLL
          for (int j = 0; j < 4; j++) {
            fragments[2 * word + j / 2][j % 2 * 2 + e] = pairs[j];
          }
        }
      }
      advance();
      PRAGMA_NO_UNROLL
      for (int panel = 0; panel < num_panels; panel++) {
        const float score = score_panel(fragments, smem, panel, t);
        if (panel < lane_panels) {
          out[(i64)panel * PANEL_ROWS * num_columns] = score;
        }
      }
      out += KeyStream::STRIDE;
    }
  }
}
