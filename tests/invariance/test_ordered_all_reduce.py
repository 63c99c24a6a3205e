"""In the mode, an all-reduce adds in rank order, whatever the tensor's size."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from kernel_helpers import BF16, F32, gpu, randn, run_both

from minidsv4.distributed import MAX_GATHERED_BYTES, TensorParallelGroup
from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.kernels.ops.collectives import sum_over_ranks

WIDTH = 1028  # four ranks can share out its columns, and three cannot
STEP_SIZES = [1, 5, 301]


def sum_in_order(parts):
    running_sums = np.cumsum(parts.float().cpu().numpy(), axis=0, dtype=np.float32)
    return torch.from_numpy(running_sums[-1]).to(parts)


@pytest.mark.parametrize(("dtype", "num_rows"), [(F32, 3), gpu(BF16, 1), gpu(BF16, 8192)])
def test_sum_over_ranks(dtype, num_rows):
    parts = randn(8, num_rows, WIDTH, dtype=dtype)
    for total in run_both(sum_over_ranks, parts):
        assert torch.equal(total, sum_in_order(parts))


def private_group(store, backend, backend_type):
    """A group that the process does not know of, so that a rank can be a thread."""
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(backend_type)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), backend_type, backend)
    return TensorParallelGroup(backend.rank(), backend.size(), group)


def gloo_rank(store, rank, world_size):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=60)
    backend = dist.ProcessGroupGloo(store, rank, world_size, options)
    return private_group(store, backend, dist.ProcessGroup.BackendType.GLOO)


@pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("world_size", [3, 4])
def test_every_rank_gets_the_ordered_sum_at_any_size(device, dtype, world_size):
    torch.manual_seed(0)
    parts = torch.randn(world_size, max(STEP_SIZES), WIDTH).to(device, dtype)
    assert parts[0, :5].nbytes < MAX_GATHERED_BYTES < parts[0].nbytes
    expected = sum_in_order(parts)
    sum_over_ranks(parts)  # so that the threads do not all import and compile the kernel
    store = dist.HashStore()

    def reduce_on(rank):
        tp = gloo_rank(store, rank, world_size)
        with batch_invariant_mode(True):
            return [tp.all_reduce(parts[rank, -size:].clone()) for size in STEP_SIZES]

    with ThreadPoolExecutor(world_size) as threads:
        for totals in threads.map(reduce_on, range(world_size)):
            for total, size in zip(totals, STEP_SIZES, strict=True):
                assert torch.equal(total, expected[-size:])


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 301])
def test_a_graph_can_hold_it_under_nccl(num_rows):
    """One GPU has room for only one of NCCL's ranks, whose sum is its own part."""
    store = dist.HashStore()
    backend = dist.ProcessGroupNCCL(store, 0, 1)
    tp = private_group(store, backend, dist.ProcessGroup.BackendType.NCCL)
    x = randn(num_rows, WIDTH, dtype=BF16)
    graph = torch.cuda.CUDAGraph()
    with batch_invariant_mode(True):
        tp.all_reduce(x)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            total = tp.all_reduce(x)
    x.normal_()
    graph.replay()
    assert total.data_ptr() != x.data_ptr() and torch.equal(total, x)
    del graph  # NCCL waits for its graphs before it shuts down
    backend.shutdown()
