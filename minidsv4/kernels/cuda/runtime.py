"""Loads and launches the kernels through the CUDA driver API."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from minidsv4.kernels.cuda.compiler import build, checked

TMA_BOX_BYTES = 128  # of a row: the width of TMA's 128-byte swizzle

# A type that is not here is one of the driver's structures, which cuda-bindings passes by itself.
C_TYPES = {
    int: ctypes.c_int,
    float: ctypes.c_float,
    Tensor: ctypes.c_void_p,
    type(None): ctypes.c_void_p,
}


class Kernel:
    """Always launched with PDL, like the Triton kernels.

    So it must run `griddepcontrol.wait` before it reads what earlier kernels wrote.
    """

    def __init__(self, name: str, constants: dict[str, int]) -> None:
        from cuda.bindings import driver

        self.driver = driver
        self.compiled = build(name, constants)
        module = checked(driver.cuModuleLoadData(self.compiled.cubin))
        self.function = checked(driver.cuModuleGetFunction(module, name.encode()))

        # A kernel must opt in to more than 48 KiB of shared memory.
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        limit = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        device = checked(driver.cuCtxGetDevice())
        max_shared_bytes = checked(driver.cuDeviceGetAttribute(limit, device))
        checked(driver.cuFuncSetAttribute(self.function, attribute, max_shared_bytes))

        attribute_ids = driver.CUlaunchAttributeID
        self.pdl = driver.CUlaunchAttribute()
        self.pdl.id = attribute_ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self.pdl.value.programmaticStreamSerializationAllowed = 1

    def launch(self, grid: tuple[int, int], args: tuple[Any, ...], max_tiles: int = 0) -> None:
        """On the current stream, with room in shared memory for a list of `max_tiles` row tiles.

        `args` are tensors, None for a null pointer, 32-bit numbers and tensor maps.
        """
        compiled = self.compiled
        config = self.driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = compiled.num_threads, 1, 1
        config.sharedMemBytes = compiled.shared_bytes + max_tiles * compiled.shared_bytes_per_tile
        config.hStream = torch.cuda.current_stream().cuda_stream
        config.attrs = [self.pdl]
        config.numAttrs = 1

        values = []
        types = []
        for arg in args:
            kind = type(arg)
            types.append(C_TYPES.get(kind))
            if kind is Tensor:
                values.append(arg.data_ptr())
            else:
                values.append(0 if arg is None else arg)
        params = (tuple(values), tuple(types))
        checked(self.driver.cuLaunchKernelEx(config, self.function, params, 0))


@functools.cache
def load_kernel(name: str, **constants: int) -> Kernel:
    """The kernel `name` of `name`.cu, specialised for the constants."""
    return Kernel(name, constants)


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, num_rows: int, row_bytes: int, box_rows: int) -> Any:
    """A TMA tensor map of a uint8 [num_rows, row_bytes], in boxes of [box_rows, TMA_BOX_BYTES]."""
    from cuda.bindings import driver

    # TMA lists the innermost dimension first, and leaves its stride out.
    shape = [driver.cuuint64_t(row_bytes), driver.cuuint64_t(num_rows)]
    strides = [driver.cuuint64_t(row_bytes)]
    box_shape = [driver.cuuint32_t(TMA_BOX_BYTES), driver.cuuint32_t(box_rows)]
    element_strides = [driver.cuuint32_t(1), driver.cuuint32_t(1)]
    result = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(shape),
        address,
        shape,
        strides,
        box_shape,
        element_strides,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return checked(result)
