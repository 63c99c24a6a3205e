from dataclasses import replace
from pathlib import Path

import pytest
import torch
from kernel_helpers import (
    DEVICE,
    F32,
    assert_agree,
    both_sizes,
    make_inv_freq,
    poison,
    quantized,
    randint,
    randn,
    random_norm,
    run_both,
    use_kernels,
    worst_row_error,
)
from safetensors.torch import load_file

from minidsv4.kernels.ops.kv_cache import (
    gather_entries,
    rmsnorm_and_write_entries,
    rope_and_cache,
    rope_and_quantize,
    write_entries,
)
from minidsv4.kernels.ops.quantization import (
    COMPRESSED_FORMAT,
    INDEX_FORMAT,
    UNQUANTIZED,
    V4_KV_FORMAT,
    WINDOW_FORMAT,
    QuantizedTensor,
)

FORMATS = {
    "window": WINDOW_FORMAT,
    "compressed": COMPRESSED_FORMAT,
    "index": INDEX_FORMAT,
    "unquantized": UNQUANTIZED,
    "bfloat16 tail": replace(V4_KV_FORMAT, block_size=32, tail=32),
    "float32 tail": replace(V4_KV_FORMAT, block_size=16, tail=16, tail_bytes=4),
    "hadamard": replace(INDEX_FORMAT, hadamard=True),
}


@pytest.mark.parametrize("name", ["window", "compressed", "index"])
def test_the_kernel_rounds_like_the_conformance_vectors(name):
    vectors = load_file(Path(__file__).parents[1] / "data/v41/expected.safetensors", DEVICE)
    x = vectors["round.input"].float()
    cache = QuantizedTensor.empty(x.shape, FORMATS[name], F32, DEVICE)
    slots = torch.arange(len(x), device=DEVICE)
    with use_kernels():
        write_entries(x, None, torch.zeros_like(slots), randn(8), cache, slots)
        assert torch.equal(gather_entries(slots, cache, F32), vectors[f"round.{name}"].float())


@both_sizes
@pytest.mark.parametrize("name", FORMATS)
def test_write_entries(sizes, name):
    if name == "bfloat16 tail" and DEVICE == "cpu":
        pytest.skip("Triton's interpreter truncates to bfloat16, where a GPU rounds")
    x = randn(6, sizes.head_dim, dtype=sizes.dtype)
    norm = random_norm(sizes.head_dim)
    positions = randint(0, 4096, 6)
    slots = torch.randperm(9, device=DEVICE)[:6].int()

    def written_cache():
        cache = quantized(torch.ones(9, sizes.head_dim, device=DEVICE), FORMATS[name], sizes.dtype)
        write_entries(x, norm, positions, make_inv_freq(sizes.rope_dim), cache, slots)
        return cache.dequantize()

    actual, expected = run_both(written_cache)
    # A value on the very edge between two codes may round either way.
    assert (~torch.isclose(actual, expected, rtol=1e-4, atol=1e-5)).sum() <= 2
    assert worst_row_error(actual, expected) < 0.05


@both_sizes
def test_rmsnorm_and_write_entries(sizes):
    latents = randn(6, 160 + sizes.head_dim, dtype=sizes.dtype)
    q_latent, kv = latents.split([160, sizes.head_dim], 1)
    q_norm = random_norm(160)
    kv_norm = random_norm(sizes.head_dim)
    rope = randint(0, 4096, 6), make_inv_freq(sizes.rope_dim)
    slots = torch.randperm(9, device=DEVICE)[:6].int()

    def queries_and_cache():
        cache = quantized(torch.ones(9, sizes.head_dim, device=DEVICE), WINDOW_FORMAT, sizes.dtype)
        q = rmsnorm_and_write_entries(q_latent, q_norm, kv, kv_norm, *rope, cache, slots)
        return q, cache.dequantize()

    actual, expected = run_both(queries_and_cache)
    assert_agree(actual[0], expected[0])
    assert (~torch.isclose(actual[1], expected[1], rtol=1e-4, atol=1e-5)).sum() <= 2


def quantized_queries(sizes, format):
    x = randn(3, sizes.index_heads, sizes.index_head_dim, dtype=sizes.dtype)
    like = QuantizedTensor.empty((1, sizes.index_head_dim), format, sizes.dtype, DEVICE)
    return run_both(rope_and_quantize, x, randint(0, 4096, 3), make_inv_freq(sizes.rope_dim), like)


@both_sizes
@pytest.mark.parametrize("name", ["index", "hadamard"])
def test_rope_and_quantize(sizes, name):
    actual, expected = quantized_queries(sizes, FORMATS[name])
    assert actual.format == expected.format
    assert (actual.dequantize() != expected.dequantize()).sum() <= 2


@both_sizes
def test_rope_and_quantize_like_an_unquantized_cache(sizes):
    actual, expected = quantized_queries(sizes, UNQUANTIZED)
    assert_agree(actual.data, expected.data)


@both_sizes
@pytest.mark.parametrize("name", FORMATS)
def test_gather_entries(sizes, name):
    cache = quantized(randn(20, sizes.head_dim), FORMATS[name], sizes.dtype)
    poison(cache, 0)
    slots = randint(0, 20, 3, 7, dtype=torch.int32)
    slots[slots < 4] = -1
    assert torch.equal(*run_both(gather_entries, slots, cache, sizes.dtype))


@both_sizes
def test_rope_and_cache(sizes):
    qkv = randn(5, 15 + 2 * 3, 48, dtype=sizes.dtype)
    positions = randint(0, 4096, 5)
    slots = torch.randperm(9, device=DEVICE)[:5].int()

    def queries_and_cache():
        cache = qkv.new_ones(9, 2, 3, 48)
        return rope_and_cache(qkv.clone(), positions, make_inv_freq(48), 1.3, cache, slots), cache

    actual, expected = run_both(queries_and_cache)
    assert_agree(actual[0], expected[0])
    assert_agree(actual[1], expected[1])
