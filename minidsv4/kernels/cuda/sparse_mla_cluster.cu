// Sparse MLA (see sparse_mla_common.cuh) for many heads and very few rows. It gives the bits of
// sparse_mla.cu without splits, but spreads a row over many SMs. Split-KV would reorder the sums.
// This cuts each product along an axis that it does not sum over: S by keys, and O by channels.
//
// Tiling. A cluster of eight CTAs has 16 heads of one row. It takes NUM_WARPS tiles of BLOCK_KEYS
// entries in a round, the window's first. A *slice* is 64 channels. In the CTA of rank r:
//   1. warp w computes its *share* of S, for keys 8r to 8r + 7 of tile w, and sends it to every
//      CTA. Then it dequantises slice r of all of the tile's entries;
//   2. warp w turns the tile's eight shares into P;
//   3. the first four warps go through the tiles, and compute slice r of O += P · V.

#include "sparse_mla_wide.cuh"

constexpr int CLUSTER_SIZE = 8;
constexpr int NUM_WARPS = 10;  // so that the released models' 128 + 512 entries are one round
constexpr int NUM_THREADS = NUM_WARPS * WARP_SIZE;

constexpr int SHARE_KEYS = BLOCK_KEYS / CLUSTER_SIZE;
constexpr int NUM_SLICES = CLUSTER_SIZE;
constexpr int SLICE_CHANNELS = HEAD_DIM / NUM_SLICES;
constexpr int SLICE_CHUNKS = SWIZZLE_BYTES / CHUNK_BYTES;  // as bfloat16
static_assert(BLOCK_HEADS == WARP_HEADS && SHARE_KEYS == 8 && SLICE_CHANNELS == V4_TAIL,
              "a share is one mma's result, and a slice is one swizzled row");

constexpr int MMA_K = 16;
constexpr int PV_CHANNELS = 16;  // of a warp in phase 3
constexpr int PV_WARPS = SLICE_CHANNELS / PV_CHANNELS;

// What a warp leaves of its tile. All but `kv` is in the layout of its registers.
struct __align__(SWIZZLE_BYTES) Tile {
  // Swizzled slices. At first row 8i + k is slice i of the share's key k. Later row k is key k's.
  u8 kv[BLOCK_KEYS * SWIZZLE_BYTES];
  float4 shares[CLUSTER_SIZE][WARP_SIZE];
  uint4 p[BLOCK_KEYS / MMA_K][WARP_SIZE];
  HeadPair max[WARP_SIZE];
  HeadPair rescale[WARP_SIZE];
  HeadPair sum[WARP_SIZE];
  i64 shares_full;  // an mbarrier
};

struct SharedStorage {
  u8 q[NUM_SLICES * BLOCK_HEADS * SWIZZLE_BYTES];  // row 16i + h is slice i of head h
  Tile tiles[NUM_WARPS];
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));

// The instructions that only this kernel uses.

