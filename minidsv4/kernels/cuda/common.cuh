// What the CUDA kernels share. NVRTC has no standard headers, so the instructions are spelled out.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // a short kernel spends much of its time fetching its own code

DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

DEVICE void copy16(const void* to, const void* from, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(
                   shared_address(to)), "l"(from), "r"((int)wanted) : "memory");
}
template <int BYTES>
DEVICE void copy_few(const void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES)
               : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A pair is two bfloat16 in one register, the first in the low half.
DEVICE u32 pair_of(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
DEVICE float2 floats_of(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }
DEVICE u32 pair_product(u32 a, u32 b) {
  u32 pair;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}
DEVICE u32 pair_of_exponent(u32 biased) { return biased * 0x00800080; }

// Each nibble of `selector` picks one of the eight bytes, or with its top bit that byte's sign, eight times.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// Moved into a bfloat16 as they are, the bits of an E4M3 are its value times 2^-120, and of an E2M1 times 2^-126.
DEVICE u32 pair_of_e4m3(u32 word, int half) { return permute(word, 0, half ? 0xB3A2 : 0x9180) << 4 & 0x87F087F0; }
DEVICE void unpack_e4m3(u32 word, u32 factor, u32* pairs) {
  UNROLL for (int half = 0; half < 2; half++) pairs[half] = pair_product(pair_of_e4m3(word, half), factor);
}
DEVICE void unpack_e2m1(u32 word, u32 factor, u32* pairs) {
  const u32 even = word & 0x0F0F0F0F, odd = word >> 4 & 0x0F0F0F0F;
  // The product lays each code at bit 6 for its magnitude, and at bit 12 for its sign.
  UNROLL for (int i = 0; i < 4; i++)
    pairs[i] = pair_product(permute(even, odd, 0x8480 + 0x0101 * i) * 0x1040 & 0x81C081C0, factor);
}

struct Gating { float limit, slope, shift; };
DEVICE float swiglu(float gate, float up, Gating g) {
  gate = fminf(gate, g.limit);
  return gate * __fdividef(1, 1 + __expf(-g.slope * gate)) * (fminf(fmaxf(up, -g.limit), g.limit) + g.shift);
}

// Rows first ... first + held of one expert.
struct Tile {
  short expert, held;
  int first;
};

// One warp cuts each expert's rows into tiles of at most SIZE.
template <int SIZE>
DEVICE void list_tiles(const int* count, int experts, Tile* tiles, int& total) {
  const int lane = threadIdx.x % 32, share = (experts + 31) / 32, end = min(experts, (lane + 1) * share);
  int own = 0;
  ROLLED for (int e = lane * share; e < end; e++) own += (count[e] + SIZE - 1) / SIZE;
  int through = own;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(~0u, through, step);
    if (lane >= step) through += earlier;
  }
  if (lane == 31) total = through;
  tiles += through - own;
  ROLLED for (int e = lane * share; e < end; e++)
    ROLLED for (int first = 0; first < count[e]; first += SIZE)
      *tiles++ = {(short)e, (short)min(SIZE, count[e] - first), first};
}

// A ring of buffers between those who fetch and those who compute. Item i goes through buffer i % STAGES.
template <int STAGES>
struct Ring {
  i64 filled[STAGES], emptied[STAGES];

  DEVICE void set_up(int fetchers, int computers) {
    for (int i = 0; i < 2 * STAGES; i++)
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(filled + i)),
                   "r"(i < STAGES ? fetchers : computers) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  DEVICE u32 filling(u32 item) { return shared_address(filled + item % STAGES); }
  DEVICE u32 emptying(u32 item) { return shared_address(emptied + item % STAGES); }
  DEVICE static void wait(u32 barrier, u32 round) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(barrier), "r"(round % 2) : "memory");
  }
  DEVICE void wait_for_room(u32 item) { wait(emptying(item), item / STAGES + 1); }
  DEVICE void wait_for(u32 item) { wait(filling(item), item / STAGES); }
  DEVICE void arrive_with_bytes(u32 item, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(filling(item)), "r"(bytes) : "memory");
  }
  DEVICE void arrive_after_copies(u32 item) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(filling(item)) : "memory");
  }
  // Once for each warp.
  DEVICE void release(u32 item) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(emptying(item)) : "memory");
  }
};

// Warpgroup products. They read tiles in shared memory whose rows have 128 bytes, swizzled in pieces of 16.

DEVICE int tile_offset(int row, int piece) { return row * 128 + (piece ^ row % 8) * 16; }
DEVICE i64 tile_descriptor(const void* start, int next_tile_bytes = 0) {
  return shared_address(start) >> 4 | next_tile_bytes >> 4 << 16 | (1024ll >> 4) << 32 | 1ll << 62;
}
DEVICE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The products write their sums behind the compiler's back: this keeps it from moving their uses.
template <int N>
DEVICE void pin(float (&sums)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory"); }
DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wait_for_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

DEVICE void arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void meet(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

#define SUMS4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SUMS16(s, i) SUMS4(s, i), SUMS4(s, i + 4), SUMS4(s, i + 8), SUMS4(s, i + 12)
#define SUMS32(s, i) SUMS16(s, i), SUMS16(s, i + 16)
#define SUMS128(s) SUMS32(s, 0), SUMS32(s, 32), SUMS32(s, 64), SUMS32(s, 96)
#define OPERANDS32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21," \
  "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OPERANDS128 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21," \
  "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43," \
  "%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65," \
  "%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87," \
  "%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109," \
  "%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
