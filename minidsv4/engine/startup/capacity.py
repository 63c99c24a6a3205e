"""How much runs at once, and how large the KV pool is."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.graphs import GRAPH_SIZES
from minidsv4.engine.startup.loading import LoadedModel, choose_max_rows, choose_page_size
from minidsv4.errors import StartupError
from minidsv4.kernels.sizes import cdiv
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout
from minidsv4.mem_cache.translator import KVIndexTranslator, Space

GIB = 2**30
CPU_CACHE_BYTES = 4 * GIB
GPU_HEADROOM_BYTES = 3 * GIB // 2  # for the graphs' results, the sampler and fragmentation
# By default, so many requests run on a GPU. Each has a row as long as the model's context in the
# device's tables, so there are fewer if those would hold more than TABLE_POSITIONS.
MIN_GPU_REQUESTS = 128
MAX_GPU_REQUESTS = 512
TABLE_POSITIONS = 1 << 27
# A cached prefix is of no use without its window, so window pages that slid out get this many
# bytes for each byte of full pages.
CACHED_WINDOW_SHARE = 0.5
# With an expert cache the link is the limit. More requests would only take memory from the cache,
# and so would graphs for larger steps, whose misses take far longer than their launches.
OFFLOADED_REQUESTS = 32
OFFLOADED_GRAPH_ROWS = 512


@dataclass(frozen=True)
class Capacity:
    """The most that runs at once."""

    max_requests: int
    max_rows: int
    max_model_len: int
    draft_block_size: int  # 0 without DSpark
    max_graph_rows: int = 0  # 0 without graphs


@dataclass(frozen=True)
class PoolSize:
    num_pages: dict[Space, int]
    max_tokens: int  # the longest context that they hold
    num_bytes: int


def choose_capacity(options: EngineOptions, device: torch.device, loaded: LoadedModel) -> Capacity:
    on_cpu = device.type == "cpu"
    max_positions = loaded.config.max_position_embeddings
    gpu_requests = min(max(TABLE_POSITIONS // max_positions, MIN_GPU_REQUESTS), MAX_GPU_REQUESTS)
    default_requests = 32 if on_cpu else gpu_requests
    graph_rows = GRAPH_SIZES[-1]
    if options.expert_cache_gib:
        default_requests = OFFLOADED_REQUESTS
        graph_rows = OFFLOADED_GRAPH_ROWS
    max_rows = choose_max_rows(options, device)
    default_len = min(max_positions, options.kv_cache_tokens or max_positions)
    return Capacity(
        max_requests=min(options.max_num_seqs or default_requests, max_rows),
        max_rows=max_rows,
        max_model_len=options.max_model_len or default_len,
        draft_block_size=loaded.drafter.block_size if loaded.drafter else 0,
        max_graph_rows=0 if on_cpu or options.enforce_eager else min(graph_rows, max_rows),
    )


def create_probe_pool(
    options: EngineOptions, loaded: LoadedModel, capacity: Capacity, device: torch.device
) -> BaseSWAKVPool:
    """The model's pool with only the sink's pages, but with the real page tables.

    It tells what a page costs, and lets the largest step run before the real pool is sized.
    """
    # A dummy step needs positions for all its rows, and steps in flight can pass the length limit.
    overshoot = 3 * (capacity.draft_block_size + 1)
    max_positions = max(capacity.max_model_len, capacity.max_rows) + overshoot
    page_size = choose_page_size(options, loaded.config)
    layout = PoolLayout(
        translator=KVIndexTranslator(page_size, capacity.max_requests, max_positions, device),
        num_pages=dict.fromkeys(Space, 0),
        dtype=loaded.cache_dtype,
        quantized=options.kv_cache_dtype == "auto",
        may_unify=options.kv_pool != "static",
    )
    pool = loaded.create_pool(layout)
    if options.kv_pool == "unified" and not pool.unified:
        raise StartupError(
            "--kv-pool unified needs a model whose full and window pages are alike, as in gpt-oss"
        )
    return pool


def host_memory_bytes() -> int:
    """The machine's, or the container's if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    return min(physical, int(limit)) if limit.isdigit() else physical