// A barrier of all of the cluster's threads. It publishes no writes, which would take a fence.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// To the same place in the CTA of this rank. The bytes count towards that CTA's mbarrier.
DEVICE void st_async(float4* dst, float4 value, i64* mbarrier, int rank) {
  asm volatile(
      "{ .reg .u32 dst, mbarrier;"
      "  mapa.shared::cluster.u32 dst, %0, %2;"
      "  mapa.shared::cluster.u32 mbarrier, %1, %2;"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      "  [dst], {%3, %4, %5, %6}, [mbarrier]; }"
      :
      : "r"(shared_address(dst)), "r"(shared_address(mbarrier)), "r"(rank), "f"(value.x),
        "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

// Four 8 x 8 matrices. Lane 8i + r gives the address of row r of matrix i.
DEVICE uint4 ldmatrix_x4(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

DEVICE uint4 ldmatrix_x4_trans(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// Phase 1.

// One slice of one entry, as it is in the pool. Without a slot it is all zeros.
template <bool IS_FP4>
struct PackedSlice {
  static constexpr int CODE_CHUNKS = SLICE_CHANNELS / (IS_FP4 ? 2 : 1) / CHUNK_BYTES;
  static constexpr int ENTRY_CHUNKS =
      V4_FORMAT ? V4_ENTRY_BYTES / CHUNK_BYTES : NUM_SLICES * CODE_CHUNKS;

  uint4 chunks[V4_FORMAT ? SLICE_CHUNKS : CODE_CHUNKS] = {};
  u32 scales = 0;  // four E4M3, or two E8M0; in V4 one
  bool is_tail;

  DEVICE PackedSlice(const SparseKV& kv, i64 slot, int slice) {
    is_tail = V4_FORMAT && slice == NUM_SLICES - 1;
    if (slot < 0) {
      return;
    }
    const uint4* src = (const uint4*)kv.data + slot * ENTRY_CHUNKS + slice * CODE_CHUNKS;
    PRAGMA_UNROLL
    for (int i = 0; i < sizeof(chunks) / CHUNK_BYTES; i++) {
      if (i < CODE_CHUNKS || is_tail) {
        chunks[i] = src[i];
      }
    }
    if (IS_FP4) {
      scales = ((const u32*)kv.scales)[slot * NUM_SLICES + slice];
    } else if (!V4_FORMAT) {
      scales = ((const u16*)kv.scales)[slot * NUM_SLICES + slice];
    } else if (!is_tail) {
      scales = kv.scales[slot * V4_ENTRY_SCALES + slice];
    }
  }

  DEVICE void store_dequantized(u8* rows, int row) const {
    bf16x2 values[SLICE_CHANNELS / 2];
    PRAGMA_UNROLL
    for (int i = 0; i < CODE_CHUNKS; i++) {
      if constexpr (IS_FP4) {
        dequantize_fp4_chunk(chunks[i], scales >> 16 * i, values + 16 * i);
      } else if (V4_FORMAT && is_tail) {
        scale_tail_chunks(chunks[2 * i], chunks[2 * i + 1], values + 8 * i);
      } else {
        const int scale_byte = V4_FORMAT ? 0 : i / 2;
        dequantize_fp8_chunk(chunks[i], scales >> 8 * scale_byte & 0xFF, values + 8 * i);
      }
    }
    PRAGMA_UNROLL
    for (int i = 0; i < SLICE_CHUNKS; i++) {
      *(uint4*)(rows + swizzled_offset(row, i)) =
          make_uint4(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]);
    }
  }
};

DEVICE void start_copying_q(SharedStorage& smem, const u8* heads) {
  PRAGMA_NO_UNROLL
  for (u32 i = threadIdx.x; i < sizeof(smem.q) / CHUNK_BYTES; i += NUM_THREADS) {
    const int head = i / (NUM_SLICES * SLICE_CHUNKS);
    const int slice = i / SLICE_CHUNKS % NUM_SLICES;
    cp_async_cg(smem.q + swizzled_offset(slice * BLOCK_HEADS + head, i % SLICE_CHUNKS),
                heads + i * CHUNK_BYTES);
  }
}

// S = Q · Kᵀ for the share's keys. Lane k gives the slot of its key k.
DEVICE float4 compute_share(const u8* q, const u8* keys, int slot, int lane) {
  float s[4] = {};
  _Pragma("unroll 2")
  for (int slice = 0; slice < NUM_SLICES; slice++) {
    const int q_row = slice * BLOCK_HEADS + lane % 16;
    const int key_row = slice * SHARE_KEYS + lane % 8;
    PRAGMA_UNROLL
    for (int chunk = 0; chunk < SLICE_CHUNKS; chunk += 4) {
      const uint4 k = ldmatrix_x4(keys + swizzled_offset(key_row, chunk + lane / 8));
      const uint4 first = ldmatrix_x4(q + swizzled_offset(q_row, chunk + lane / 16));
      const uint4 second = ldmatrix_x4(q + swizzled_offset(q_row, chunk + 2 + lane / 16));
      mma_m16n8k16_bf16(s, first.x, first.y, first.z, first.w, k.x, k.y);
      mma_m16n8k16_bf16(s, second.x, second.y, second.z, second.w, k.z, k.w);
    }
  }

  const u32 has_slot = __ballot_sync(ALL_LANES, slot >= 0) >> lane % 4 * 2;
  PRAGMA_UNROLL
  for (int i = 0; i < 4; i++) {
    s[i] = (has_slot >> acc_column(i)) & 1 ? s[i] : MASKED;
  }
  return {s[0], s[1], s[2], s[3]};
}

// Those of the entries that a lane dequantises, into rows `lane` and lane + 32 of `Tile::kv`.
struct LaneSlots {
  int key;  // the same for both rows
  int values[2];
};

template <bool IS_FP4>
DEVICE void score_and_dequantize(Tile& tile, const u8* q, const SparseKV& kv, LaneSlots slots,
                                 int rank, int lane) {
  const PackedSlice<IS_FP4> keys[] = {{kv, slots.key, lane / SHARE_KEYS},
                                      {kv, slots.key, (lane + WARP_SIZE) / SHARE_KEYS}};
  const PackedSlice<IS_FP4> values[] = {{kv, slots.values[0], rank}, {kv, slots.values[1], rank}};

  keys[0].store_dequantized(tile.kv, lane);
  keys[1].store_dequantized(tile.kv, lane + WARP_SIZE);
  __syncwarp();
  const float4 share = compute_share(q, tile.kv, slots.key, lane);
  PRAGMA_UNROLL
  for (int other = 0; other < CLUSTER_SIZE; other++) {
    st_async(&tile.shares[rank][lane], share, &tile.shares_full, other);
  }
  __syncwarp();
  values[0].store_dequantized(tile.kv, lane);
  values[1].store_dequantized(tile.kv, lane + WARP_SIZE);
}

// Phase 2.

DEVICE void receive_scores(float (&s)[S_SIZE], Tile& tile, int round, int lane) {
  const u32 shares_full = shared_address(&tile.shares_full);
  if (lane == 0) {
    mbarrier_arrive_expect_tx(shares_full, sizeof(tile.shares));
  }
  mbarrier_wait_parity(shares_full, round % 2);
  PRAGMA_UNROLL
  for (int other = 0; other < CLUSTER_SIZE; other++) {
    ((float4*)s)[other] = tile.shares[other][lane];
  }
  __syncwarp();
}

DEVICE void store_probabilities(Tile& tile, const float (&p)[S_SIZE], int lane) {
  PRAGMA_UNROLL
  for (int step = 0; step < BLOCK_KEYS / MMA_K; step++) {
    const float* eight = p + 8 * step;
    tile.p[step][lane] = {cvt_bf16x2(eight[0], eight[1]), cvt_bf16x2(eight[2], eight[3]),
                          cvt_bf16x2(eight[4], eight[5]), cvt_bf16x2(eight[6], eight[7])};
  }
}

// Phase 3.

constexpr int O_SIZE = BLOCK_HEADS * PV_CHANNELS / WARP_SIZE;

// O = O * rescale + P · V, for this warp's channels.
DEVICE void accumulate_values(float (&o)[O_SIZE], const Tile& tile, int warp, int lane) {
  using Accumulator = float(&)[4];
  rescale_output(o, tile.rescale[lane]);
  PRAGMA_UNROLL
  for (int step = 0; step < BLOCK_KEYS / MMA_K; step++) {
    const uint4 p = tile.p[step][lane];
    const int key = step * MMA_K + lane % 16;
    const uint4 v = ldmatrix_x4_trans(tile.kv + swizzled_offset(key, 2 * warp + lane / 16));
    mma_m16n8k16_bf16((Accumulator)o[0], p.x, p.y, p.z, p.w, v.x, v.y);
    mma_m16n8k16_bf16((Accumulator)o[4], p.x, p.y, p.z, p.w, v.z, v.w);
  }
}

// The grid is (rows * blocks of heads, CLUSTER_SIZE). The arguments are those of sparse_mla.cu, but
// `num_heads` is a multiple of BLOCK_HEADS, and there is no lse.
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) __cluster_dims__(1, CLUSTER_SIZE, 1)
    sparse_mla_cluster(const u8* q, int num_heads, const float* attn_sink, bf16x2* out,
                       const u8* window_data, const u8* window_scales, const int* window_slots,
                       int window_size, const u8* selected_data, const u8* selected_scales,
                       const int* selected_slots, int max_selected, const i64* selected_lengths) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  const int warp = warp_uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  const int rank = blockIdx.y;
  const i64 first_head = (i64)blockIdx.x * BLOCK_HEADS;  // counted through all rows
  const u32 head_blocks = num_heads / BLOCK_HEADS;
  const i64 row = blockIdx.x / head_blocks;
  const SparseKV window = {window_data, window_scales, window_slots, window_size};
  const SparseKV selected = {selected_data, selected_scales, selected_slots, max_selected};
  const int num_window_tiles = cdiv(window_size, BLOCK_KEYS);
  Tile& tile = smem.tiles[warp];

  // The sinks are weights, so under PDL they can be read before the wait.
  const float* sinks = attn_sink + blockIdx.x % head_blocks * BLOCK_HEADS;
  OnlineSoftmax softmax(sinks[lane / 4 + lane % 2 * 8] * LOG2E);
  if (lane == 0) {
    mbarrier_init(shared_address(&tile.shares_full), 1);
    fence_mbarrier_init();
  }
  cluster_sync();
  griddepcontrol_wait();

  start_copying_q(smem, q + first_head * HEAD_BYTES);
  const int length = selected_lengths ? __ldcg(selected_lengths + row) : max_selected;
  float o[O_SIZE] = {};
  for (int round = 0;; round++) {
    const int first_tile = round * NUM_WARPS;
    // The slots do not wait for the length, as they are -1 beyond it.
    const bool is_selected = first_tile + warp >= num_window_tiles;
    const SparseKV kv = is_selected ? selected : window;
    const int first_key = (first_tile + warp - (is_selected ? num_window_tiles : 0)) * BLOCK_KEYS;
    auto slot_of = [&](int key) {
      const int index = first_key + key;
      return index < kv.slots_per_row ? __ldcg(kv.slots + row * kv.slots_per_row + index) : -1;
    };
    const LaneSlots slots = {slot_of(rank * SHARE_KEYS + lane % SHARE_KEYS),
                             {slot_of(lane), slot_of(lane + WARP_SIZE)}};
    cp_async_wait_all();
    __syncthreads();  // for Q

    const int num_selected = warp_uniform(min(length, max_selected));
    const int tiles_left = num_window_tiles + cdiv(num_selected, BLOCK_KEYS) - first_tile;
    const int num_tiles = min(tiles_left, NUM_WARPS);
    const bool has_tile = warp < num_tiles;
    if (has_tile && is_selected && !V4_FORMAT) {
      score_and_dequantize<!V4_FORMAT>(tile, smem.q, kv, slots, rank, lane);
    } else if (has_tile) {
      score_and_dequantize<false>(tile, smem.q, kv, slots, rank, lane);
    }
    // Only now, so that the loads do not queue behind the weights of the next GEMM.
    griddepcontrol_launch_dependents();

    float s[S_SIZE];
    if (has_tile) {
      receive_scores(s, tile, round, lane);
      tile.max[lane] = max_scores(s);
    }
    __syncthreads();
    // Every warp follows the reference through all tiles, and keeps its own tile's.
    OnlineSoftmax at_tile = softmax;
    PRAGMA_NO_UNROLL
    for (int i = 0; i < num_tiles; i++) {
      const HeadPair rescale = softmax.raise_reference(smem.tiles[i].max[lane]);
      if (i == warp) {
        at_tile = softmax;
        tile.rescale[lane] = rescale;
      }
    }
    if (has_tile) {
      tile.sum[lane] = at_tile.exponentiate(s);
      store_probabilities(tile, s, lane);
    }
    __syncthreads();

    if (warp < PV_WARPS) {
      _Pragma("unroll 2")
      for (int i = 0; i < num_tiles; i++) {
        softmax.add(smem.tiles[i].rescale[lane], smem.tiles[i].sum[lane]);
        accumulate_values(o, smem.tiles[i], warp, lane);
      }
    }
    if (tiles_left <= NUM_WARPS) {
      break;
    }
    cluster_sync();  // every CTA has read its tiles
  }

  if (warp < PV_WARPS) {
    const HeadPair out_scale = softmax.finish();
    const int first_channel = rank * SLICE_CHANNELS + warp * PV_CHANNELS + lane % 4 * 2;
    PRAGMA_UNROLL
    for (int i = 0; i < O_SIZE; i += 2) {
      const int h = acc_row_half(i);
      const i64 head = first_head + lane / 4 + 8 * h;
      out[(head * HEAD_DIM + first_channel + acc_column(i)) / 2] =
          cvt_bf16x2(o[i] * out_scale[h], o[i + 1] * out_scale[h]);
    }
  }
}
