"""How large the KV pool is."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.loading import Loaded
from minidsv4.errors import StartupError
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout
from minidsv4.mem_cache.translator import KVIndexTranslator, Space

CPU_CACHE_BYTES = 4 << 30
GPU_HEADROOM_BYTES = 3 << 29  # for the graphs, the sampler and fragmentation


@dataclass(frozen=True)
class Load:
    """The most that runs at once."""

    requests: int
    rows: int
    length: int
    block: int  # proposals per request


class Room(NamedTuple):
    pages: dict[Space, int]
    tokens: int  # the longest context that they hold


def choose_load(options: EngineOptions, device: torch.device, loaded: Loaded) -> Load:
    requests, rows = (32, 1024) if device.type == "cpu" else (128, 8192)
    positions, block = (
        loaded.config.max_position_embeddings,
        loaded.drafter.block if loaded.drafter else 0,
    )
    rows = options.max_num_batched_tokens or max(rows, options.max_num_seqs or 0)
    length = options.max_model_len or min(positions, options.kv_cache_tokens or positions)
    return Load(min(options.max_num_seqs or requests, rows), rows, length, block)


def probe_pool(
    options: EngineOptions, loaded: Loaded, load: Load, device: torch.device
) -> BaseSWAKVPool:
    """The model's pool with only the sink's pages, and with the page tables."""
    # Two steps in flight can run past the length limit, and a rehearsal needs positions for all its rows.
    positions = max(load.length, load.rows) + 3 * (load.block + 1)
    size = options.block_size or math.lcm(16, loaded.config.page_multiple)
    translator, rounded = (
        KVIndexTranslator(size, load.requests, positions, device),
        options.kv_cache_dtype == "auto",
    )
    pool = loaded.pool(
        PoolLayout(
            translator,
            dict.fromkeys(Space, 0),
            loaded.cache_dtype,
            rounded,
            options.kv_pool != "static",
        )
    )
    if options.kv_pool == "unified" and not pool.unified:
        raise StartupError(
            "--kv-pool unified needs a model whose full and window pages are alike, as in gpt-oss"
        )
    return pool


def host_memory() -> int:
    """The machine's, or the container's if that is less."""
    physical, limit = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        Path("/sys/fs/cgroup/memory.max"),
    )
    return (
        min(physical, int(text))
        if limit.exists() and (text := limit.read_text().strip()).isdigit()
        else physical
    )


def spare_bytes(options: EngineOptions, device: torch.device) -> int:
    """Call this after the largest step has run, while the allocator still holds its temporaries."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * options.gpu_memory_utilization) - torch.cuda.memory_reserved()
    return min(free, allowed) - GPU_HEADROOM_BYTES


def choose_room(options: EngineOptions, load: Load, probe: BaseSWAKVPool, budget: int) -> Room:
    """In a static pool, window pages for every request and for two steps in flight come first.

    Of the rest a third holds window pages that slid out, without which a cached prefix is of no use.
    """
    size, full_bytes, window_bytes = (
        probe.page_size,
        probe.page_bytes(Space.FULL),
        probe.page_bytes(Space.WINDOW),
    )
    each, chunk = (probe.look_back + 2 * (load.block + 1)) // size + 2, -(-load.rows // size)
    window, most = load.requests * each + 2 * chunk, load.requests * -(-load.length // size)
    share = 0.5 if window_bytes and options.enable_prefix_caching else 0.0
    if options.kv_cache_tokens:
        affordable = full = options.kv_cache_tokens // size
    else:
        affordable = int((budget - window * window_bytes) / (1 + share) / max(full_bytes, 1))
        affordable = max(affordable, budget // (full_bytes + window_bytes), 0)
        full = min(affordable, most)
    window = min(window + int(affordable * full_bytes * share / max(window_bytes, 1)), full)
    pages, total = (
        {Space.FULL: full, Space.WINDOW: window},
        full * full_bytes + window * window_bytes,
    )
    if probe.unified:  # the same memory, of which one request alone needs little for its window
        pages = dict.fromkeys(Space, full + window)
        full = full if options.kv_cache_tokens else max(full, full + window - each - chunk - 1)
    if full * size < (needed := options.max_model_len or 2):
        flag = (
            "--kv-cache-tokens"
            if options.kv_cache_tokens
            else "--gpu-memory-utilization or set --kv-cache-tokens"
        )
        raise StartupError(
            f"the KV pool holds {full * size} tokens in pages of {size}, too few for one request of {needed}: "
            f"raise {flag}" + (", or lower --max-model-len" if options.max_model_len else "")
        )
    # A GPU's allocator says so itself. A CPU's may hand out memory that is not there.
    if probe.translator.tables.is_cpu and total > host_memory():
        raise StartupError(
            f"a KV pool of {total / 2**30:.0f} GiB does not fit in memory: lower --kv-cache-tokens"
        )
    return Room(pages, full * size)
