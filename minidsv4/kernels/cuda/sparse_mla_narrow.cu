// Sparse MLA (see sparse_mla_common.cuh) for few heads or few rows, where wgmma's 64 heads would be
// mostly padding, or would leave most SMs idle. Here the heads are the N of mma.sync, which is 8.
// Dequantising is most of the work, so it is done once, into registers, for both products.
//
// Tiling. A CTA has 8 heads of one row, and goes through tiles of BLOCK_KEYS entries, the window's
// first. With split-KV, CTA y takes every gridDim.y-th tile, and split 0 the sink as well. Packed
// tiles come through two buffers in shared memory. Warp w has *slice* w, which is 64 channels, of
// Q, of the tile and of O. A tile takes three phases, with a barrier after each of the first two:
//   1. each warp dequantises its slice, and computes that slice's share of Sᵀ = K · Qᵀ;
//   2. warp w adds up the shares of head w, and takes that head's step of the online softmax;
//   3. each warp transposes its slice, and computes Oᵀ += Vᵀ · Pᵀ.
// Phase 1 is bound by arithmetic and phase 3 by the transposes, so a tile's phase 3 is interleaved
// with the next tile's phase 1, which takes over its registers.
//
// Every sum has a fixed order, so a row's result depends on the step only through the splits.

#include "sparse_mla_common.cuh"

constexpr int NUM_WARPS = 8;
constexpr int NUM_THREADS = NUM_WARPS * WARP_SIZE;
static_assert(BLOCK_HEADS == NUM_WARPS && BLOCK_KEYS == 2 * WARP_SIZE && HEAD_DIM == 512,
              "the softmax has a head for each warp, and two keys for each lane");

constexpr int SLICE_CHANNELS = HEAD_DIM / NUM_WARPS;
constexpr int LANE_CHANNELS = SLICE_CHANNELS / 4;
constexpr int LANE_PAIRS = LANE_CHANNELS / 2;
constexpr int KEY_GROUPS = BLOCK_KEYS / 8;

// A warp's slice of eight vectors: heads, or a *group* of keys. Lane 4 * quad + t has channels 16t
// to 16t + 15 of vector `quad`. A product takes channels in any order, so they are paired as FP4
// unpacks fastest: (0, 4), (1, 5), (2, 6), (3, 7), (8, 12) and so on.
struct Fragment {
  bf16x2 pairs[LANE_PAIRS];
};

// prmt's selectors for the first values of two pairs, and for their second values.
constexpr u32 FIRST_VALUES = 0x5410;
constexpr u32 SECOND_VALUES = 0x7632;

// From 16 bfloat16 in their true order.
DEVICE Fragment to_fragment(uint4 low, uint4 high) {
  return {prmt(low.x, low.z, FIRST_VALUES),   prmt(low.x, low.z, SECOND_VALUES),
          prmt(low.y, low.w, FIRST_VALUES),   prmt(low.y, low.w, SECOND_VALUES),
          prmt(high.x, high.z, FIRST_VALUES), prmt(high.x, high.z, SECOND_VALUES),
          prmt(high.y, high.w, FIRST_VALUES), prmt(high.y, high.w, SECOND_VALUES)};
}

// The formats. An entry has BYTES and SCALES in the pool. In a buffer the scales follow the bytes,
// and entries are STRIDE apart, which avoids bank conflicts. An object is a lane's 16 channels.

struct Fp4 {
  static constexpr int BYTES = HEAD_DIM / 2;
  static constexpr int SCALES = HEAD_DIM / 16;
  static constexpr int STRIDE = BYTES + 32;

  uint2 codes;
  u32 scale;

  DEVICE void load(const u8* entry, const u8* scales, u32 channel) {
    codes = *(const uint2*)(entry + channel / 2);
    scale = scales[channel / 16];
  }

  DEVICE Fragment dequantize() const {
    // A scale is never negative, so a shift makes its raw value, here in both halves.
    const bf16x2 true_scale =
        mul_bf16x2(scale * 0x00100010, pow2_bf16x2(EXPONENT_BIAS + E4M3_RAW_SHIFT));
    const bf16x2 factor =
        mul_bf16x2(true_scale, pow2_bf16x2(EXPONENT_BIAS + E2M1_RAW_SHIFT - KV_SHIFT));
    Fragment fragment;
    dequantize_e2m1x8_strided(codes.x, factor, fragment.pairs);
    dequantize_e2m1x8_strided(codes.y, factor, fragment.pairs + 4);
    return fragment;
  }
};

