"""Attention backends. A new one is a subclass of `AttentionBackend`, and a line in `BACKENDS`."""

import pkgutil

import torch

from minidsv4.attention.base import AttentionBackend
from minidsv4.errors import StartupError

BACKENDS = {
    "torch": "minidsv4.attention.torch_backend:TorchBackend",
    "triton": "minidsv4.attention.triton_backend:TritonBackend",
    "flashinfer": "minidsv4.attention.flashinfer_backend:FlashInferBackend",
}


def create_backend(
    name: str, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype
) -> AttentionBackend:
    if name not in BACKENDS:
        choices = ", ".join(BACKENDS)
        raise StartupError(f"unknown attention backend {name!r}; choose from auto, {choices}")
    try:
        backend: type[AttentionBackend] = pkgutil.resolve_name(BACKENDS[name])
    except ImportError as error:
        raise StartupError(f"the {name} attention backend is not installed: {error}") from None
    reason = backend.unsupported_reason(device, dtype, cache_dtype)
    if reason:
        raise StartupError(f"the {name} attention backend {reason}")
    return backend()
