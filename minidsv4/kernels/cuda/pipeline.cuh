// The full and empty mbarriers of a producer-consumer pipeline in shared memory.
#pragma once

#include "ptx.cuh"

// Each thread counts the pipeline's iterations, across all of its CTA's tiles. Iteration i uses
// stage i % STAGES, and phase i / STAGES of that stage's barriers.
template <int STAGES>
struct Pipeline {
  i64 full[STAGES];
  i64 empty[STAGES];

  // For one thread, before a __syncthreads().
  DEVICE void init(int producer_arrivals, int consumer_warps) {
    for (int stage = 0; stage < STAGES; stage++) {
      mbarrier_init(shared_address(full + stage), producer_arrivals);
    }
    for (int stage = 0; stage < STAGES; stage++) {
      mbarrier_init(shared_address(empty + stage), consumer_warps);
    }
    fence_mbarrier_init();
  }

  DEVICE static int stage(u32 iteration) { return iteration % STAGES; }
  DEVICE u32 full_barrier(u32 iteration) { return shared_address(full + iteration % STAGES); }
  DEVICE u32 empty_barrier(u32 iteration) { return shared_address(empty + iteration % STAGES); }

  // Waits for the phase before this one, which on a new barrier counts as complete.
  DEVICE void producer_acquire(u32 iteration) {
    mbarrier_wait_parity(empty_barrier(iteration), (iteration / STAGES + 1) % 2);
  }

  // One arrival. The stage is not full until TMA has also delivered so many bytes.
  DEVICE void producer_expect_tx(u32 iteration, int num_bytes) {
    mbarrier_arrive_expect_tx(full_barrier(iteration), num_bytes);
  }

  // One arrival, once this thread's cp.async copies have landed.
  DEVICE void producer_commit_cp_async(u32 iteration) {
    cp_async_mbarrier_arrive_noinc(full_barrier(iteration));
  }

  DEVICE void consumer_wait(u32 iteration) {
    mbarrier_wait_parity(full_barrier(iteration), iteration / STAGES % 2);
  }

  // One arrival for the whole warp.
  DEVICE void consumer_release(u32 iteration) {
    __syncwarp();
    if (threadIdx.x % WARP_SIZE == 0) {
      mbarrier_arrive(empty_barrier(iteration));
    }
  }
};
