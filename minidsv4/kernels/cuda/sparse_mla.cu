// Attention of up to 64 heads of one row over entries of 512 channels: FP8 window entries and FP4 compressed ones, or
// if the caller sets TAIL, both kinds in FP8 blocks of 64 with a last block in bfloat16.
//
// The third warpgroup gathers and unpacks tiles of 64 entries. The first scores them and keeps the running softmax.
// The first two each sum up half of the channels. Block y takes every gridDim.y-th tile; block 0 also takes the sink.
// The last `pairs` of channels of the queries are rotated by the position, and those of the result back.

constexpr int PANEL = 64 * 128;  // bytes of 64 rows with 64 channels
constexpr float LOG2E = 1.44269504f, NOTHING = -1e30f;
constexpr float GAIN = 256;  // entries are unpacked this much too small, so that every scale fits a bfloat16
constexpr float SCALE = GAIN * LOG2E * 0.04419417382f;  // 1 / √512
enum Barrier { FILLED = 1, EMPTIED = 3, WEIGHED = 5 };

struct Memory {
  u8 queries[8 * PANEL], entries[2][8 * PANEL], weights[2][PANEL];
  float decay[2][64], share[64];
  float2 rotation[32];  // the cosine and sine for each of the last pairs of channels
  u16 present[2][4];  // a bit for each entry
};

// What a lane holds of a tile: of two entries, every fourth piece of 16 bytes among 256 bytes.
// That is the whole of an FP4 entry, and half of an FP8 one.
struct Share {
  uint4 bytes[2][4], more[2];  // a piece of the tail has 32 bytes
  u32 scale[2][4];
};

DEVICE Share fetch(bool fp4, int half, const u8* data, const u8* scales, const int (&slot)[2], int quarter) {
  Share share = {};
  UNROLL for (int k = 0; k < 2; k++)
    if (const i64 piece = (i64)slot[k] * (TAIL ? 36 : fp4 ? 16 : 32) + 16 * half + quarter; slot[k] >= 0)
      UNROLL for (int i = 0; i < 4; i++) {
        const bool tail = TAIL && half && i == 3;
        const uint4* bytes = (const uint4*)data + piece + 4 * i + tail * quarter;
        share.bytes[k][i] = __ldcg(bytes);
        if (tail) share.more[k] = __ldcg(bytes + 1);
        else if (TAIL) share.scale[k][i] = scales[7ll * slot[k] + 4 * half + i];
        else share.scale[k][i] = fp4 ? ((const u16*)scales + piece)[4 * i] : (scales + (piece >> 1))[2 * i];
      }
  return share;
}

template <bool FP4>
DEVICE void unpack(const Share& share, u8* tile, int key, int quarter, int half) {
  constexpr int GROWTH = FP4 ? 4 : 2;
  tile += quarter * GROWTH / 8 * PANEL;
  UNROLL for (int k = 0; k < 2; k++)
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 words[] = {share.bytes[k][i].x, share.bytes[k][i].y, share.bytes[k][i].z, share.bytes[k][i].w};
      u32 pairs[16], factors[2];
      if (FP4) {
        unpack_e4m3(permute(share.scale[k][i], 0, 0x1100), pair_of_exponent(127 + 120), factors);
        UNROLL for (int w = 0; w < 4; w++)
          unpack_e2m1(words[w], pair_product(factors[w / 2], pair_of_exponent(127 + 118)), pairs + 4 * w);
      } else if (TAIL && half && i == 3) {
        const u32 more[] = {share.more[k].x, share.more[k].y, share.more[k].z, share.more[k].w};
        UNROLL for (int w = 0; w < 8; w++)
          pairs[w] = pair_product((w < 4 ? words : more)[w % 4], pair_of_exponent(119));
      } else {
        UNROLL for (int w = 0; w < 4; w++)
          unpack_e4m3(words[w], pair_of_exponent(share.scale[k][i] + 112), pairs + 2 * w);
      }
      UNROLL for (int j = 0; j < GROWTH; j++)
        *(uint4*)(tile + tile_offset(key, (quarter * GROWTH + j) % 8) + (i * GROWTH / 2 * PANEL + k * 8 * 128)) =
            make_uint4(pairs[4 * j], pairs[4 * j + 1], pairs[4 * j + 2], pairs[4 * j + 3]);
    }
}

// A warp's sums for its 16 heads and 16 channels, into two pieces of a tile. The factors are for a lane's two heads.
DEVICE void store_pairs(u8* tile, int piece, const float* s, float first, float second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(
                   tile + tile_offset(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, piece + threadIdx.x / 16 % 2))),
               "r"(pair_of(s[0] * first, s[1] * first)), "r"(pair_of(s[2] * second, s[3] * second)),
               "r"(pair_of(s[4] * first, s[5] * first)), "r"(pair_of(s[6] * second, s[7] * second)) : "memory");
}

