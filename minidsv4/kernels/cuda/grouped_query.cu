// Paged grouped-query attention over the whole context, for heads of 64 bfloat16 channels.
//
// Tiling. The work comes as a list of items: see triton/work_list.py. A *unit* is one KV head of an
// item. It has up to BLOCK_QUERIES queries, each a (row, head of the group), which go through tiles
// of BLOCK_KEYS keys. One CTA stays on each SM, and claims the next unit whenever it has loaded
// one. The warps are specialised:
//   - warpgroup 3, the producer, copies queries, keys and values to shared memory. It runs ahead
//     into the next unit, so that memory stays busy between the short units of decode rows;
//   - warpgroups 0 to 2, the consumers, have 64 queries each. With heads this small, the softmax
//     takes longer than both products. So they take turns at the tensor cores, as in
//     FlashAttention-3's ping-pong, and two are in their softmax while the third multiplies.
// With very few rows there is no list, and a CTA has one KV head of one split of one row.
//
// With BATCH_INVARIANT, a row gets the same bits in any item. Key tiles start at multiples of
// BLOCK_KEYS, and a tile or a split that a row cannot see changes nothing. Each split has a softmax
// of its own, and they are merged in their order, whether one unit goes through them all or each
// has its own. Otherwise a unit with all keys takes them in one run, which saves those merges.
//
// The launcher defines BLOCK_QUERIES, HEAD_DIM, NUM_KV_HEADS, GROUP_SIZE, PAGE_SIZE, MAX_SPLITS,
// SPLIT_KEYS and BATCH_INVARIANT.

#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int BLOCK_KEYS = 128;
constexpr int HEAD_BYTES = HEAD_DIM * sizeof(bf16);
constexpr int HEAD_CHUNKS = HEAD_BYTES / CHUNK_BYTES;
constexpr int SLOT_BYTES = 2 * NUM_KV_HEADS * HEAD_BYTES;  // all keys, then all values
static_assert(HEAD_BYTES == SWIZZLE_BYTES && BLOCK_QUERIES == 3 * WGMMA_M,
              "the wgmma shapes and the shares of registers are written for these");
static_assert(SPLIT_KEYS % BLOCK_KEYS == 0);

constexpr int NUM_CONSUMERS = BLOCK_QUERIES / WGMMA_M;
constexpr int CONSUMER_THREADS = NUM_CONSUMERS * WARPGROUP_SIZE;
constexpr int CONSUMER_WARPS = CONSUMER_THREADS / WARP_SIZE;
constexpr int NUM_THREADS = (NUM_CONSUMERS + 1) * WARPGROUP_SIZE;
constexpr int CONSUMER_REGISTERS = 160;
constexpr int PRODUCER_REGISTERS = 32;

// Named barriers.
constexpr int PRODUCER_SYNC = 1;
constexpr int TURN = 2;  // one id for each consumer

constexpr int Q_STAGES = 2;
constexpr int KV_STAGES = BATCH_INVARIANT ? 4 : 5;  // `earlier_o` takes the room of one

// A thread's floats of the accumulators.
constexpr int S_SIZE = WGMMA_M * BLOCK_KEYS / WARPGROUP_SIZE;
constexpr int O_SIZE = WGMMA_M * HEAD_DIM / WARPGROUP_SIZE;

// The softmax works in base 2.
constexpr float LOG2E = 1.44269504f;
constexpr float SOFTMAX_SCALE = LOG2E / 8;  // over √HEAD_DIM
constexpr float NO_SCORE = -1e30f;          // finite, so that differences of it are not NaN
constexpr float MASKED = -3e38f;            // far below that, even when scaled

// As `Item` of work_list.py.
struct __align__(16) Item {
  int first_row;
  int num_rows;
  int request;
  int seq_len;  // of the last row
  int split;
  int num_splits;  // 1 if the item has all of its rows' keys
  int first_partial;
  int unused;
};

// Goes through an item's tiles of keys, one split after the other. It has at least one.
struct KeyTiles {
  u32 start;  // the tile's first position
  u32 seq_len;
  bool has_all_splits;

