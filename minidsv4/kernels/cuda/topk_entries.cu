// The entries of each row's K highest scores, in ascending order. Of equal scores the earlier wins.
//
// A CTA has one row. It finds the K-th score by radix select, with a histogram of ten bits at a
// time, and lists what reaches it. That takes three or four passes. So a long row is first cut into
// *groups* of neighbouring columns, in a single pass: the K best scores all lie in the K groups
// with the best maxima, and only those are read again.
//
// The launcher defines K, MAX_GROUPS, and CANDIDATE_BLOCK, which is the entries in a block of
// candidates or 0.

#include "ptx.cuh"

constexpr int NUM_THREADS = 256;
constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;
constexpr int TILE = 4 * NUM_THREADS;  // a thread reads four neighbours at a time

constexpr int DIGIT_BITS = 10;
constexpr int NUM_BINS = 1 << DIGIT_BITS;
static_assert(NUM_BINS == TILE);

// Groups are no use if most of the row would be read again.
constexpr bool USES_GROUPS = 4 * K <= MAX_GROUPS;
constexpr int MAX_UNGROUPED = 12 * (K > 512 ? K : 512);

// Scores are compared as *keys*: unsigned integers in the same order. The best K are the keys whose
// bits from `shift` up exceed `prefix`, and the first `num_ties` in which they equal it.
struct Threshold {
  int shift;
  u32 prefix;
  u32 num_ties;
  u32 num_equal;
};

struct SharedStorage {
  uint4 histogram[NUM_BINS / 4 + 1];  // the highest digit first. Keys without one go past the end.
  uint4 maxima[USES_GROUPS ? MAX_GROUPS / 4 : 1];
  int best_groups[USES_GROUPS ? K : 1];
  u32 warp_sums[2][NUM_WARPS];
  Threshold threshold;
};

EXPORT_TO_HOST(num_threads, NUM_THREADS);
EXPORT_TO_HOST(shared_bytes, sizeof(SharedStorage));

// What is selected from: `count` items, which are loaded four at a time.

// A row's scores: all of them, or those in some of its groups of 2^group_bits columns.
struct Scores {
  const uint4* row;
  int count;
  const int* groups = nullptr;
  int group_bits = 0;

  DEVICE int column(int item) const {
    const int in_group = item & ((1 << group_bits) - 1);
    return groups ? (groups[item >> group_bits] << group_bits) + in_group : item;
  }
  DEVICE uint4 load(int item) const { return row[(u32)column(item) / 4]; }

  // Both zeros get the same key.
  DEVICE static u32 to_key(u32 bits) {
    constexpr u32 SIGN = 0x80000000;
    return bits & SIGN ? -bits : bits | SIGN;
  }
};

struct Maxima {
  const uint4* keys;
  int count;

  DEVICE uint4 load(u32 item) const { return keys[item / 4]; }
  DEVICE static u32 to_key(u32 key) { return key; }
};

struct Sums {
  u32 earlier;  // over the threads before this one
  u32 total;
};

// It has one barrier, so calls with no other between them must take turns at the two `buffer`s.
DEVICE Sums scan(SharedStorage& smem, u32 value, int buffer) {
  const int warp = threadIdx.x / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  u32 inclusive = value;
  PRAGMA_UNROLL
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, inclusive, distance);
    inclusive += lane >= distance ? earlier : 0;
  }
  if (lane == WARP_SIZE - 1) {
    smem.warp_sums[buffer][warp] = inclusive;
  }
  __syncthreads();
  const u32 warp_sum = lane < NUM_WARPS ? smem.warp_sums[buffer][lane] : 0;
  const u32 earlier_warps = __reduce_add_sync(ALL_LANES, lane < warp ? warp_sum : 0);
  return {earlier_warps + inclusive - value, __reduce_add_sync(ALL_LANES, warp_sum)};
}

// Calls `visit(i, keys)` for this thread's items i to i + 3 of every tile. All threads make the
// same number of calls. Past the count the keys are 0, and so lose even a tie.
template <int TILES_IN_FLIGHT, class Items, class Visit>
DEVICE void for_each_tile(const Items& items, Visit visit) {
  for (int start = 0; start < items.count; start += TILES_IN_FLIGHT * TILE) {
    uint4 loaded[TILES_IN_FLIGHT];
    PRAGMA_UNROLL
    for (int tile = 0; tile < TILES_IN_FLIGHT; tile++) {
      const int first = start + tile * TILE + 4 * threadIdx.x;
      loaded[tile] = items.load(first < items.count ? first : 0);
    }
    PRAGMA_UNROLL
    for (int tile = 0; tile < TILES_IN_FLIGHT && start + tile * TILE < items.count; tile++) {
      const int first = start + tile * TILE + 4 * threadIdx.x;
      const uint4 four = loaded[tile];
      u32 keys[] = {items.to_key(four.x), items.to_key(four.y), items.to_key(four.z),
                    items.to_key(four.w)};
      if (start + (tile + 1) * TILE > items.count) {
        PRAGMA_UNROLL
        for (int i = 0; i < 4; i++) {
          keys[i] = first + i < items.count ? keys[i] : 0;
        }
      }
      visit(first, keys);
    }
  }
}

