"""The contract of every attention backend, against a softmax in float64."""

from dataclasses import replace

import pytest
import torch
from kernel_helpers import (
    BF16,
    DEVICE,
    F32,
    RELEASE,
    TINY,
    gpu,
    load_backend,
    poison,
    quantized,
    randint,
    randn,
    shuffled_page_table,
    without_cuda_kernels,
    worst_row_error,
)

from minidsv4.attention import BACKENDS
from minidsv4.batch import BatchShape
from minidsv4.kernels.ops.attention import PagedKV, SparseKV, merge_and_inverse_rope, merge_splits
from minidsv4.kernels.ops.quantization import (
    COMPRESSED_FORMAT,
    UNQUANTIZED,
    V4_KV_FORMAT,
    WINDOW_FORMAT,
)
from minidsv4.kernels.ops.rope import apply_rope

# Of the window, and of the selected entries.
FORMATS = {
    "v41": (WINDOW_FORMAT, COMPRESSED_FORMAT),
    "v4": (V4_KV_FORMAT, V4_KV_FORMAT),
    "unquantized": (UNQUANTIZED, UNQUANTIZED),
}
TOLERANCE = {F32: 1e-5, BF16: 8e-3}
PAGE_SIZE = 16

every_backend = pytest.mark.parametrize(
    ("name", "dtype"), [("torch", F32), ("triton", F32), *(gpu(name, BF16) for name in BACKENDS)]
)


def exact_attention(q, keys, values, visible, attn_sink):
    """Keys and values are [rows, keys, heads, head_dim], and `visible` is [rows, keys]."""
    scores = torch.einsum("rhd,rkhd->rhk", q.double(), keys.double()) / q.shape[2] ** 0.5
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    sink_scores = attn_sink.expand(len(q), -1)[..., None]
    probs = torch.cat([scores, sink_scores], 2).softmax(2)[..., :-1]
    return torch.einsum("rhk,rkhd->rhd", probs, values.double()).to(q.dtype)