  DEVICE explicit KeyTiles(const Item& item) {
    start = item.split * SPLIT_KEYS;
    seq_len = item.seq_len;
    has_all_splits = item.num_splits == 1;
  }

  DEVICE bool exists() const { return start < seq_len; }

  DEVICE bool starts_split() const {
    return start % SPLIT_KEYS == 0 && start < MAX_SPLITS * SPLIT_KEYS;
  }

  DEVICE void advance() {
    const u32 next_split = start / SPLIT_KEYS % MAX_SPLITS + 1;
    start += BLOCK_KEYS;
    if (has_all_splits && !BATCH_INVARIANT) {
      return;
    }
    if (start % SPLIT_KEYS == 0) {
      start += (MAX_SPLITS - 1) * SPLIT_KEYS;  // past the other splits' turns
    }
    if (!exists() && has_all_splits && next_split < MAX_SPLITS) {
      start = next_split * SPLIT_KEYS;
    }
  }
};

struct Unit {
  Item item;
  int index;  // item * NUM_KV_HEADS + KV head; -1 once there is no more work

  DEVICE int kv_head() const { return index % NUM_KV_HEADS; }
  DEVICE int num_queries() const { return item.num_rows * GROUP_SIZE; }
  DEVICE i64 row(int query) const { return item.first_row + query / GROUP_SIZE; }
  DEVICE int head(int query) const { return kv_head() * GROUP_SIZE + query % GROUP_SIZE; }
  DEVICE int seq_len(int query) const {
    return item.seq_len - (item.num_rows - 1 - query / GROUP_SIZE);
  }
};

struct SharedStorage {
  u8 q[Q_STAGES][BLOCK_QUERIES * HEAD_BYTES];
  u8 k[KV_STAGES][BLOCK_KEYS * HEAD_BYTES];
  u8 v[KV_STAGES][BLOCK_KEYS * HEAD_BYTES];
  float4 earlier_o[O_SIZE / 4][BATCH_INVARIANT ? CONSUMER_THREADS : 1];  // see `EarlierSplits`
  Unit units[Q_STAGES];  // each comes with its queries
  Pipeline<Q_STAGES> q_pipeline;
  Pipeline<KV_STAGES> kv_pipeline;
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));

// The instructions that only this kernel uses.

// 16 bytes, or zeros without a read.
DEVICE void cp_async_or_zeros(u32 dst, const void* src, bool is_read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(dst), "l"(src), "r"(is_read ? CHUNK_BYTES : 0)
               : "memory");
}

DEVICE void prefetch_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

DEVICE void wgmma_scores(float (&acc)[S_SIZE], i64 q, i64 k, bool accumulate) {
  asm volatile(
      "{ .reg .pred p;"
      "  setp.ne.s32 p, %66, 0;"
      "  wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" OPERANDS_32 ","
      "  %32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "  %48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63},"
      "  %64, %65, p, 1, 1, 0, 0; }"
      : ACC_32(0), ACC_32(32)
      : "l"(q), "l"(k), "r"((int)accumulate));
}

// P is in registers, laid out as 16 columns of an accumulator are. V is transposed.
DEVICE void wgmma_values(float (&acc)[O_SIZE], const bf16x2* p, i64 v) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
      " {" OPERANDS_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
      : ACC_32(0)
      : "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]), "l"(v));
}

// The producer. A thread copies one chunk of every ROWS_AT_ONCE-th row of a tile.

constexpr int ROWS_AT_ONCE = WARPGROUP_SIZE / HEAD_CHUNKS;

// For one thread. A CTA's first unit has its own number, and the later ones come from the counter.
// Every unit is followed by one claim, so the last claim leaves the counter at zero again.
DEVICE Unit claim_unit(const Item* items, int num_units, u32* counter, bool is_first) {
  Unit unit;
  unit.index = is_first ? blockIdx.x : gridDim.x + atomicInc(counter, num_units - 1);
  if (unit.index < num_units) {
    unit.item = items[unit.index / NUM_KV_HEADS];
  } else {
    unit.index = -1;
  }
  return unit;
}

