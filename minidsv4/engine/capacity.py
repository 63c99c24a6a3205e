"""How large the KV pool is."""

import os
from dataclasses import dataclass

import torch

from minidsv4.configs.options import EngineOptions
from minidsv4.errors import StartupError
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.translator import Space

CPU_CACHE_BYTES = 4 << 30
GPU_HEADROOM_BYTES = 3 << 29  # for the graphs, the sampler and fragmentation


@dataclass(frozen=True)
class Load:
    """The most that runs at once."""

    requests: int
    rows: int
    length: int
    block: int  # proposals per request


def choose_load(options: EngineOptions, device: torch.device, positions: int, block: int) -> Load:
    requests, rows = (128, 8192) if device.type == "cuda" else (32, 1024)
    rows = options.max_num_batched_tokens or max(rows, options.max_num_seqs or 0)
    length = options.max_model_len or min(positions, options.kv_cache_tokens or positions)
    return Load(min(options.max_num_seqs or requests, rows), rows, length, block)


def spare_bytes(options: EngineOptions, device: torch.device) -> int:
    """Call this after the largest step has run, while the allocator still holds its temporaries."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * options.gpu_memory_utilization) - torch.cuda.memory_reserved()
    return min(free, allowed) - GPU_HEADROOM_BYTES


def choose_pages(options: EngineOptions, load: Load, probe: BaseSWAKVPool, budget: int) -> dict[Space, int]:
    """Window pages for every request and for two steps in flight come first.

    Of the rest a third holds window pages that slid out, without which a cached prefix is of no use.
    """
    size, full_bytes, window_bytes = probe.page_size, probe.page_bytes(Space.FULL), probe.page_bytes(Space.WINDOW)
    window = load.requests * ((probe.look_back + 2 * (load.block + 1)) // size + 2) + 2 * -(-load.rows // size)
    share = 0.5 if window_bytes and options.enable_prefix_caching else 0.0
    if options.kv_cache_tokens:
        affordable = full = options.kv_cache_tokens // size
    else:
        affordable = int((budget - window * window_bytes) / (1 + share) / full_bytes)
        affordable = max(affordable, budget // (full_bytes + window_bytes), 0)
        full = min(affordable, load.requests * -(-load.length // size))
    if full * size < (needed := options.max_model_len or 2):
        flag = "--kv-cache-tokens" if options.kv_cache_tokens else "--gpu-memory-utilization or set --kv-cache-tokens"
        raise StartupError(
            f"the KV pool holds {full * size} tokens in pages of {size}, too few for one request of {needed}: "
            f"raise {flag}" + (", or lower --max-model-len" if options.max_model_len else "")
        )
    window = min(window + int(affordable * full_bytes * share / max(window_bytes, 1)), full)
    total = full * full_bytes + window * window_bytes
    # A GPU's allocator says so itself. A CPU's may hand out memory that is not there.
    if probe.translator.tables.is_cpu and total > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise StartupError(f"a KV pool of {total / 2**30:.0f} GiB does not fit in memory: lower --kv-cache-tokens")
    return {Space.FULL: full, Space.WINDOW: window}
