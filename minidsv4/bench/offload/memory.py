"""What `--expert-cache-share` and `--gpu-memory` mean in bytes and in the engine's options."""

import torch

from minidsv4.bench.geometry import BENCH_OPTIONS
from minidsv4.bench.results import Results
from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.startup.capacity import GIB
from minidsv4.engine.startup.plan import Plan, resident_plan, smallest_layout
from minidsv4.errors import StartupError


def benchmark_plan(model: str) -> Plan:
    """With every expert resident."""
    options = EngineOptions(model=model, **BENCH_OPTIONS)
    plan = resident_plan(options, checked_config(options))
    if not plan.expert_layers:
        raise StartupError("the model has no experts to keep in host memory")
    return plan


def expert_cache_gib(model: str, share: float) -> float:
    layout = smallest_layout(benchmark_plan(model))
    return share * layout.num_experts * layout.expert_bytes / GIB


class GpuMemoryLimit:
    """Makes this process live on a smaller GPU. It must be alone on the real one."""

    def __init__(self, gib: float) -> None:
        _, total_bytes = torch.cuda.mem_get_info()
        self.num_bytes = int(gib * GIB)
        self.share = self.num_bytes / total_bytes
        allocator_bytes = self.num_bytes - _bytes_outside_allocator()
        if self.share > 1 or allocator_bytes <= 0:
            raise StartupError(f"--gpu-memory: this GPU cannot be limited to {gib:g} GiB")
        torch.cuda.set_per_process_memory_fraction(allocator_bytes / total_bytes)

    @property
    def gpu_memory_utilization(self) -> float:
        """The engine's default, of the smaller GPU."""
        return EngineOptions().gpu_memory_utilization * self.share

    def report_peak(self, results: Results) -> None:
        """Call this while the engine lives, since its graphs and kernels take memory too."""
        peak_bytes = torch.cuda.max_memory_reserved() + _bytes_outside_allocator()
        results.peak_gpu_bytes = peak_bytes
        results.save()
        limit = f"{self.num_bytes / GIB:.2f} GiB"
        print(f"peak GPU memory: {peak_bytes / GIB:.2f} GiB of {limit} allowed", flush=True)
        if peak_bytes > self.num_bytes:
            results.fail("--gpu-memory", f"the process took more than {limit}")


def _bytes_outside_allocator() -> int:
    """CUDA's context, the kernels and the graphs."""
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return total_bytes - free_bytes - torch.cuda.memory_reserved()
