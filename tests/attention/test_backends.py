"""The contract of every attention backend, against a softmax in float64."""

import pkgutil
from dataclasses import dataclass, replace

import pytest
import torch
from kernel_helpers import (
    BF16,
    DEVICE,
    F32,
    RELEASE,
    TINY,
    gpu,
    poison,
    quantized,
    randint,
    randn,
    shuffled_page_table,
    use_kernels,
    without_cuda_kernels,
    worst_row_error,
)

from minidsv4.attention import BACKENDS, varlen
from minidsv4.batch import BatchShape
from minidsv4.engine.graphs import CudaGraphRecorder
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.attention import PagedKV, SparseKV, merge_and_inverse_rope, merge_splits
from minidsv4.kernels.ops.quantization import (
    COMPRESSED_FORMAT,
    UNQUANTIZED,
    V4_KV_FORMAT,
    WINDOW_FORMAT,
)
from minidsv4.kernels.ops.rope import apply_rope
from minidsv4.kernels.ops.varlen import copy_page_tables, list_slots

# Of the window, and of the selected entries.
FORMATS = {
    "v41": (WINDOW_FORMAT, COMPRESSED_FORMAT),
    "v4": (V4_KV_FORMAT, V4_KV_FORMAT),
    "unquantized": (UNQUANTIZED, UNQUANTIZED),
}
TOLERANCE = {F32: 1e-5, BF16: 8e-3}
PAGE_SIZE = 16

SPARSE_BACKENDS = ["torch", "triton", "flashinfer"]


def every_backend(names):
    on_gpu = [gpu(name, BF16) for name in names]
    return pytest.mark.parametrize(("name", "dtype"), [("torch", F32), ("triton", F32), *on_gpu])


def load_backend(name):
    if name in ("flashinfer", "trtllm_mha"):
        pytest.importorskip("flashinfer")
    if name == "trtllm_mha" and not current_gpu().is_hopper:
        pytest.skip("needs a Hopper GPU")
    return pkgutil.resolve_name(BACKENDS[name])()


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


@every_backend(SPARSE_BACKENDS)
@pytest.mark.parametrize(
    ("window_size", "num_selected", "formats"),
    [(8, 6, "v41"), (13, 0, "v41"), (40, 70, "unquantized"), (8, 6, "v4")],
)
def test_sparse_mla(name, dtype, window_size, num_selected, formats):
    sizes = replace(TINY, head_dim=128) if formats == "v4" else TINY
    check_sparse_mla(name, dtype, sizes, 5, window_size, num_selected, formats)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPARSE_BACKENDS)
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


@dataclass
class Step:
    q: torch.Tensor
    kv: PagedKV
    attn_sink: torch.Tensor | None
    expected: torch.Tensor

    def attend(self, backend):
        return backend.grouped_query(self.q, self.kv, self.attn_sink)

    def check(self, actual):
        assert worst_row_error(actual, self.expected) < TOLERANCE[self.q.dtype]


def random_step(dtype, spans, window, num_heads, num_kv_heads, has_query_lens, head_dim=64):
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
    return Step(q, kv, attn_sink, torch.cat(expected))


def check_grouped_query(name, *args, **kwargs):
    backend = load_backend(name)
    step = random_step(*args, **kwargs)
    step.check(step.attend(backend))


@every_backend(BACKENDS)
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


# Decodes between prefills, a prefill that a cut leaves with a single row, and padding.
MIXED_SPANS = [
    (1, 300, 1),
    (2, 77, 1),
    (3, 0, 505),
    (4, 700, 6),
    *((request, 40 * request, request % 3 + 1) for request in range(5, 25)),
    (0, 0, 1),
    (0, 0, 1),
]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flashattention", "trtllm_mha"])
@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize(("head_dim", "num_heads", "num_kv_heads"), [(128, 32, 1), (256, 4, 4)])
def test_grouped_query_at_the_limits_of_heads(name, window, head_dim, num_heads, num_kv_heads):
    check_grouped_query(name, BF16, MIXED_SPANS, window, num_heads, num_kv_heads, False, head_dim)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flashattention", "trtllm_mha"])
def test_grouped_query_beyond_32_bit_offsets(name):
    step = random_step(BF16, [(1, 70, 1), (2, 30, 9)], None, 64, 8, has_query_lens=False)
    small = step.kv.cache
    num_skipped = (1 << 31) // small[0].numel()
    cache = small.new_empty(num_skipped + len(small), *small.shape[1:])
    cache[num_skipped:] = small
    pages = step.kv.page_table.pages
    pages[pages > 0] += num_skipped // PAGE_SIZE
    step.kv = replace(step.kv, cache=cache)
    step.check(step.attend(load_backend(name)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "torch"])
