"""CUDA C++ kernels for Hopper. NVRTC, which comes with PyTorch, builds them on first use; no toolkit is needed."""

import ctypes
import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minidsv4.errors import StartupError

OPTIONS = [
    b"--gpu-architecture=sm_90a",
    b"--std=c++17",
    b"--device-as-default-execution-space",
    b"--use_fast_math",
]
MOST_SHARED_BYTES = 227 * 1024
C_TYPES = {
    int: ctypes.c_int,
    float: ctypes.c_float,
    Tensor: ctypes.c_void_p,
    type(None): ctypes.c_void_p,
}


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def _checked(status: Any, *values: Any) -> Any:
    if status:
        raise RuntimeError(f"CUDA failed: {status!r}")
    return values[0] if values else None


def build(name: str, constants: dict[str, int]) -> bytes:
    """The machine code of `name`.cu, kept beside Triton's compile cache."""
    from cuda.bindings import nvrtc

    source = "".join(f"constexpr int {key} = {int(value)};\n" for key, value in constants.items())
    source += "".join(
        Path(__file__).with_name(file).read_text() for file in ("common.cuh", f"{name}.cu")
    )
    cache = Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton" / "cache"))
    path = cache / f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:32]}.cubin"
    if not path.exists():
        program = _checked(
            *nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])
        )
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), OPTIONS)
        if failed:
            log = b" " * _checked(*nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise StartupError(f"cannot build {name}.cu: {log.decode()}")
        code = b" " * _checked(*nvrtc.nvrtcGetCUBINSize(program))
        _checked(*nvrtc.nvrtcGetCUBIN(program, code))
        cache.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(code)
        partial.replace(path)
    return path.read_bytes()


class Kernel:
    """Launched early, like the Triton kernels: it must wait for the kernel before it by itself."""

    def __init__(self, name: str, constants: dict[str, int]) -> None:
        from cuda.bindings import driver

        self.driver = driver
        module = _checked(*driver.cuModuleLoadData(build(name, constants)))
        self.function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(*driver.cuFuncSetAttribute(self.function, limit, MOST_SHARED_BYTES))

    def __call__(self, grid: tuple[int, int], threads: int, shared_bytes: int, *args: Any) -> None:
        """Arguments are tensors, None for a null pointer, 32-bit numbers, and the driver's own structures."""
        config, early = self.driver.CUlaunchConfig(), self.driver.CUlaunchAttribute()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = (
            shared_bytes,
            torch.cuda.current_stream().cuda_stream,
        )
        early.id = (
            self.driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
        values = tuple(
            arg.data_ptr() if type(arg) is Tensor else 0 if arg is None else arg for arg in args
        )
        types = tuple(C_TYPES.get(type(arg)) for arg in args)
        _checked(*self.driver.cuLaunchKernelEx(config, self.function, (values, types), 0))


@functools.cache
def kernel(name: str, **constants: int) -> Kernel:
    return Kernel(name, constants)


@functools.lru_cache(maxsize=4096)
def boxes(address: int, rows: int, row_bytes: int, height: int) -> Any:
    """A matrix of bytes as the copy engine sees it: swizzled boxes of `height` rows and 128 bytes."""
    from cuda.bindings import driver as d

    extent = [d.cuuint64_t(row_bytes), d.cuuint64_t(rows)]
    return _checked(*d.cuTensorMapEncodeTiled(
        d.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, address, extent, extent[:1],
        [d.cuuint32_t(128), d.cuuint32_t(height)], [d.cuuint32_t(1)] * 2,
        d.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE, d.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        d.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        d.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    ))  # fmt: skip


@functools.cache
def multiprocessors() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


def even_share(units: int) -> int:
    """The fewest blocks that finish `units` in as few turns as one on each multiprocessor would."""
    turns = -(-units // multiprocessors())
    return -(-units // turns)
