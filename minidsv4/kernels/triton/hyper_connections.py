# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment,var-annotated"
"""Manifold-constrained hyper-connections (mHC). N is the number of streams.

A mixer's projection comes as split-K partials with Σ x² after the outputs, so that the kernel
which sums them also applies the norm. A kernel holds the streams as a tuple of N vectors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.hyper_connections import Mixer, Mixes
from minidsv4.kernels.ops.moe import SublayerOutput
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton import split_k
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.norm import rmsnorm_tile
from minidsv4.kernels.triton.split_k import BLOCK_SPLITS, split_k_gemm, sum_partials
from minidsv4.kernels.triton.sublayer_output import load_sublayer_output, sublayer_output_arguments

MAX_FUSED_PROJECTION_ROWS = 256  # each row reads the mixer's weight, so more go to a GEMM


@triton.jit
def _normalized_projection(
    partials_ptr,
    row,
    num_splits,
    norm_eps,
    NUM_OUTPUTS: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
):
    """fn · x / rms(x), for one row's streams x: [PADDED_OUTPUTS]."""
    offs = tl.arange(0, PADDED_OUTPUTS)
    projected = sum_partials(partials_ptr, row, num_splits, offs, PADDED_OUTPUTS, BLOCK_SPLITS)
    sum_squares = tl.sum(tl.where(offs == NUM_OUTPUTS, projected, 0))
    return projected * tl.rsqrt(sum_squares / IN_FEATURES + norm_eps)


