// A few bfloat16 rows through bfloat16 weights, FP8 weights with a scale per row, or FP4 experts, at memory speed.
//
// A unit of work is OUTPUTS weight rows and a tile of up to ROWS input rows; blocks take units in turn. One warp
// streams the weights through a ring of buffers, three stream the inputs, and eight unpack and multiply in registers.
// The order of channels in a sum is free, so a lane takes 16 adjacent bytes of a row and the inputs that go with them.
//
// A block has its multiprocessor's shared memory to itself, and fills it while the kernels before it still run. It lets
// the next kernel start only after they have ended. So routes are `settled` once another product has run.
//
// Set by the caller: the SPREAD, in bytes of input for each byte of a weight row; whether that row ends with a
// HALF_BOX; ROWS; STAGES; BOXES of 128 bytes a weight row, in a stage; the WIDTH of multiplying warps side by side,
// while the rest share out the channels; SLABS of 16 weight rows, for each warp.

constexpr int WARPS = 8, DEPTH = WARPS / WIDTH, THREADS = 32 * WARPS, OUTPUTS = 16 * SLABS * WIDTH;
constexpr bool FP8 = SPREAD == 2, FP4 = SPREAD == 4;
constexpr int INPUT_PITCH = BOXES * 128 * SPREAD + 16;

struct Memory {
  u8 weights[STAGES][BOXES][OUTPUTS * 128];
  u8 scales[STAGES][BOXES][FP4 ? OUTPUTS : 2][8];
  float partial[DEPTH][ROWS][OUTPUTS + 4];
  Ring<STAGES> ring;
  int tiles, padding[3];
};  // then the inputs of each stage, then the list of tiles

struct __align__(64) TensorMap { u8 opaque[128]; };

