// Sparse MLA (see sparse_mla_common.cuh) for many heads and many rows.
//
// Tiling. A CTA has BLOCK_HEADS heads of one row, which share their entries and so are wgmma's M.
// It goes through tiles of BLOCK_KEYS entries, the window's first. With few rows, split-KV fills
// the GPU: CTA y takes every gridDim.y-th tile, and split 0 the sink as well. The warps are
// specialised, with two buffers and named barriers between them:
//   - warpgroup 2, the producer, gathers a tile into registers, and stores it as bfloat16;
//   - warpgroup 0 computes S = Q · Kᵀ and the online softmax, and leaves P in shared memory;
//   - warpgroups 0 and 1 each compute O += P · V for half of the channels, because the whole
//     accumulator would not fit one warpgroup's registers.
// In shared memory, a matrix is a series of swizzled *panels* of 64 rows and 64 channels.

#include "sparse_mla_common.cuh"
#include "wgmma.cuh"

static_assert(BLOCK_HEADS == WGMMA_M && BLOCK_KEYS == 64 && HEAD_DIM == 512,
              "the wgmma shapes and the producer's layout are written for these");

constexpr int CONSUMER_THREADS = 2 * WARPGROUP_SIZE;
constexpr int PRODUCER_WARPGROUP = 2;
constexpr int NUM_THREADS = CONSUMER_THREADS + WARPGROUP_SIZE;
constexpr int CONSUMER_REGISTERS = 192;
constexpr int PRODUCER_REGISTERS = 120;

constexpr int PANEL_BYTES = 64 * SWIZZLE_BYTES;
constexpr int PANEL_CHUNKS = SWIZZLE_BYTES / CHUNK_BYTES;  // of one row
constexpr int NUM_PANELS = HEAD_BYTES / SWIZZLE_BYTES;
constexpr int HALF_BYTES = NUM_PANELS / 2 * PANEL_BYTES;  // of a matrix: half of its channels

// A thread's floats of the accumulators.
constexpr int S_SIZE = BLOCK_HEADS * BLOCK_KEYS / WARPGROUP_SIZE;
constexpr int O_SIZE = BLOCK_HEADS * HEAD_DIM / CONSUMER_THREADS;

// Any reference near the largest score will do. Keeping it until a score exceeds it by this much
// saves most rescalings of O.
constexpr float RESCALE_THRESHOLD = 8;

// Named barriers. The first two have one id for each buffer.
constexpr int KV_FULL = 1;   // from the producer to warpgroup 0
constexpr int KV_EMPTY = 3;  // from both consumers to the producer
constexpr int CONSUMER_SYNC = 5;
constexpr int KV_FULL_THREADS = 2 * WARPGROUP_SIZE;

struct SharedStorage {
  u8 q[NUM_PANELS * PANEL_BYTES];
  u8 kv[2][NUM_PANELS * PANEL_BYTES];
  u8 p[2][PANEL_BYTES];
  float rescale[2][BLOCK_HEADS];  // the factor for O, before this tile is added
  float out_scale[BLOCK_HEADS];   // the factor for O at the end
  u16 valid[2][BLOCK_KEYS / 16];  // a bit for each entry that has a slot
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));

// What this CTA computes.
struct Work {
  i64 row;
  i64 first_head;  // counted through all rows
  int num_heads;   // if they are fewer than BLOCK_HEADS, the last is repeated
  int split;
  int num_splits;
  int num_window_tiles;
  int num_selected;    // entries
  int num_iterations;  // tiles; at least one, which may be empty
};

// The producer.
//
// It loads 256 bytes of each of a tile's entries at a time. That is all of an FP4 entry, or a
// *half* of an FP8 one. Each warp has 16 entries. A lane has two of them, 8 apart, and of each
// every fourth chunk, starting with chunk lane / 8.

struct PackedKV {
  uint4 chunks[2][4];
  uint4 tail[2];     // a lane's part of V4's tail is two chunks: chunks[e][3], and this
  u32 scales[2][4];  // for each chunk one E8M0, or two E4M3
};

DEVICE bool is_tail(int half, int i) { return V4_FORMAT && half && i == 3; }

