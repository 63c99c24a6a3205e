"""CUDA C++ kernels for Hopper, where Triton was too slow, and their launchers.

Each kernel is a `.cu` file with a launcher of the same name. `compiler.py` builds it on first use,
and `runtime.py` loads and launches it. Only those two steps need the cuda-bindings package.
"""

from minidsv4.kernels.cuda import index_scores, moe_gemm, skinny_gemm, sparse_mla, topk_entries

__all__ = ["index_scores", "moe_gemm", "skinny_gemm", "sparse_mla", "topk_entries"]
