# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment,var-annotated"
"""Manifold-constrained hyper-connections (mHC). N is the number of streams.

A mixer's projection comes as split-K partials with Σ x² after the outputs, so that the kernel
which sums them also applies the norm. A kernel holds the streams as a tuple of N vectors.

Whether `hc_post` shares a launch with the next `hc_pre` depends on what else reads the streams, and
must change no bit. So one kernel serves both cases, and says which products are fused with a sum.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.hyper_connections import Mixer, Mixes
from minidsv4.kernels.ops.moe import SublayerOutput
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.norm import rmsnorm_tile
from minidsv4.kernels.triton.split_k import Partials, Splits, linear_partials, sum_partials
from minidsv4.kernels.triton.sublayer_output import load_sublayer_output, sublayer_output_arguments

MAX_PROJECTING_PROGRAMS = 512  # for each tile of channels; further rows share their load of `fn`


@triton.jit
def _normalized_projection(
    partials_ptr,
    num_partials,
    SPLITS: tl.constexpr,
    row,
    offs,
    norm_eps,
    NUM_OUTPUTS: tl.constexpr,
    IN_FEATURES: tl.constexpr,
):
    """fn · x / rms(x), for one row's streams x. `offs` must cover the outputs, and Σ x²."""
    projected = sum_partials(partials_ptr, num_partials, SPLITS, row, offs)
    sum_squares = tl.sum(tl.where(offs == NUM_OUTPUTS, projected, 0))
    return projected * tl.rsqrt(sum_squares / IN_FEATURES + norm_eps)


