// Paged grouped-query attention for few rows, whose time is nearly all latency. Heads have 64
// bfloat16 channels.
//
// Tiling. A CTA has one KV head of one row, or one split of its keys. Its warps take tiles of 32
// keys in turn, straight from the cache into registers, and meet only at the end. Each warp loads
// its first tile while the kernel before this one still makes the queries: for a short context,
// that is all there is to load. Why that is safe is in triton/grouped_query.py.
//
// The launcher defines NUM_WARPS, MAX_SPLITS, HEAD_DIM, NUM_KV_HEADS, GROUP_SIZE, PAGE_SIZE and
// WINDOW, which is 0 for none. A lane is 4 * quad + t, as in ptx.cuh.

#include "ptx.cuh"

constexpr int NUM_THREADS = NUM_WARPS * WARP_SIZE;
constexpr int TILE_KEYS = WARP_SIZE;
constexpr int BLOCK_HEADS = 8;
constexpr int HEAD_CHUNKS = HEAD_DIM * sizeof(bf16) / CHUNK_BYTES;
constexpr int SLOT_CHUNKS = 2 * NUM_KV_HEADS * HEAD_CHUNKS;  // all keys, then all values
constexpr int HEAD_THREADS = HEAD_DIM / 4;                   // that merge a head's channels
static_assert(HEAD_DIM == 64 && GROUP_SIZE <= BLOCK_HEADS, "the fragments are written for these");
static_assert(NUM_THREADS >= GROUP_SIZE * HEAD_THREADS);

// The softmax works in base 2.
constexpr float LOG2E = 1.44269504f;
constexpr float SOFTMAX_SCALE = LOG2E / 8;  // over √HEAD_DIM
constexpr float NO_SCORE = -1e30f;          // finite, so that differences of it are not NaN

// One head's attention over some of the keys.
struct Partial {
  float4 o[HEAD_THREADS];  // Σ 2^(score - row_max) · value
  float row_max;           // of the scaled scores
  float row_sum;           // Σ 2^(score - row_max)
};

// The same for four of its channels.
struct Channels {
  float4 o;
  float row_max;
  float row_sum;
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, NUM_WARPS * BLOCK_HEADS * sizeof(Partial));

// A lane's share of a tile. A product may take the channels in any order, so it has whole chunks.
struct Tile {
  uint4 k[4][2];  // [i]: chunks t and t + 4 of key 8i + quad
  uint4 v[4][2];  // [i]: chunk `quad` of values 8i + 2t and 8i + 2t + 1
};

// For slot -1, `chunk` keeps what it has.
DEVICE void load_chunk(uint4& chunk, const uint4* in_slot_0, int slot) {
  if (slot >= 0) {
    chunk = __ldcg(in_slot_0 + (i64)slot * SLOT_CHUNKS);
  }
}

// Lane i gives the slot of key i.
DEVICE void load_tile(Tile& tile, const uint4* cache, int slot, int quad, int t) {
  PRAGMA_UNROLL
  for (int i = 0; i < 4; i++) {
    const int key_slot = __shfl_sync(ALL_LANES, slot, 8 * i + quad);
    PRAGMA_UNROLL
    for (int j = 0; j < 2; j++) {
      const int value_slot = __shfl_sync(ALL_LANES, slot, 8 * i + 2 * t + j);
      load_chunk(tile.k[i][j], cache + 4 * j + t, key_slot);
      load_chunk(tile.v[i][j], cache + SLOT_CHUNKS / 2 + quad, value_slot);
    }
  }
}

DEVICE u32 word(const uint4& chunk, int index) { return ((const u32*)&chunk)[index]; }

// A warp's online softmax. It computes S = Q · Kᵀ, whose rows 8 to 15 are unused, and Oᵀ = Vᵀ · Pᵀ.
struct WarpAttention {
  float o[4][4] = {};        // [w][2c + h]: channel 8 * quad + 2w + c of head 2t + h
  float row_max = NO_SCORE;  // of head `quad`
  float row_sum = 0;         // of head `quad`, over this lane's keys only

