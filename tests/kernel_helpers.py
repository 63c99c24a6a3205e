"""For comparing a kernel with its PyTorch definition.

Without a GPU the kernels run in Triton's interpreter, on tiny shapes and in float32.
"""

import contextlib
import math
import pkgutil
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from minidsv4.attention import BACKENDS
from minidsv4.kernels import dispatch
from minidsv4.kernels.ops.linear import SwiGLU, prepare_weight
from minidsv4.kernels.ops.moe import MoEOutput
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.ops.quantization import MXFP4, MXFP8, UNQUANTIZED, QuantizedTensor, quantize

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32 = torch.float32
BF16 = torch.bfloat16

# Rounding to three bits of mantissa costs 0.027, and a SwiGLU multiplies two such results.
FP8_INPUTS_TOLERANCE = 0.03


@dataclass(frozen=True)
class Sizes:
    dtype: torch.dtype
    hidden: int
    heads: int
    head_dim: int
    rope_dim: int
    index_heads: int
    index_head_dim: int


TINY = Sizes(F32, hidden=128, heads=4, head_dim=64, rope_dim=16, index_heads=16, index_head_dim=32)
RELEASE = Sizes(
    BF16, hidden=5120, heads=64, head_dim=512, rope_dim=64, index_heads=32, index_head_dim=128
)


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


both_sizes = pytest.mark.parametrize("sizes", [TINY, gpu(RELEASE)], ids=["tiny", "release"])


def use_kernels(enabled=True):
    return mock.patch.object(dispatch, "uses_kernel", lambda first_argument: enabled)


@contextlib.contextmanager
def without_cuda_kernels():
    """As for sizes that they do not take. For another GPU's path, set MINIDSV4_IMITATE_GPU."""
    with (
        mock.patch("minidsv4.kernels.triton.gemm.has_cuda_kernels", return_value=False),
        mock.patch("minidsv4.kernels.cuda.sparse_mla.supports", return_value=False),
    ):
        yield


def run_both(operation, *args):
    """The kernel's result and the definition's. A callable argument is called anew for each."""
    results = []
    for enabled in (True, False):
        values = [arg() if callable(arg) else arg for arg in args]
        with use_kernels(enabled):
            results.append(operation(*values))
    return results


def load_backend(name):
    if name != "torch":
        pytest.importorskip(name)
    return pkgutil.resolve_name(BACKENDS[name])()


def randn(*shape, dtype=F32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def randint(low, high, *shape, dtype=torch.long):
    return torch.randint(low, high, shape, device=DEVICE, dtype=dtype)


def random_norm(width, eps=1e-20):
    return RMSNorm(randn(width), eps)


def make_inv_freq(rope_dim):
    return (1 / 1e4 ** (torch.arange(0, rope_dim, 2) / rope_dim)).to(DEVICE)


def quantized(x, format, dtype=F32):
    if format == UNQUANTIZED:
        return QuantizedTensor.unquantized(x.to(dtype))
    return quantize(x, format)


def fp8_weight(out_features, in_features, dtype):
    magnitudes = 2.0 ** randint(-2, 2, out_features, in_features // 32).repeat_interleave(32, 1)
    values = randn(out_features, in_features) * magnitudes / in_features**0.5
    return prepare_weight(quantize(values, MXFP8), dtype)


def fp4_weight(num_experts, out_features, in_features):
    shape = num_experts, out_features
    data = randint(0, 256, *shape, in_features // 2, dtype=torch.uint8)
    exponent = 127 - round(math.log2(3 * in_features**0.5))  # so that outputs are about 1
    scale = randint(exponent - 2, exponent + 2, *shape, in_features // 32, dtype=torch.uint8)
    return QuantizedTensor(data, scale, MXFP4)


@dataclass(frozen=True)
class Projection:
    out_features: int
    in_features: int
    groups: int = 1
    activation: SwiGLU | None = None

    def weight(self):
        return fp8_weight(self.out_features, self.in_features, BF16)

    def inputs(self, num_rows):
        return randn(num_rows, self.groups, self.in_features, dtype=BF16).squeeze(1)


PROJECTIONS = {
    "wq_a_wkv": Projection(1792, 5120),
    "wq_b": Projection(32768, 1280),
    "wo_a": Projection(8192, 4096, groups=8),
    "wo_b": Projection(5120, 8192),
    "w1_w3": Projection(4608, 5120, activation=SwiGLU(2.0)),
    "w2": Projection(5120, 2304),
}


def sublayer_output(kind, num_rows, width, dtype):
    """A "dense" one, or an MoE's: "routed" or "routed and shared". Each row has one remote pair."""
    dense = randn(num_rows, width, dtype=dtype)
    if kind == "dense":
        return dense
    routed = randn(num_rows, 6, width, dtype=dtype)
    topk_weights = randn(num_rows, 6)
    routed[:, 2] = torch.nan
    topk_weights[:, 2] = 0
    return MoEOutput(routed, topk_weights, shared=None if kind == "routed" else dense)


every_sublayer_output = pytest.mark.parametrize("kind", ["dense", "routed", "routed and shared"])


def poison(cache, slots):
    """All bits set is NaN, as a value or as a scale."""
    cache.data.view(torch.uint8)[slots] = 0xFF
    cache.scale.view(torch.uint8)[slots] = 0xFF


def shuffled_page_table(request_indices, num_pages, page_size):
    """Each of the requests from 1 on has `num_pages` pages, scattered over the pool."""
    num_requests = int(request_indices.max())
    pages = torch.zeros(num_requests + 1, num_pages + 1, dtype=torch.int32, device=DEVICE)
    shuffled = torch.randperm(num_requests * num_pages, device=DEVICE) + 1
    pages[1:, :-1] = shuffled.view(num_requests, num_pages)
    return PageTable(pages, request_indices, page_size)


def worst_row_error(actual, expected):
    """The largest relative L2 error of a row."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    actual = actual.double().reshape(len(actual), -1)
    expected = expected.double().reshape(len(expected), -1)
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max())


def overall_error(actual, expected):
    return worst_row_error(actual[None], expected[None])


def assert_agree(actual, expected):
    """Bfloat16 has 8 bits, so one rounding costs up to 0.004."""
    assert worst_row_error(actual, expected) < (1e-5 if expected.dtype == F32 else 6e-3)