@triton.jit(do_not_specialize=["num_partials"])
def hc_mixes_kernel(
    partials_ptr,
    num_partials,
    SPLITS: tl.constexpr,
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
):
    """Grid (rows). One warp owns a row, so that Sinkhorn's many small sums need no barrier."""
    NUM_OUTPUTS: tl.constexpr = 2 * N + N * N  # pre, post, comb
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs = tl.arange(0, triton.next_power_of_2(SPLITS.width))
    projected = _normalized_projection(
        partials_ptr, num_partials, SPLITS, row, offs, norm_eps, NUM_OUTPUTS, IN_FEATURES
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
    partials = linear_partials(streams.flatten(1), mixer.fn, sum_squares=True)
    mixes = Mixes(
        pre=partials.values.new_empty(num_rows, n),
        post=partials.values.new_empty(num_rows, n),
        comb=partials.values.new_empty(num_rows, n, n),
    )
    launch(
        hc_mixes_kernel,
        (num_rows,),
        **partials.arguments(),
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
        x = tl.fma(tl.load(pre_ptr + row * N + i), streams[i].to(tl.float32), x)
    return x


@triton.jit
def _apply_post(y, streams, post_ptr, comb_ptr, row, N: tl.constexpr):
    """postⱼ y + Σᵢ combᵢⱼ streamᵢ for each j, rounded to the streams' type."""
    new_streams = ()
    for j in tl.static_range(N):
        acc = tl.load(post_ptr + row * N + j) * y
        for i in tl.static_range(N):
            comb = tl.load(comb_ptr + (row * N + i) * N + j)
            acc = tl.fma(comb, streams[i].to(tl.float32), acc)
        new_streams += (acc.to(streams[j].dtype),)
    return new_streams


def _post_arguments(
    y: SublayerOutput | None, streams: Tensor, mixes: Mixes | None
) -> dict[str, Any]:
    """The kernel arguments of `hc_post`. Without y and the mixes, the streams stay as they are."""
    return dict(
        **sublayer_output_arguments(y),
        streams_ptr=streams,
        post_ptr=mixes.post if mixes else None,
        comb_ptr=mixes.comb if mixes else None,
        new_streams_ptr=torch.empty_like(streams) if mixes else streams,
    )


@triton.jit
def hc_post_pre_kernel(
    dense_ptr,
    routed_ptr,
    topk_weights_ptr,
    TOPK: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    streams_ptr,
    post_ptr,  # None for `hc_pre` alone
    comb_ptr,
    new_streams_ptr,
    pre_ptr,  # None for `hc_post` alone
    norm_weight_ptr,
    norm_eps,
    x_ptr,  # out: the next sublayer's input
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
    streams = _load_streams(streams_ptr, row, offs_d, mask, N, HIDDEN)
    if post_ptr is not None:
        y = load_sublayer_output(
            dense_ptr, routed_ptr, topk_weights_ptr, TOPK, Y_WIDTH, row, offs_d, mask
        )
        streams = _apply_post(y, streams, post_ptr, comb_ptr, row, N)
    if pre_ptr is not None:
        x = _apply_pre(streams, pre_ptr, row, N)
    if post_ptr is not None:
        _store_streams(streams, new_streams_ptr, row, offs_d, mask, N, HIDDEN)
    if pre_ptr is not None:
        if norm_weight_ptr is not None:
            x = rmsnorm_tile(x, norm_weight, norm_eps, HIDDEN)
        tl.store(x_ptr + row * HIDDEN + offs_d, x, mask)


def _launch_post_pre(
    y: SublayerOutput | None,
    streams: Tensor,
    mixes: Mixes | None,
    pre: Tensor | None,
    norm: RMSNorm | None,
) -> tuple[Tensor, Tensor]:
    """Returns the new streams, and x, which is empty without `pre`."""
    num_rows, n, hidden_size = streams.shape
    post_arguments = _post_arguments(y, streams, mixes)
    x = streams.new_empty(0 if pre is None else num_rows, hidden_size)
    launch(
        hc_post_pre_kernel,
        (num_rows,),
        **post_arguments,
        pre_ptr=pre,
        norm_weight_ptr=norm.weight if norm else None,
        norm_eps=norm.eps if norm else 0.0,
        x_ptr=x,
        N=n,
        HIDDEN=hidden_size,
        BLOCK_D=next_power_of_2(hidden_size),
        num_warps=16,
    )
    return post_arguments["new_streams_ptr"], x


def hc_pre(streams: Tensor, pre: Tensor, norm: RMSNorm | None) -> Tensor:
    _, x = _launch_post_pre(y=None, streams=streams, mixes=None, pre=pre, norm=norm)
    return x


def hc_post(y: SublayerOutput, streams: Tensor, mixes: Mixes) -> Tensor:
    new_streams, _ = _launch_post_pre(y, streams, mixes, pre=None, norm=None)
    return new_streams


def hc_post_pre(
    y: SublayerOutput, streams: Tensor, mixes: Mixes, norm: RMSNorm | None
) -> tuple[Tensor, Tensor]:
    return _launch_post_pre(y, streams, mixes, mixes.pre, norm)


@triton.jit(do_not_specialize=["num_partials"])
def hc_pre_v4_kernel(
    streams_ptr,
    partials_ptr,
    num_partials,
    SPLITS: tl.constexpr,
    base_ptr,
    scale_ptr,
    mixer_norm_eps,
    mixer_eps,
    norm_weight_ptr,
    norm_eps,
    out_ptr,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows). `hc_pre`, which makes its `pre` while the streams arrive."""
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < HIDDEN
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_d, mask, 0)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    streams = _load_streams(streams_ptr, row, offs_d, mask, N, HIDDEN)

    offs = tl.arange(0, triton.next_power_of_2(SPLITS.width))
    projected = _normalized_projection(
        partials_ptr, num_partials, SPLITS, row, offs, mixer_norm_eps, N, N * HIDDEN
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
    streams: Tensor, partials: Partials, mixer: Mixer, norm: RMSNorm | None
) -> Tensor:
    num_rows, n, hidden_size = streams.shape
    out = streams.new_empty(num_rows, hidden_size)
    launch(
        hc_pre_v4_kernel,
        (num_rows,),
        streams_ptr=streams,
        **partials.arguments(),
        base_ptr=mixer.base,
        scale_ptr=mixer.scale,
        mixer_norm_eps=mixer.norm_eps,
        mixer_eps=mixer.eps,
        norm_weight_ptr=norm.weight if norm else None,
        norm_eps=norm.eps if norm else 0.0,
        out_ptr=out,
        N=n,
        HIDDEN=hidden_size,
        BLOCK_D=next_power_of_2(hidden_size),
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def hc_post_project_kernel(
    dense_ptr,
    routed_ptr,
    topk_weights_ptr,
    TOPK: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    streams_ptr,
    post_ptr,  # None for the projection alone
    comb_ptr,
    new_streams_ptr,
    fn_ptr,
    partials_ptr,
    num_rows,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (channel tiles, programs that take the rows in turn). `hc_post`, and then fn · streams.

    One warp owns BLOCK_D channels of all streams, which are one split of the projection to `pre`.
    So many SMs share the load of `fn`, and do it before the wait.
    """
    split = tl.program_id(0)
    offs_d = split * BLOCK_D + tl.arange(0, BLOCK_D)
    offs_n = tl.arange(0, N)
    mask = offs_d < HIDDEN
    fn_by_stream = ()
    for i in tl.static_range(N):
        fn_ptrs = fn_ptr + (offs_n[:, None] * N + i) * HIDDEN + offs_d[None, :]
        fn_by_stream += (tl.load(fn_ptrs, mask[None, :], 0),)
    pdl_wait()

    for row_index in range(tl.program_id(1), num_rows, tl.num_programs(1)):
        row = tl.cast(row_index, tl.int64)
        streams = _load_streams(streams_ptr, row, offs_d, mask, N, HIDDEN)
        if post_ptr is not None:
            y = load_sublayer_output(
                dense_ptr, routed_ptr, topk_weights_ptr, TOPK, Y_WIDTH, row, offs_d, mask
            )
            streams = _apply_post(y, streams, post_ptr, comb_ptr, row, N)
            _store_streams(streams, new_streams_ptr, row, offs_d, mask, N, HIDDEN)

        products = tl.zeros((N, BLOCK_D), tl.float32)
        squares = tl.zeros((BLOCK_D,), tl.float32)
        for i in tl.static_range(N):
            stream = streams[i].to(tl.float32)
            products = tl.fma(fn_by_stream[i], stream[None, :], products)
            squares = tl.fma(stream, stream, squares)
        partial_ptr = partials_ptr + (row * tl.num_programs(0) + split) * PARTIAL_WIDTH
        tl.store(partial_ptr + offs_n, tl.sum(products, 1))
        tl.store(partial_ptr + N, tl.sum(squares))


def _launch_post_project(
    y: SublayerOutput | None, streams: Tensor, mixes: Mixes | None, mixer: Mixer
) -> tuple[Tensor, Partials]:
    """Returns the new streams, and the mixer's projection of them to `pre`."""
    num_rows, n, hidden_size = streams.shape
    block_d = 128
    num_splits = cdiv(hidden_size, block_d)
    splits = Splits(n * block_d, num_splits, num_chains=next_power_of_2(num_splits), width=2 * n)
    values = streams.new_empty(num_rows, num_splits, splits.width, dtype=torch.float32)
    post_arguments = _post_arguments(y, streams, mixes)
    launch(
        hc_post_project_kernel,
        (num_splits, min(num_rows, MAX_PROJECTING_PROGRAMS)),
        **post_arguments,
        fn_ptr=mixer.fn,
        partials_ptr=values,
        num_rows=num_rows,
        N=n,
        HIDDEN=hidden_size,
        PARTIAL_WIDTH=splits.width,
        BLOCK_D=block_d,
        num_warps=1,
    )
    return post_arguments["new_streams_ptr"], Partials(values, splits)


def hc_pre_v4(streams: Tensor, mixer: Mixer, norm: RMSNorm | None) -> Tensor:
    _, partials = _launch_post_project(y=None, streams=streams, mixes=None, mixer=mixer)
    return _pre_from_partials(streams, partials, mixer, norm)


def hc_post_pre_v4(
    y: SublayerOutput, streams: Tensor, mixes: Mixes, next_mixer: Mixer, norm: RMSNorm | None
) -> tuple[Tensor, Tensor]:
    new_streams, partials = _launch_post_project(y, streams, mixes, next_mixer)
    return new_streams, _pre_from_partials(new_streams, partials, next_mixer, norm)
