"""A row has the same bits in any step, through every kernel but the GEMMs and attention."""

import functools
from dataclasses import dataclass, replace

import pytest
import torch
from kernel_helpers import BF16, DEVICE, F32, make_inv_freq, randint, randn, random_norm

from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.kernels.ops import hyper_connections as hc
from minidsv4.kernels.ops.engram import engram_gate
from minidsv4.kernels.ops.kv_cache import (
    rmsnorm_and_write_entries,
    rope_and_cache,
    rope_and_quantize,
    write_entries,
)
from minidsv4.kernels.ops.linear import linear_float32
from minidsv4.kernels.ops.moe import MoEOutput, Router, moe_sum, route
from minidsv4.kernels.ops.norm import fused_add_rmsnorm, rmsnorm
from minidsv4.kernels.ops.quantization import (
    COMPRESSED_FORMAT,
    INDEX_FORMAT,
    UNQUANTIZED,
    WINDOW_FORMAT,
    QuantizedTensor,
)
from minidsv4.kernels.ops.rope import apply_rope, rmsnorm_rope

pytestmark = pytest.mark.gpu

MAX_ROWS = 8192
# On both sides of every size at which a kernel or its tiles change.
STEP_SIZES = (1, 2, 16, 17, 64, 65, 256, 257, 513, 1100, 2049, 4100)


@dataclass(frozen=True)
class Shape:
    hidden: int
    heads: int
    head_dim: int
    rope_dim: int
    q_lora_rank: int
    dtype: torch.dtype = BF16


V41 = Shape(hidden=5120, heads=64, head_dim=512, rope_dim=64, q_lora_rank=1280)
V4 = replace(V41, hidden=4096, q_lora_rank=1024)
BUNDLED = Shape(hidden=256, heads=4, head_dim=64, rope_dim=16, q_lora_rank=128)
SHAPES = {"v4.1": V41, "v4": V4, "bundled": BUNDLED, "float32": replace(BUNDLED, dtype=F32)}

every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture(autouse=True)
def invariant_mode():
    torch.manual_seed(0)
    with batch_invariant_mode():
        yield


def assert_same(actual, expected, what=""):
    """Of two tensors, or two tuples of them."""
    if isinstance(actual, torch.Tensor):
        actual, expected = (actual,), (expected,)
    for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
        assert torch.equal(one, other), f"{what} output {index}: {(one != other).sum()} differ"


def assert_rows_are_invariant(operation, *inputs):
    """Each input has MAX_ROWS rows. Random ones of them make each smaller step."""

    def run(rows):
        outputs = operation(*(tensor[rows] for tensor in inputs))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    together = run(torch.arange(MAX_ROWS, device=DEVICE))
    for size in STEP_SIZES:
        for _ in range(8 if size < 64 else 1):
            rows = torch.randperm(MAX_ROWS, device=DEVICE)[:size]
            assert_same(run(rows), [output[rows] for output in together], f"{size} rows,")


@pytest.mark.parametrize(
    ("out_features", "in_features", "dtype"),
    [
        (1024, 5120, BF16),  # V4.1's compressor, its index keys, and the indexer's head weights
        (128, 512, BF16),
        (32, 5120, BF16),
        (2560, 4096, BF16),  # V4's compressor
        (1536, 576, BF16),  # a last split that is short
        (2048, 256, BF16),  # the bundled model's head, and its head weights
        (4, 256, BF16),
        (40, 1280, F32),
    ],
)
def test_linear_float32(out_features, in_features, dtype):
    weight = randn(out_features, in_features, dtype=dtype)
    x = randn(MAX_ROWS, in_features, dtype=dtype)
    assert_rows_are_invariant(lambda x: linear_float32(x, weight), x)


