"""What `--expert-cache-share` and `--gpu-memory` mean in bytes and in the engine's options."""

import torch

from minidsv4.bench.geometry import BENCH_OPTIONS
from minidsv4.bench.results import Results
from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.startup.loading import load_model
from minidsv4.errors import StartupError
from minidsv4.model.footprint import find_all
from minidsv4.model.layers.moe import MoE

GIB = 2**30


def expert_layers(model: str) -> list[MoE]:
    """On the meta device, so only their sizes."""
    options = EngineOptions(model=model, **BENCH_OPTIONS)
    config = checked_config(options)
    loaded = load_model(options, config, torch.device("meta"), TensorParallelGroup())
    layers = find_all(loaded.model, MoE)
    if not layers:
        raise StartupError("the model has no experts to keep in host memory")
    return layers


def expert_cache_gib(model: str, share: float) -> float:
    layers = expert_layers(model)
    return share * sum(len(layer.router.gate) * layer.expert_bytes for layer in layers) / GIB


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