template <class Items>
DEVICE Threshold find_threshold(SharedStorage& smem, const Items& items) {
  Threshold threshold = {32, 0, K, (u32)items.count};
  while (threshold.shift > 0 && threshold.num_equal > threshold.num_ties) {
    // Among the keys that tie so far, count those with each next digit.
    const int shift = max(threshold.shift - DIGIT_BITS, 0);
    const int digit_bits = threshold.shift - shift;
    const u32 highest = ((threshold.prefix + 1) << digit_bits) - 1;
    smem.histogram[threadIdx.x] = {};
    __syncthreads();
    for_each_tile<4>(items, [&](int, const u32 (&keys)[4]) {
      PRAGMA_UNROLL
      for (u32 key : keys) {
        atomicAdd((u32*)smem.histogram + min(highest - (key >> shift), (u32)NUM_BINS), 1u);
      }
    });
    __syncthreads();

    const uint4 four = smem.histogram[threadIdx.x];
    const u32 sizes[] = {four.x, four.y, four.z, four.w};
    u32 num_above = scan(smem, four.x + four.y + four.z + four.w, 0).earlier;
    PRAGMA_UNROLL
    for (int i = 0; i < 4; i++) {
      if (num_above < threshold.num_ties && threshold.num_ties <= num_above + sizes[i]) {
        const u32 prefix = highest - (4 * threadIdx.x + i);
        smem.threshold = {shift, prefix, threshold.num_ties - num_above, sizes[i]};
      }
      num_above += sizes[i];
    }
    __syncthreads();
    threshold = smem.threshold;
  }
  return threshold;
}

// Calls `emit(place, item)` for the best K of more than K items.
template <class Items, class Emit>
DEVICE void select(SharedStorage& smem, const Items& items, Emit emit) {
  const Threshold threshold = find_threshold(smem, items);
  u32 earlier_above = 0;
  u32 earlier_ties = 0;
  for_each_tile<2>(items, [&](int first, const u32 (&keys)[4]) {
    const u32 prefixes[] = {keys[0] >> threshold.shift, keys[1] >> threshold.shift,
                            keys[2] >> threshold.shift, keys[3] >> threshold.shift};
    // One scan counts both kinds: the ties in the high half, and those above in the low one.
    u32 both = 0;
    PRAGMA_UNROLL
    for (u32 prefix : prefixes) {
      both += (prefix > threshold.prefix) + ((prefix == threshold.prefix) << 16);
    }
    const Sums sums = scan(smem, both, first / TILE % 2);
    u32 num_above = earlier_above + (sums.earlier & 0xFFFF);
    u32 num_ties = earlier_ties + (sums.earlier >> 16);
    earlier_above += sums.total & 0xFFFF;
    earlier_ties += sums.total >> 16;
    PRAGMA_UNROLL
    for (int i = 0; i < 4; i++) {
      const bool is_above = prefixes[i] > threshold.prefix;
      const bool is_tie = prefixes[i] == threshold.prefix;
      if (is_above || (is_tie && num_ties < threshold.num_ties)) {
        emit(num_above + min(num_ties, threshold.num_ties), first + i);
      }
      num_above += is_above;
      num_ties += is_tie;
    }
  });
}

// Narrows a whole row down to its K best groups.
DEVICE Scores select_groups(SharedStorage& smem, const Scores& scores) {
  // A group has at least the four columns that a thread loads.
  const int group_bits = max(2, 32 - __clz((scores.count - 1) / MAX_GROUPS));
  for (int i = threadIdx.x; i < MAX_GROUPS / 4; i += NUM_THREADS) {
    smem.maxima[i] = {};
  }
  __syncthreads();
  const int group_lanes = min(1 << group_bits >> 2, WARP_SIZE);
  for_each_tile<8>(scores, [&](int column, const u32 (&keys)[4]) {
    u32 best = max(max(keys[0], keys[1]), max(keys[2], keys[3]));
    PRAGMA_UNROLL
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
      if (distance < group_lanes) {
        best = max(best, __shfl_xor_sync(ALL_LANES, best, distance));
      }
    }
    if ((threadIdx.x & (group_lanes - 1)) == 0 && column < scores.count) {
      atomicMax((u32*)smem.maxima + (column >> group_bits), best);
    }
  });
  __syncthreads();

  const Maxima maxima = {smem.maxima, ((scores.count - 1) >> group_bits) + 1};
  select(smem, maxima, [&](int place, int group) { smem.best_groups[place] = group; });
  __syncthreads();
  const int last_start = smem.best_groups[K - 1] << group_bits;
  const int last_size = min(1 << group_bits, scores.count - last_start);
  return {scores.row, ((K - 1) << group_bits) + last_size, smem.best_groups, group_bits};
}

// The grid is (rows).
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 4) topk_entries(
    const uint4* scores,    // float32 [rows, num_columns]
    int num_columns,
    const i64* counts,      // [rows]
    const int* candidates,  // [rows, max_blocks]; or null
    int max_blocks,
    int* out                // [rows, K]
) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& smem = *(SharedStorage*)shared_memory;
  // Later rows are longer, and their scores are likelier to be in the L2 cache.
  const i64 row = gridDim.x - 1 - blockIdx.x;
  scores += row * num_columns / 4;
  out += row * K;
  auto entry_at = [&](u32 column) -> int {
    constexpr u32 BLOCK = CANDIDATE_BLOCK ? CANDIDATE_BLOCK : 1;
    return CANDIDATE_BLOCK ? candidates[row * max_blocks + column / BLOCK] * BLOCK + column % BLOCK
                      : column;
  };
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  const int count = warp_uniform(counts[row]);
  if (count <= K) {
    for (int column = threadIdx.x; column < K; column += NUM_THREADS) {
      out[column] = column < count ? entry_at(column) : -1;
    }
    return;
  }

  Scores items = {scores, count};
  if (USES_GROUPS && count > MAX_UNGROUPED) {
    items = select_groups(smem, items);
  }
  select(smem, items, [&](int place, int item) { out[place] = entry_at(items.column(item)); });
}
