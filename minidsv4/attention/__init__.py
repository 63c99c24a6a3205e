"""Attention backends. A new one is a subclass of `AttentionBackend`, and a line in `BACKENDS`."""

import pkgutil

from minidsv4.attention.base import AttentionBackend, AttentionSetup
from minidsv4.errors import StartupError

BACKENDS = {
    "torch": "minidsv4.attention.torch_backend:TorchBackend",
    "triton": "minidsv4.attention.triton_backend:TritonBackend",
    "flashinfer": "minidsv4.attention.flashinfer_backend:FlashInferBackend",
    "flashattention": "minidsv4.attention.flashattention_backend:FlashAttentionBackend",
    "trtllm_mha": "minidsv4.attention.trtllm_mha_backend:TrtllmMhaBackend",
}


def create_backend(name: str, setup: AttentionSetup) -> AttentionBackend:
    if name not in BACKENDS:
        choices = ", ".join(BACKENDS)
        raise StartupError(f"unknown attention backend {name!r}; choose from auto, {choices}")
    try:
        backend: type[AttentionBackend] = pkgutil.resolve_name(BACKENDS[name])
    except ImportError as error:
        raise StartupError(f"the {name} attention backend is not installed: {error}") from None
    if setup.batch_invariant and not backend.supports_batch_invariance:
        raise StartupError(
            f"--batch-invariant cannot be met: the {name} attention backend orders its sums by "
            "the step's size. Only the triton backend, on a GPU, does not"
        )
    reason = backend.unsupported_reason(setup)
    if reason:
        raise StartupError(f"the {name} attention backend {reason}")
    return backend()