@triton.jit(do_not_specialize=["num_splits"])
def hc_mixes_kernel(
    partials_ptr,
    num_splits,
    base_ptr,
    scale_ptr,
    pre_ptr,
    post_ptr,
    comb_ptr,
    norm_eps,
    eps,
    sinkhorn_iters,
    N: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
):
    """Grid (rows). One warp owns a row, so that Sinkhorn's many small sums need no barrier."""
    NUM_OUTPUTS: tl.constexpr = 2 * N + N * N  # pre, post, comb
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs = tl.arange(0, PADDED_OUTPUTS)
    projected = _normalized_projection(
        partials_ptr, row, num_splits, norm_eps, NUM_OUTPUTS, IN_FEATURES, PADDED_OUTPUTS
    )
    scaled = projected * tl.load(scale_ptr + tl.minimum(offs // N, 2))
    logits = scaled + tl.load(base_ptr + offs, offs < NUM_OUTPUTS, 0)
    tl.store(pre_ptr + row * N + offs, tl.sigmoid(logits) + eps, offs < N)
    tl.store(post_ptr + row * N + offs - N, 2 * tl.sigmoid(logits), offs // N == 1)

    comb = tl.gather(logits, 2 * N + tl.arange(0, N * N), 0).reshape(N, N)
    comb = tl.exp(comb - tl.max(comb, 1, keep_dims=True))
    comb = comb / tl.sum(comb, 1, keep_dims=True) + eps
    comb /= tl.sum(comb, 0, keep_dims=True) + eps
    for _ in range(sinkhorn_iters - 1):
        comb /= tl.sum(comb, 1, keep_dims=True) + eps
        comb /= tl.sum(comb, 0, keep_dims=True) + eps
    offs_n = tl.arange(0, N)
    tl.store(comb_ptr + (row * N + offs_n[:, None]) * N + offs_n[None, :], comb)


def hc_mixes(streams: Tensor, mixer: Mixer) -> Mixes:
    num_rows, n, hidden_size = streams.shape
    partials = split_k_gemm(streams.flatten(1), mixer.fn, sum_squares=True)
    _, num_splits, padded_outputs = partials.shape
    mixes = Mixes(
        pre=partials.new_empty(num_rows, n),
        post=partials.new_empty(num_rows, n),
        comb=partials.new_empty(num_rows, n, n),
    )
    launch(
        hc_mixes_kernel,
        (num_rows,),
        partials_ptr=partials,
        num_splits=num_splits,
        base_ptr=mixer.base,
        scale_ptr=mixer.scale,
        pre_ptr=mixes.pre,
        post_ptr=mixes.post,
        comb_ptr=mixes.comb,
        norm_eps=mixer.norm_eps,
        eps=mixer.eps,
        sinkhorn_iters=mixer.sinkhorn_iters,
        N=n,
        IN_FEATURES=n * hidden_size,
        PADDED_OUTPUTS=padded_outputs,
        num_warps=1,
    )
    return mixes


@triton.jit
def _load_streams(streams_ptr, row, offs_d, mask, N: tl.constexpr, HIDDEN: tl.constexpr):
    streams = ()
    for i in tl.static_range(N):
        streams += (tl.load(streams_ptr + (row * N + i) * HIDDEN + offs_d, mask, 0),)
    return streams


@triton.jit
def _store_streams(streams, out_ptr, row, offs_d, mask, N: tl.constexpr, HIDDEN: tl.constexpr):
    """Call this after the kernel's last load: the compiler moves no load ahead of a store."""
    for i in tl.static_range(N):
        tl.store(out_ptr + (row * N + i) * HIDDEN + offs_d, streams[i], mask)


@triton.jit
def _apply_pre(streams, pre_ptr, row, N: tl.constexpr):
    """Σᵢ preᵢ streamᵢ, in float32."""
    x = tl.zeros(streams[0].shape, tl.float32)
    for i in tl.static_range(N):
        x += tl.load(pre_ptr + row * N + i) * streams[i]
    return x


@triton.jit
def _apply_post(y, streams, post_ptr, comb_ptr, row, N: tl.constexpr):
    """postⱼ y + Σᵢ combᵢⱼ streamᵢ for each j, rounded to the streams' type."""
    new_streams = ()
    for j in tl.static_range(N):
        acc = tl.load(post_ptr + row * N + j) * y
        for i in tl.static_range(N):
            acc += tl.load(comb_ptr + (row * N + i) * N + j) * streams[i]
        new_streams += (acc.to(streams[j].dtype),)
    return new_streams


@triton.jit
def hc_pre_kernel(
    streams_ptr,
    pre_ptr,
    norm_weight_ptr,
    norm_eps,
    out_ptr,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows). A program owns all channels of a row, as the norm needs."""
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < HIDDEN
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_d, mask, 0)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    streams = _load_streams(streams_ptr, row, offs_d, mask, N, HIDDEN)
    x = _apply_pre(streams, pre_ptr, row, N)
    if norm_weight_ptr is not None:
        x = rmsnorm_tile(x, norm_weight, norm_eps, HIDDEN)
    tl.store(out_ptr + row * HIDDEN + offs_d, x, mask)


def hc_pre(streams: Tensor, pre: Tensor, norm: RMSNorm | None) -> Tensor:
    num_rows, n, hidden_size = streams.shape
    out = streams.new_empty(num_rows, hidden_size)
    launch(
        hc_pre_kernel,
        (num_rows,),
        streams_ptr=streams,
        pre_ptr=pre,
        norm_weight_ptr=norm.weight if norm else None,
        norm_eps=norm.eps if norm else 0.0,
        out_ptr=out,
        N=n,
        HIDDEN=hidden_size,
        BLOCK_D=next_power_of_2(hidden_size),
        num_warps=8,
    )
    return out


@triton.jit
def hc_post_pre_kernel(
    dense_ptr,
    routed_ptr,
    topk_weights_ptr,
    TOPK: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    streams_ptr,
    pre_ptr,
    post_ptr,
    comb_ptr,
    norm_weight_ptr,
    norm_eps,
    new_streams_ptr,
    x_ptr,  # the next sublayer's input; None for `hc_post` alone
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows). A program holds all streams of a row in registers, so they are read once."""
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < HIDDEN
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_d, mask, 0)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    y = load_sublayer_output(
        dense_ptr, routed_ptr, topk_weights_ptr, TOPK, Y_WIDTH, row, offs_d, mask
    )
    streams = _load_streams(streams_ptr, row, offs_d, mask, N, HIDDEN)
    streams = _apply_post(y, streams, post_ptr, comb_ptr, row, N)
    if x_ptr is not None:
        x = _apply_pre(streams, pre_ptr, row, N)
    _store_streams(streams, new_streams_ptr, row, offs_d, mask, N, HIDDEN)
    if x_ptr is not None:
        if norm_weight_ptr is not None:
            x = rmsnorm_tile(x, norm_weight, norm_eps, HIDDEN)
        tl.store(x_ptr + row * HIDDEN + offs_d, x, mask)


def _launch_post_pre(
    y: SublayerOutput, streams: Tensor, mixes: Mixes, norm: RMSNorm | None, x: Tensor | None
) -> Tensor:
    """Returns the new streams, and fills x if it is given."""
    num_rows, n, hidden_size = streams.shape
    new_streams = torch.empty_like(streams)
    launch(
        hc_post_pre_kernel,
        (num_rows,),
        **sublayer_output_arguments(y),
        streams_ptr=streams,
        pre_ptr=mixes.pre,
        post_ptr=mixes.post,
        comb_ptr=mixes.comb,
        norm_weight_ptr=norm.weight if norm else None,
        norm_eps=norm.eps if norm else 0.0,
        new_streams_ptr=new_streams,
        x_ptr=x,
        N=n,
        HIDDEN=hidden_size,
        BLOCK_D=next_power_of_2(hidden_size),
        num_warps=16,
    )
    return new_streams


def hc_post(y: SublayerOutput, streams: Tensor, mixes: Mixes) -> Tensor:
    return _launch_post_pre(y, streams, mixes, norm=None, x=None)


def hc_post_pre(
    y: SublayerOutput, streams: Tensor, mixes: Mixes, norm: RMSNorm | None
) -> tuple[Tensor, Tensor]:
    num_rows, _, hidden_size = streams.shape
    x = streams.new_empty(num_rows, hidden_size)
    new_streams = _launch_post_pre(y, streams, mixes, norm, x)
    return new_streams, x


@triton.jit(do_not_specialize=["num_splits"])
def hc_pre_v4_kernel(
    streams_ptr,
    partials_ptr,
    num_splits,
    base_ptr,
    scale_ptr,
    mixer_norm_eps,
    mixer_eps,
    norm_weight_ptr,
    norm_eps,
    out_ptr,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows). As `hc_pre_kernel`, but it makes `pre` while the streams arrive."""
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < HIDDEN
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_d, mask, 0)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    streams = _load_streams(streams_ptr, row, offs_d, mask, N, HIDDEN)

    offs = tl.arange(0, PADDED_OUTPUTS)
    projected = _normalized_projection(
        partials_ptr, row, num_splits, mixer_norm_eps, N, N * HIDDEN, PADDED_OUTPUTS
    )
    logits = projected * tl.load(scale_ptr) + tl.load(base_ptr + offs, offs < N, 0)
    pre = tl.sigmoid(logits) + mixer_eps

    x = tl.zeros((BLOCK_D,), tl.float32)
    for i in tl.static_range(N):
        x += streams[i] * tl.sum(tl.where(offs == i, pre, 0))
    if norm_weight_ptr is not None:
        x = rmsnorm_tile(x, norm_weight, norm_eps, HIDDEN)
    tl.store(out_ptr + row * HIDDEN + offs_d, x, mask)


def _pre_from_partials(
    streams: Tensor, partials: Tensor, mixer: Mixer, norm: RMSNorm | None
) -> Tensor:
    num_rows, n, hidden_size = streams.shape
    _, num_splits, padded_outputs = partials.shape
    out = streams.new_empty(num_rows, hidden_size)
    launch(
        hc_pre_v4_kernel,
        (num_rows,),
        streams_ptr=streams,
        partials_ptr=partials,
        num_splits=num_splits,
        base_ptr=mixer.base,
        scale_ptr=mixer.scale,
        mixer_norm_eps=mixer.norm_eps,
        mixer_eps=mixer.eps,
        norm_weight_ptr=norm.weight if norm else None,
        norm_eps=norm.eps if norm else 0.0,
        out_ptr=out,
        N=n,
        HIDDEN=hidden_size,
        PADDED_OUTPUTS=padded_outputs,
        BLOCK_D=next_power_of_2(hidden_size),
        num_warps=8,
    )
    return out


def hc_pre_v4(streams: Tensor, mixer: Mixer, norm: RMSNorm | None) -> Tensor:
    n = streams.shape[1]
    partials = split_k_gemm(streams.flatten(1), mixer.fn[:n], sum_squares=True)
    return _pre_from_partials(streams, partials, mixer, norm)


@triton.jit
def hc_post_project_kernel(
    dense_ptr,
    routed_ptr,
    topk_weights_ptr,
    TOPK: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    streams_ptr,
    post_ptr,
    comb_ptr,
    fn_ptr,
    new_streams_ptr,
    partials_ptr,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows, channel tiles). `hc_post`, and the next mixer's projection to `pre`.

    One warp owns BLOCK_D channels of all streams, which are one split of that projection. So many
    SMs share the load of `fn`, and do it before the wait.
    """
    split = tl.program_id(1)
    offs_d = split * BLOCK_D + tl.arange(0, BLOCK_D)
    offs_n = tl.arange(0, N)
    mask = offs_d < HIDDEN
    fn_by_stream = ()
    for i in tl.static_range(N):
        fn_ptrs = fn_ptr + (offs_n[:, None] * N + i) * HIDDEN + offs_d[None, :]
        fn_by_stream += (tl.load(fn_ptrs, mask[None, :], 0),)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    y = load_sublayer_output(
        dense_ptr, routed_ptr, topk_weights_ptr, TOPK, Y_WIDTH, row, offs_d, mask
    )
    streams = _load_streams(streams_ptr, row, offs_d, mask, N, HIDDEN)
    streams = _apply_post(y, streams, post_ptr, comb_ptr, row, N)
    _store_streams(streams, new_streams_ptr, row, offs_d, mask, N, HIDDEN)

    products = tl.zeros((N, BLOCK_D), tl.float32)
    squares = tl.zeros((BLOCK_D,), tl.float32)
    for i in tl.static_range(N):
        stream = streams[i].to(tl.float32)
        products += fn_by_stream[i] * stream[None, :]
        squares += stream * stream
    partial_ptr = partials_ptr + (row * tl.num_programs(1) + split) * PADDED_OUTPUTS
    tl.store(partial_ptr + offs_n, tl.sum(products, 1))
    tl.store(partial_ptr + N, tl.sum(squares))


def hc_post_pre_v4(
    y: SublayerOutput, streams: Tensor, mixes: Mixes, next_mixer: Mixer, norm: RMSNorm | None
) -> tuple[Tensor, Tensor]:
    num_rows, n, hidden_size = streams.shape
    if num_rows > MAX_FUSED_PROJECTION_ROWS:
        new_streams = hc_post(y, streams, mixes)
        return new_streams, hc_pre_v4(new_streams, next_mixer, norm)

    block_d = 128
    num_splits = cdiv(hidden_size, block_d)
    new_streams = torch.empty_like(streams)
    # Padded like a split-K GEMM's, so that one compiled kernel reads both.
    partials = streams.new_empty(num_rows, num_splits, split_k.BLOCK_N, dtype=torch.float32)
    launch(
        hc_post_project_kernel,
        (num_rows, num_splits),
        **sublayer_output_arguments(y),
        streams_ptr=streams,
        post_ptr=mixes.post,
        comb_ptr=mixes.comb,
        fn_ptr=next_mixer.fn,
        new_streams_ptr=new_streams,
        partials_ptr=partials,
        N=n,
        HIDDEN=hidden_size,
        PADDED_OUTPUTS=split_k.BLOCK_N,
        BLOCK_D=block_d,
        num_warps=1,
    )
    return new_streams, _pre_from_partials(new_streams, partials, next_mixer, norm)
