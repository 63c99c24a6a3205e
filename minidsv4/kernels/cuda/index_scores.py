"""Launches index_scores.cu: the lightning indexer's scores, from FP4 queries and keys."""

from dataclasses import replace

from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.indexer import Candidates
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.ops.quantization import INDEX_FORMAT, QuantizedTensor
from minidsv4.kernels.sizes import cdiv

HEAD_DIM = 128
BLOCK_KEYS = 64
MAX_ROWS_PER_BLOCK = 256  # a thread for each
MAX_PANELS = 4  # of 64 heads, which share their dequantised keys
MIN_CTAS_PER_BLOCK = 33  # so that a few long rows among many short ones are spread out too
CTAS_PER_SM = 2
# A small step selects while a GEMM runs, whose CTAs leave only about 20 KiB of shared memory.
MAX_DECODE_ROWS = 64


def supports(q: QuantizedTensor, keys: QuantizedTensor) -> bool:
    return (
        replace(keys.format, hadamard=False) == INDEX_FORMAT
        and keys.width == HEAD_DIM
        and q.data.shape[1] in (32, 64)
        and current_gpu().is_hopper
    )


def run(
    q: QuantizedTensor,
    head_weights: Tensor,
    keys: QuantizedTensor,
    page_table: PageTable,
    counts: Tensor,
    min_count: int,
    candidates: Candidates | None,
    scores: Tensor,
    is_prefill: bool,
) -> None:
    """As `index_scores` of ops/indexer.py."""
    num_rows, num_heads = head_weights.shape
    num_columns = scores.shape[1]
    assert q.data.is_contiguous() and head_weights.is_contiguous() and scores.is_contiguous()
    assert num_columns % BLOCK_KEYS == 0
    rows_share_keys = not candidates and (is_prefill or num_rows > MAX_DECODE_ROWS)
    kernel = runtime.load_kernel(
        "index_scores",
        NUM_HEADS=num_heads,
        NUM_PANELS=MAX_PANELS if rows_share_keys else 1,
        PAGE_SIZE=page_table.page_size,
        CANDIDATE_BLOCK=candidates.block_size if candidates else 0,
    )

    num_blocks = cdiv(num_rows, MAX_ROWS_PER_BLOCK)
    rows_per_block = cdiv(num_rows, 8 * num_blocks) * 8
    ctas_per_block = max(MIN_CTAS_PER_BLOCK, CTAS_PER_SM * current_gpu().num_sms // num_blocks)
    args = (
        q.data,
        q.scale,
        head_weights,
        keys.data,
        keys.scale,
        page_table.pages,
        page_table.pages.shape[1],
        page_table.request_indices,
        counts,
        min_count,
        candidates.block_ids if candidates else None,
        candidates.block_ids.shape[1] if candidates else 0,
        scores,
        num_columns,
        num_rows,
        rows_per_block,
    )
    kernel.launch((ctas_per_block, num_blocks), args)
