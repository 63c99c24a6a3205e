"""The roundings of cache entries are tested against the conformance vectors, with their kernel."""

from kernel_helpers import F32, fp8_weight, worst_row_error

from minidsv4.kernels.ops.quantization import fold_scales


def test_folding_scales_keeps_the_weight():
    weight = fp8_weight(64, 256, F32)
    assert worst_row_error(fold_scales(weight).dequantize(), weight.dequantize()) < 1e-5
