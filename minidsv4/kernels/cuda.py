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

MOST_SHARED_BYTES = 227 * 1024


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
    source += "".join(Path(__file__).with_name(file).read_text() for file in ("common.cuh", f"{name}.cu"))
    cache = Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton" / "cache"))
    path = cache / f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:32]}.cubin"
    if not path.exists():
        program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
        (failed,) = nvrtc.nvrtcCompileProgram(program, 2, [b"--gpu-architecture=sm_90a", b"--std=c++17"])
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

    def __call__(
        self, grid: tuple[int, int], threads: int, shared_bytes: int, cluster: int, *args: Tensor | float | None
    ) -> None:
        """`cluster` blocks along x can read each other's shared memory. An int is passed in 32 bits."""
        config, ids = self.driver.CUlaunchConfig(), self.driver.CUlaunchAttributeID
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, torch.cuda.current_stream().cuda_stream
        early, together = self.driver.CUlaunchAttribute(), self.driver.CUlaunchAttribute()
        early.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        together.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        together.value.clusterDim.x, together.value.clusterDim.y, together.value.clusterDim.z = cluster, 1, 1
        config.attrs, config.numAttrs = [early, together], 2 if cluster > 1 else 1
        values = tuple(arg.data_ptr() if isinstance(arg, Tensor) else 0 if arg is None else arg for arg in args)
        types = tuple({int: ctypes.c_int, float: ctypes.c_float}.get(type(arg), ctypes.c_void_p) for arg in args)
        _checked(*self.driver.cuLaunchKernelEx(config, self.function, (values, types), 0))


@functools.cache
def kernel(name: str, **constants: int) -> Kernel:
    return Kernel(name, constants)
