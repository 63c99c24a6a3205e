"""In the batch-invariant mode, a row's attention has the same bits in any step.

Each test attends with 8,192 rows at once, and then with some of them in steps of other sizes.
"""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_helpers import (
    BF16,
    DEVICE,
    F32,
    make_inv_freq,
    quantized,
    randint,
    randn,
    shuffled_page_table,
    without_cuda_kernels,
    worst_row_error,
)

from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.attention.triton_backend import TritonBackend
from minidsv4.batch import BatchShape
from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.kernels.ops.attention import PagedKV, SparseKV, merge_and_inverse_rope
from minidsv4.kernels.ops.quantization import COMPRESSED_FORMAT, V4_KV_FORMAT, WINDOW_FORMAT

pytestmark = pytest.mark.gpu

TOLERANCE = {F32: 1e-5, BF16: 8e-3}
NUM_ROWS = 8192
STEP_SIZES = (1, 2, 3, 6, 8, 9, 16, 17, 24, 25, 33, 64, 65, 127, 300, 1000, 4097)


@pytest.fixture(autouse=True)
def seeded_and_invariant():
    torch.manual_seed(0)
    random.seed(0)
    with batch_invariant_mode():
        yield


def assert_same_rows(actual, expected):
    differs = (actual != expected).flatten(1).any(1)
    assert torch.equal(actual, expected), f"{int(differs.sum())} of {len(actual)} rows differ"


def random_lists(width, head_dim, format):
    """Lists of every length, with gaps."""
    slots = randint(-300, 3000, NUM_ROWS, width, dtype=torch.int32).clamp(min=-1)
    lengths = randint(0, width + 1, NUM_ROWS)
    slots[torch.arange(width, device=DEVICE) >= lengths[:, None]] = -1
    return SparseKV(quantized(randn(3000, head_dim), format), slots, lengths)


def check_sparse_mla(dtype, num_heads, head_dim, window_size, num_selected, formats):
    q = torch.randn(NUM_ROWS, num_heads, head_dim, dtype=dtype, device=DEVICE).mul_(3)
    positions = randint(0, 1 << 20, NUM_ROWS)
    inv_freq = make_inv_freq(head_dim // 8)
    attn_sink = randn(num_heads) * 3
    window = random_lists(window_size, head_dim, formats[0])
    window = SparseKV(window.cache, window.slots.flip(1))  # a window is padded at its start
    selected = random_lists(num_selected, head_dim, formats[1])

    def attend(rows, width=num_selected, has_lengths=True, backend=TritonBackend):
        slots = F.pad(selected.slots[rows], (0, width - num_selected), value=-1).contiguous()
        lengths = selected.lengths[rows] if has_lengths else None
        splits = backend().sparse_mla(
            q[rows],
            replace(window, slots=window.slots[rows]),
            SparseKV(selected.cache, slots, lengths),
            attn_sink,
        )
        return merge_and_inverse_rope(splits, positions[rows], inv_freq)

    together = attend(torch.arange(NUM_ROWS, device=DEVICE))
    rows = torch.arange(16, device=DEVICE)
    assert worst_row_error(together[rows], attend(rows, backend=TorchBackend)) < TOLERANCE[dtype]

    for size in (*STEP_SIZES, NUM_ROWS):
        rows = torch.randperm(NUM_ROWS, device=DEVICE)[:size]
        assert_same_rows(attend(rows), together[rows])
        needed_width = max(1, int(selected.lengths[rows].max()))
        assert_same_rows(attend(rows, needed_width), together[rows])
        assert_same_rows(attend(rows, 2 * num_selected + 1, has_lengths=False), together[rows])


V41_FORMATS = WINDOW_FORMAT, COMPRESSED_FORMAT


@pytest.mark.parametrize("formats", [V41_FORMATS, (V4_KV_FORMAT, V4_KV_FORMAT)], ids=["v41", "v4"])
@pytest.mark.parametrize("num_heads", [8, 16, 32, 64])
def test_sparse_mla_at_release_shapes(num_heads, formats):
    check_sparse_mla(BF16, num_heads, 512, 128, 512, formats)


def test_sparse_mla_without_cuda_kernels():
    with without_cuda_kernels():
        check_sparse_mla(BF16, 32, 512, 128, 512, V41_FORMATS)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])
def test_sparse_mla_at_the_bundled_models_shapes(dtype):
    check_sparse_mla(dtype, 4, 64, 16, 24, V41_FORMATS)


