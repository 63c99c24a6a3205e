"""Builds a `.cu` file with NVRTC, which comes with PyTorch, so that no CUDA toolkit is needed."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from minidsv4.errors import StartupError

SOURCE_DIR = Path(__file__).parent
OPTIONS = [
    b"--gpu-architecture=sm_90a",
    b"--std=c++17",
    b"--device-as-default-execution-space",
    b"--use_fast_math",
]

# How `EXPORT_TO_HOST(name, value)` of common.cuh comes out in the PTX. Reading it there, and not
# from the loaded module, takes no copy from the device, which a stream capture would forbid.
EXPORT_IN_PTX = re.compile(rb"\.u32 exported_(\w+) = (\d+);")


class CompiledKernel(msgspec.Struct, frozen=True):
    """The machine code, and what the source exports about how to launch it."""

    cubin: bytes
    num_threads: int
    shared_bytes: int  # of dynamic shared memory
    shared_bytes_per_tile: int = 0  # more of it, for each entry of a GEMM's list of row tiles


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which returns (status,) or (status, value)."""
    if result[0]:
        raise RuntimeError(f"CUDA failed: {result[0]!r}")
    return result[1] if len(result) > 1 else None


def build(name: str, constants: dict[str, int]) -> CompiledKernel:
    """`name`.cu, with each constant as a `constexpr int`. It is kept in Triton's compile cache."""
    from cuda.bindings import nvrtc

    lines = [f"constexpr int {key} = {int(value)};" for key, value in constants.items()]
    lines += ["#line 1", (SOURCE_DIR / f"{name}.cu").read_text()]
    source = "\n".join(lines).encode()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(SOURCE_DIR.glob("*.cuh"))}

    status, *version = nvrtc.nvrtcVersion()
    checked((status,))
    key = hashlib.sha256(repr((source, headers, OPTIONS, version)).encode()).hexdigest()[:32]
    cache_dir = Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton" / "cache"))
    path = cache_dir / f"{name}-{key}.msgpack"
    if path.exists():
        return msgspec.msgpack.decode(path.read_bytes(), type=CompiledKernel)

    compiled = _compile(f"{name}.cu", source, headers)
    cache_dir.mkdir(parents=True, exist_ok=True)
    # Several ranks may build the same kernel at once, and none may read half a file.
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(msgspec.msgpack.encode(compiled))
    partial.replace(path)
    return compiled


def _compile(filename: str, source: bytes, headers: dict[bytes, bytes]) -> CompiledKernel:
    from cuda.bindings import nvrtc

    program = checked(
        nvrtc.nvrtcCreateProgram(
            source, filename.encode(), len(headers), list(headers.values()), list(headers)
        )
    )

    def read_output(get_size: Any, get_bytes: Any) -> bytes:
        buffer = b" " * checked(get_size(program))
        checked(get_bytes(program, buffer))
        return buffer

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), OPTIONS)
        if failed:
            log = read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise StartupError(f"cannot build {filename}: {log.decode()}")
        cubin = read_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = read_output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    exports = {name.decode(): int(value) for name, value in EXPORT_IN_PTX.findall(ptx)}
    return CompiledKernel(cubin, **exports)
