"""The rounded copies that a norm's kernel leaves for the GEMMs."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from kernel_helpers import BF16, DEVICE, make_inv_freq, randn, random_norm

from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops import hyper_connections as hc
from minidsv4.kernels.ops.kv_cache import rmsnorm_and_write_entries
from minidsv4.kernels.ops.norm import fused_add_rmsnorm, rmsnorm
from minidsv4.kernels.ops.quantization import E4M3, E4M3_MAX, WINDOW_FORMAT, QuantizedTensor
from minidsv4.kernels.triton import rounding

NUM_ROWS = 5
WIDTH = 1280


def with_kv_write(x, norm):
    kv = x[:, :512]
    cache = QuantizedTensor.empty(kv.shape, WINDOW_FORMAT, BF16, DEVICE)
    rows = torch.arange(NUM_ROWS, device=DEVICE)
    rope = rows, make_inv_freq(64)
    return rmsnorm_and_write_entries(x, norm, kv, random_norm(512), *rope, cache, rows.int())


def padded(x, norm):
    narrow_norm = replace(norm, weight=norm.weight[:-64])
    return fused_add_rmsnorm(x, x[:, :-64].contiguous(), narrow_norm, pad_to=WIDTH)[0]


def from_streams(x, norm):
    return hc.hc_pre(x[:, None].repeat(1, 4, 1), randn(NUM_ROWS, 4), norm)


def from_streams_in_v4(x, norm):
    mixer = hc.Mixer(randn(24, 4 * WIDTH) / 64, randn(24), randn(3), 1e-20, 1e-6, 20)
    return hc.hc_pre_v4(x[:, None].repeat(1, 4, 1), mixer, norm)


@pytest.mark.gpu
@pytest.mark.parametrize("run", [rmsnorm, with_kv_write, padded, from_streams, from_streams_in_v4])
def test_a_gemm_finds_its_input_rounded_as_by_itself(run):
    if not current_gpu().is_hopper:
        pytest.skip("only Hopper rounds every input")
    norm = replace(random_norm(WIDTH), feeds_fp8=True, feeds_fp4=True)
    x = run(randn(NUM_ROWS, WIDTH, dtype=BF16), norm)
    scale = (x.float().abs().amax(1, keepdim=True) / E4M3_MAX).log2().ceil().exp2()
    values = (x / scale).to(E4M3).float()
    reordered = values.view(NUM_ROWS, -1, 4, 8, 4).transpose(2, 3).flatten(1)

    for source, num_launches in ((x, 0), (x.clone(), 1)):
        for for_fp4, expected in ((False, values), (True, reordered)):
            with mock.patch.object(rounding, "launch", wraps=rounding.launch) as launch:
                actual, actual_scale = rounding.quantize_per_token(source, for_fp4)
            assert launch.call_count == num_launches
            assert torch.equal(actual.float(), expected) and torch.equal(actual_scale, scale)
