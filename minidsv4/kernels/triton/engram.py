# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gate through which Engram writes to the streams."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait


@triton.jit
def engram_gate_kernel(
    streams_ptr,
    keys_and_value_ptr,
    weight_ptr,
    eps,
    out_ptr,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows, streams). A program owns one whole stream, since its gate sums over all of it."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    stream = tl.program_id(1)
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < HIDDEN
    offs_stream = (row * N + stream) * HIDDEN + offs_d
    query = tl.load(streams_ptr + offs_stream, mask, 0).to(tl.float32)
    key_ptrs = keys_and_value_ptr + (row * (N + 1) + stream) * HIDDEN + offs_d
    key = tl.load(key_ptrs, mask, 0).to(tl.float32)
    value = tl.load(keys_and_value_ptr + (row * (N + 1) + N) * HIDDEN + offs_d, mask, 0)
    weight = tl.load(weight_ptr + stream * HIDDEN + offs_d, mask, 0)

    score = tl.sum(query * weight * key) * HIDDEN**-0.5
    query_rstd = tl.rsqrt(tl.sum(query * query) / HIDDEN + eps)
    key_rstd = tl.rsqrt(tl.sum(key * key) / HIDDEN + eps)
    score *= query_rstd * key_rstd
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = tl.sigmoid(tl.where(score < 0, -root, root))
    tl.store(out_ptr + offs_stream, query + gate * value, mask)


def engram_gate(streams: Tensor, keys_and_value: Tensor, weight: Tensor, eps: float) -> Tensor:
    num_rows, n, hidden_size = streams.shape
    out = torch.empty_like(streams)
    launch(
        engram_gate_kernel,
        (num_rows, n),
        streams_ptr=streams,
        keys_and_value_ptr=keys_and_value,
        weight_ptr=weight,
        eps=eps,
        out_ptr=out,
        N=n,
        HIDDEN=hidden_size,
        BLOCK_D=next_power_of_2(hidden_size),
        num_warps=8,
    )
    return out
