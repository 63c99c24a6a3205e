# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment,var-annotated"
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.launch_triton import begin, cdiv, launch, padded
from minidsv4.kernels.linear_triton import partial_products, sum_of_parts
from minidsv4.kernels.streams import Mixer, Mixes
from minidsv4.kernels.vectors import Norm, Terms
from minidsv4.kernels.vectors_triton import normalized, sum_of


@triton.jit(do_not_specialize=["parts"])
def _mix(
    partial, parts, base, scale, pre, post, comb, norm_eps, eps, iterations,
    N: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, stream, output = begin(), tl.arange(0, N), tl.arange(0, SPAN)
    m = sum_of_parts(partial, row, parts, output, SPAN)
    m *= tl.rsqrt(tl.sum(tl.where(output == N * (2 + N), m, 0)) / WIDTH + norm_eps)
    m = m * tl.load(scale + tl.minimum(output // N, 2)) + tl.load(
        base + output, output < N * (2 + N), 0
    )
    tl.store(pre + row * N + output, tl.sigmoid(m) + eps, output < N)
    tl.store(post + row * N + output - N, 2 * tl.sigmoid(m), output // N == 1)
    C = tl.gather(m, 2 * N + tl.arange(0, N * N), 0).reshape(N, N)
    C = tl.exp(C - tl.max(C, 1, keep_dims=True))
    C = C / tl.sum(C, 1, keep_dims=True) + eps
    C /= tl.sum(C, 0, keep_dims=True) + eps
    for _ in range(iterations - 1):
        C /= tl.sum(C, 1, keep_dims=True) + eps
        C /= tl.sum(C, 0, keep_dims=True) + eps
    tl.store(comb + (row * N + stream[:, None]) * N + stream[None, :], C)


def mixes(X: Tensor, mixer: Mixer) -> Mixes:
    partial, n = partial_products(X.flatten(1), mixer.fn, squares=True), X.shape[1]
    (rows, parts, span), width = partial.shape, mixer.fn.shape[1]
    mix = Mixes(
        partial.new_empty(rows, n), partial.new_empty(rows, n), partial.new_empty(rows, n, n)
    )
    settings = mixer.norm_eps, mixer.eps, mixer.sinkhorn_iters
    launch(
        _mix,
        (rows,),
        partial,
        parts,
        mixer.base,
        mixer.scale,
        *mix,
        *settings,
        n,
        width,
        span,
        num_warps=1,
    )
    return mix


@triton.jit(do_not_specialize=["parts"])
def _collapse(
    X, pre, weight, eps, out, parts, base, scale, norm_eps, mix_eps, N: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    """With a `base`, `pre` holds the parts of a mixer's product."""
    channel, x, output = tl.arange(0, SPAN), tl.zeros((SPAN,), tl.float32), tl.arange(0, 32)
    if weight is not None:
        gain = tl.load(weight + channel, channel < WIDTH, 0)
    row, streams = begin(), ()
    for i in tl.static_range(N):
        streams += (tl.load(X + (row * N + i) * WIDTH + channel, channel < WIDTH, 0),)
    if base is not None:
        m = sum_of_parts(pre, row, parts, output, 32)
        m *= tl.rsqrt(tl.sum(tl.where(output == N, m, 0)) / (N * WIDTH) + norm_eps)
        m = tl.sigmoid(m * tl.load(scale) + tl.load(base + output, output < N, 0)) + mix_eps
    for i in tl.static_range(N):
        x += streams[i] * (
            tl.load(pre + row * N + i) if base is None else tl.sum(tl.where(output == i, m, 0))
        )
    if weight is not None:
        x = normalized(x, gain, eps, WIDTH)
    tl.store(out + row * WIDTH + channel, x, channel < WIDTH)


def collapse(X: Tensor, pre: Tensor, norm: Norm | None, mixer: Mixer | None = None) -> Tensor:
    (rows, n, d), (weight, eps) = X.shape, (norm.weight, norm.eps) if norm else (None, 0.0)
    out, own = (
        X.new_empty(rows, d),
        (mixer.base, mixer.scale, mixer.norm_eps, mixer.eps) if mixer else (None,) * 4,
    )
    launch(
        _collapse,
        (rows,),
        X,
        pre,
        weight,
        eps,
        out,
        pre.shape[1],
        *own,
        n,
        d,
        padded(d),
        num_warps=8,
    )
    return out


def collapse_by(X: Tensor, mixer: Mixer, norm: Norm | None) -> Tensor:
    return collapse(
        X, partial_products(X.flatten(1), mixer.fn[: X.shape[1]], squares=True), norm, mixer
    )


@triton.jit
def _blend(
    X, plain, parts, factors, pre, post, comb, weight, eps, fn, out, collapsed,
    N: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """With a mixer's `fn`, programs share a row's channels out, and leave what `_collapse` needs in `collapsed`."""
    channel, output = tl.program_id(1) * SPAN + tl.arange(0, SPAN), tl.arange(0, N)
    real, x, rows_of_fn = channel < WIDTH, tl.zeros((SPAN,), tl.float32), ()
    if weight is not None:
        gain = tl.load(weight + channel, real, 0)
    if fn is not None:
        for j in tl.static_range(N):
            rows_of_fn += (
                tl.load(
                    fn + (output[:, None] * N + j) * WIDTH + channel[None, :], real[None, :], 0
                ),
            )
    row, streams, results = begin(), (), ()
    y = sum_of(plain, parts, factors, row, channel, WIDTH, COUNT, WIDTH)
    for i in tl.static_range(N):
        streams += (tl.load(X + (row * N + i) * WIDTH + channel, real, 0),)
    for j in tl.static_range(N):
        total = tl.load(post + row * N + j) * y
        for i in tl.static_range(N):
            total += tl.load(comb + (row * N + i) * N + j) * streams[i]
        results += (total.to(out.dtype.element_ty),)
        x += tl.load(pre + row * N + j) * results[j]
    for j in tl.static_range(N):  # last, since no load may pass a store
        tl.store(out + (row * N + j) * WIDTH + channel, results[j], real)
    if fn is None:
        if weight is not None:
            x = normalized(x, gain, eps, WIDTH)
        tl.store(collapsed + row * WIDTH + channel, x, real)
    else:
        products, squares = tl.zeros((N, SPAN), tl.float32), tl.zeros((SPAN,), tl.float32)
        for j in tl.static_range(N):
            v = results[j].to(tl.float32)
            products, squares = products + rows_of_fn[j] * v[None, :], squares + v * v
        partial = collapsed + (row * tl.num_programs(1) + tl.program_id(1)) * 32
        tl.store(partial + output, tl.sum(products, 1))
        tl.store(partial + N, tl.sum(squares))


def blend(
    X: Tensor,
    y: Tensor,
    terms: Terms | None,
    mix: Mixes,
    norm: Norm | None,
    by: Mixer | None = None,
) -> tuple[Tensor, Tensor]:
    (rows, n, d), (weight, eps), out = (
        X.shape,
        (norm.weight, norm.eps) if norm else (None, 0.0),
        torch.empty_like(X),
    )
    inputs, sizes = (
        (X, y, *(terms or (None, None)), *mix),
        (n, d, terms.parts.shape[1] if terms else 0),
    )
    if by and rows <= 256:  # more rows would read `fn` too often
        partial = X.new_empty(rows, cdiv(d, 128), 32, dtype=torch.float32)
        launch(
            _blend,
            partial.shape[:2],
            *inputs,
            None,
            eps,
            by.fn,
            out,
            partial,
            *sizes,
            128,
            num_warps=1,
        )
        return out, collapse(out, partial, norm, by)
    launch(
        _blend,
        (rows,),
        *inputs,
        weight,
        eps,
        None,
        out,
        x := X.new_empty(rows, d),
        *sizes,
        padded(d),
        num_warps=16,
    )
    return out, collapse_by(out, by, norm) if by else x


@triton.jit
def _add_gated(X, keys, weight, eps, out, N: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    row, stream, channel = begin(), tl.program_id(1), tl.arange(0, SPAN)
    real, place = channel < WIDTH, (row * N + stream) * WIDTH + channel
    x = tl.load(X + place, real, 0).to(tl.float32)
    key = tl.load(keys + (row * (N + 1) + stream) * WIDTH + channel, real, 0).to(tl.float32)
    value = tl.load(keys + (row * (N + 1) + N) * WIDTH + channel, real, 0)
    t = tl.sum(x * tl.load(weight + stream * WIDTH + channel, real, 0) * key) * WIDTH**-0.5
    t *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
    root = tl.sqrt(tl.maximum(tl.abs(t), 1e-6))
    tl.store(out + place, x + tl.sigmoid(tl.where(t < 0, -root, root)) * value, real)


def add_gated(X: Tensor, keys_and_value: Tensor, weight: Tensor, eps: float) -> Tensor:
    (rows, n, d), out = X.shape, torch.empty_like(X)
    launch(_add_gated, (rows, n), X, keys_and_value, weight, eps, out, n, d, padded(d), num_warps=8)
    return out