// An entry without a slot is all zeros.
DEVICE PackedKV load_packed(bool is_fp4, int half, const u8* data, const u8* scales,
                            const int (&slots)[2], int first_chunk) {
  constexpr int HALF_CHUNKS = 16;
  const int v41_entry_chunks = is_fp4 ? HALF_CHUNKS : 2 * HALF_CHUNKS;
  const int entry_chunks = V4_FORMAT ? V4_ENTRY_BYTES / CHUNK_BYTES : v41_entry_chunks;

  PackedKV packed = {};
  PRAGMA_UNROLL
  for (int e = 0; e < 2; e++) {
    const i64 chunk = (i64)slots[e] * entry_chunks + HALF_CHUNKS * half + first_chunk;
    if (slots[e] >= 0) {
      PRAGMA_UNROLL
      for (int i = 0; i < 4; i++) {
        const bool tail = is_tail(half, i);
        // In the tail, the lanes are two chunks apart.
        const uint4* src = (const uint4*)data + chunk + 4 * i + (tail ? first_chunk : 0);
        packed.chunks[e][i] = __ldcg(src);
        if (tail) {
          packed.tail[e] = __ldcg(src + 1);
        } else if (V4_FORMAT) {
          packed.scales[e][i] = scales[V4_ENTRY_SCALES * slots[e] + 4 * half + i];
        } else if (is_fp4) {
          packed.scales[e][i] = ((const u16*)scales + chunk)[4 * i];
        } else {
          packed.scales[e][i] = (scales + (chunk >> 1))[2 * i];
        }
      }
    }
  }
  return packed;
}

// One chunk of FP4 is two blocks, and gives 32 values.
DEVICE void dequantize_fp4_chunk(uint4 chunk, u32 two_scales, bf16x2* values) {
  const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  const u32 each_scale_twice = prmt(two_scales, 0, 0x1100);
  bf16x2 scales[2];
  dequantize_e4m3x4(each_scale_twice, pow2_bf16x2(EXPONENT_BIAS + E4M3_RAW_SHIFT), scales);
  PRAGMA_UNROLL
  for (int w = 0; w < 4; w++) {
    const bf16x2 factor =
        mul_bf16x2(scales[w / 2], pow2_bf16x2(EXPONENT_BIAS + E2M1_RAW_SHIFT - KV_SHIFT));
    dequantize_e2m1x8(words[w], factor, values + 4 * w);
  }
}

// One chunk of FP8 gives 16 values.
DEVICE void dequantize_fp8_chunk(uint4 chunk, u32 scale, bf16x2* values) {
  const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  PRAGMA_UNROLL
  for (int w = 0; w < 4; w++) {
    dequantize_e4m3x4(words[w], pow2_bf16x2(scale + (E4M3_RAW_SHIFT - KV_SHIFT)), values + 2 * w);
  }
}

// Two chunks of the tail are 16 values already. They only need to be shifted like the rest.
DEVICE void scale_tail_chunks(uint4 first, uint4 second, bf16x2* values) {
  const bf16x2 words[] = {first.x,  first.y,  first.z,  first.w,
                          second.x, second.y, second.z, second.w};
  PRAGMA_UNROLL
  for (int w = 0; w < 8; w++) {
    values[w] = mul_bf16x2(words[w], pow2_bf16x2(EXPONENT_BIAS - KV_SHIFT));
  }
}

// Stores a lane's chunks as bfloat16, in rows `key` and key + 8 of the panels.
template <bool IS_FP4>
DEVICE void store_dequantized(const PackedKV& packed, u8* panels, int key, int first_chunk,
                              int half) {
  // Packed chunk c becomes the chunks from EXPANSION * c on.
  constexpr int EXPANSION = IS_FP4 ? 4 : 2;
  panels += first_chunk * EXPANSION / PANEL_CHUNKS * PANEL_BYTES;
  PRAGMA_UNROLL
  for (int e = 0; e < 2; e++) {
    PRAGMA_UNROLL
    for (int i = 0; i < 4; i++) {
      bf16x2 values[4 * EXPANSION];
      if constexpr (IS_FP4) {
        dequantize_fp4_chunk(packed.chunks[e][i], packed.scales[e][i], values);
      } else if (is_tail(half, i)) {
        scale_tail_chunks(packed.chunks[e][i], packed.tail[e], values);
      } else {
        dequantize_fp8_chunk(packed.chunks[e][i], packed.scales[e][i], values);
      }
      const int offset = 4 * i * EXPANSION / PANEL_CHUNKS * PANEL_BYTES + e * 8 * SWIZZLE_BYTES;
      PRAGMA_UNROLL
      for (int j = 0; j < EXPANSION; j++) {
        const int chunk = (first_chunk * EXPANSION + j) % PANEL_CHUNKS;
        *(uint4*)(panels + swizzled_offset(key, chunk) + offset) =
            make_uint4(values[4 * j], values[4 * j + 1], values[4 * j + 2], values[4 * j + 3]);
      }
    }
  }
}

