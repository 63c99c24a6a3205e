"""The CUDA kernels of sparse MLA, each also at sizes where another would be chosen."""

import pytest
import torch
from kernel_helpers import BF16, DEVICE, poison, quantized, randint, randn, worst_row_error

from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.kernels.cuda import sparse_mla
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.attention import SparseKV, merge_splits
from minidsv4.kernels.ops.quantization import V4_KV_FORMAT, WINDOW_FORMAT
from minidsv4.kernels.triton.attention import empty_splits

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not current_gpu().is_hopper, reason="needs a Hopper GPU"),
    pytest.mark.parametrize("window_format", [WINDOW_FORMAT, V4_KV_FORMAT], ids=["v41", "v4"]),
]


def random_kv(num_rows, num_slots, format):
    """Blocks differ in scale, some slots are absent, and every third entry is unread NaN."""
    magnitudes = 2.0 ** randint(-8, 2, 3000, 32).repeat_interleave(16, 1)
    cache = quantized(randn(3000, 512) * magnitudes, format)
    poison(cache, slice(0, None, 3))
    slots = randint(0, 3000, num_rows, num_slots, dtype=torch.int32)
    lengths = randint(0, num_slots + 9, num_rows)
    is_absent = (slots % 3 == 0) | (torch.arange(num_slots, device=DEVICE) >= lengths[:, None])
    return SparseKV(cache, slots.masked_fill(is_absent, -1), lengths)


def random_inputs(num_rows, num_heads, window_size, num_selected, window_format):
    q = randn(num_rows, num_heads, 512, dtype=BF16) * 4
    window = random_kv(num_rows, window_size, window_format)
    selected = None
    if num_selected:
        selected = random_kv(num_rows, num_selected, sparse_mla.SELECTED_FORMATS[window_format])
    attn_sink = randn(num_heads) * 3

    q[1] *= 100  # scores far beyond the range of exp
    window.slots[2] = -1
    if selected:
        selected.slots[2] = -1
    attn_sink[3] = -1e30
    return q, window, selected, attn_sink


def attend(variant, q, window, selected, attn_sink, num_splits):
    splits = empty_splits(q, num_splits, num_splits)
    splits.out.fill_(torch.nan)
    sparse_mla.run(variant, q, window, selected, attn_sink, splits)
    return merge_splits(splits)


@pytest.mark.parametrize("variant", [sparse_mla.WIDE, sparse_mla.NARROW], ids=["wide", "narrow"])
@pytest.mark.parametrize(
    ("num_heads", "window_size", "num_selected", "num_splits"),
    [(8, 128, 512, 1), (8, 133, 0, 1), (16, 128, 2000, 1), (32, 70, 1500, 2), (64, 128, 512, 10)],
)
def test_agrees_with_the_definition(
    variant, window_format, num_heads, window_size, num_selected, num_splits
):
    q, window, selected, attn_sink = random_inputs(
        40, num_heads, window_size, num_selected, window_format
    )
    actual = attend(variant, q, window, selected, attn_sink, num_splits)
    expected = merge_splits(TorchBackend().sparse_mla(q, window, selected, attn_sink))
    assert worst_row_error(actual, expected) < 8e-3
    assert not actual[2].any()


@pytest.mark.parametrize(
    ("num_heads", "window_size", "num_selected"),
    [(64, 128, 512), (64, 133, 0), (32, 70, 1500), (128, 128, 2000)],
)
def test_clusters_give_the_wide_kernels_bits(window_format, num_heads, window_size, num_selected):
    inputs = random_inputs(300, num_heads, window_size, num_selected, window_format)
    actual = attend(sparse_mla.CLUSTER, *inputs, num_splits=1)
    expected = attend(sparse_mla.WIDE, *inputs, num_splits=1)
    assert worst_row_error(actual, expected) == 0