def equivalent_gpu_bytes(options: EngineOptions) -> int:
    """The size of an empty GPU with as much room as this one, of which a part may be in use."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    # A KV pool of a given size is not held to the share.
    usable_bytes = free if options.kv_cache_tokens else max(_unused_share_bytes(options), 0)
    empty_gpu_bytes = int(usable_bytes / options.gpu_memory_utilization)
    return min(total, empty_gpu_bytes)


def _unused_share_bytes(options: EngineOptions) -> int:
    """What this process may still take of its share of the GPU."""
    free, total = torch.cuda.mem_get_info()
    share_bytes = int(total * options.gpu_memory_utilization)
    return min(free, share_bytes - torch.cuda.memory_reserved())


def spare_bytes(options: EngineOptions, capacity: Capacity, device: torch.device) -> int:
    """Call this after the largest step has run, while the allocator still holds its temporaries."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    # Eager steps cannot use the graphs' memory, so those need as much again for each row.
    temporary_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    graph_bytes = temporary_bytes * capacity.max_graph_rows // capacity.max_rows
    return _unused_share_bytes(options) - graph_bytes - GPU_HEADROOM_BYTES


def choose_pool_size(
    options: EngineOptions, capacity: Capacity, probe: BaseSWAKVPool, budget_bytes: int
) -> PoolSize:
    """Window pages for every request, and for two steps in flight, come first."""
    page_size = probe.page_size
    full_bytes = probe.page_bytes(Space.FULL)
    window_bytes = probe.page_bytes(Space.WINDOW)
    window_positions = probe.look_back + 2 * (capacity.draft_block_size + 1)
    pages_per_window = window_positions // page_size + 2  # both its ends may lie inside a page
    pages_per_chunk = cdiv(capacity.max_rows, page_size)
    working_pages = capacity.max_requests * pages_per_window + 2 * pages_per_chunk
    cached_share = CACHED_WINDOW_SHARE if window_bytes and options.enable_prefix_caching else 0.0

    if options.kv_cache_tokens:
        affordable = options.kv_cache_tokens // page_size
        num_full = affordable
    else:
        remaining_bytes = budget_bytes - working_pages * window_bytes
        affordable = int(remaining_bytes / (1 + cached_share) / max(full_bytes, 1))
        # If the budget is too small for that, fewer requests run: give both spaces as many pages.
        affordable = max(affordable, budget_bytes // (full_bytes + window_bytes), 0)
        most_usable = capacity.max_requests * cdiv(capacity.max_model_len, page_size)
        num_full = min(affordable, most_usable)
    cached_pages = int(affordable * full_bytes * cached_share / max(window_bytes, 1))
    num_window = min(working_pages + cached_pages, num_full)

    num_pages = {Space.FULL: num_full, Space.WINDOW: num_window}
    context_pages = num_full
    if probe.unified:
        num_pages = dict.fromkeys(Space, num_full + num_window)
        if not options.kv_cache_tokens:  # a request that runs alone needs little for its window
            for_window = pages_per_window + pages_per_chunk + 1
            context_pages = max(num_full, num_full + num_window - for_window)
    total_bytes = num_full * full_bytes + num_window * window_bytes
    size = PoolSize(num_pages, context_pages * page_size, total_bytes)
    _check_holds_a_request(options, size, page_size)

    # A GPU's allocator says so itself. A CPU's may hand out memory that is not there.
    if probe.translator.device.type == "cpu" and total_bytes > host_memory_bytes():
        raise StartupError(
            f"a KV pool of {total_bytes / GIB:.0f} GiB does not fit in memory: "
            "lower --kv-cache-tokens"
        )
    return size


def _check_holds_a_request(options: EngineOptions, size: PoolSize, page_size: int) -> None:
    needed = options.max_model_len or 2
    if size.max_tokens >= needed:
        return
    remedy = "raise --gpu-memory-utilization or set --kv-cache-tokens"
    if options.kv_cache_tokens:
        remedy = "raise --kv-cache-tokens"
    if options.max_model_len:
        remedy += ", or lower --max-model-len"
    raise StartupError(
        f"the KV pool holds {size.max_tokens} tokens in pages of {page_size}, "
        f"too few for one request of {needed}: {remedy}"
    )