DEVICE void producer(SharedStorage& smem, const Work& work, const SparseKV& window,
                     const SparseKV& selected, int warp, int lane) {
  const int key = warp * 16 + lane % 8;
  const int first_chunk = lane / 8;

  // The slot of the lane's entry e in a tile, or -1.
  auto load_slot = [&](int tile, int e) {
    const int window_index = tile * BLOCK_KEYS + key + 8 * e;
    const int selected_index = window_index - work.num_window_tiles * BLOCK_KEYS;
    if (selected_index < 0) {
      return window_index < window.slots_per_row
                 ? __ldcg(window.slots + work.row * window.slots_per_row + window_index)
                 : -1;
    }
    return selected_index < work.num_selected
               ? __ldcg(selected.slots + work.row * selected.slots_per_row + selected_index)
               : -1;
  };
  auto load_half = [&](int tile, int half, const int (&slots)[2]) {
    const bool is_selected = tile >= work.num_window_tiles;
    const u8* data = is_selected ? selected.data : window.data;
    const u8* scales = is_selected ? selected.scales : window.scales;
    return load_packed(is_selected && !V4_FORMAT, half, data, scales, slots, first_chunk);
  };

  // A software pipeline: each half is loaded while the one before it is dequantised, and each
  // tile's slots are loaded one tile earlier still.
  int slots[] = {load_slot(work.split, 0), load_slot(work.split, 1)};
  const int second_tile = work.split + work.num_splits;
  int next_slots[] = {load_slot(second_tile, 0), load_slot(second_tile, 1)};
  PackedKV prefetched = load_half(work.split, 0, slots);

  int iteration = 0;
  int half = 0;
  while (iteration < work.num_iterations) {
    const int tile = work.split + iteration * work.num_splits;
    const int buffer = iteration % 2;
    const bool is_fp4 = !V4_FORMAT && tile >= work.num_window_tiles;
    const bool ends_tile = half || is_fp4;
    const PackedKV packed = prefetched;
    // Lanes 0 to 15 give the bits of the warp's 16 entries.
    const u32 valid = __ballot_sync(ALL_LANES, (lane < 8 ? slots[0] : slots[1]) >= 0);

    if (ends_tile) {
      PRAGMA_UNROLL
      for (int e = 0; e < 2; e++) {
        slots[e] = next_slots[e];
        next_slots[e] = load_slot(tile + 2 * work.num_splits, e);
      }
    }
    prefetched = load_half(tile + (ends_tile ? work.num_splits : 0), !ends_tile, slots);

    if (iteration >= 2 && !half) {
      bar_sync(KV_EMPTY + buffer, NUM_THREADS);
    }
    smem.valid[buffer][warp] = valid;
    if (is_fp4) {
      store_dequantized<true>(packed, smem.kv[buffer], key, first_chunk, 0);
    } else {
      store_dequantized<false>(packed, smem.kv[buffer] + half * HALF_BYTES, key, first_chunk, half);
    }
    if (ends_tile) {
      bar_arrive(KV_FULL + buffer, KV_FULL_THREADS);
    }
    iteration += ends_tile;
    half = !ends_tile;
  }
}

// The consumers.
//
// In S and O a thread has two heads, `head` and head + 8, which it shares with the other three
// lanes of its quad. See wgmma.cuh for the layout.

// For both consumers together.
DEVICE void start_loading_q(SharedStorage& smem, const u8* q, const Work& work, int thread) {
  constexpr int HEAD_CHUNKS = HEAD_BYTES / CHUNK_BYTES;
  for (int i = thread; i < BLOCK_HEADS * HEAD_CHUNKS; i += CONSUMER_THREADS) {
    const int head = i / HEAD_CHUNKS;
    const int chunk = i % HEAD_CHUNKS;
    u8* panel = smem.q + chunk / PANEL_CHUNKS * PANEL_BYTES;
    const u8* q_head = q + (work.first_head + min(head, work.num_heads - 1)) * HEAD_BYTES;
    cp_async_cg(panel + swizzled_offset(head, i % PANEL_CHUNKS), q_head + chunk * CHUNK_BYTES);
  }
}

