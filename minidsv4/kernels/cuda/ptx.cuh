// Single PTX instructions, each under its own name. wgmma has a header to itself.
#pragma once

#include "common.cuh"

// Programmatic dependent launch (PDL).

// The next kernel may start once every CTA of this one has run this, or has ended.
DEVICE void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// Returns when the previous kernel has ended, and its writes are visible.
DEVICE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Warp specialisation: named barriers, and moving registers between warpgroups.

DEVICE void bar_arrive(int id, int num_threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(num_threads) : "memory");
}

DEVICE void bar_sync(int id, int num_threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(num_threads) : "memory");
}

template <int REGISTERS>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// mbarriers, given by their shared-memory address.

DEVICE void mbarrier_init(u32 mbarrier, int num_arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(mbarrier), "r"(num_arrivals) : "memory");
}

DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void mbarrier_arrive(u32 mbarrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

DEVICE void mbarrier_arrive_expect_tx(u32 mbarrier, int num_bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :
               : "r"(mbarrier), "r"(num_bytes)
               : "memory");
}

// Spins until the phase of this parity is complete.
DEVICE void mbarrier_wait_parity(u32 mbarrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;"
      "  again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "  @!done bra again; }"
      :
      : "r"(mbarrier), "r"(parity)
      : "memory");
}

// cp.async: a few bytes for each thread, from global to shared memory.

// 16 bytes, past the L1 cache.
DEVICE void cp_async_cg(void* dst, const void* src, bool predicate = true) {
  asm volatile(
      "{ .reg .pred p;"
      "  setp.ne.s32 p, %2, 0;"
      "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
      :
      : "r"(shared_address(dst)), "l"(src), "r"((int)predicate)
      : "memory");
}

template <int BYTES>
DEVICE void cp_async_ca(void* dst, const void* src) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;"
               :
               : "r"(shared_address(dst)), "l"(src), "n"(BYTES)
               : "memory");
}

// These two read nothing and write zeros unless `is_present`.

DEVICE void cp_async_cg_or_zeros(void* dst, const void* src, bool is_present) {
  asm volatile(
      "{ .reg .pred ignore_src;"
      "  setp.eq.s32 ignore_src, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, ignore_src; }"
      :
      : "r"(shared_address(dst)), "l"(src), "r"((int)is_present)
      : "memory");
}

template <int BYTES>
DEVICE void cp_async_ca_or_zeros(void* dst, const void* src, bool is_present) {
  asm volatile(
      "{ .reg .pred ignore_src;"
      "  setp.eq.s32 ignore_src, %2, 0;"
      "  cp.async.ca.shared.global [%0], [%1], %3, ignore_src; }"
      :
      : "r"(shared_address(dst)), "l"(src), "r"((int)is_present), "n"(BYTES)
      : "memory");
}

DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING>
DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arrives once this thread's copies so far have landed. It is one of the expected arrivals.
DEVICE void cp_async_mbarrier_arrive_noinc(u32 mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(mbarrier) : "memory");
}

// TMA: whole rows or boxes, from global to shared memory. The bytes count towards an mbarrier.

struct __align__(64) TensorMap {
  u8 opaque[128];
};

DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Only as far as the L2 cache.
DEVICE void cp_async_bulk_prefetch_l2(const void* src, int num_bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(num_bytes));
}

// Consecutive bytes, which will be the first to leave the L2 cache.
DEVICE void cp_async_bulk_evict_first(void* dst, const void* src, int num_bytes, u32 mbarrier) {
  asm volatile(
      "{ .reg .b64 policy;"
      "  createpolicy.fractional.L2::evict_first.b64 policy;"
      "  cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "  [%0], [%1], %2, [%3], policy; }"
      :
      : "r"(shared_address(dst)), "l"(src), "r"(num_bytes), "r"(mbarrier)
      : "memory");
}

// The box that starts at this column and row. It will be the first to leave the L2 cache.
DEVICE void cp_async_bulk_tensor_2d_evict_first(void* dst, const TensorMap& map, int column,
                                                int row, u32 mbarrier) {
  asm volatile(
      "{ .reg .b64 policy;"
      "  createpolicy.fractional.L2::evict_first.b64 policy;"
      "  cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "  [%0], [%1, {%2, %3}], [%4], policy; }"
      :
      : "r"(shared_address(dst)), "l"(&map), "r"(column), "r"(row), "r"(mbarrier)
      : "memory");
}

// Orders ordinary accesses to shared memory before those of the async proxy, such as wgmma's.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores.

// Stores the low BYTES of `value` if index < bound, under a predicate and so without a branch.
template <int BYTES>
DEVICE void st_global_if_less(void* dst, u32 value, int index, int bound) {
  asm("{ .reg .pred p;"
      "  setp.lt.s32 p, %2, %3;"
      "  @p st.global.u%4 [%0], %1; }"
      :
      : "l"(dst), "r"(value), "r"(index), "r"(bound), "n"(8 * BYTES));
}

// Four 8 x 8 matrices. Lane 8i + r gives the address of row r of matrix i.
DEVICE void stmatrix_x4(void* row, bf16x2 m0, bf16x2 m1, bf16x2 m2, bf16x2 m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(m0), "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

// Arithmetic.

// Nibble i of `selector` chooses byte i of the result among the eight of (low, high). With the
// nibble's top bit set, it gives that byte's sign bit eight times.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The bits of `a` where `mask` has ones, and those of `b` elsewhere.
DEVICE u32 lop3_select(u32 mask, u32 a, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}

// Transposes an 8 x 8 matrix, of which lane 4 * quad + t holds columns 2t and 2t + 1 of row `quad`.
DEVICE bf16x2 movmatrix_trans(bf16x2 matrix) {
  bf16x2 result;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

DEVICE bf16x2 cvt_bf16x2(float low, float high) {
  bf16x2 result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

DEVICE u16 cvt_e4m3x2(float low, float high) {
  u16 result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(high), "f"(low));
  return result;
}

DEVICE bf16x2 mul_bf16x2(bf16x2 a, bf16x2 b) {
  bf16x2 result;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// The larger magnitudes, with arbitrary signs. NaN counts only against another NaN.
DEVICE bf16x2 max_abs_bf16x2(bf16x2 a, bf16x2 b) {
  bf16x2 result;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// acc [16, 8] += A [16, 16] · B [16, 8]. Lane 4 * quad + t holds:
//   a0, a2: four k of A's row `quad`        a1, a3: the same k of row quad + 8
//   b0, b1: the same k of B's column `quad`
//   acc[0], acc[1]: columns 2t and 2t + 1 of row `quad`        acc[2], acc[3]: of row quad + 8
DEVICE void mma_m16n8k16_bf16(float (&acc)[4], bf16x2 a0, bf16x2 a1, bf16x2 a2, bf16x2 a3,
                              bf16x2 b0, bf16x2 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