DEVICE void multiply(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : SUMS4(sum, 0) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Weights are read once, so they are the first to leave the L2 cache, and activations and code stay.
DEVICE void copy_box(void* to, const TensorMap& map, int byte, int row, u32 barrier) {
  asm volatile("{ .reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p;"
               "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], p; }"
               ::"r"(shared_address(to)), "l"(&map), "r"(byte), "r"(row), "r"(barrier) : "memory");
}
DEVICE void copy_bytes(void* to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

extern "C" __global__ void __maxnreg__(ROWS > 8 ? 120 : 96) matmul(
    const __grid_constant__ TensorMap weights, const u8* scales, const u32* bias, int outputs, int row_boxes,
    int group_outputs, const u8* x, int x_pitch, int rows, u16* out, float limit, float slope, float shift,
    const int* count, int experts, const int* pairs, int pairs_per_x, int settled) {
  extern __shared__ __align__(1024) u8 memory[];
  Memory& m = *(Memory*)memory;
  const int thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0), lane = thread % 32;
  const int input_bytes = min(rows, ROWS) * INPUT_PITCH;
  const int columns = outputs / OUTPUTS, chunks = (row_boxes + BOXES - 1) / BOXES;
  const int row_steps = 2 * row_boxes - HALF_BOX;  // of 64 bytes
  u8* inputs = memory + sizeof(Memory);
  Tile* tiles = (Tile*)(inputs + STAGES * input_bytes);

  if (thread == THREADS) {
    m.ring.set_up(FP4 ? 36 : 4, WARPS);
    asm volatile("prefetch.tensormap [%0];" ::"l"(&weights));
  }
  if (!settled) wait_for_previous_kernel();
  if (FP4 && warp == 0) list_tiles<ROWS>(count, experts, tiles, m.tiles);
  __syncthreads();
  const int units = columns * (FP4 ? m.tiles : (rows + ROWS - 1) / ROWS);
  auto for_each_unit = [&](auto work) {
    ROLLED for (int unit = blockIdx.x, i = unit / columns, column = unit % columns; unit < units; unit += gridDim.x) {
      work(FP4 ? tiles[i] : Tile{0, (short)min(ROWS, rows - i * ROWS), i * ROWS}, column * OUTPUTS);
      ROLLED for (column += gridDim.x; column >= columns; column -= columns) i++;
    }
  };
  auto target_of = [&](Tile tile, int row) {
    row = tile.first + min(row, tile.held - 1);
    return FP4 ? pairs[(i64)tile.expert * rows + row] : row;
  };
  int item = 0;

  if (warp == WARPS) {
    for_each_unit([&](Tile tile, int first_output) {
      const int first_row = tile.expert * outputs + first_output;
      const u8* own_scales = scales + ((i64)first_row + lane) * row_steps * 4;
      ROLLED for (int box = 0; box < row_boxes; box += BOXES, item++) {
        const int stage = (u32)item % STAGES, boxes = min(BOXES, row_boxes - box);
        m.ring.wait_for_room(item);
        if (lane == 0) m.ring.arrive_with_bytes(item, boxes * 128 * OUTPUTS);
        __syncwarp();
        if (lane < boxes)
          copy_box(m.weights[stage][lane], weights, (box + lane) * 128, first_row, m.ring.filling(item));
        if (!FP4) continue;
        constexpr int COPIED = HALF_BOX ? 1 : 2;  // steps whose scales are aligned together
        UNROLL for (int row = 0; row < OUTPUTS; row += 32)
          UNROLL for (int i = 0; i < 2 * BOXES; i += COPIED)
            if (2 * box + i < row_steps)
              copy_few<4 * COPIED>(m.scales[stage][i / 2][row + lane] + i % 2 * 4,
                                   own_scales + (row * row_steps + 2 * box) * 4 + i * 4);
        m.ring.arrive_after_copies(item);
      }
    });
    wait_for_previous_kernel();
    let_next_kernel_start();
    return wait_for_copies();
  }

  if (warp > WARPS) {
    const int row = 3 * lane + warp - WARPS - 1;
    for_each_unit([&](Tile tile, int first_output) {
      const u8* source = x + (i64)(target_of(tile, row) / pairs_per_x) * x_pitch;
      source += first_output / group_outputs * row_steps * 64 * SPREAD;
      if (item == 0) wait_for_previous_kernel();
      ROLLED for (int box = 0; box < row_boxes; box += BOXES, item++) {
        const int bytes = min(2 * BOXES, row_steps - 2 * box) * 64 * SPREAD;
        m.ring.wait_for_room(item);
        if (lane == 0) m.ring.arrive_with_bytes(item, (tile.held + 2 - row) / 3 * bytes);
        __syncwarp();
        if (row < tile.held)
          copy_bytes(inputs + (u32)item % STAGES * input_bytes + row * INPUT_PITCH, source + box * 128 * SPREAD, bytes,
                     m.ring.filling(item));
      }
    });
    return;
  }

  // Lanes that read together take rows four apart, whose swizzles differ.
  const int g = lane / 4, t = lane % 4, own_row = warp % WIDTH * SLABS * 16 + g / 2 + g % 2 * 4;
  const int column = thread % (OUTPUTS / 2) * 2;
  for_each_unit([&](Tile tile, int first_output) {
    const int output = first_output + column, target = target_of(tile, lane);
    constexpr float GAIN = FP4 ? 0x1p64f : FP8 ? 0x1p30f : 1;
    const float2 scale = FP8 ? *(const float2*)(scales + 4 * output) : make_float2(1, 1);
    const u32 biases = bias ? bias[(tile.expert * outputs + output) / 2] : 0;
    float sums[SLABS][ROWS / 8][4] = {};
    ROLLED for (int chunk = 0; chunk < chunks; chunk++, item++) {
      m.ring.wait_for(item);
      const int stage = (u32)item % STAGES;
      ROLLED for (int step = warp / WIDTH; step < min(2 * BOXES, row_steps - chunk * 2 * BOXES); step += DEPTH) {
        const int box = step / 2, piece = step % 2 * 4 + t;
        u32 a[2 * SLABS][4 * SPREAD];
        UNROLL for (int half = 0; half < 2 * SLABS; half++) {
          const uint4 bytes = *(const uint4*)(m.weights[stage][box] + tile_offset(own_row, piece) + half * 8 * 128);
          const u32 words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
          // FP4 values come out 2^64 too small, which leaves room for scales from 2^-60 to 2^65. FP8 values stay
          // 2^120 too small: the inputs, which are fewer, make up for 2^90 of that.
          if (FP4) {
            const u32 gain = pair_of_exponent(m.scales[stage][box][own_row + 8 * half][piece] + 62);
            UNROLL for (int i = 0; i < 4; i++) unpack_e2m1(words[i], gain, a[half] + SPREAD * i);
          } else UNROLL for (int i = 0; i < 4 * SPREAD; i++)
            a[half][i] = FP8 ? pair_of_e4m3(words[i / SPREAD], i % 2) : words[i % 4];
        }
        UNROLL for (int eight = 0; eight < ROWS / 8; eight++) {
          if (FP4 && eight && 8 * eight >= tile.held) break;
          const u8* input = inputs + stage * input_bytes + min(8 * eight + g, tile.held - 1) * INPUT_PITCH;
          UNROLL for (int i = 0; i < SPREAD; i++) {
            const uint4 loaded = ((const uint4*)input)[(step * 4 + t) * SPREAD + i];
            u32 b[] = {loaded.x, loaded.y, loaded.z, loaded.w};
            if (FP8) UNROLL for (int j = 0; j < 4; j++) b[j] = pair_product(b[j], pair_of_exponent(127 + 90));
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
              const u32 *top = a[2 * slab] + 4 * i, *bottom = a[2 * slab + 1] + 4 * i;
              multiply(sums[slab][eight], top[0], bottom[0], top[1], bottom[1], b[0], b[1]);
              multiply(sums[slab][eight], top[2], bottom[2], top[3], bottom[3], b[2], b[3]);
            }
          }
        }
      }
      m.ring.release(item);
    }

    if (item > chunks) meet(1, THREADS);
    UNROLL for (int slab = 0; slab < SLABS; slab++)
      UNROLL for (int eight = 0; eight < ROWS / 8; eight++)
        UNROLL for (int i = 0; i < 4; i++)
          m.partial[warp / WIDTH][8 * eight + 2 * t + i % 2][own_row + 16 * slab + i / 2 * 8] = sums[slab][eight][i];
    meet(1, THREADS);
    ROLLED for (int first = 0; first < tile.held; first += 2 * THREADS / OUTPUTS) {
      const int row = first + thread / (OUTPUTS / 2);
      const i64 place = (i64)__shfl_sync(~0u, target, row) * outputs + output;
      if (row >= tile.held) continue;
      float2 y = {0, 0};
      UNROLL for (int depth = 0; depth < DEPTH; depth++)
        y.x += m.partial[depth][row][column], y.y += m.partial[depth][row][column + 1];
      y.x = y.x * (scale.x * GAIN) + floats_of(biases).x, y.y = y.y * (scale.y * GAIN) + floats_of(biases).y;
      if (limit > 0) out[place >> 1] = pair_of(swiglu(y.x, y.y, {limit, slope, shift}), 0);
      else *(u32*)(out + place) = pair_of(y.x, y.y);
    }
  });
}