// Stores a warp's 16 heads and 16 columns of an accumulator as bfloat16, in chunks `first_chunk`
// and the next of a panel. Each of a thread's two heads has a factor.
DEVICE void store_fragment(u8* panel, int first_chunk, const float* acc, float factor0,
                           float factor1) {
  const int row = threadIdx.x / WARP_SIZE % 4 * 16 + threadIdx.x % 16;
  const int chunk = first_chunk + threadIdx.x / 16 % 2;
  stmatrix_x4(panel + swizzled_offset(row, chunk), cvt_bf16x2(acc[0] * factor0, acc[1] * factor0),
              cvt_bf16x2(acc[2] * factor1, acc[3] * factor1),
              cvt_bf16x2(acc[4] * factor0, acc[5] * factor0),
              cvt_bf16x2(acc[6] * factor1, acc[7] * factor1));
}

// Waits for the tile, and computes S = Q · Kᵀ, with MASKED for the entries that have no slot.
DEVICE void compute_scores(float (&s)[S_SIZE], const SharedStorage& smem, int buffer, int t) {
  const i64 q = make_descriptor(smem.q);
  const i64 k = make_descriptor(smem.kv[buffer]);
  bar_sync(KV_FULL + buffer, KV_FULL_THREADS);
  const i64 valid = *(const i64*)smem.valid[buffer];

  fence_proxy_async();  // for Q as well as for the tile
  fence_accumulator(s);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int panel = 0; panel < NUM_PANELS; panel++) {
    const i64 q_panel = advance_descriptor(q, panel * PANEL_BYTES);
    const i64 k_panel = advance_descriptor(k, panel * PANEL_BYTES);
    PRAGMA_UNROLL
    for (int step = 0; step < SWIZZLE_BYTES / WGMMA_K_BYTES; step++) {
      wgmma_m64n64k16_bf16_ss(s, advance_descriptor(q_panel, step * WGMMA_K_BYTES),
                              advance_descriptor(k_panel, step * WGMMA_K_BYTES));
    }
  }
  wgmma_commit_and_wait();
  fence_accumulator(s);

  if (~valid) {
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE; i++) {
      if (!((valid >> (2 * t) >> acc_column(i)) & 1)) {
        s[i] = MASKED;
      }
    }
  }
}

// The online softmax of a thread's two heads.
struct OnlineSoftmax {
  float reference[2];  // at most RESCALE_THRESHOLD below the largest scaled score so far
  float sum[2];        // of 2^(score - reference), over this lane's columns only

  // Lanes 0 and 1 of each quad bring the sinks of its two heads.
  DEVICE explicit OnlineSoftmax(float lane_sink) {
    PRAGMA_UNROLL
    for (int h = 0; h < 2; h++) {
      reference[h] = fmaxf(__shfl_sync(ALL_LANES, lane_sink, h, 4), MASKED);
      // A quad's lanes share the sink's term of 1. Without a sink, the sum must still not be 0.
      sum[h] = reference[h] > MASKED ? 0.25f : 1e-30f;
    }
  }