@pytest.mark.parametrize(
    ("num_experts", "topk", "hidden", "scoring"),
    [
        (384, 6, 5120, "sqrtsoftplus"),
        (64, 6, 5120, "sqrtsoftplus"),
        (256, 6, 4096, "sqrtsoftplus"),
        (8, 2, 256, "sqrtsoftplus"),
        (32, 4, 2944, "softmax"),
    ],
)
def test_route(num_experts, topk, hidden, scoring):
    # Experts come in equal twos, so every row has ties.
    gate = randn(num_experts // 2, hidden, dtype=BF16).repeat(2, 1) / hidden**0.5
    bias = randn(num_experts // 2).repeat(2) / 8
    router = Router(gate, bias, topk, range(num_experts), scoring, scaling_factor=1.5)

    def choices(x):
        routes = route(x, router)
        return routes.local_ids, routes.topk_weights

    x = randn(MAX_ROWS, hidden, dtype=BF16)
    assert_rows_are_invariant(choices, x)
    ids, _ = choices(x)
    assert (ids[:, 0] < num_experts // 2).all()


def random_streams(shape, num_rows=MAX_ROWS):
    return randn(num_rows, 4, shape.hidden, dtype=shape.dtype)


def random_mixer(shape):
    fn = randn(24, 4 * shape.hidden) / shape.hidden**0.5
    return hc.Mixer(fn, base=randn(24), scale=randn(3), norm_eps=1e-20, eps=1e-6, sinkhorn_iters=20)


def moe_output_fields(hidden, dtype, num_rows=MAX_ROWS):
    routed = randn(num_rows, 6, hidden, dtype=dtype)
    return routed, randn(num_rows, 6), randn(num_rows, hidden, dtype=dtype)


def mixes_fields(num_rows=MAX_ROWS):
    return randn(num_rows, 4), randn(num_rows, 4), randn(num_rows, 4, 4)


@every_shape
def test_hc_mixes(shape):
    mixer = random_mixer(shape)

    def mixes(streams):
        return tuple(vars(hc.hc_mixes(streams, mixer)).values())

    assert_rows_are_invariant(mixes, random_streams(shape))


@every_shape
def test_hc_post_pre(shape):
    norm = random_norm(shape.hidden)
    mixer = random_mixer(shape)

    def post_pre(streams, routed, topk_weights, shared, *mixes):
        y = MoEOutput(routed, topk_weights, shared)
        if shape == V41:
            return hc.hc_post_pre(y, streams, hc.Mixes(*mixes), norm)
        return hc.hc_post_pre_v4(y, streams, hc.Mixes(*mixes), mixer, norm)

    y_fields = moe_output_fields(shape.hidden, shape.dtype)
    assert_rows_are_invariant(post_pre, random_streams(shape), *y_fields, *mixes_fields())


@every_shape
@pytest.mark.parametrize("is_v4", [False, True])
def test_hc_post_and_hc_pre_give_the_same_bits_apart(shape, is_v4):
    """They run apart at the cut, and where DSpark or a trace reads the streams."""
    num_rows = 1000
    streams = random_streams(shape, num_rows)
    y = MoEOutput(*moe_output_fields(shape.hidden, shape.dtype, num_rows))
    mixes = hc.Mixes(*mixes_fields(num_rows))
    norm = random_norm(shape.hidden)
    mixer = random_mixer(shape)

    new_streams = hc.hc_post(y, streams, mixes)
    if is_v4:
        fused = hc.hc_post_pre_v4(y, streams, mixes, mixer, norm)
        x = hc.hc_pre_v4(new_streams, mixer, norm)
    else:
        fused = hc.hc_post_pre(y, streams, mixes, norm)
        x = hc.hc_pre(new_streams, mixes.pre, norm)
    assert_same((new_streams, x), fused)


@pytest.mark.parametrize("shape", [V41, BUNDLED], ids=["v4.1", "bundled"])
def test_engram_gate_and_taps(shape):
    gate = functools.partial(engram_gate, weight=randn(4, shape.hidden), eps=1e-20)
    keys_and_value = randn(MAX_ROWS, 5, shape.hidden, dtype=shape.dtype)
    streams = random_streams(shape)
    assert_rows_are_invariant(gate, streams, keys_and_value)
    assert_rows_are_invariant(lambda streams: streams.mean(1), streams)


def test_residual_sums():
    norm = random_norm(2880)

    def sums(residual, *y_fields):
        y = MoEOutput(*y_fields)
        return moe_sum(y), *fused_add_rmsnorm(y, residual, norm, pad_to=2944)

    residual = randn(MAX_ROWS, 2880, dtype=BF16)
    assert_rows_are_invariant(sums, residual, *moe_output_fields(2944, BF16))


def random_positions():
    return randint(0, 1 << 20, MAX_ROWS)


@pytest.mark.parametrize("shape", [V41, BUNDLED], ids=["v4.1", "bundled"])
def test_rotated_queries(shape):
    inv_freq = make_inv_freq(shape.rope_dim)
    norm = random_norm(shape.head_dim)
    index_head_dim = shape.head_dim // 4 * (2 if shape == BUNDLED else 1)
    format = replace(INDEX_FORMAT, hadamard=True)
    index_keys = QuantizedTensor.empty((1, index_head_dim), format, shape.dtype, DEVICE)

    def rotated(q, positions):
        index_q = q[..., :index_head_dim].contiguous()
        rounded = rope_and_quantize(index_q, positions, inv_freq, index_keys)
        normalized = rmsnorm_rope(q, norm, positions, inv_freq)
        return rounded.data, rounded.scale, normalized, apply_rope(q, positions, inv_freq)

    q = randn(MAX_ROWS, shape.heads, shape.head_dim, dtype=shape.dtype)
    assert_rows_are_invariant(rotated, q, random_positions())


@every_shape
def test_cache_entries(shape):
    inv_freq = make_inv_freq(shape.rope_dim)
    q_norm = random_norm(shape.q_lora_rank)
    kv_norm = random_norm(shape.head_dim)
    formats = [UNQUANTIZED] * 2 if shape.dtype == F32 else [WINDOW_FORMAT, COMPRESSED_FORMAT]

    def entries(latents, positions):
        q_latent, kv = latents.split([shape.q_lora_rank, shape.head_dim], 1)
        window, compressed = (
            QuantizedTensor.empty(kv.shape, format, shape.dtype, DEVICE) for format in formats
        )
        slots = torch.arange(len(kv), dtype=torch.int32, device=DEVICE)
        rope = positions, inv_freq
        q = rmsnorm_and_write_entries(q_latent, q_norm, kv, kv_norm, *rope, window, slots)
        write_entries(kv.float().contiguous(), kv_norm, *rope, compressed, slots)
        # The cut layer normalises q alone if the step has a replay batch.
        assert_same(rmsnorm(q_latent, q_norm), q)
        return q, window.data, window.scale, compressed.data, compressed.scale

    latents = randn(MAX_ROWS, shape.q_lora_rank + shape.head_dim, dtype=shape.dtype)
    assert_rows_are_invariant(entries, latents, random_positions())


def test_rope_and_cache():
    def queries_and_cache(qkv, positions):
        cache = qkv.new_empty(len(qkv), 2, 8, 64)
        slots = torch.arange(len(qkv), dtype=torch.int32, device=DEVICE)
        return rope_and_cache(qkv, positions, make_inv_freq(64), 1.3, cache, slots), cache

    qkv = randn(MAX_ROWS, 80, 64, dtype=BF16)
    assert_rows_are_invariant(queries_and_cache, qkv, random_positions())
