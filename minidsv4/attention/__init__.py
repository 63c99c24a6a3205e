"""Attention backends. A new one is a file with a subclass of `AttentionBackend`, and a line in `BACKENDS`."""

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
        raise StartupError(
            f"unknown attention backend {name!r}; choose from auto, {', '.join(BACKENDS)}"
        )
    try:
        backend: type[AttentionBackend] = pkgutil.resolve_name(BACKENDS[name])
    except ImportError as error:
        raise StartupError(f"the {name} attention backend is not installed: {error}") from None
    if obstacle := backend.obstacle(device, dtype, cache_dtype):
        raise StartupError(f"the {name} attention backend {obstacle}")
    return backend()