  // Turns S into P in place. If the reference moves, `rescale` gets the factors for O.
  DEVICE void update(float (&s)[S_SIZE], float (&rescale)[2]) {
    float tile_max[] = {MASKED, MASKED};
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE; i++) {
      tile_max[acc_row_half(i)] = fmaxf(tile_max[acc_row_half(i)], s[i]);
    }
    const bool exceeds = tile_max[0] * SOFTMAX_SCALE > reference[0] + RESCALE_THRESHOLD ||
                         tile_max[1] * SOFTMAX_SCALE > reference[1] + RESCALE_THRESHOLD;
    if (__any_sync(ALL_LANES, exceeds)) {
      PRAGMA_UNROLL
      for (int h = 0; h < 2; h++) {
        PRAGMA_UNROLL
        for (int distance = 1; distance < 4; distance *= 2) {
          tile_max[h] = fmaxf(tile_max[h], __shfl_xor_sync(ALL_LANES, tile_max[h], distance));
        }
        const float new_reference = fmaxf(tile_max[h] * SOFTMAX_SCALE, reference[h]);
        rescale[h] = exp2f(reference[h] - new_reference);
        reference[h] = new_reference;
        sum[h] *= rescale[h];
      }
    }
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE; i++) {
      s[i] = exp2f(s[i] * SOFTMAX_SCALE - reference[acc_row_half(i)]);
      sum[acc_row_half(i)] += s[i];
    }
  }

  // After the last tile: gives both consumers the factors for O, and writes the lse.
  DEVICE void finish(SharedStorage& smem, float* lse, const Work& work, int head) {
    PRAGMA_UNROLL
    for (int h = 0; h < 2; h++) {
      PRAGMA_UNROLL
      for (int distance = 1; distance < 4; distance *= 2) {
        sum[h] += __shfl_xor_sync(ALL_LANES, sum[h], distance);
      }
      smem.out_scale[head + 8 * h] = KV_SCALE / sum[h];
      if (lse && head + 8 * h < work.num_heads) {
        const i64 index = (work.first_head + head + 8 * h) * work.num_splits + work.split;
        lse[index] = (reference[h] + log2f(sum[h])) / LOG2E;
      }
    }
  }
};

// O = O * rescale + P · V, for this warpgroup's half of the channels.
DEVICE void accumulate_values(float (&o)[O_SIZE], const SharedStorage& smem, int buffer,
                              int warpgroup, int head) {
  const float rescale[] = {smem.rescale[buffer][head], smem.rescale[buffer][head + 8]};
  if (__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1)) {
    PRAGMA_UNROLL
    for (int i = 0; i < O_SIZE; i++) {
      o[i] *= rescale[acc_row_half(i)];
    }
  }

  const i64 p = make_descriptor(smem.p[buffer]);
  const i64 v = make_descriptor(smem.kv[buffer] + warpgroup * HALF_BYTES, PANEL_BYTES);
  fence_proxy_async();
  fence_accumulator(o);
  wgmma_fence();
  // The keys run along the rows of P, but down the rows of V.
  constexpr int STEP_KEYS = WGMMA_K_BYTES / sizeof(bf16);
  PRAGMA_UNROLL
  for (int step = 0; step < BLOCK_KEYS / STEP_KEYS; step++) {
    wgmma_m64n256k16_bf16_ss_transposed_b(o, advance_descriptor(p, step * WGMMA_K_BYTES),
                                          advance_descriptor(v, step * STEP_KEYS * SWIZZLE_BYTES));
  }
  wgmma_commit_and_wait();
  fence_accumulator(o);
}

// Normalises O and stores it. It goes through Q's memory, so that whole cache lines are written.
DEVICE void epilogue(const float (&o)[O_SIZE], SharedStorage& smem, u8* out, const Work& work,
                     int warpgroup, int warp, int lane, int head) {
  u8* staging = smem.q + warpgroup * HALF_BYTES;
  const float out_scale[] = {smem.out_scale[head], smem.out_scale[head + 8]};
  PRAGMA_UNROLL
  for (int i = 0; i < O_SIZE / 8; i++) {
    store_fragment(staging + i / 4 * PANEL_BYTES, i % 4 * 2, o + 8 * i, out_scale[0], out_scale[1]);
  }
  __syncwarp();

  // A warp reads back only its own 16 heads, one chunk for each lane.
  PRAGMA_UNROLL
  for (int row = warp * 16; row < warp * 16 + 16; row++) {
    if (row < work.num_heads) {
      const u8* panel = staging + lane / PANEL_CHUNKS * PANEL_BYTES;
      const uint4 chunk = *(const uint4*)(panel + swizzled_offset(row, lane % PANEL_CHUNKS));
      u8* out_head = out + ((work.first_head + row) * work.num_splits + work.split) * HEAD_BYTES;
      *(uint4*)(out_head + warpgroup * (HEAD_BYTES / 2) + lane * CHUNK_BYTES) = chunk;
    }
  }
}

