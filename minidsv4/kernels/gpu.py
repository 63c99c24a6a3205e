"""What the kernels know about the GPU. Every choice of path and tile follows from it."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from minidsv4.errors import StartupError

IMITATE_VARIABLE = "MINIDSV4_IMITATE_GPU"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 89 for sm_89
    shared_bytes: int  # the most that one block can have
    num_sms: int
    is_imitated: bool = False  # then the capability and the shared memory are not the device's

    @property
    def has_fp8(self) -> bool:
        """Whether it converts and multiplies E4M3."""
        return self.capability >= 89

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90

    @property
    def is_hopper(self) -> bool:
        """The CUDA kernels use instructions that neither earlier nor later GPUs have."""
        return self.capability == 90

    @property
    def has_rowwise_scaled_mm(self) -> bool:
        """Elsewhere, `torch._scaled_mm` takes row-wise scales only in some builds of PyTorch."""
        return self.is_hopper

    @property
    def has_async_mma(self) -> bool:
        """Whether tensor cores read their operands from shared memory, and not from registers."""
        return 90 <= self.capability < 120

    def max_stages(self, stage_bytes: int) -> int:
        """The deepest pipeline whose tiles fit. Without async MMA, one stage is in registers."""
        num_buffers = self.shared_bytes // stage_bytes
        return num_buffers if self.has_async_mma else num_buffers + 1


ARCHITECTURES = {
    "sm_80": Gpu("A100", capability=80, shared_bytes=166_912, num_sms=108),
    "sm_86": Gpu("RTX 3090", capability=86, shared_bytes=101_376, num_sms=82),
    "sm_89": Gpu("RTX 4090", capability=89, shared_bytes=101_376, num_sms=128),
    "sm_90": Gpu("H100", capability=90, shared_bytes=232_448, num_sms=132),
    "sm_100": Gpu("B200", capability=100, shared_bytes=232_448, num_sms=148),
    "sm_120": Gpu("RTX 5090", capability=120, shared_bytes=101_376, num_sms=170),
}


@functools.cache
def current_gpu() -> Gpu:
    """Call this once the process has chosen its device. Raises StartupError if that is unfit."""
    gpu = _read_device()
    if gpu.capability < 80:
        raise StartupError(
            f"{gpu.name} is sm_{gpu.capability}, but the kernels need sm_80 (Ampere) or later; "
            "pass --device cpu"
        )
    architecture = os.environ.get(IMITATE_VARIABLE)
    return _imitate(gpu, architecture) if architecture else gpu


def describe_gpu() -> str:
    """For a log or a report, such as `NVIDIA H100 (imitating sm_80)`."""
    gpu = current_gpu()
    prefix = "imitating " if gpu.is_imitated else ""
    return f"{gpu.name} ({prefix}sm_{gpu.capability})"


def _read_device() -> Gpu:
    if not torch.cuda.is_available():  # Triton's interpreter takes the path that needs least
        return replace(ARCHITECTURES["sm_86"], name="Triton's interpreter")
    device: Any = torch.cuda.get_device_properties()  # PyTorch's stubs lack one of the fields
    return Gpu(
        name=device.name,
        capability=10 * device.major + device.minor,
        shared_bytes=device.shared_memory_per_block_optin,
        num_sms=device.multi_processor_count,
    )


def _imitate(gpu: Gpu, architecture: str) -> Gpu:
    if architecture == f"sm_{gpu.capability}":
        return gpu
    # From sm_90 on, Triton uses instructions that later GPUs lack.
    choices = [
        name
        for name, other in ARCHITECTURES.items()
        if other.capability < min(gpu.capability, 90) and other.shared_bytes <= gpu.shared_bytes
    ]
    if architecture not in choices:
        raise StartupError(
            f"{IMITATE_VARIABLE} is {architecture!r}, but {gpu.name} (sm_{gpu.capability}) "
            f"can imitate {', '.join(choices) or 'no other GPU'}"
        )
    other = ARCHITECTURES[architecture]
    return replace(
        gpu, capability=other.capability, shared_bytes=other.shared_bytes, is_imitated=True
    )
