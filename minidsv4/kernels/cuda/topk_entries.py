"""Launches topk_entries.cu: each row's best entries, from their scores."""

from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.cuda.index_scores import MAX_DECODE_ROWS
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.indexer import Candidates


def supports(scores: Tensor) -> bool:
    return scores.stride(0) % 4 == 0 and current_gpu().is_hopper


def run(scores: Tensor, counts: Tensor, candidates: Candidates | None, out: Tensor) -> None:
    """As `topk_entries` of ops/indexer.py."""
    assert out.is_contiguous()
    num_rows, k = out.shape
    # With more groups, less of a long row is read twice. With fewer, a CTA takes less room.
    kernel = runtime.load_kernel(
        "topk_entries",
        K=k,
        MAX_GROUPS=3072 if num_rows <= MAX_DECODE_ROWS else 8192,
        CANDIDATE_BLOCK=candidates.block_size if candidates else 0,
    )
    args = (
        scores,
        scores.stride(0),
        counts,
        candidates.block_ids if candidates else None,
        candidates.block_ids.shape[1] if candidates else 0,
        out,
    )
    kernel.launch((num_rows, 1), args)