DEVICE void consumer(SharedStorage& smem, const Work& work, const u8* q, float lane_sink, u8* out,
                     float* lse, int warpgroup, int warp, int lane) {
  start_loading_q(smem, q, work, threadIdx.x);
  const int head = warp * 16 + lane / 4;
  const int t = lane % 4;
  float o[O_SIZE] = {};
  OnlineSoftmax softmax(lane_sink);
  // Warpgroup 0 reads all of Q, of which warpgroup 1 has copied half.
  cp_async_wait_all();
  bar_sync(CONSUMER_SYNC, CONSUMER_THREADS);

  for (int iteration = 0; iteration < work.num_iterations; iteration++) {
    const int buffer = iteration % 2;
    if (warpgroup == 0) {
      float s[S_SIZE] = {};
      compute_scores(s, smem, buffer, t);
      float rescale[] = {1, 1};
      softmax.update(s, rescale);
      PRAGMA_UNROLL
      for (int i = 0; i < S_SIZE / 8; i++) {
        store_fragment(smem.p[buffer], 2 * i, s + 8 * i, 1, 1);
      }
      smem.rescale[buffer][head] = rescale[0];
      smem.rescale[buffer][head + 8] = rescale[1];
      if (iteration == work.num_iterations - 1) {
        softmax.finish(smem, lse, work, head);
      }
    }
    // P is ready. This also tells warpgroup 1 that the tile is.
    bar_sync(CONSUMER_SYNC, CONSUMER_THREADS);
    accumulate_values(o, smem, buffer, warpgroup, head);
    // The producer waits only for a buffer that it will fill again.
    if (iteration + 2 < work.num_iterations) {
      bar_arrive(KV_EMPTY + buffer, NUM_THREADS);
    }
  }
  epilogue(o, smem, out, work, warpgroup, warp, lane, head);
}

// The grid is (rows * blocks of heads, splits).
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) sparse_mla(
    const u8* q,              // bfloat16 [rows, num_heads, HEAD_DIM]
    int num_heads,            // fewer than BLOCK_HEADS, or a multiple of it
    const float* attn_sink,   // [num_heads]
    u8* out,                  // bfloat16 [rows, num_heads, splits, HEAD_DIM]
    float* lse,               // [rows, num_heads, splits], in base e; or null
    const u8* window_data,    // [slots, bytes of an entry]
    const u8* window_scales,  // [slots, scales of an entry]
    const int* window_slots,  // [rows, window_size]; -1 is nothing
    int window_size,
    const u8* selected_data,  // these four likewise; or nulls and 0
    const u8* selected_scales,
    const int* selected_slots,
    int max_selected,
    const i64* selected_lengths  // [rows] from there on a row's slots are all -1; or null
) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  const int thread = threadIdx.x;
  const int warpgroup = warp_uniform(thread / WARPGROUP_SIZE);
  const int warp = thread / WARP_SIZE % 4;  // in its warpgroup
  const int lane = thread % WARP_SIZE;

  Work work;
  work.num_heads = min(num_heads, BLOCK_HEADS);
  work.first_head = (i64)blockIdx.x * work.num_heads;
  work.row = blockIdx.x / (num_heads / work.num_heads);
  work.split = blockIdx.y;
  work.num_splits = gridDim.y;
  work.num_window_tiles = (window_size + BLOCK_KEYS - 1) / BLOCK_KEYS;

  // The sinks are weights, so under PDL they can be read before the wait.
  float lane_sink = MASKED;
  if (work.split == 0) {
    const int head = min(warp * 16 + lane / 4 + lane % 2 * 8, work.num_heads - 1);
    lane_sink = attn_sink[work.first_head % num_heads + head] * LOG2E;
  }
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  work.num_selected = max_selected;
  if (selected_lengths) {
    work.num_selected = min(max_selected, (int)__ldcg(selected_lengths + work.row));
  }
  const int num_tiles = work.num_window_tiles + (work.num_selected + BLOCK_KEYS - 1) / BLOCK_KEYS;
  work.num_iterations = max(1, (num_tiles - work.split + work.num_splits - 1) / work.num_splits);

  if (warpgroup == PRODUCER_WARPGROUP) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    const SparseKV window = {window_data, window_scales, window_slots, window_size};
    const SparseKV selected = {selected_data, selected_scales, selected_slots, max_selected};
    producer(smem, work, window, selected, warp, lane);
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    consumer(smem, work, q, lane_sink, out, lse, warpgroup, warp, lane);
  }
}
