// Sparse MLA (see sparse_mla_common.cuh) for many heads and many rows.
//
// Tiling. A *query* is up to BLOCK_HEADS heads of one row, which share their entries and so are
// wgmma's M. It goes through tiles of BLOCK_KEYS entries, the window's first. The CTAs are
// persistent: each takes every gridDim.x-th query, and its pipeline runs on from one query into the
// next. With few rows, split-KV fills the GPU: CTA y takes every gridDim.y-th tile, and split 0 the
// sink as well.
//
// The warps are specialised, with two buffers and named barriers between them:
//   - the producer gathers a tile into registers, and stores it as bfloat16;
//   - the QK warpgroup computes S = Q · Kᵀ and the online softmax, and leaves P in shared memory;
//   - two PV warpgroups each compute O += P · V for half of the channels, because the whole
//     accumulator would not fit one warpgroup's registers.
// So each tile overlaps the one before, and a query's first tiles the previous query's epilogue.
// In shared memory, a matrix is a series of swizzled *panels* of 64 rows and 64 channels.

#include "sparse_mla_wide.cuh"

static_assert(BLOCK_HEADS == WGMMA_M && BLOCK_KEYS == 64 && HEAD_DIM == 512,
              "the wgmma shapes and the producer's layout are written for these");

// The warpgroups, of which the first two are the PV warpgroups.
constexpr int QK_WARPGROUP = 2;
constexpr int PRODUCER_WARPGROUP = 3;
constexpr int PV_THREADS = 2 * WARPGROUP_SIZE;
constexpr int NUM_THREADS = 4 * WARPGROUP_SIZE;
constexpr int PV_REGISTERS = 160;
constexpr int QK_REGISTERS = 72;
constexpr int PRODUCER_REGISTERS = 120;

constexpr int PANEL_BYTES = 64 * SWIZZLE_BYTES;
constexpr int PANEL_CHUNKS = SWIZZLE_BYTES / CHUNK_BYTES;  // of one row
constexpr int NUM_PANELS = HEAD_BYTES / SWIZZLE_BYTES;
constexpr int HALF_BYTES = NUM_PANELS / 2 * PANEL_BYTES;  // of a matrix: half of its channels

constexpr int O_SIZE = BLOCK_HEADS * HEAD_DIM / PV_THREADS;  // a thread's floats of O

// Named barriers. The first three have one id for each buffer.
constexpr int KV_FULL = 1;   // from the producer to the QK warpgroup
constexpr int P_FULL = 3;    // from there to the PV warpgroups
constexpr int KV_EMPTY = 5;  // from there to the producer
constexpr int Q_EMPTY = 7;   // within the QK warpgroup
constexpr int KV_FULL_THREADS = 2 * WARPGROUP_SIZE;
constexpr int P_FULL_THREADS = WARPGROUP_SIZE + PV_THREADS;
constexpr int KV_EMPTY_THREADS = PV_THREADS + WARPGROUP_SIZE;

struct SharedStorage {
  u8 q[NUM_PANELS * PANEL_BYTES];
  u8 kv[2][NUM_PANELS * PANEL_BYTES];
  u8 p[2][PANEL_BYTES];
  u8 out[2][PANEL_BYTES];           // one for each PV warpgroup
  float rescale[2][BLOCK_HEADS];    // the factor for O, before this tile is added
  float out_scale[2][BLOCK_HEADS];  // the factor for O after a query's last tile
  u16 valid[2][BLOCK_KEYS / 16];    // a bit for each entry that has a slot
  int is_last[2];                   // whether the tile is its query's last
  i64 q_full;                       // an mbarrier
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));

// What the grid computes, and this CTA's split.
struct Work {
  int num_queries;
  int queries_per_row;
  int num_heads;  // of a query
  int split;
  int num_splits;
};

// The producer.
//
// It loads 256 bytes of each of a tile's entries at a time. That is all of an FP4 entry, or a
// *half* of an FP8 one. Each warp has 16 entries. A lane has two of them, 8 apart, and of each
// every fourth chunk from `first_chunk` on.

