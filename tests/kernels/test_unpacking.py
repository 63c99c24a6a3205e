"""The paths of GPUs other than Hopper: E4M3 by integer operations, and the unpacking GEMM."""

import pytest
import torch
from kernel_helpers import (
    BF16,
    DEVICE,
    F32,
    assert_agree,
    fp4_weight,
    fp8_weight,
    randn,
    run_both,
    use_kernels,
)

from minidsv4.kernels.ops.kv_cache import gather_entries
from minidsv4.kernels.ops.linear import SwiGLU, linear
from minidsv4.kernels.ops.moe import ExpertWeights, Router, fused_experts, route
from minidsv4.kernels.ops.quantization import (
    E4M3,
    FP8_PER_ROW,
    MXFP4,
    WINDOW_FORMAT,
    QuantizedTensor,
    fold_scales,
)
from minidsv4.kernels.triton import gemm, quantization


def every_e4m3_code():
    """uint8 [256], with zeros for the two codes of NaN."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    return codes.masked_fill(codes & 0x7F == 0x7F, 0)


def test_every_e4m3_code_of_a_cache_is_read_exactly():
    codes = every_e4m3_code()[None]
    cache = QuantizedTensor(codes, codes.new_full((1, 8), 127), WINDOW_FORMAT)
    with use_kernels():
        entries = gather_entries(torch.tensor([0], device=DEVICE), cache, F32)
    assert torch.equal(entries.view(torch.int32), codes.view(E4M3).float().view(torch.int32))


@pytest.mark.gpu
def test_every_e4m3_code_of_a_weight_is_read_exactly():
    codes = torch.stack([every_e4m3_code().roll(row) for row in range(256)])
    weight = QuantizedTensor(codes, torch.ones(256, 1, device=DEVICE), FP8_PER_ROW)
    actual = linear(torch.eye(16, 256, device=DEVICE, dtype=BF16), weight)
    assert torch.equal(actual, codes.view(E4M3).to(BF16).T[:16])


@pytest.fixture
def unpacking_in_float32(monkeypatch):
    """The interpreter has no bfloat16, inline PTX or `dot_scaled`. It can check the addresses."""
    if DEVICE == "cuda":
        pytest.skip("a GPU runs the real instructions, in the tests of the operations")

    def dot_scaled(x, x_scales, x_format, codes, scales, format, acc, fast_math):
        data = torch.tensor(codes.handle.data).T
        weight = QuantizedTensor(data, torch.tensor(scales.handle.data), MXFP4).dequantize()
        acc.handle.data = acc.handle.data + x.handle.data @ weight.T.numpy()
        return acc

    monkeypatch.setattr(gemm, "_can_unpack", lambda _: True)
    monkeypatch.setattr(gemm, "unpack_e4m3", quantization._decode_e4m3)
    monkeypatch.setattr(gemm.tl, "dot_scaled", dot_scaled)


@pytest.mark.usefixtures("unpacking_in_float32")
@pytest.mark.parametrize(("num_rows", "in_features"), [(3, 512), (40, 384), (130, 256)])
def test_unpacking_fp8_weights(num_rows, in_features):
    weight = fold_scales(fp8_weight(80, in_features, F32))
    assert_agree(*run_both(linear, randn(num_rows, 2, in_features), weight))


@pytest.mark.usefixtures("unpacking_in_float32")
@pytest.mark.parametrize("num_rows", [2, 40])
def test_unpacking_fp4_experts(num_rows):
    experts = ExpertWeights(fp4_weight(3, 256, 384), fp4_weight(3, 384, 128))
    routes = route(randn(num_rows, 32), Router(randn(3, 32), randn(3), 2, range(3), "softmax"))
    x = randn(num_rows, 384)
    actual, expected = run_both(fused_experts, x, routes, experts, SwiGLU(2.0))
    assert_agree(actual, expected)