extern "C" __global__ void __launch_bounds__(384, 1) latent(
    const u8* queries, int heads, const i64* position, const float* frequencies, int pairs,
    const float* sinks, u8* out, float* log_mass,
    const u8* window_data, const u8* window_scales, const int* window_slots, int window,
    const u8* data, const u8* scales, const int* slots, int pitch, const i64* count) {
  extern __shared__ __align__(1024) u8 memory[];
  Memory& m = *(Memory*)memory;
  const int thread = threadIdx.x, group = __shfl_sync(~0u, thread / 128, 0), warp = thread / 32 % 4, lane = thread % 32;
  const int used = min(heads, 64);  // with fewer, the last is repeated
  const i64 first_head = (i64)blockIdx.x * used, row = blockIdx.x / (heads / used);
  const int part = blockIdx.y, parts = gridDim.y, window_tiles = (window + 63) / 64;
  const float sink =
      part ? NOTHING : sinks[first_head % heads + min(warp * 16 + lane / 4 + lane % 2 * 8, used - 1)] * LOG2E;
  const float frequency = lane >= 32 - pairs ? frequencies[lane - (32 - pairs)] : 0;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int selected = count ? min(pitch, (int)__ldcg(count + row)) : pitch;
  const int turns = max(1, (window_tiles + (selected + 63) / 64 - part + parts - 1) / parts);

  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 120;");
    const int key = warp * 16 + lane % 8;
    auto slot_of = [&](int tile, int k) {
      const int recent = tile * 64 + key + 8 * k, chosen = recent - window_tiles * 64;
      if (chosen < 0) return recent < window ? __ldcg(window_slots + row * window + recent) : -1;
      return chosen < selected ? __ldcg(slots + row * pitch + chosen) : -1;
    };
    auto fetch_from = [&](int tile, int half, const int (&slot)[2]) {
      const bool late = tile >= window_tiles;
      return fetch(late && !TAIL, half, late ? data : window_data, late ? scales : window_scales, slot, lane / 8);
    };
    // Each share is fetched while the one before it is unpacked, and each tile's slots a turn earlier still.
    int slot[] = {slot_of(part, 0), slot_of(part, 1)}, next[] = {slot_of(part + parts, 0), slot_of(part + parts, 1)};
    Share coming = fetch_from(part, 0, slot);
    for (int turn = 0, half = 0; turn < turns;) {
      const int tile = part + turn * parts, b = turn % 2;
      const bool fp4 = !TAIL && tile >= window_tiles, last = half || fp4;
      const Share share = coming;
      const u32 present = __ballot_sync(~0u, (lane < 8 ? slot[0] : slot[1]) >= 0);
      if (last) UNROLL for (int k = 0; k < 2; k++) slot[k] = next[k], next[k] = slot_of(tile + 2 * parts, k);
      coming = fetch_from(tile + last * parts, !last, slot);
      if (turn >= 2 && !half) meet(EMPTIED + b, 384);
      m.present[b][warp] = present;
      if (fp4) unpack<true>(share, m.entries[b], key, lane / 8, 0);
      else unpack<false>(share, m.entries[b] + half * 4 * PANEL, key, lane / 8, half);
      if (last) arrive(FILLED + b, 256);
      turn += last, half = !last;
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    for (int i = thread; i < 64 * 64; i += 256)
      copy16(m.queries + i % 64 / 8 * PANEL + tile_offset(i / 64, i % 8),
             queries + (first_head + min(i / 64, used - 1)) * 1024 + i % 64 * 16);
    // Of a product's sums, a lane has two channels in every eight, for the heads `head` and `head + 8`.
    const int head = warp * 16 + lane / 4, t = lane % 4;
    float total[128] = {}, best[2], mass[2];
    UNROLL for (int h = 0; h < 2; h++) {
      best[h] = fmaxf(__shfl_sync(~0u, sink, h, 4), NOTHING);
      mass[h] = best[h] > NOTHING ? 0.25f : 1e-30f;  // four lanes keep a head's mass between them
    }
    // The fast sine needs a small angle.
    const double angle = pairs ? (float)position[row] * frequency : 0;
    float2 own;
    __sincosf(angle - 6.283185307179586 * rint(angle * 0.15915494309189535), &own.y, &own.x);
    m.rotation[lane] = own;
    wait_for_copies();
    meet(WEIGHED, 256);
    for (int i = thread / 32; i < 64; i += 8) {
      u32& pair = *(u32*)(m.queries + 7 * PANEL + tile_offset(i, lane / 4) + lane % 4 * 4);
      const auto [even, odd] = floats_of(pair);
      pair = pair_of(even * own.x - odd * own.y, even * own.y + odd * own.x);
    }
    meet(WEIGHED, 256);

    for (int turn = 0; turn < turns; turn++) {
      const int b = turn % 2;
      if (group == 0) {
        float score[32] = {};
        const i64 left = tile_descriptor(m.queries), right = tile_descriptor(m.entries[b]);
        meet(FILLED + b, 256);
        const i64 present = *(const i64*)m.present[b];
        show_to_tensor_cores(), pin(score), open_products();
        UNROLL for (int panel = 0; panel < 8; panel++)
          UNROLL for (int step = 0; step < 4; step++)
            asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" OPERANDS32 "},"
                         "%32, %33, 1, 1, 1, 0, 0;"
                         : SUMS32(score, 0)
                         : "l"(left + panel * PANEL / 16 + 2 * step), "l"(right + panel * PANEL / 16 + 2 * step));
        wait_for_products(), pin(score);
        if (~present) UNROLL for (int i = 0; i < 32; i++)
          if (!(present >> 2 * t >> i / 4 * 8 + i % 2 & 1)) score[i] = NOTHING;
        float top[] = {NOTHING, NOTHING}, decay[] = {1, 1};
        UNROLL for (int i = 0; i < 32; i++) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], score[i]);
        // Any reference near the best score will do, and keeping it saves the decay.
        if (__any_sync(~0u, top[0] * SCALE > best[0] + 8 || top[1] * SCALE > best[1] + 8))
          UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int other = 1; other < 4; other *= 2)
              top[h] = fmaxf(top[h], __shfl_xor_sync(~0u, top[h], other));
            top[h] = fmaxf(top[h] * SCALE, best[h]);
            decay[h] = exp2f(best[h] - top[h]), best[h] = top[h], mass[h] *= decay[h];
          }
        UNROLL for (int i = 0; i < 32; i++)
          score[i] = exp2f(score[i] * SCALE - best[i / 2 % 2]), mass[i / 2 % 2] += score[i];
        UNROLL for (int i = 0; i < 4; i++) store_pairs(m.weights[b], 2 * i, score + 8 * i, 1, 1);
        m.decay[b][head] = decay[0], m.decay[b][head + 8] = decay[1];
        if (turn == turns - 1) UNROLL for (int h = 0; h < 2; h++) {
          UNROLL for (int other = 1; other < 4; other *= 2) mass[h] += __shfl_xor_sync(~0u, mass[h], other);
          m.share[head + 8 * h] = GAIN / mass[h];
          if (log_mass && head + 8 * h < used)
            log_mass[(first_head + head + 8 * h) * parts + part] = (best[h] + log2f(mass[h])) / LOG2E;
        }
      }
      meet(WEIGHED, 256);
      const float decay[] = {m.decay[b][head], m.decay[b][head + 8]};
      if (__any_sync(~0u, decay[0] != 1 || decay[1] != 1))
        UNROLL for (int i = 0; i < 128; i++) total[i] *= decay[i / 2 % 2];
      const i64 left = tile_descriptor(m.weights[b]), right = tile_descriptor(m.entries[b] + group * 4 * PANEL, PANEL);
      show_to_tensor_cores(), pin(total), open_products();
      UNROLL for (int step = 0; step < 4; step++)
        asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" OPERANDS128 "},"
                     "%128, %129, 1, 1, 1, 0, 1;"
                     : SUMS128(total) : "l"(left + 2 * step), "l"(right + 128 * step));
      wait_for_products(), pin(total);
      if (turn + 2 < turns) arrive(EMPTIED + b, 384);
    }

    if (group == 1) UNROLL for (int i = 0; i < 32; i += 2) {
      const float2 back = m.rotation[i / 4 * 4 + t];
      const float even = total[96 + i], odd = total[97 + i];
      total[96 + i] = even * back.x + odd * back.y, total[97 + i] = odd * back.x - even * back.y;
    }
    // Through the queries' memory, so that whole lines go out.
    u8* staged = m.queries + group * 4 * PANEL;
    const float share[] = {m.share[head], m.share[head + 8]};
    UNROLL for (int i = 0; i < 16; i++)
      store_pairs(staged + i / 4 * PANEL, i % 4 * 2, total + 8 * i, share[0], share[1]);
    __syncwarp();
    UNROLL for (int i = warp * 16; i < warp * 16 + 16; i++) if (i < used)
      *(uint4*)(out + ((first_head + i) * parts + part) * 1024 + group * 512 + lane * 16) =
          *(const uint4*)(staged + lane / 8 * PANEL + tile_offset(i, lane % 8));
  }
}