struct PackedKV {
  uint4 chunks[2][4];
  uint4 tail[2];     // a lane's part of V4's tail is two chunks: chunks[e][3], and this
  u32 scales[2][4];  // for each chunk two E4M3, or two E8M0 of which it takes one; in V4 one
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
    const i64 chunk = (i64)slots[e] * entry_chunks + (HALF_CHUNKS * half + first_chunk);
    const u16* scale_pairs = (const u16*)scales + (chunk >> (is_fp4 ? 0 : 2));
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
        } else {
          // One load for both formats: two into the same register would wait for each other.
          packed.scales[e][i] = scale_pairs[i * (is_fp4 ? 4u : 1u)];
        }
      }
    }
  }
  return packed;
}

// Stores a lane's chunks as bfloat16, in rows `key` and key + 8 of the panels.
template <bool IS_FP4>
DEVICE void store_dequantized(const PackedKV& packed, u8* panels, int key, int first_chunk,
                              int half) {
  // Packed chunk c becomes the chunks from EXPANSION * c on.
  constexpr int EXPANSION = IS_FP4 ? 4 : 2;
  panels += first_chunk * EXPANSION / PANEL_CHUNKS * PANEL_BYTES;
  PRAGMA_UNROLL
  for (int i = 0; i < 4; i++) {
    PRAGMA_UNROLL
    for (int e = 0; e < 2; e++) {
      bf16x2 values[4 * EXPANSION];
      if constexpr (IS_FP4) {
        dequantize_fp4_chunk(packed.chunks[e][i], packed.scales[e][i], values);
      } else if (is_tail(half, i)) {
        scale_tail_chunks(packed.chunks[e][i], packed.tail[e], values);
      } else {
        const int scale_byte = V4_FORMAT ? 0 : first_chunk / 2;
        const u32 scale = prmt(packed.scales[e][i], 0, 0x4440 + scale_byte);
        dequantize_fp8_chunk(packed.chunks[e][i], scale, values);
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

// What a lane needs to know of a tile.
struct Tile {
  int slots[2];  // of its two entries, or -1
  bool exists;   // false after the CTA's last tile
  bool is_selected;
  bool is_last;  // of its query
};

// Goes through the tiles of all of the CTA's queries. Each has at least one, which may be empty.
struct TileIterator {
  const Work& work;
  const SparseKV& window;
  const SparseKV& selected;
  const i64* selected_lengths;
  int query;
  int row;
  int first_key;  // of the next tile, counted from the first selected entry
  int length;     // the row's selected length

  DEVICE int padded_window_size() const {
    return (window.slots_per_row + BLOCK_KEYS - 1) / BLOCK_KEYS * BLOCK_KEYS;
  }

  DEVICE void start_query(int new_query) {
    query = new_query;
    row = (u32)query / work.queries_per_row;
    first_key = work.split * BLOCK_KEYS - padded_window_size();
    length = selected.slots_per_row;
    if (selected_lengths && query < work.num_queries) {
      length = __ldcg((const int*)(selected_lengths + row));  // its low half
    }
  }

  // The lane's entries are `key` and key + 8 of the tile.
  DEVICE Tile next(int key) {
    Tile tile;
    tile.exists = query < work.num_queries;
    tile.is_selected = first_key >= 0;
    const int num_selected = min(length, selected.slots_per_row);
    const int* slots = tile.is_selected ? selected.slots + (i64)row * selected.slots_per_row
                                        : window.slots + (i64)row * window.slots_per_row;
    const int num_slots = tile.is_selected ? num_selected : window.slots_per_row;
    const int first_index = tile.is_selected ? first_key : first_key + padded_window_size();
    PRAGMA_UNROLL
    for (int e = 0; e < 2; e++) {
      const int index = first_index + key + 8 * e;
      tile.slots[e] = tile.exists && index < num_slots ? __ldcg(slots + index) : -1;
    }

    first_key += work.num_splits * BLOCK_KEYS;
    tile.is_last = first_key >= num_selected;
    if (tile.is_last) {
      start_query(query + gridDim.x);
    }
    return tile;
  }
};

DEVICE void producer(SharedStorage& smem, const Work& work, const SparseKV& window,
                     const SparseKV& selected, const i64* selected_lengths, int warp, int lane) {
  // A warp's 16-byte accesses are served eight lanes at a time. Those have two adjacent chunks of
  // four entries, so that their loads touch only four cache lines. In this order of the entries,
  // a nibble each, their stores are free of bank conflicts for FP4 and FP8 alike.
  constexpr int KEY_ORDER = 0x54327610;
  const int key = warp * 16 + ((KEY_ORDER >> (4 * (lane / 2 % 8))) & 7);
  const int first_chunk = lane % 2 + lane / 16 * 2;

  auto load_half = [&](const Tile& tile, int half) {
    const u8* data = tile.is_selected ? selected.data : window.data;
    const u8* scales = tile.is_selected ? selected.scales : window.scales;
    return load_packed(tile.is_selected && !V4_FORMAT, half, data, scales, tile.slots, first_chunk);
  };

  // A software pipeline: each half is loaded while the one before it is dequantised, and each
  // tile's slots are loaded one tile earlier still.
  TileIterator tiles = {work, window, selected, selected_lengths};
  tiles.start_query(blockIdx.x);
  Tile tile = tiles.next(key);
  Tile next_tile = tiles.next(key);
  PackedKV prefetched = load_half(tile, 0);

  u32 iteration = 0;
  int half = 0;
  while (tile.exists) {
    const int buffer = iteration % 2;
    const bool is_fp4 = !V4_FORMAT && tile.is_selected;
    const bool is_last = tile.is_last;
    const bool ends_tile = half || is_fp4;
    const PackedKV packed = prefetched;
    // Each of the warp's 16 entries has a bit.
    const u32 lane_valid = (tile.slots[0] >= 0) | (tile.slots[1] >= 0) << 8;
    const u32 valid = __reduce_or_sync(ALL_LANES, lane_valid << key % 8);

    // The slots are loaded last. Any earlier, the compiler would copy them, and so wait for them.
    if (ends_tile) {
      tile = next_tile;
    }
    prefetched = load_half(tile, !ends_tile);
    if (ends_tile) {
      next_tile = tiles.next(key);
    }

    if (iteration >= 2 && !half) {
      bar_sync(KV_EMPTY + buffer, KV_EMPTY_THREADS);
    }
    smem.valid[buffer][warp] = valid;
    smem.is_last[buffer] = is_last;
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

  // No barrier is left with arrivals that nobody waited for.
  for (int buffer = 0; buffer < min(iteration, 2u); buffer++) {
    bar_sync(KV_EMPTY + buffer, KV_EMPTY_THREADS);
  }
}

// The QK warpgroup.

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

// For one thread. Q has only one buffer, so the query after this one is brought as far as L2.
DEVICE void start_loading_q(SharedStorage& smem, const TensorMap& q_map, const u8* q,
                            const Work& work, int query) {
  const u32 q_full = shared_address(&smem.q_full);
  const int query_bytes = work.num_heads * HEAD_BYTES;
  mbarrier_arrive_expect_tx(q_full, query_bytes);
  PRAGMA_UNROLL
  for (int panel = 0; panel < NUM_PANELS; panel++) {
    cp_async_bulk_tensor_2d_evict_first(smem.q + panel * PANEL_BYTES, q_map, panel * SWIZZLE_BYTES,
                                        query * work.num_heads, q_full);
  }
  const i64 next_query = query + gridDim.x;
  if (next_query < work.num_queries) {
    cp_async_bulk_prefetch_l2(q + next_query * query_bytes, query_bytes);
  }
}

// Waits for the tile, and computes S = Q · Kᵀ, with MASKED for the entries that have no slot.
DEVICE void compute_scores(float (&s)[S_SIZE], const SharedStorage& smem, int buffer, int t) {
  const i64 q = make_descriptor(smem.q);
  const i64 k = make_descriptor(smem.kv[buffer]);
  bar_sync(KV_FULL + buffer, KV_FULL_THREADS);
  const i64 valid = *(const i64*)smem.valid[buffer];

  fence_proxy_async();  // for the PV warpgroups too
  fence_accumulator(s);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int panel = 0; panel < NUM_PANELS; panel++) {
    const i64 q_panel = advance_descriptor(q, panel * PANEL_BYTES);
    const i64 k_panel = advance_descriptor(k, panel * PANEL_BYTES);
    PRAGMA_UNROLL
    for (int step = 0; step < SWIZZLE_BYTES / WGMMA_K_BYTES; step++) {
      wgmma_ss<BLOCK_KEYS, /*IS_E4M3=*/false>(s, advance_descriptor(q_panel, step * WGMMA_K_BYTES),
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

// After the last tile: writes the factors for O, and the lse.
DEVICE void finish_query(OnlineSoftmax& softmax, float* out_scale, float* lse, const Work& work,
                         i64 query, int head) {
  const HeadPair factors = softmax.finish();
  PRAGMA_UNROLL
  for (int h = 0; h < 2; h++) {
    out_scale[head + 8 * h] = factors[h];
    if (lse && head + 8 * h < work.num_heads) {
      lse[(query * work.num_heads + head + 8 * h) * work.num_splits + work.split] = softmax.lse(h);
    }
  }
}

DEVICE void qk_warpgroup(SharedStorage& smem, const Work& work, const TensorMap& q_map, const u8* q,
                         const float* attn_sink, float* lse, int warp, int lane) {
  const int head = warp * 16 + lane / 4;
  const bool loads_q = warp == 0 && lane == 0;
  if (loads_q) {
    start_loading_q(smem, q_map, q, work, blockIdx.x);
  }

  u32 iteration = 0;
  int q_phase = 0;
  for (int query = blockIdx.x; query < work.num_queries; query += gridDim.x) {
    float lane_sink = MASKED;
    const int sink_head = head + lane % 2 * 8;
    if (work.split == 0 && sink_head < work.num_heads) {
      lane_sink = attn_sink[(u32)query % work.queries_per_row * BLOCK_HEADS + sink_head] * LOG2E;
    }
    OnlineSoftmax softmax(lane_sink);
    mbarrier_wait_parity(shared_address(&smem.q_full), q_phase);
    q_phase ^= 1;

    bool is_last;
    do {
      const int buffer = iteration % 2;
      float s[S_SIZE] = {};
      compute_scores(s, smem, buffer, lane % 4);
      is_last = warp_uniform(smem.is_last[buffer]);
      // The next Q is loaded during the softmax, P · V and the epilogue.
      if (is_last && query + gridDim.x < work.num_queries) {
        bar_sync(Q_EMPTY, WARPGROUP_SIZE);
        if (loads_q) {
          start_loading_q(smem, q_map, q, work, query + gridDim.x);
        }
        __syncwarp();
      }

      const HeadPair rescale = softmax.raise_reference(max_scores(s));
      softmax.add(rescale, softmax.exponentiate(s));
      PRAGMA_UNROLL
      for (int i = 0; i < S_SIZE / 8; i++) {
        store_fragment(smem.p[buffer], 2 * i, s + 8 * i, 1, 1);
      }
      smem.rescale[buffer][head] = rescale[0];
      smem.rescale[buffer][head + 8] = rescale[1];
      fence_proxy_async();
      if (is_last) {
        finish_query(softmax, smem.out_scale[buffer], lse, work, query, head);
      }
      bar_arrive(P_FULL + buffer, P_FULL_THREADS);
      iteration++;
    } while (!is_last);
  }
}

// The PV warpgroups.

// O = O * rescale + P · V, for this warpgroup's half of the channels.
DEVICE void accumulate_values(float (&o)[O_SIZE], const SharedStorage& smem, int buffer,
                              int warpgroup, int head) {
  rescale_output(o, {smem.rescale[buffer][head], smem.rescale[buffer][head + 8]});

  const i64 p = make_descriptor(smem.p[buffer]);
  const i64 v = make_descriptor(smem.kv[buffer] + warpgroup * HALF_BYTES, PANEL_BYTES);
  fence_accumulator(o);
  wgmma_fence();
  // The keys run along the rows of P, but down the rows of V.
  constexpr int STEP_KEYS = WGMMA_K_BYTES / sizeof(bf16);
  PRAGMA_UNROLL
  for (int step = 0; step < BLOCK_KEYS / STEP_KEYS; step++) {
    const i64 p_step = advance_descriptor(p, step * WGMMA_K_BYTES);
    const i64 v_step = advance_descriptor(v, step * STEP_KEYS * SWIZZLE_BYTES);
    // Not one N = 256: ptxas refuses it in a kernel that starts with 128 registers a thread.
    wgmma_m64n128k16_bf16_ss_transposed_b(o, p_step, v_step);
    wgmma_m64n128k16_bf16_ss_transposed_b(o + O_SIZE / 2, p_step,
                                          advance_descriptor(v_step, HALF_BYTES / 2));
  }
  wgmma_commit_and_wait();
  fence_accumulator(o);
}

// Normalises O and stores it. Each panel goes through shared memory, so that whole cache lines are
// written. A warp reads back only its own 16 heads.
DEVICE void epilogue(const float (&o)[O_SIZE], const float (&out_scale)[2], u8* staging, u8* out,
                     const Work& work, i64 query, int warp, int lane) {
  constexpr int STEP_HEADS = WARP_SIZE / PANEL_CHUNKS;
  const int first_head = warp * 16 + lane / PANEL_CHUNKS;
  const int chunk = lane % PANEL_CHUNKS;
  const int head_stride = work.num_splits * HEAD_BYTES;
  out += (query * work.num_heads + first_head) * head_stride + chunk * CHUNK_BYTES;
  PRAGMA_UNROLL
  for (int panel = 0; panel < NUM_PANELS / 2; panel++) {
    PRAGMA_UNROLL
    for (int i = 0; i < 4; i++) {
      store_fragment(staging, 2 * i, o + 32 * panel + 8 * i, out_scale[0], out_scale[1]);
    }
    __syncwarp();
    PRAGMA_UNROLL
    for (int i = 0; i < 16; i += STEP_HEADS) {
      const uint4 values = *(const uint4*)(staging + swizzled_offset(first_head + i, chunk));
      if (first_head + i < work.num_heads) {
        *(uint4*)(out + i * head_stride + panel * SWIZZLE_BYTES) = values;
      }
    }
    __syncwarp();
  }
}

DEVICE void pv_warpgroup(SharedStorage& smem, const Work& work, u8* out, int warpgroup, int warp,
                         int lane) {
  const int head = warp * 16 + lane / 4;
  out += work.split * HEAD_BYTES + warpgroup * (HEAD_BYTES / 2);
  u32 iteration = 0;
  for (int query = blockIdx.x; query < work.num_queries; query += gridDim.x) {
    float o[O_SIZE] = {};
    float out_scale[2];
    bool is_last;
    do {
      const int buffer = iteration % 2;
      bar_sync(P_FULL + buffer, P_FULL_THREADS);
      is_last = warp_uniform(smem.is_last[buffer]);
      // These mean something only after the last tile, but must be read before its release.
      out_scale[0] = smem.out_scale[buffer][head];
      out_scale[1] = smem.out_scale[buffer][head + 8];
      accumulate_values(o, smem, buffer, warpgroup, head);
      bar_arrive(KV_EMPTY + buffer, KV_EMPTY_THREADS);
      iteration++;
    } while (!is_last);
    epilogue(o, out_scale, smem.out[warpgroup], out, work, query, warp, lane);
  }
}

// The grid is (at most as many CTAs as queries, splits).
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) sparse_mla(
    const __grid_constant__ TensorMap q_map,  // of q, in boxes of a query's heads
    int num_rows,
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
  const u32 thread = threadIdx.x;
  const int warpgroup = warp_uniform(thread / WARPGROUP_SIZE);
  const int warp = thread / WARP_SIZE % 4;  // in its warpgroup
  const int lane = thread % WARP_SIZE;

  Work work;
  work.queries_per_row = cdiv(num_heads, BLOCK_HEADS);
  work.num_queries = num_rows * work.queries_per_row;
  work.num_heads = min(num_heads, BLOCK_HEADS);
  work.split = blockIdx.y;
  work.num_splits = gridDim.y;

  if (thread == 0) {
    prefetch_tensormap(q_map);
    mbarrier_init(shared_address(&smem.q_full), 1);
    fence_mbarrier_init();
  }
  // The heads that a query lacks stay zero.
  if (num_heads < BLOCK_HEADS) {
    for (int i = thread; i < sizeof(smem.q) / CHUNK_BYTES; i += NUM_THREADS) {
      ((uint4*)smem.q)[i] = {};
    }
    fence_proxy_async();
  }
  __syncthreads();
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  if (warpgroup == PRODUCER_WARPGROUP) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    const SparseKV window = {window_data, window_scales, window_slots, window_size};
    const SparseKV selected = {selected_data, selected_scales, selected_slots, max_selected};
    producer(smem, work, window, selected, selected_lengths, warp, lane);
  } else if (warpgroup == QK_WARPGROUP) {
    setmaxnreg_dec<QK_REGISTERS>();
    qk_warpgroup(smem, work, q_map, q, attn_sink, lse, warp, lane);
  } else {
    setmaxnreg_inc<PV_REGISTERS>();
    pv_warpgroup(smem, work, out, warpgroup, warp, lane);
  }
}