@pytest.mark.parametrize("window", [None, 128])
def test_a_graph_of_padding_serves_any_step_without_waiting(monkeypatch, name, window):
    monkeypatch.setattr(varlen, "STAGING_BYTES", 0)  # room for one context, so passes are many
    backend = load_backend(name)
    step = random_step(BF16, MIXED_SPANS, window, 64, 8, has_query_lens=False)
    table = step.kv.page_table
    requests = table.request_indices.clone()
    table.request_indices.zero_()
    padding = replace(step, expected=torch.zeros_like(step.expected))
    padding.check(padding.attend(backend))  # the warm-up

    launch = CudaGraphRecorder()(lambda: step.attend(backend))
    for _ in range(2):
        table.request_indices.copy_(requests)
        step.check(launch())
        table.request_indices.zero_()
        padding.check(launch())

    table.request_indices.copy_(requests)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step.attend(backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.check(actual)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize("num_rows", [1, 3])
def test_rows_past_their_last_page_do_not_read_the_sink(name, window, num_rows):
    """They run past the length limit. Their results are dropped, but experts are chosen by them."""
    step = random_step(BF16, [(1, 160, num_rows)], window, 64, 8, has_query_lens=False)
    step.kv.page_table.pages[1, 160 // PAGE_SIZE] = 0
    assert step.attend(load_backend(name)).isfinite().all()


class PlainVarlenBackend(varlen.VarlenBackend):
    """Kernels that are as careless as the real ones: they multiply whole pages by their weights."""

    def decodes_in_place(self, kv):
        return kv.window is None

    def decode(self, q, kv, batch, attn_sink):
        if kv.window:
            return self.prefill(q, kv, batch, attn_sink)
        page_tables = torch.zeros_like(kv.page_table.pages[:1]).repeat(len(q), 1)
        copy_page_tables(page_tables, kv, batch)
        pages = kv.cache.unflatten(0, (-1, PAGE_SIZE))
        contexts = [
            pages[table].flatten(0, 1)[:kv_len].transpose(0, 1)
            for table, kv_len in zip(page_tables, batch.kv_lens, strict=True)
        ]
        return self.attend(q, contexts, batch, kv.window)

    def prefill(self, q, kv, batch, attn_sink):
        used = self.stage(kv, batch)[:, : batch.staging_starts[-1]]
        return self.attend(q, used.split(batch.staging_starts.diff().tolist(), 1), batch, kv.window)

    def attend(self, q, contexts, batch, window):
        assert batch.cu_kv_lens.diff().equal(batch.kv_lens)
        assert batch.kv_lens.max() <= batch.limits.max_kv_len
        assert batch.cu_query_lens.diff().max() <= batch.limits.max_query_len
        out = torch.full_like(q, torch.nan)
        lse = out[:, :, 0].T.clone()
        for index, context in enumerate(contexts):
            start, end = batch.cu_query_lens[index : index + 2].tolist()
            keys, values = context.repeat_interleave(q.shape[1] // context.shape[2], 2)
            positions = batch.kv_lens[index] + torch.arange(start - end, 0, device=DEVICE)
            distance = positions[:, None] - torch.arange(len(keys), device=DEVICE)
            is_masked = (distance < 0) | (distance >= (window or len(keys)))
            scores = torch.einsum("rhd,khd->hrk", q[start:end], keys) / q.shape[2] ** 0.5
            scores = scores.masked_fill(is_masked, -torch.inf)
            out[start:end] = torch.einsum("hrk,khd->rhd", scores.softmax(2), values)
            lse[:, start:end] = scores.logsumexp(2)
        return varlen.PackedOutput(out, lse)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize(("window", "has_query_lens"), [(None, False), (20, True)])
def test_segments_go_through_in_as_many_passes_as_they_need(
    monkeypatch, kernels, window, has_query_lens
):
    monkeypatch.setattr(varlen, "STAGING_BYTES", 0)
    monkeypatch.setattr(varlen, "SEGMENT_ROWS", 8)
    spans = [(2, 149, 1), (3, 4, 1), (1, 60, 15), (4, 130, 2), (0, 0, 2)]
    step = random_step(F32, spans, window, 4, 2, has_query_lens, head_dim=24)
    with use_kernels(kernels):
        step.check(step.attend(PlainVarlenBackend()))


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("window", [None, 20])
def test_listed_slots_are_those_that_rows_read(kernels, window):
    kv = random_step(F32, [(1, 1100, 1), (2, 5, 2), (0, 0, 1)], window, 1, 1, False, 8).kv
    kv_indptr = torch.zeros(5, dtype=torch.int32, device=DEVICE)
    kv_indices = kv_indptr.new_zeros(1200)
    with use_kernels(kernels):
        list_slots(kv_indices, kv_indptr, kv)

    expected = []
    for request, position in [(1, 1100), (2, 5), (2, 6)]:
        pages = kv.page_table.pages[request].tolist()
        slots = [pages[n // PAGE_SIZE] * PAGE_SIZE + n % PAGE_SIZE for n in range(position + 1)]
        expected.append(slots[-(window or len(slots)) :])
    lists = kv_indices.tensor_split(kv_indptr[1:].tolist())[:-1]
    assert [slots.tolist() for slots in lists] == [*expected, []]