struct Fp8 {
  static constexpr int BYTES = V4_FORMAT ? V4_ENTRY_BYTES : HEAD_DIM;
  static constexpr int SCALES = V4_FORMAT ? V4_ENTRY_SCALES : HEAD_DIM / 32;
  static constexpr int STRIDE = HEAD_DIM + (V4_FORMAT ? 192 : 64);

  uint4 codes;
  u32 scale;

  DEVICE void load(const u8* entry, const u8* scales, u32 channel) {
    codes = *(const uint4*)(entry + channel);
    scale = scales[channel / (V4_FORMAT ? 64 : 32)];
  }

  DEVICE Fragment dequantize() const {
    const bf16x2 factor = pow2_bf16x2(scale + (E4M3_RAW_SHIFT - KV_SHIFT));
    Fragment fragment;
    dequantize_e4m3x8_strided(codes.x, codes.y, factor, fragment.pairs);
    dequantize_e4m3x8_strided(codes.z, codes.w, factor, fragment.pairs + 4);
    return fragment;
  }
};

// The last slice of V4's entries. Its values only need to be shifted like the rest.
struct Tail : Fp8 {
  Fragment values;

  DEVICE void load(const u8* entry, const u8*, u32 channel) {
    const uint4* chunks = (const uint4*)(entry + HEAD_DIM - V4_TAIL) + channel % V4_TAIL / 8;
    values = to_fragment(chunks[0], chunks[1]);
  }

  DEVICE Fragment dequantize() const {
    Fragment fragment;
    PRAGMA_UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
      fragment.pairs[i] = mul_bf16x2(values.pairs[i], pow2_bf16x2(EXPONENT_BIAS - KV_SHIFT));
    }
    return fragment;
  }
};

// Slots are fetched for so many tiles at once, one by each thread.
constexpr int SLOT_TILES = NUM_THREADS / BLOCK_KEYS;

// The rows that are a little longer avoid bank conflicts.
struct SharedStorage {
  u8 packed[2][BLOCK_KEYS * Fp8::STRIDE];
  int slots[2 * SLOT_TILES][BLOCK_KEYS];
  float score_shares[NUM_WARPS][BLOCK_HEADS][BLOCK_KEYS + 4];
  bf16x2 p[BLOCK_HEADS][BLOCK_KEYS / 2 + 8];  // of each 16 keys, a lane's two pairs are neighbours
  float rescale[BLOCK_HEADS];                 // the factor for O, before this tile is added
  float out_scale[BLOCK_HEADS];               // the factor for O at the end

  DEVICE u8* packed_at(u32 iteration) { return packed[iteration % 2]; }
  DEVICE int* slots_at(u32 iteration) { return slots[iteration % (2 * SLOT_TILES)]; }
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));

// Loading. It is all by cp.async, since no register is free to hold a load in flight.

// Eight neighbouring threads copy an entry. One without a slot is all zeros.
template <class Format>
DEVICE void start_copying_entries(u8* buffer, const SparseKV& kv, const int* tile_slots) {
  const int keys[] = {(int)threadIdx.x / 8, (int)threadIdx.x / 8 + BLOCK_KEYS / 2};
  const int slots[] = {tile_slots[keys[0]], tile_slots[keys[1]]};
  const int first_byte = threadIdx.x % 8 * CHUNK_BYTES;
  PRAGMA_UNROLL
  for (int e = 0; e < 2; e++) {
    const bool has_slot = slots[e] >= 0;
    const i64 slot = (u32)slots[e];
    u8* entry = buffer + keys[e] * Format::STRIDE;
    const u8* codes = kv.data + first_byte + slot * Format::BYTES;
    PRAGMA_UNROLL
    for (int offset = 0; offset < Format::BYTES; offset += 8 * CHUNK_BYTES) {
      if (first_byte + offset < Format::BYTES) {
        cp_async_cg_or_zeros(entry + first_byte + offset, codes + offset, has_slot);
      }
    }
    // V4's scales start at any byte, so they come with the rest of the words that hold them.
    const i64 first_scale = slot * Format::SCALES;
    const int misalignment = first_scale % 4;
    const int offset = threadIdx.x % 8 * 4;
    if (offset < misalignment + Format::SCALES) {
      const u8* word = kv.scales + offset + (first_scale - misalignment);
      cp_async_ca_or_zeros<4>(entry + Format::BYTES + offset, word, has_slot);
    }
  }
}