  // q is chunks t and t + 4 of head `quad`. The tile's first `num_keys` keys count.
  DEVICE void attend(const uint4 (&q)[2], const Tile& tile, int num_keys, int t) {
    float s[4][4] = {};  // [i][j], for j < 2: key 8i + 2t + j
    float new_max = row_max;
    PRAGMA_UNROLL
    for (int i = 0; i < 4; i++) {
      PRAGMA_UNROLL
      for (int step = 0; step < 4; step++) {
        const uint4& queries = q[step / 2];
        const uint4& keys = tile.k[i][step / 2];
        const int w = step % 2 * 2;
        mma_m16n8k16_bf16(s[i], word(queries, w), 0, word(queries, w + 1), 0, word(keys, w),
                          word(keys, w + 1));
      }
      PRAGMA_UNROLL
      for (int j = 0; j < 2; j++) {
        s[i][j] = 8 * i + 2 * t + j < num_keys ? s[i][j] * SOFTMAX_SCALE : NO_SCORE;
        new_max = fmaxf(new_max, s[i][j]);
      }
    }
    PRAGMA_UNROLL
    for (int distance = 1; distance < 4; distance *= 2) {
      new_max = fmaxf(new_max, __shfl_xor_sync(ALL_LANES, new_max, distance));
    }
    const float rescale = exp2f(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale;

    bf16x2 p[4];
    PRAGMA_UNROLL
    for (int i = 0; i < 4; i++) {
      const float first = exp2f(s[i][0] - row_max);
      const float second = exp2f(s[i][1] - row_max);
      row_sum += first + second;
      p[i] = cvt_bf16x2(first, second);
    }

    const float factors[] = {__shfl_sync(ALL_LANES, rescale, 4 * (2 * t)),
                             __shfl_sync(ALL_LANES, rescale, 4 * (2 * t + 1))};
    PRAGMA_UNROLL
    for (int w = 0; w < 4; w++) {
      // Channel c of word w, from the lane's two values of eight.
      auto values = [&](int i, int c) {
        return prmt(word(tile.v[i][0], w), word(tile.v[i][1], w), c ? 0x7632 : 0x5410);
      };
      PRAGMA_UNROLL
      for (int i = 0; i < 4; i++) {
        o[w][i] *= factors[i % 2];
      }
      PRAGMA_UNROLL
      for (int i = 0; i < 4; i += 2) {
        mma_m16n8k16_bf16(o[w], values(i, 0), values(i, 1), values(i + 1, 0), values(i + 1, 1),
                          p[i], p[i + 1]);
      }
    }
  }

  DEVICE void store(Partial* heads, int quad, int t) {
    PRAGMA_UNROLL
    for (int distance = 1; distance < 4; distance *= 2) {
      row_sum += __shfl_xor_sync(ALL_LANES, row_sum, distance);
    }
    heads[quad].row_max = row_max;
    heads[quad].row_sum = row_sum;
    PRAGMA_UNROLL
    for (int h = 0; h < 2; h++) {
      PRAGMA_UNROLL
      for (int w = 0; w < 4; w += 2) {
        heads[2 * t + h].o[2 * quad + w / 2] = {o[w][h], o[w][2 + h], o[w + 1][h], o[w + 1][2 + h]};
      }
    }
  }
};

// Of `count` partials that lie BLOCK_HEADS apart, the channels from 4 * `index` on.
template <int MAX_COUNT>
DEVICE Channels merge(const Partial* partials, int count, int index) {
  Channels merged = {{}, NO_SCORE, 0};
  PRAGMA_UNROLL
  for (int i = 0; i < MAX_COUNT; i++) {
    if (i < count) {
      merged.row_max = fmaxf(merged.row_max, partials[i * BLOCK_HEADS].row_max);
    }
  }
  PRAGMA_UNROLL
  for (int i = 0; i < MAX_COUNT; i++) {
    const Partial& partial = partials[min(i, count - 1) * BLOCK_HEADS];
    const float factor = i < count ? exp2f(partial.row_max - merged.row_max) : 0;
    const float4 o = partial.o[index];
    merged.row_sum += factor * partial.row_sum;
    merged.o.x += factor * o.x;
    merged.o.y += factor * o.y;
    merged.o.z += factor * o.z;
    merged.o.w += factor * o.w;
  }
  return merged;
}

// The grid is (rows * NUM_KV_HEADS, the most splits). A row uses only those that get keys.
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 16 / NUM_WARPS) grouped_query_decode(
    const bf16* q,           // [rows, heads, HEAD_DIM]
    int stride_q,            // from row to row
    const float* attn_sink,  // [heads]; or null
    uint2* out,              // bfloat16 [rows, heads, HEAD_DIM]
    const uint4* cache,      // bfloat16 [slots, 2, NUM_KV_HEADS, HEAD_DIM]
    const int* pages,        // [requests, max_pages]; 0 is no page
    int max_pages,
    const i64* request_indices,  // [rows]
    const i64* positions,        // [rows]
    Partial* split_partials,     // [rows * NUM_KV_HEADS, the most splits, BLOCK_HEADS]
    u32* counters                // [rows * NUM_KV_HEADS] zeros
) {
  extern __shared__ Partial warp_partials[];  // [NUM_WARPS, BLOCK_HEADS]
  const int warp = warp_uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  const int quad = lane / 4;
  const int t = lane % 4;
  const i64 row = blockIdx.x / NUM_KV_HEADS;
  const int kv_head = blockIdx.x % NUM_KV_HEADS;
  const int split = blockIdx.y;
  griddepcontrol_launch_dependents();

  const i64 request = request_indices[row];
  const int seq_len = positions[row] + 1;
  // This step has yet to write the keys of its own rows: only this row's, if it is the first.
  const bool is_first_row = row == 0 || request_indices[row - 1] != request;
  const int num_written = is_first_row ? seq_len - 1 : 0;
  const int first_key = WINDOW ? max(seq_len - WINDOW, 0) : 0;
  constexpr int ROUND_KEYS = NUM_WARPS * TILE_KEYS;
  const int num_splits = min((seq_len - first_key + ROUND_KEYS - 1) / ROUND_KEYS, (int)gridDim.y);
  if (split >= num_splits) {
    return;
  }

  // A position past the row's, or without a page, stays zeros: its slot may hold NaN.
  pages += request * max_pages;
  auto find_slot = [&](u32 key) {
    const bool exists = key < min(seq_len, max_pages * PAGE_SIZE);
    const int page = exists ? pages[key / PAGE_SIZE] : 0;
    return page ? page * PAGE_SIZE + int(key % PAGE_SIZE) : -1;
  };
  cache += kv_head * HEAD_CHUNKS;
  int start = first_key + split * ROUND_KEYS + warp * TILE_KEYS;
  const int slot = find_slot(start + lane);
  Tile tile = {};
  load_tile(tile, cache, start + lane < num_written ? slot : -1, quad, t);

  // The threads that merge have four channels of one head each.
  const int merged_head = threadIdx.x / HEAD_THREADS;
  const int index = threadIdx.x % HEAD_THREADS;
  const bool merges = merged_head < GROUP_SIZE;
  const int head = kv_head * GROUP_SIZE + merged_head;
  const float sink = attn_sink && merges ? attn_sink[head] * LOG2E : NO_SCORE;
  griddepcontrol_wait();

  const int q_head = kv_head * GROUP_SIZE + min(quad, GROUP_SIZE - 1);
  const uint4* q_chunks = (const uint4*)(q + row * stride_q + q_head * HEAD_DIM);
  const uint4 queries[] = {__ldcg(q_chunks + t), __ldcg(q_chunks + t + 4)};
  WarpAttention attention;
  load_tile(tile, cache, start + lane < num_written ? -1 : slot, quad, t);
  PRAGMA_NO_UNROLL
  while (start < seq_len) {
    const int next_start = start + num_splits * ROUND_KEYS;
    const int next_slot = find_slot(next_start + lane);
    attention.attend(queries, tile, seq_len - start, t);
    start = next_start;
    if (start < seq_len) {
      tile = {};
      load_tile(tile, cache, next_slot, quad, t);
    }
  }
  attention.store(warp_partials + warp * BLOCK_HEADS, quad, t);
  __syncthreads();

  Channels merged;
  if (merges) {
    merged = merge<NUM_WARPS>(warp_partials + merged_head, NUM_WARPS, index);
  }
  if (num_splits > 1) {
    // The last split to arrive merges them all, and leaves the counter at zero again.
    split_partials += blockIdx.x * gridDim.y * BLOCK_HEADS + merged_head;
    if (merges) {
      Partial& partial = split_partials[split * BLOCK_HEADS];
      partial.o[index] = merged.o;
      partial.row_max = merged.row_max;
      partial.row_sum = merged.row_sum;
      __threadfence();
    }
    __syncthreads();
    const u32 last = num_splits - 1;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(counters + blockIdx.x, last) == last)) {
      return;
    }
    if (merges) {
      __threadfence();
      merged = merge<MAX_SPLITS>(split_partials, num_splits, index);
    }
  }

  if (merges) {
    // The sink is one more score, whose value is zero. If it overflows, the result is rightly 0.
    const float scale = 1 / (merged.row_sum + exp2f(sink - merged.row_max));
    const float4 o = merged.o;
    out[(row * NUM_KV_HEADS * GROUP_SIZE + head) * HEAD_THREADS + index] = {
        cvt_bf16x2(o.x * scale, o.y * scale), cvt_bf16x2(o.z * scale, o.w * scale)};
  }
}
