"""Attention in TensorRT-LLM's kernels, as FlashInfer ships them: XQA decodes, and FMHA prefills."""

import functools
from typing import Any

import torch
from cuda.pathfinder import find_nvidia_header_directory
from flashinfer.jit import env, gen_jit_spec
from flashinfer.jit.attention.fmha_v2 import fmha_library
from flashinfer.jit.core import sm90a_nvcc_flags
from flashinfer.jit.utils import write_if_different
from flashinfer.xqa import xqa
from torch import Tensor

from minidsv4.attention.base import AttentionSetup, int32_arange
from minidsv4.attention.varlen import PackedOutput, VarlenBackend
from minidsv4.kernels.gpu import current_gpu, describe_gpu
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.ops.varlen import STAGING_PAGE_SIZE, SegmentBatch, copy_page_tables
from minidsv4.kernels.sizes import cdiv

HEAD_DIMS = (64, 128, 256)
PAGE_SIZES = (16, 32, 64, 128)
MAX_GROUP_SIZE = 32
# XQA splits contexts only to fill the SMs, so it never has more parts to merge than there are SMs.
WORKSPACE_BYTES = 8 << 20


@functools.cache
def _build_fmha(head_dim: int) -> Any:
    """FlashInfer's own module holds dozens of variants, and nvcc takes many seconds for each.

    This has its generator write the one for paged bfloat16 and these heads.
    """
    variant = fmha_library.generate_kernel_spec(
        sm=90, head_size=head_dim, dtype="bf16", alibi=False
    )
    filename, launcher, kernel = fmha_library.encode_name(variant)
    name = f"minidsv4_fmha_v2_head_dim_{head_dim}"
    folder = env.FLASHINFER_GEN_SRC_DIR / name
    dispatch = fmha_library.get_api_code([(variant, filename, launcher, kernel)])
    write_if_different(folder / "fmha_v2_api.h", dispatch)
    write_if_different(folder / filename, fmha_library.get_kernel_code(variant, kernel, launcher))

    csrc = env.FLASHINFER_CSRC_DIR
    # The source includes cuBLAS's headers. A small toolkit lacks them, but they come with PyTorch.
    cublas_headers = find_nvidia_header_directory("cublas")
    return gen_jit_spec(
        name,
        sources=[folder / filename, csrc / "fmha_v2_run.cu", csrc / "fmha_v2_jit_binding.cu"],
        extra_cuda_cflags=[*sm90a_nvcc_flags, f"-isystem {cublas_headers}"],
        extra_include_paths=[folder, csrc / "fmha_v2"],
    ).build_and_load()


class TrtllmMhaBackend(VarlenBackend):
    @classmethod
    def unsupported_reason(cls, setup: AttentionSetup) -> str | None:
        reason = super().unsupported_reason(setup)
        if reason:
            return reason
        if setup.head_dim not in HEAD_DIMS:
            return f"takes heads of 64, 128 or 256 channels, not {setup.head_dim}"
        if setup.group_size > MAX_GROUP_SIZE:
            return f"takes up to {MAX_GROUP_SIZE} heads for each KV head, not {setup.group_size}"
        if setup.page_size not in PAGE_SIZES:
            return f"takes a --block-size of 16, 32, 64 or 128, not {setup.page_size}"
        if not current_gpu().is_hopper:
            return f"needs a Hopper GPU (sm_90), not {describe_gpu()}"
        return None

    @functools.cached_property
    def _workspace(self) -> Tensor:
        return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")

    @functools.cached_property
    def _semaphores(self) -> Tensor:
        """XQA counts a context's finished parts in them, and leaves them at zero."""
        return torch.zeros(current_gpu().num_sms, dtype=torch.int32, device="cuda")

    def decodes_in_place(self, kv: PagedKV) -> bool:
        """XQA reads nothing after a context. But it reads a window's first page from its start."""
        return kv.window is None

    def decode(
        self, q: Tensor, kv: PagedKV, batch: SegmentBatch, attn_sink: Tensor | None
    ) -> PackedOutput:
        page_size = kv.page_table.page_size
        max_pages = cdiv(batch.limits.max_kv_len, page_size)
        if self.decodes_in_place(kv):
            keys, values = kv.cache.unbind(1)
            page_tables = batch.kv_lens.new_empty(len(q), max_pages)
            copy_page_tables(page_tables, kv, batch)
        else:
            keys, values = self.stage(kv, batch)
            first_pages = batch.staging_starts[:-1, None] // page_size
            page_tables = first_pages + int32_arange(max_pages)

        out = torch.empty_like(q)
        xqa(
            q[:, None],
            keys.unflatten(0, (-1, page_size)),
            values.unflatten(0, (-1, page_size)),
            page_tables,
            seq_lens=batch.kv_lens[:, None],
            output=out[:, None],
            workspace_buffer=self._workspace,
            semaphores=self._semaphores,
            num_kv_heads=keys.shape[1],
            page_size=page_size,
            sinks=attn_sink,
        )
        return PackedOutput(out)

    def prefill(
        self, q: Tensor, kv: PagedKV, batch: SegmentBatch, attn_sink: Tensor | None
    ) -> PackedOutput:
        limits = batch.limits
        head_dim = q.shape[2]
        keys, values = self.stage(kv, batch).unflatten(1, (-1, STAGING_PAGE_SIZE))
        # FMHA has a page table for keys and one for values. Both count from the keys' first page.
        max_pages = cdiv(limits.max_kv_len, STAGING_PAGE_SIZE)
        first_pages = batch.staging_starts[:-1, None, None] // STAGING_PAGE_SIZE
        page_tables = first_pages + int32_arange(2 * len(keys)).view(2, -1)[:, :max_pages]

        out = torch.empty_like(q)
        _build_fmha(head_dim).run(  # takes no keywords
            q,
            keys,
            values,
            out,
            self._workspace,
            WORKSPACE_BYTES,
            page_tables.contiguous(),
            STAGING_PAGE_SIZE,
            batch.kv_lens,
            batch.cu_query_lens,
            batch.cu_kv_lens,
            "q_paged_kv_nhd",
            limits.max_query_len,
            limits.max_kv_len,
            limits.max_segments,
            "sliding_window" if kv.window else "causal",
            1.0,  # the scale of the probabilities
            head_dim**-0.5,  # of the scores
            1.0,  # of the result
            kv.window - 1 if kv.window else -1,  # the earlier keys that a row sees
            0,  # no chunked attention
            False,  # no ALiBi
            0.0,  # no soft cap
            0.0,  # no skipping of tiles with low scores
            None,  # no softmax statistics
            attn_sink,
        )
        return PackedOutput(out)