// This CTA's tiles, of which each iteration takes one.
struct Tiles {
  SparseKV window;
  SparseKV selected;
  u32 row;
  int num_window_tiles;
  int num_tiles;  // of the row

  DEVICE static int tile(int iteration) { return blockIdx.y + iteration * gridDim.y; }
  DEVICE bool exists(int iteration) const { return tile(iteration) < num_tiles; }
  DEVICE bool is_selected(int iteration) const { return tile(iteration) >= num_window_tiles; }
  DEVICE bool is_fp4(int iteration) const { return !V4_FORMAT && is_selected(iteration); }
  DEVICE SparseKV source(int iteration) const { return is_selected(iteration) ? selected : window; }

  // For SLOT_TILES iterations. They need not exist.
  DEVICE void start_copying_slots(SharedStorage& smem, int first_iteration, int warp) const {
    const int iteration = first_iteration + warp * WARP_SIZE / BLOCK_KEYS;
    const int key = threadIdx.x % BLOCK_KEYS;
    const SparseKV kv = source(iteration);
    const int first_tile = is_selected(iteration) ? num_window_tiles : 0;
    const int index = (tile(iteration) - first_tile) * BLOCK_KEYS + key;
    int* slot = smem.slots_at(iteration) + key;
    if (index < kv.slots_per_row) {
      cp_async_ca<4>(slot, kv.slots + (i64)row * kv.slots_per_row + index);
    } else {
      *slot = -1;
    }
  }

  // Always commits a group of copies, so that the groups can be counted.
  DEVICE void start_copying_tile(SharedStorage& smem, int iteration) const {
    u8* buffer = smem.packed_at(iteration);
    const int* slots = smem.slots_at(iteration);
    if (exists(iteration) && is_fp4(iteration)) {
      start_copying_entries<Fp4>(buffer, selected, slots);
    } else if (exists(iteration)) {
      start_copying_entries<Fp8>(buffer, V4_FORMAT ? source(iteration) : window, slots);
    }
    cp_async_commit_group();
  }
};

// Phase 1.

// For each 16 keys, this calls `release(group)` before it overwrites kv[group] and kv[group + 1].
template <class Format, class Release>
DEVICE void dequantize_and_score(Fragment (&kv)[KEY_GROUPS], const Fragment& q, SharedStorage& smem,
                                 int iteration, int warp, int quad, int t, Release release) {
  // A share is stored one turn late. The compiler moves no load past a store, so each turn would
  // otherwise wait for the products of the turn before.
  float s[KEY_GROUPS / 2][4] = {};
  auto store_share = [&](int group) {
    PRAGMA_UNROLL
    for (int i = 0; i < 4; i++) {
      smem.score_shares[warp][2 * t + i % 2][8 * (group + i / 2) + quad] = s[group / 2][i];
    }
  };

  PRAGMA_UNROLL
  for (int group = 0; group < KEY_GROUPS; group += 2) {
    Format packed[2];
    PRAGMA_UNROLL
    for (int e = 0; e < 2; e++) {
      const int key = 8 * (group + e) + quad;
      const u8* entry = smem.packed_at(iteration) + key * Format::STRIDE;
      const int misalignment = (u32)smem.slots_at(iteration)[key] * Format::SCALES % 4;
      const u8* scales = entry + Format::BYTES + misalignment;
      packed[e].load(entry, scales, warp * SLICE_CHANNELS + t * LANE_CHANNELS);
    }
    release(group);
    kv[group] = packed[0].dequantize();
    kv[group + 1] = packed[1].dequantize();

    const bf16x2* early = kv[group].pairs;
    const bf16x2* late = kv[group + 1].pairs;
    PRAGMA_UNROLL
    for (int i = 0; i < LANE_PAIRS; i += 2) {
      mma_m16n8k16_bf16(s[group / 2], early[i], late[i], early[i + 1], late[i + 1], q.pairs[i],
                        q.pairs[i + 1]);
    }
    if (group > 0) {
      store_share(group - 2);
    }
  }
  store_share(KEY_GROUPS - 2);
}

// Phase 2: the online softmax of a warp's head. A lane has keys 2 * lane and 2 * lane + 1.

struct OnlineSoftmax {
  // The largest scaled score so far, rounded up: a warp finds the largest integer in one step.
  float reference;
  float sum;  // of 2^(score - reference), over this lane's keys only