// Without a work list: the CTA's only unit, unless its split gets no keys.
DEVICE Unit unit_of_row(const i64* request_indices, const i64* positions) {
  Unit unit;
  unit.index = blockIdx.x;
  Item& item = unit.item;
  item.first_row = blockIdx.x / NUM_KV_HEADS / MAX_SPLITS;
  item.num_rows = 1;
  item.request = request_indices[item.first_row];
  item.seq_len = positions[item.first_row] + 1;
  item.split = blockIdx.x / NUM_KV_HEADS % MAX_SPLITS;
  item.num_splits = min(cdiv(item.seq_len, SPLIT_KEYS), MAX_SPLITS);
  item.first_partial = item.first_row * MAX_SPLITS;
  return unit;
}

// Each thread brings one of the unit's first keys, and its value, as far as the L2 cache. That can
// do no harm even if they have yet to be written.
DEVICE void prefetch_keys_and_values(const Unit& unit, const u8* cache, const int* pages,
                                     int max_pages) {
  const u32 key = KeyTiles(unit.item).start + threadIdx.x;
  if (key < min(unit.item.seq_len, max_pages * PAGE_SIZE)) {
    const i64 page = pages[(i64)unit.item.request * max_pages + key / PAGE_SIZE];
    cache += (page * PAGE_SIZE + key % PAGE_SIZE) * SLOT_BYTES + unit.kv_head() * HEAD_BYTES;
    prefetch_l2(cache);
    prefetch_l2(cache + SLOT_BYTES / 2);
  }
}

// The rest of the tile keeps what it held. That reaches only results which are not stored.
DEVICE void load_queries(u8* tile, const Unit& unit, const u8* q, int stride_q, int thread) {
  const int chunk = thread % HEAD_CHUNKS;
  PRAGMA_NO_UNROLL
  for (int query = thread / HEAD_CHUNKS; query < unit.num_queries(); query += ROWS_AT_ONCE) {
    const i64 element = unit.row(query) * stride_q + unit.head(query) * HEAD_DIM;
    cp_async_cg(tile + swizzled_offset(query, chunk),
                q + element * sizeof(bf16) + chunk * CHUNK_BYTES);
  }
}

// A position past the last row's, or without a page, gets zeros: its slot may hold NaN.
DEVICE void load_keys_and_values(SharedStorage& smem, u32& iteration, const Unit& unit,
                                 const u8* cache, const int* pages, int max_pages, int thread) {
  constexpr int NUM_COPIES = BLOCK_KEYS / ROWS_AT_ONCE;
  const int row = thread / HEAD_CHUNKS;
  const int chunk = thread % HEAD_CHUNKS;
  const u32 seq_len = min(unit.item.seq_len, max_pages * PAGE_SIZE);
  pages += (i64)unit.item.request * max_pages;
  cache += unit.kv_head() * HEAD_BYTES + chunk * CHUNK_BYTES;

  for (KeyTiles tiles(unit.item); tiles.exists(); tiles.advance(), iteration++) {
    const u32 start = tiles.start;
    u32 key_pages[NUM_COPIES];
    PRAGMA_UNROLL
    for (int i = 0; i < NUM_COPIES; i++) {
      const u32 key = start + row + i * ROWS_AT_ONCE;
      key_pages[i] = key < seq_len ? pages[key / PAGE_SIZE] : 0;
    }

    smem.kv_pipeline.producer_acquire(iteration);
    const int stage = smem.kv_pipeline.stage(iteration);
    const u32 k_tile = shared_address(smem.k[stage]) + swizzled_offset(row, chunk);
    const u32 v_tile = k_tile + sizeof(smem.k);
    PRAGMA_UNROLL
    for (int i = 0; i < NUM_COPIES; i++) {
      const u32 key = start + row + i * ROWS_AT_ONCE;
      const u32 slot = key_pages[i] * PAGE_SIZE + key % PAGE_SIZE;
      const u8* src = cache + (i64)slot * SLOT_BYTES;
      const int offset = i * ROWS_AT_ONCE * HEAD_BYTES;
      cp_async_or_zeros(k_tile + offset, src, key_pages[i]);
      cp_async_or_zeros(v_tile + offset, src + SLOT_BYTES / 2, key_pages[i]);
    }
    smem.kv_pipeline.producer_commit_cp_async(iteration);
  }
}

