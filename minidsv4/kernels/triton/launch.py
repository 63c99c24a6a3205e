# mypy: allow-untyped-defs, allow-incomplete-defs
"""How every Triton kernel starts.

From Hopper on, kernels use programmatic dependent launch (PDL): a kernel starts while the one
before it still runs, and waits for it on the GPU. That hides most of the gap between the hundreds
of small kernels of a decode step, and lets each load its weights during that wait.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from minidsv4.errors import StartupError
from minidsv4.kernels.gpu import current_gpu, describe_gpu

USE_PDL = tl.constexpr(current_gpu().has_pdl)
PROGRAMS_TO_FILL_GPU = 256  # about two for each SM of a large GPU


def check_shared_memory(*, metadata: dict[str, Any], **_: Any) -> None:
    """Triton itself checks a kernel only against the real device."""
    limit = current_gpu().shared_bytes
    if metadata["shared"] > limit:
        raise StartupError(
            f"{metadata['name']} needs {metadata['shared']:,} bytes of shared memory, "
            f"but {describe_gpu()} has {limit:,}"
        )


if current_gpu().is_imitated:
    # Triton then chooses that architecture's instructions, and assembles them for the real one.
    triton.knobs.runtime.override_arch = f"sm{current_gpu().capability}"
    triton.knobs.compilation.listener = check_shared_memory


def launch(
    kernel: Any, grid: tuple[int, ...], num_warps: int = 4, num_stages: int = 3, **arguments: Any
) -> None:
    """Launch a kernel, given all of its arguments by name and in its order.

    They are handed on by position: Triton takes microseconds to bind as many keywords, and an eager
    step is bound by the host.
    """
    assert list(arguments) == kernel.arg_names
    kernel.run(
        *arguments.values(),
        grid=grid,
        warmup=False,
        num_warps=num_warps,
        num_stages=num_stages,
        launch_pdl=USE_PDL.value,
    )


@triton.jit
def pdl_wait():
    """Let the next kernel start, and wait for the earlier ones. Before this, read only weights."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def pdl_wait_then_launch_dependents():
    """As `pdl_wait`, but the next kernel starts only once all kernels before this one have ended.

    Every GEMM starts so, and `Routing.gemms_since_routing` relies on it.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