  // The lanes share the sink's term.
  DEVICE explicit OnlineSoftmax(float sink) {
    reference = __float2int_ru(sink);
    sum = exp2f(sink - reference) / WARP_SIZE;
  }

  // Leaves P and the factor for O in shared memory.
  DEVICE void update(SharedStorage& smem, int iteration, int head, int lane) {
    const int2 slots = ((const int2*)smem.slots_at(iteration))[lane];
    float2 s = ((const float2*)smem.score_shares[0][head])[lane];
    PRAGMA_UNROLL
    for (int slice = 1; slice < NUM_WARPS; slice++) {
      const float2 share = ((const float2*)smem.score_shares[slice][head])[lane];
      s.x += share.x;
      s.y += share.y;
    }
    s.x = slots.x >= 0 ? s.x * SOFTMAX_SCALE : MASKED;
    s.y = slots.y >= 0 ? s.y * SOFTMAX_SCALE : MASKED;

    const int tile_max = __reduce_max_sync(ALL_LANES, __float2int_ru(fmaxf(s.x, s.y)));
    const float new_reference = fmaxf(reference, tile_max);
    const float rescale = exp2f(reference - new_reference);
    reference = new_reference;
    const bf16x2 p = cvt_bf16x2(exp2f(s.x - reference), exp2f(s.y - reference));
    const float2 rounded = bf16x2_to_float2(p);
    sum = sum * rescale + (rounded.x + rounded.y);
    smem.p[head][lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2] = p;
    smem.rescale[head] = rescale;
  }

  // After the last tile: gives all warps the factor for O, and returns the lse in base e.
  DEVICE float finish(SharedStorage& smem, int head) {
    PRAGMA_UNROLL
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
      sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    sum = fmaxf(sum, 1e-30f);  // without a sink or a key
    smem.out_scale[head] = KV_SCALE / sum;
    return (reference + log2f(sum)) / LOG2E;
  }
};

// Phase 3.

// A warp's slice of Oᵀ. In acc[i], rows 0 to 7 are the channels of a fragment's pairs[2i], and rows
// 8 to 15 those of pairs[2i + 1]. The columns are the heads.
struct Output {
  float acc[LANE_PAIRS / 2][4] = {};

  DEVICE void scale(const float (&head_factors)[BLOCK_HEADS], int t) {
    const float2 factors = ((const float2*)head_factors)[t];
    PRAGMA_UNROLL
    for (int i = 0; i < LANE_CHANNELS; i++) {
      acc[i / 4][i % 4] *= i % 2 ? factors.y : factors.x;
    }
  }

  // Adds 16 keys: this group and the next.
  DEVICE void accumulate(const Fragment (&kv)[KEY_GROUPS], int group, const SharedStorage& smem,
                         int quad, int t) {
    const uint2 p = *(const uint2*)(smem.p[quad] + 4 * group + 2 * t);
    PRAGMA_UNROLL
    for (int i = 0; i < LANE_PAIRS / 2; i++) {
      const bf16x2* early = kv[group].pairs + 2 * i;
      const bf16x2* late = kv[group + 1].pairs + 2 * i;
      mma_m16n8k16_bf16(acc[i], movmatrix_trans(early[0]), movmatrix_trans(early[1]),
                        movmatrix_trans(late[0]), movmatrix_trans(late[1]), p.x, p.y);
    }
  }

  // Transposed back, it is a fragment. A lane stores its two chunks of that in their true order.
  DEVICE void store(uint4* chunks) const {
    PRAGMA_UNROLL
    for (int chunk = 0; chunk < 2; chunk++) {
      bf16x2 pairs[4];
      PRAGMA_UNROLL
      for (int i = 0; i < 4; i++) {
        const float* two_heads = acc[2 * chunk + i / 2] + i % 2 * 2;
        pairs[i] = movmatrix_trans(cvt_bf16x2(two_heads[0], two_heads[1]));
      }
      chunks[chunk] = {
          prmt(pairs[0], pairs[1], FIRST_VALUES), prmt(pairs[2], pairs[3], FIRST_VALUES),
          prmt(pairs[0], pairs[1], SECOND_VALUES), prmt(pairs[2], pairs[3], SECOND_VALUES)};
    }
  }
};