// The consumers.
//
// In S and O a thread has two queries, `query` and query + 8, which it shares with the other three
// lanes of its quad. See wgmma.cuh for the layout.

// The online softmax of a thread's two queries, over the keys so far.
struct __align__(16) Attention {
  float o[O_SIZE];   // Σ 2^(score - row_max) · value
  float row_max[2];  // of the scaled scores
  float row_sum[2];  // Σ 2^(score - row_max), over this lane's columns only

  // Returns the factor by which the sums of query `half` must shrink.
  DEVICE float raise_max(int half, float score) {
    const float new_max = fmaxf(row_max[half], score);
    const float factor = exp2f(row_max[half] - new_max);
    row_max[half] = new_max;
    return factor;
  }

  // Turns S into P, and rescales O so that P · V can be added.
  DEVICE void softmax(float (&s)[S_SIZE], bf16x2 (&p)[S_SIZE / 2]) {
    float rescale[2];
    float tile_max[] = {s[0], s[2]};
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE; i++) {
      tile_max[acc_row_half(i)] = fmaxf(tile_max[acc_row_half(i)], s[i]);
    }
    PRAGMA_UNROLL
    for (int half = 0; half < 2; half++) {
      PRAGMA_UNROLL
      for (int distance = 1; distance < 4; distance *= 2) {
        const float other = __shfl_xor_sync(ALL_LANES, tile_max[half], distance);
        tile_max[half] = fmaxf(tile_max[half], other);
      }
      rescale[half] = raise_max(half, tile_max[half] * SOFTMAX_SCALE);
      row_sum[half] = __fmul_rn(row_sum[half], rescale[half]);
    }
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE; i++) {
      s[i] = exp2f(fmaf(s[i], SOFTMAX_SCALE, -row_max[acc_row_half(i)]));
      row_sum[acc_row_half(i)] += s[i];
    }
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE / 2; i++) {
      p[i] = cvt_bf16x2(s[2 * i], s[2 * i + 1]);
    }
    PRAGMA_UNROLL
    for (int i = 0; i < O_SIZE; i++) {
      o[i] *= rescale[acc_row_half(i)];
    }
  }

  // Takes in the next split. The roundings are spelled out, so that they are the same wherever
  // this is inlined.
  DEVICE void merge(const Attention& other) {
    float factor[2];
    float other_factor[2];
    auto combine = [&](float value, float other_value, int half) {
      return fmaf(value, factor[half], __fmul_rn(other_value, other_factor[half]));
    };
    PRAGMA_UNROLL
    for (int half = 0; half < 2; half++) {
      factor[half] = raise_max(half, other.row_max[half]);
      other_factor[half] = exp2f(other.row_max[half] - row_max[half]);
      row_sum[half] = combine(row_sum[half], other.row_sum[half], half);
    }
    PRAGMA_UNROLL
    for (int i = 0; i < O_SIZE; i++) {
      o[i] = combine(o[i], other.o[i], acc_row_half(i));
    }
  }
};

DEVICE Attention no_attention() { return {{}, {NO_SCORE, NO_SCORE}, {}}; }

// The merged attention over the splits that a unit has finished. The registers have no room for a
// second O, so that is in shared memory.
struct EarlierSplits {
  float row_max[2];
  float row_sum[2];

  DEVICE void store(SharedStorage& smem, const Attention& attention) {
    PRAGMA_UNROLL
    for (int i = 0; i < O_SIZE / 4; i++) {
      smem.earlier_o[i][threadIdx.x] = ((const float4*)attention.o)[i];
    }
    PRAGMA_UNROLL
    for (int half = 0; half < 2; half++) {
      row_max[half] = attention.row_max[half];
      row_sum[half] = attention.row_sum[half];
    }
  }

  DEVICE Attention merged_with(const SharedStorage& smem, const Attention& next) const {
    Attention merged = {{}, {row_max[0], row_max[1]}, {row_sum[0], row_sum[1]}};
    PRAGMA_UNROLL
    for (int i = 0; i < O_SIZE / 4; i++) {
      ((float4*)merged.o)[i] = smem.earlier_o[i][threadIdx.x];
    }
    merged.merge(next);
    return merged;
  }
};