def random_sparse_kv(num_rows, num_slots, head_dim, format, dtype):
    """A third of the slots are absent, all of the last row's, and whatever is not read is NaN."""
    cache = quantized(randn(3000, head_dim), format, dtype)
    poison(cache, slice(1, None, 2))
    poison(cache, 0)
    slots = randint(-750, 1500, num_rows, num_slots, dtype=torch.int32)
    slots = torch.where(slots > 0, slots * 2, -1)
    lengths = randint(num_slots // 2, num_slots + 9, num_rows)
    slots[torch.arange(num_slots, device=DEVICE) >= lengths[:, None]] = -1
    if num_rows > 1:
        slots[-1] = -1
    return SparseKV(cache, slots, lengths)


def check_sparse_mla(name, dtype, sizes, num_rows, window_size, num_selected, formats):
    window_format, selected_format = FORMATS[formats]
    q = randn(num_rows, sizes.heads, sizes.head_dim, dtype=dtype) * 2
    attn_sink = randn(sizes.heads) * 3
    window = random_sparse_kv(num_rows, window_size, sizes.head_dim, window_format, dtype)
    selected = None
    if num_selected:
        selected = random_sparse_kv(num_rows, num_selected, sizes.head_dim, selected_format, dtype)

    actual = merge_splits(load_backend(name).sparse_mla(q, window, selected, attn_sink))

    sources = [window, selected] if selected else [window]
    # An absent slot reads slot 2, which is not poisoned, and gets no weight.
    gathered = [kv.cache[kv.slots.clamp(min=2)].dequantize() for kv in sources]
    entries = torch.cat(gathered, 1)[:, :, None]
    visible = torch.cat([kv.slots >= 0 for kv in sources], 1)
    expected = exact_attention(q, entries, entries, visible, attn_sink)
    assert worst_row_error(actual, expected) < TOLERANCE[dtype]


@every_backend
@pytest.mark.parametrize(
    ("window_size", "num_selected", "formats"),
    [(8, 6, "v41"), (13, 0, "v41"), (40, 70, "unquantized"), (8, 6, "v4")],
)
def test_sparse_mla(name, dtype, window_size, num_selected, formats):
    sizes = replace(TINY, head_dim=128) if formats == "v4" else TINY
    check_sparse_mla(name, dtype, sizes, 5, window_size, num_selected, formats)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("formats", ["v41", "v4"])
@pytest.mark.parametrize(
    ("num_rows", "window_size", "num_selected"),
    [(1, 128, 512), (5, 133, 0), (2, 128, 4096), (64, 128, 512), (300, 128, 512)],
)
def test_sparse_mla_at_release_shapes(name, formats, num_rows, window_size, num_selected):
    check_sparse_mla(name, BF16, RELEASE, num_rows, window_size, num_selected, formats)


@pytest.mark.gpu
@pytest.mark.parametrize(("num_rows", "num_heads"), [(1, 8), (200, 8), (3, 32), (3, 128)])
def test_sparse_mla_with_other_counts_of_heads(num_rows, num_heads):
    check_sparse_mla("triton", BF16, replace(RELEASE, heads=num_heads), num_rows, 128, 512, "v41")


@pytest.mark.gpu
def test_sparse_mla_without_cuda_kernels():
    with without_cuda_kernels():
        check_sparse_mla("triton", BF16, RELEASE, 3, 128, 512, "v41")


@pytest.mark.gpu
@pytest.mark.parametrize(("num_rows", "num_pairs"), [(1, 32), (200, 32), (3, 8)])
def test_sparse_mla_between_rope_and_its_inverse(num_rows, num_pairs):
    q = randn(num_rows, 64, 512, dtype=BF16) * 2
    positions = randint(0, 1 << 20, num_rows)
    inv_freq = randn(num_pairs).abs()
    window = random_sparse_kv(num_rows, 128, 512, WINDOW_FORMAT, BF16)
    selected = random_sparse_kv(num_rows, 512, 512, COMPRESSED_FORMAT, BF16)
    attn_sink = randn(64)

    def attend(backend):
        rotated_q = apply_rope(q.clone(), positions, inv_freq)
        splits = backend.sparse_mla(rotated_q, window, selected, attn_sink)
        return merge_and_inverse_rope(splits, positions, inv_freq)

    actual = attend(load_backend("triton"))
    expected = attend(load_backend("torch"))
    assert worst_row_error(actual, expected) < TOLERANCE[BF16]


def check_grouped_query(
    name, dtype, spans, window, num_heads, num_kv_heads, has_query_lens, head_dim=64
):
    """A span is (request, first position, rows). Request 0 is padding."""
    rows = [(request, start + i) for request, start, count in spans for i in range(count)]
    request_indices, positions = torch.tensor(rows, device=DEVICE).T.contiguous()
    max_seq_len = int(positions.max()) + 1
    attn_sink = randn(num_heads) * 3 if window or num_heads > 9 else None
    page_table = shuffled_page_table(request_indices, max_seq_len // PAGE_SIZE + 1, PAGE_SIZE)
    pages = page_table.pages
    pages[2:, :2] = pages[1, :2]  # a cached prefix
    q = randn(len(rows), num_heads + 3, head_dim, dtype=dtype)[:, :num_heads]
    cache = randn((int(pages.max()) + 3) * PAGE_SIZE, 2, num_kv_heads, head_dim, dtype=dtype)

    key_positions = torch.arange(max_seq_len, device=DEVICE)
    key_pages = pages[request_indices][:, key_positions // PAGE_SIZE]
    slots = key_pages * PAGE_SIZE + key_positions % PAGE_SIZE
    distance = positions[:, None] - key_positions
    visible = (
        (distance >= 0) & (distance < (window or max_seq_len)) & (request_indices[:, None] > 0)
    )
    exact_sink = randn(num_heads) - 1e4 if attn_sink is None else attn_sink
    expected = []
    for chunk in torch.arange(len(q), device=DEVICE).split(32):
        keys, values = cache[slots[chunk]].repeat_interleave(num_heads // num_kv_heads, 3).unbind(2)
        expected.append(exact_attention(q[chunk], keys, values, visible[chunk], exact_sink))

    is_unread = torch.ones(len(cache), dtype=torch.bool, device=DEVICE)
    is_unread[slots[visible]] = False
    cache[is_unread] = torch.nan
    query_lens = tuple(count for _, _, count in spans) if has_query_lens else None
    kv = PagedKV(cache, page_table, positions, BatchShape(len(q), max_seq_len, query_lens), window)
    actual = load_backend(name).grouped_query(q, kv, attn_sink)
    assert worst_row_error(actual, torch.cat(expected)) < TOLERANCE[dtype]


@every_backend
@pytest.mark.parametrize("has_query_lens", [False, True])
@pytest.mark.parametrize(
    ("spans", "window", "num_heads", "num_kv_heads"),
    [
        ([(2, 70, 1), (1, 0, 3), (3, 149, 1), (0, 0, 1)], None, 9, 3),
        ([(2, 70, 1), (3, 40, 1), (1, 33, 4)], None, 9, 3),
        ([(2, 149, 1), (3, 4, 1), (1, 69, 3), (0, 0, 1)], 70, 3, 1),
    ],
)
def test_grouped_query(name, dtype, has_query_lens, spans, window, num_heads, num_kv_heads):
    check_grouped_query(name, dtype, spans, window, num_heads, num_kv_heads, has_query_lens)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("has_query_lens", [False, True])
@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize(
    "spans", [[(1, 1500, 1)], [(1, 300, 1), (2, 77, 1), (3, 0, 333), (4, 700, 270), (0, 0, 2)]]
)
def test_grouped_query_at_release_shapes(name, has_query_lens, window, spans):
    check_grouped_query(name, BF16, spans, window, 64, 8, has_query_lens)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "num_rows"), [(F32, 512, 3), gpu(BF16, 512, 520), gpu(BF16, 256, 520)]
)
def test_grouped_query_with_heads_so_wide_that_tiles_shrink(dtype, head_dim, num_rows):
    spans = [(1, 70, num_rows), (2, 40, 1)]
    check_grouped_query("triton", dtype, spans, None, 8, 1, has_query_lens=True, head_dim=head_dim)
