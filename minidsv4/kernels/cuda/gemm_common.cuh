// What the two GEMMs share: the activation of their epilogue, and the tiling of the experts' rows.
#pragma once

#include "common.cuh"

// As `SwiGLU` of ops/linear.py.
struct SwiGLU {
  float limit;
  float alpha;
  float up_shift;

  DEVICE float operator()(float gate, float up) const {
    gate = fminf(gate, limit);
    const float sigmoid = __fdividef(1, 1 + __expf(-alpha * gate));
    return gate * sigmoid * (fminf(fmaxf(up, -limit), limit) + up_shift);
  }
};

// Up to BLOCK_M of one expert's rows, which are consecutive in its list of pairs.
struct RowTile {
  short expert;
  short num_rows;
  int first_row;
};

// For one warp: cuts each expert's `counts` rows into tiles, and lists them in order.
template <int TILE_ROWS>
DEVICE void list_row_tiles(const int* counts, int num_experts, RowTile* tiles, int& num_tiles) {
  // Each lane takes a range of experts.
  const int lane = threadIdx.x % WARP_SIZE;
  const int experts_per_lane = (num_experts + WARP_SIZE - 1) / WARP_SIZE;
  const int end_expert = min(num_experts, (lane + 1) * experts_per_lane);

  int lane_tiles = 0;
  PRAGMA_NO_UNROLL
  for (int expert = lane * experts_per_lane; expert < end_expert; expert++) {
    lane_tiles += (counts[expert] + TILE_ROWS - 1) / TILE_ROWS;
  }

  int inclusive_sum = lane_tiles;
  PRAGMA_UNROLL
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, inclusive_sum, distance);
    if (lane >= distance) {
      inclusive_sum += earlier;
    }
  }
  if (lane == WARP_SIZE - 1) {
    num_tiles = inclusive_sum;
  }

  RowTile* next_tile = tiles + (inclusive_sum - lane_tiles);
  PRAGMA_NO_UNROLL
  for (int expert = lane * experts_per_lane; expert < end_expert; expert++) {
    PRAGMA_NO_UNROLL
    for (int first_row = 0; first_row < counts[expert]; first_row += TILE_ROWS) {
      const int num_rows = min(TILE_ROWS, counts[expert] - first_row);
      *next_tile++ = {(short)expert, (short)num_rows, first_row};
    }
  }
}