DEVICE void wait_for_tile(SharedStorage& smem, u32 iteration) {
  smem.kv_pipeline.consumer_wait(iteration);
  fence_proxy_async();  // for Q as well as for the tile
}

// Starts S = Q · Kᵀ.
DEVICE void start_scores(float (&s)[S_SIZE], i64 q, const SharedStorage& smem, u32 iteration) {
  const i64 k = make_descriptor(smem.k[smem.kv_pipeline.stage(iteration)]);
  fence_accumulator(s);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int step = 0; step < HEAD_BYTES / WGMMA_K_BYTES; step++) {
    wgmma_scores(s, advance_descriptor(q, step * WGMMA_K_BYTES),
                 advance_descriptor(k, step * WGMMA_K_BYTES), step > 0);
  }
}

// Starts O += P · V.
DEVICE void start_values(float (&o)[O_SIZE], const bf16x2 (&p)[S_SIZE / 2],
                         const SharedStorage& smem, u32 iteration) {
  constexpr int STEP_KEYS = WGMMA_K_BYTES / sizeof(bf16);
  const i64 v = make_descriptor(smem.v[smem.kv_pipeline.stage(iteration)]);
  fence_accumulator(o);
  wgmma_fence();
  PRAGMA_UNROLL
  for (int step = 0; step < BLOCK_KEYS / STEP_KEYS; step++) {
    wgmma_values(o, p + 4 * step, advance_descriptor(v, step * STEP_KEYS * HEAD_BYTES));
  }
}

DEVICE void wait_for_turn(int consumer) { bar_sync(TURN + consumer, 2 * WARPGROUP_SIZE); }

DEVICE void pass_turn(int consumer) {
  bar_arrive(TURN + (consumer + 1) % NUM_CONSUMERS, 2 * WARPGROUP_SIZE);
}

// The thread's two queries see so many keys from the tile's start on. The first sees no more.
DEVICE void mask_scores(float (&s)[S_SIZE], int num_visible, int other_num_visible) {
  if (__any_sync(ALL_LANES, num_visible < BLOCK_KEYS)) {
    const int first_column = threadIdx.x % 4 * 2;
    const int ends[] = {num_visible - first_column, other_num_visible - first_column};
    PRAGMA_UNROLL
    for (int i = 0; i < S_SIZE; i++) {
      s[i] = acc_column(i) < ends[acc_row_half(i)] ? s[i] : MASKED;
    }
  }
}

// In one turn, a warpgroup starts S of a tile together with P · V of the tile before it.
DEVICE Attention attend(SharedStorage& smem, u32& iteration, const Unit& unit, i64 q, int consumer,
                        int query) {
  const int seq_lens[] = {unit.seq_len(query), unit.seq_len(query + 8)};
  const bool takes_turns = unit.num_queries() > (NUM_CONSUMERS - 1) * WGMMA_M;  // if all are here
  KeyTiles tiles(unit.item);
  const bool merges_splits = BATCH_INVARIANT && tiles.has_all_splits && tiles.seq_len > SPLIT_KEYS;
  EarlierSplits earlier = {};
  if (merges_splits) {
    earlier.store(smem, no_attention());
  }
  Attention attention = no_attention();
  float s[S_SIZE];
  bf16x2 p[S_SIZE / 2];

  wait_for_tile(smem, iteration);
  start_scores(s, q, smem, iteration);
  wgmma_commit_and_wait();
  fence_accumulator(s);
  mask_scores(s, seq_lens[0] - tiles.start, seq_lens[1] - tiles.start);
  attention.softmax(s, p);

  for (tiles.advance(); tiles.exists(); tiles.advance(), iteration++) {
    wait_for_tile(smem, iteration + 1);
    if (takes_turns) {
      wait_for_turn(consumer);
    }
    start_scores(s, q, smem, iteration + 1);
    start_values(attention.o, p, smem, iteration);
    wgmma_commit();
    if (takes_turns) {
      pass_turn(consumer);
    }
    wgmma_wait<0>();
    fence_accumulator(s);
    fence_accumulator(attention.o);
    smem.kv_pipeline.consumer_release(iteration);
    if (BATCH_INVARIANT && tiles.starts_split()) {
      earlier.store(smem, earlier.merged_with(smem, attention));
      attention = no_attention();
    }
    mask_scores(s, seq_lens[0] - tiles.start, seq_lens[1] - tiles.start);
    attention.softmax(s, p);
  }

  start_values(attention.o, p, smem, iteration);
  wgmma_commit_and_wait();
  fence_accumulator(attention.o);
  smem.kv_pipeline.consumer_release(iteration++);
  if (merges_splits) {
    attention = earlier.merged_with(smem, attention);
  }
  return attention;
}