# (first position, rows) of each request. Contexts end in a split's first, second and third turn.
SPANS = [(0, 4500), (7000, 3500), (20_000, 172), *((300 * index, 1) for index in range(20))]
MAX_SEQ_LEN = 20_172


def random_step(num_rows):
    """Indices of so many rows: a run from each of some requests, which come in any order."""
    counts = [count for _, count in SPANS]
    rows = []
    while len(rows) != num_rows:
        rows = []
        for span in random.sample(range(len(SPANS)), len(SPANS)):
            count = min(random.randint(0, counts[span]), num_rows - len(rows))
            first_row = sum(counts[:span]) + random.randint(0, counts[span] - count)
            rows += range(first_row, first_row + count)
    return rows


def scatter_into_pages(contexts, request_indices, page_size):
    """A cache and its page table, from each request's keys and values in their order."""
    page_table = shuffled_page_table(request_indices, MAX_SEQ_LEN // page_size + 1, page_size)
    num_slots = (int(page_table.pages.max()) + 1) * page_size
    cache = contexts[0].new_full((num_slots, *contexts[0].shape[1:]), torch.nan)
    for request, context in enumerate(contexts, 1):
        positions = torch.arange(len(context), device=DEVICE)
        pages = page_table.pages[request, positions // page_size]
        cache[pages * page_size + positions % page_size] = context
    return cache, page_table


def check_grouped_query(dtype, num_heads, num_kv_heads, head_dim, window, page_sizes=(16, 16)):
    pairs = [
        (request, start + offset)
        for request, (start, count) in enumerate(SPANS, 1)
        for offset in range(count)
    ]
    padding_row = len(pairs)
    request_indices, positions = torch.tensor([*pairs, (0, 0)], device=DEVICE).T.contiguous()
    q = 2 * randn(len(positions), num_heads, head_dim, dtype=dtype)
    attn_sink = randn(num_heads) * 3 if num_heads == 64 else None  # gpt-oss has one, Llama none
    contexts = [randn(sum(span), 2, num_kv_heads, head_dim, dtype=dtype) for span in SPANS]
    layouts = [scatter_into_pages(contexts, request_indices, size) for size in page_sizes]

    def attend(rows, cache, page_table):
        rows = torch.tensor(rows, device=DEVICE)
        shape = BatchShape(len(rows), MAX_SEQ_LEN)
        kv = PagedKV(cache, page_table[rows], positions[rows], shape, window)
        return TritonBackend().grouped_query(q[rows], kv, attn_sink)

    together = attend(list(range(NUM_ROWS)), *layouts[0])
    edges = [(1, 0), (1, 127), (1, 128), (1, 511), (1, 512), (1, 2047), (2, 8191), (2, 8192)]
    steps = [[pairs.index(edge)] for edge in edges]
    for size in STEP_SIZES:
        steps += [random_step(size) for _ in range(4)]
        # Runs that end each of the long requests, and have its SMs to themselves.
        steps += [list(range(end - min(size, 172), end)) for end in (4500, 8000, 8172)]
    steps.append([4499, 7999, *range(8171, NUM_ROWS)])  # a decode of each request
    steps.append([*range(8000, NUM_ROWS), *range(4500, 8000), *range(4500)])
    for rows in steps:
        num_padding_rows = min(random.choice((0, 0, 3)), NUM_ROWS - len(rows))
        actual = attend(rows + [padding_row] * num_padding_rows, *layouts[1])
        assert_same_rows(actual[: len(rows)], together[rows])


@pytest.mark.parametrize(
    ("kernel", "window"), [("default", None), ("triton", None), ("triton", 128)]
)
def test_grouped_query_at_release_shapes(kernel, window):
    only_triton = mock.patch("minidsv4.kernels.cuda.grouped_query.supports", return_value=False)
    with only_triton if kernel == "triton" else contextlib.nullcontext():
        check_grouped_query(BF16, 64, 8, 64, window, page_sizes=(16, 24))


@pytest.mark.parametrize(
    ("dtype", "num_heads", "num_kv_heads", "head_dim"),
    [(BF16, 9, 3, 64), (F32, 9, 3, 64), (BF16, 8, 1, 64), (BF16, 32, 8, 128)],
    ids=["SmolLM2", "SmolLM2 in float32", "a rank of eight", "heads of 128"],
)
def test_grouped_query_at_other_shapes(dtype, num_heads, num_kv_heads, head_dim):
    check_grouped_query(dtype, num_heads, num_kv_heads, head_dim, window=None)