// The grid is (rows * blocks of heads, splits). The arguments are those of sparse_mla.cu, but
// `num_heads` is a multiple of BLOCK_HEADS.
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 2)
    sparse_mla_narrow(const u8* q, int num_heads, const float* attn_sink, u8* out, float* lse,
                      const u8* window_data, const u8* window_scales, const int* window_slots,
                      int window_size, const u8* selected_data, const u8* selected_scales,
                      const int* selected_slots, int max_selected, const i64* selected_lengths) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  const int warp = warp_uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  const int quad = lane / 4;
  const int t = lane % 4;
  const int split = blockIdx.y;
  const int num_splits = gridDim.y;
  const int head_blocks = num_heads / BLOCK_HEADS;
  const i64 first_head = (i64)blockIdx.x * BLOCK_HEADS;  // counted through all rows
  const int lane_bytes = (warp * SLICE_CHANNELS + t * LANE_CHANNELS) * sizeof(bf16);  // of a head

  Tiles tiles;
  tiles.window = {window_data, window_scales, window_slots, window_size};
  tiles.selected = {selected_data, selected_scales, selected_slots, max_selected};
  tiles.row = blockIdx.x / head_blocks;
  tiles.num_window_tiles = cdiv(window_size, BLOCK_KEYS);

  // The sinks are weights, so under PDL they can be read before the wait.
  const float* sinks = attn_sink + blockIdx.x % head_blocks * BLOCK_HEADS;
  const float sink = split == 0 ? sinks[warp] : MASKED;
  griddepcontrol_wait();

  tiles.start_copying_slots(smem, 0, warp);
  const i64 length = selected_lengths ? __ldcg(selected_lengths + tiles.row) : max_selected;
  const uint4* q_chunks = (const uint4*)(q + (first_head + quad) * HEAD_BYTES + lane_bytes);
  const Fragment q_fragment = to_fragment(__ldcg(q_chunks), __ldcg(q_chunks + 1));
  const int num_selected = warp_uniform(min(max_selected, (int)length));
  tiles.num_tiles = tiles.num_window_tiles + cdiv(num_selected, BLOCK_KEYS);
  cp_async_wait_all();
  __syncthreads();

  PRAGMA_NO_UNROLL
  for (int iteration = 0; iteration < 2; iteration++) {
    tiles.start_copying_tile(smem, iteration);
  }
  // Only now, so that these loads do not queue behind the weights of the next GEMM.
  griddepcontrol_launch_dependents();
  OnlineSoftmax softmax(fmaxf(sink * LOG2E, MASKED));
  Output o;
  cp_async_wait_group<1>();
  __syncthreads();

  Fragment kv[KEY_GROUPS];
  auto score_tile = [&](int iteration, auto release) {
    if (tiles.is_fp4(iteration)) {
      dequantize_and_score<Fp4>(kv, q_fragment, smem, iteration, warp, quad, t, release);
    } else if (V4_FORMAT && warp == NUM_WARPS - 1) {
      dequantize_and_score<Tail>(kv, q_fragment, smem, iteration, warp, quad, t, release);
    } else {
      dequantize_and_score<Fp8>(kv, q_fragment, smem, iteration, warp, quad, t, release);
    }
  };
  auto accumulate = [&](int group) { o.accumulate(kv, group, smem, quad, t); };

  if (tiles.exists(0)) {
    score_tile(0, [](int) {});
    for (int iteration = 0;; iteration++) {
      // After this barrier the tile is in registers, so its buffer is free.
      __syncthreads();
      if (iteration % SLOT_TILES == 0) {
        tiles.start_copying_slots(smem, iteration + SLOT_TILES, warp);
      }
      tiles.start_copying_tile(smem, iteration + 2);
      softmax.update(smem, iteration, warp, lane);
      cp_async_wait_group<1>();  // for the next tile
      __syncthreads();

      o.scale(smem.rescale, t);
      if (!tiles.exists(iteration + 1)) {
        break;
      }
      score_tile(iteration + 1, accumulate);
    }
    PRAGMA_UNROLL
    for (int group = 0; group < KEY_GROUPS; group += 2) {
      accumulate(group);
    }
  }

  cp_async_wait_all();  // for slots that no tile needed
  const float head_lse = softmax.finish(smem, warp);
  if (lse) {
    lse[(first_head + warp) * num_splits + split] = head_lse;
  }
  __syncthreads();
  o.scale(smem.out_scale, t);
  u8* out_head = out + ((first_head + quad) * num_splits + split) * HEAD_BYTES;
  o.store((uint4*)(out_head + lane_bytes));
}