// For a warpgroup that has none of the unit's queries.
DEVICE void skip_tiles(SharedStorage& smem, u32& iteration, const Unit& unit) {
  for (KeyTiles tiles(unit.item); tiles.exists(); tiles.advance(), iteration++) {
    smem.kv_pipeline.consumer_wait(iteration);
    smem.kv_pipeline.consumer_release(iteration);
  }
}

// A warp leaves its result for the other splits. The last to arrive merges them all, in their
// order, and returns true.
DEVICE bool merge_splits(Attention& attention, const Unit& unit, float4* partials, u32* counters,
                         int warp, int lane) {
  constexpr int NUM_VECTORS = sizeof(Attention) / sizeof(float4);
  auto partial_of = [&](int split) {
    const int index = (unit.item.first_partial + split) * NUM_KV_HEADS + unit.kv_head();
    return index * CONSUMER_WARPS + warp;
  };
  auto vectors_of = [&](int split) {
    return partials + (i64)partial_of(split) * NUM_VECTORS * WARP_SIZE + lane;
  };

  PRAGMA_UNROLL
  for (int i = 0; i < NUM_VECTORS; i++) {
    vectors_of(unit.item.split)[i * WARP_SIZE] = ((const float4*)&attention)[i];
  }
  __threadfence();
  __syncwarp();
  const int last = unit.item.num_splits - 1;
  // The last arrival leaves the counter at zero again.
  const int num_arrived = lane == 0 ? atomicInc(counters + partial_of(0), last) : 0;
  if (warp_uniform(num_arrived) != last) {
    return false;
  }
  __threadfence();

  attention = no_attention();
  _Pragma("unroll 2")
  for (int split = 0; split <= last; split++) {
    Attention partial;
    PRAGMA_UNROLL
    for (int i = 0; i < NUM_VECTORS; i++) {
      ((float4*)&partial)[i] = __ldcg(vectors_of(split) + i * WARP_SIZE);
    }
    attention.merge(partial);
  }
  return true;
}

// Adds the attention sink, which is one more score whose value is zero, and normalises.
DEVICE void store_output(Attention& attention, const Unit& unit, const float* attn_sink,
                         bf16x2* out, int first_query, int t) {
  PRAGMA_UNROLL
  for (int half = 0; half < 2; half++) {
    float row_sum = attention.row_sum[half];
    PRAGMA_UNROLL
    for (int distance = 1; distance < 4; distance *= 2) {
      row_sum += __shfl_xor_sync(ALL_LANES, row_sum, distance);
    }
    const int query = first_query + 8 * half;
    if (query < unit.num_queries()) {
      const int head = unit.head(query);
      if (attn_sink) {  // if this overflows, the result is 0, as it should be
        row_sum += exp2f(attn_sink[head] * LOG2E - attention.row_max[half]);
      }
      const float scale = row_sum > 0 ? 1 / row_sum : 0;
      bf16x2* pairs = out + (unit.row(query) * NUM_KV_HEADS * GROUP_SIZE + head) * (HEAD_DIM / 2);
      PRAGMA_UNROLL
      for (int i = 2 * half; i < O_SIZE; i += 4) {
        pairs[acc_column(i) / 2 + t] =
            cvt_bf16x2(attention.o[i] * scale, attention.o[i + 1] * scale);
      }
    }
  }
}

// The grid is (SMs, 1); or without a work list (rows * MAX_SPLITS * NUM_KV_HEADS, 1).
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) grouped_query(
    const u8* q,             // bfloat16 [rows, heads, HEAD_DIM]
    int stride_q,            // in elements, from row to row
    const float* attn_sink,  // [heads]; or null
    bf16x2* out,             // [rows, heads, HEAD_DIM / 2]
    const u8* cache,         // bfloat16 [slots, 2, NUM_KV_HEADS, HEAD_DIM]
    const int* pages,        // [requests, max_pages]; 0 is no page
    int max_pages,
    const Item* items,  // with the next, a work list; or null
    const int* num_items,
    const i64* request_indices,  // [rows]; these two stand in for one
    const i64* positions,
    float4* partials,  // an `Attention` for each consumer thread of each unit that is a split
    u32* counters      // zeros: one for claims, then one for each consumer warp of those units
) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  const int warp = warp_uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  if (!items) {  // triton/grouped_query.py says why the rows can be read before the wait
    const Unit unit = unit_of_row(request_indices, positions);
    if (unit.item.split >= unit.item.num_splits) {
      return;
    }
    prefetch_keys_and_values(unit, cache, pages, max_pages);
    if (threadIdx.x == 0) {
      smem.units[0] = unit;
      smem.units[1].index = -1;
    }
  }
  if (threadIdx.x == 0) {
    smem.q_pipeline.init(WARPGROUP_SIZE + 1, CONSUMER_WARPS);  // one more arrival, for the unit
    smem.kv_pipeline.init(WARPGROUP_SIZE, CONSUMER_WARPS);
  }
  __syncthreads();
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  u32 kv_iteration = 0;
  if (warp >= CONSUMER_WARPS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    const int thread = threadIdx.x % WARPGROUP_SIZE;
    const int num_units = items ? __ldcg(num_items) * NUM_KV_HEADS : 0;
    for (u32 q_iteration = 0;; q_iteration++) {
      const int stage = smem.q_pipeline.stage(q_iteration);
      if (thread == 0) {
        if (items) {
          const Unit unit = claim_unit(items, num_units, counters, q_iteration == 0);
          smem.q_pipeline.producer_acquire(q_iteration);
          smem.units[stage] = unit;
        }
        mbarrier_arrive(smem.q_pipeline.full_barrier(q_iteration));
      }
      bar_sync(PRODUCER_SYNC, WARPGROUP_SIZE);
      const Unit& unit = smem.units[stage];
      if (unit.index < 0) {
        mbarrier_arrive(smem.q_pipeline.full_barrier(q_iteration));
        break;
      }
      load_queries(smem.q[stage], unit, q, stride_q, thread);
      smem.q_pipeline.producer_commit_cp_async(q_iteration);
      load_keys_and_values(smem, kv_iteration, unit, cache, pages, max_pages, thread);
    }
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    const int consumer = warp / 4;
    if (consumer == NUM_CONSUMERS - 1) {
      pass_turn(consumer);  // the first turn; from then on it goes round, from unit to unit
    }
    const int warpgroup_query = consumer * WGMMA_M;
    const int warp_query = warp * 16;
    const int query = warp_query + lane / 4;
    for (u32 q_iteration = 0;; q_iteration++) {
      const int stage = smem.q_pipeline.stage(q_iteration);
      smem.q_pipeline.consumer_wait(q_iteration);
      const Unit& unit = smem.units[stage];
      if (unit.index < 0) {
        break;
      }
      if (warpgroup_query < unit.num_queries()) {
        const i64 q_tile = make_descriptor(smem.q[stage] + warpgroup_query * HEAD_BYTES);
        Attention attention = attend(smem, kv_iteration, unit, q_tile, consumer, query);
        bool stores = warp_query < unit.num_queries();
        if (stores && unit.item.num_splits > 1) {
          stores = merge_splits(attention, unit, partials, counters + 1, warp, lane);
        }
        if (stores) {
          store_output(attention, unit, attn_sink, out, query, lane % 4);
        }
      } else {
        skip_tiles(smem, kv_iteration, unit);
      }
      smem.q_pipeline.consumer_release(q_iteration);
    }
  }
}
