"""Where a model's weights go, from its config alone: the loader itself runs, on the meta device."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.startup.capacity import (
    GIB,
    GPU_HEADROOM_BYTES,
    PoolSize,
    choose_capacity,
    choose_pool_size,
    create_probe_pool,
    host_memory_bytes,
)
from minidsv4.engine.startup.cluster import num_local_ranks
from minidsv4.engine.startup.loading import LoadedModel, choose_page_size, load_model
from minidsv4.errors import StartupError
from minidsv4.kernels.ops.indexer import MAX_SCORES
from minidsv4.model.footprint import find_all, held_bytes
from minidsv4.model.layers.indexer import Indexer
from minidsv4.model.layers.moe import MoE
from minidsv4.offload.expert_cache import ExpertCacheLayout

META = torch.device("meta")
# What the allocator holds of a step's temporaries, for each row: measured on the benchmark models.
STEP_BYTES_PER_HIDDEN_CHANNEL = 60
STEP_BYTES_PER_QUERY_CHANNEL = 5
# An indexer's scores and their shortlist do not shrink with the step.
INDEXER_WORKSPACE_BYTES = MAX_SCORES * (torch.float32.itemsize + torch.int32.itemsize)
# From so many rows on, that workspace fits into what other temporaries have freed.
MIN_ROWS_TO_HIDE_INDEXER = 8192
HOST_SHARE = 0.9  # of the host's memory, which weights may take
ENGRAM_GPU_SHARE = 0.1  # larger tables leave the GPU

# With an expert cache, every chunk of a prefill copies nearly all uncached experts. So the chunk is
# the largest of these whose temporaries stay within their share, and leave room for a cache.
CHUNK_SIZES = (32768, 16384, 8192, 4096, 2048, 1024)
CHUNK_SHARE = 1 / 7  # of the usable GPU memory
# The KV pool gets room for one request, and this share, which also covers the estimates' errors.
KV_SHARE = 1 / 24
MIN_KV_SHARE_BYTES = GIB
MIN_CONTEXT = 32768  # of that request, without --max-model-len


@dataclass(frozen=True)
class Plan:
    """For the rank that holds most."""

    options: EngineOptions  # with what the plan chose
    model: LoadedModel  # only its shapes, with every expert resident
    experts: ExpertCacheLayout | None  # None if they are resident

    @property
    def engram_bytes(self) -> int:
        return self.model.config.engram_table_bytes // self.options.tensor_parallel_size

    @property
    def expert_layers(self) -> list[MoE]:
        return find_all([self.model.model, self.model.drafter], MoE)

    @property
    def weight_bytes(self) -> int:
        """On the device, with the expert cache."""
        total = held_bytes([self.model.model, self.model.drafter])
        if self.options.engram_memory != "gpu":
            total -= self.engram_bytes
        if self.experts:
            stacks = [(moe.routed.gate_up, moe.routed.down) for moe in self.expert_layers]
            total += self.experts.cache_bytes - held_bytes(stacks)
        return total

    @property
    def host_bytes(self) -> int:
        engram_bytes = self.engram_bytes if self.options.engram_memory == "host" else 0
        return engram_bytes + (self.experts.host_bytes if self.experts else 0)

    @property
    def needed_host_gib(self) -> int:
        """For all ranks, with the share that weights may not take."""
        return math.ceil(self.host_bytes * self.options.tensor_parallel_size / HOST_SHARE / GIB)

    @property
    def bytes_per_row(self) -> int:
        config = self.model.config
        num_heads = config.num_attention_heads // self.options.tensor_parallel_size
        query_bytes = STEP_BYTES_PER_QUERY_CHANNEL * num_heads * config.head_dim
        return STEP_BYTES_PER_HIDDEN_CHANNEL * config.hidden_size + query_bytes

    @property
    def step_bytes(self) -> int:
        """An estimate: the largest step's temporaries, the graphs, and the requests' tables."""
        capacity = choose_capacity(self.options, META, self.model)
        probe = create_probe_pool(self.options, self.model, capacity, META)
        page_tables = probe.translator.page_tables
        token_table_bytes = page_tables[0].nbytes * probe.page_size
        num_rows = capacity.max_rows + capacity.max_graph_rows  # the graphs have their own
        temporary_bytes = num_rows * self.bytes_per_row
        if capacity.max_rows < MIN_ROWS_TO_HIDE_INDEXER and find_all(self.model.model, Indexer):
            temporary_bytes += INDEXER_WORKSPACE_BYTES
        return temporary_bytes + GPU_HEADROOM_BYTES + page_tables.nbytes + token_table_bytes

    def spare_bytes(self, gpu_bytes: float) -> int:
        usable_bytes = int(gpu_bytes * self.options.gpu_memory_utilization)
        return usable_bytes - self.weight_bytes - self.step_bytes

    def cache_tokens(self, gpu_bytes: float) -> int:
        """Of the KV pool. Raises StartupError if it cannot hold a request."""
        return _pool_size(self.options, self.model, self.spare_bytes(gpu_bytes)).max_tokens

    def with_options(self, **changes: Any) -> "Plan":
        return replace(self, options=self.options.model_copy(update=changes))


def make_plan(
    options: EngineOptions, config: ModelConfig, gpu_bytes: float, host_bytes: float = math.inf
) -> Plan:
    """Or a StartupError with the sizes. `host_bytes` is that of all ranks together."""
    try:
        return fit_plan(resident_plan(options, config), gpu_bytes, host_bytes)
    except StartupError as error:
        raise StartupError(
            f"{error}{_more_ranks(options, config, gpu_bytes, host_bytes)}"
        ) from None


def resident_plan(options: EngineOptions, config: ModelConfig) -> Plan:
    world_size = options.tensor_parallel_size
    last_rank = TensorParallelGroup(world_size - 1, world_size)
    all_on_gpu = options.model_copy(update={"engram_memory": "gpu"})
    return Plan(options, load_model(all_on_gpu, config, META, last_rank), experts=None)


def fit_plan(resident: Plan, gpu_bytes: float, host_bytes: float) -> Plan:
    """Only what does not fit leaves the GPU, and likewise the host's memory."""
    options = resident.options
    plan = resident
    if options.engram_memory == "auto":
        is_large = plan.engram_bytes > ENGRAM_GPU_SHARE * gpu_bytes
        plan = plan.with_options(engram_memory="host" if is_large else "gpu")

    usable_share = 1 if options.kv_cache_tokens else options.gpu_memory_utilization
    fits = plan.weight_bytes + plan.step_bytes <= gpu_bytes * usable_share
    if options.expert_cache_gib or (not fits and plan.expert_layers):
        plan = _with_expert_cache(plan, gpu_bytes)
    elif not fits:
        raise _does_not_fit_gpu(plan, gpu_bytes, pool_bytes=0)
    return _fit_host(plan, host_bytes, may_use_disk=options.engram_memory == "auto")


def make_cpu_plan(options: EngineOptions, config: ModelConfig, host_bytes: float) -> Plan:
    """On a CPU an expert cache saves nothing, but runs the same policy if it is asked for."""
    plan = resident_plan(options, config)
    if options.engram_memory == "auto":
        plan = plan.with_options(engram_memory="gpu")  # that is, among the other weights
    if options.expert_cache_gib:
        plan = _fit_host(
            replace(plan, experts=smallest_layout(plan)), host_bytes, may_use_disk=False
        )
    needed_bytes = (plan.weight_bytes + plan.host_bytes) * num_local_ranks(options)
    if needed_bytes > host_memory_bytes():
        raise StartupError(
            f"the model needs {needed_bytes / GIB:.0f} GiB of host memory, "
            f"but there are {host_memory_bytes() / GIB:.0f}"
        )
    return plan


def smallest_layout(plan: Plan) -> ExpertCacheLayout:
    """With the fewest slots that would do, or those that the user asked for."""
    loaded = plan.model
    layers = plan.expert_layers
    if not layers:
        raise StartupError("--expert-cache-gib: the model has no routed experts")
    experts_per_layer = tuple(len(layer.router.local_experts) for layer in layers)
    layout = ExpertCacheLayout(
        template=layers[0].routed,
        experts_per_layer=experts_per_layer,
        num_model_layers=loaded.config.num_hidden_layers,
        cut=loaded.config.cut,
        num_slots=max(experts_per_layer),
        swaps=False,
    )
    gib = plan.options.expert_cache_gib
    if gib is None:
        return layout
    num_slots = round(gib * GIB / layout.expert_bytes)
    if num_slots < layout.min_slots:
        raise StartupError(
            f"--expert-cache-gib {gib:g} is too small: a step may need all {layout.min_slots} "
            f"experts of a layer, which take {layout.cache_bytes / GIB:.3g} GiB"
        )
    return replace(layout, num_slots=min(num_slots, layout.num_experts))


def _with_expert_cache(resident: Plan, gpu_bytes: float) -> Plan:
    options = resident.options
    layout = smallest_layout(resident)
    usable_bytes = gpu_bytes * options.gpu_memory_utilization
    for num_rows in _chunk_sizes(resident, usable_bytes):
        plan = replace(resident, experts=layout).with_options(
            max_num_batched_tokens=num_rows, expert_cache_gib=layout.cache_bytes / GIB
        )
        pool_bytes = _reserved_pool_bytes(plan, usable_bytes)
        spare_bytes = plan.spare_bytes(gpu_bytes) - pool_bytes
        if spare_bytes >= 0:
            break
    else:
        raise _does_not_fit_gpu(plan, gpu_bytes, pool_bytes)

    if not options.expert_cache_gib:
        num_slots = layout.num_slots + spare_bytes // layout.expert_bytes
        layout = replace(layout, num_slots=min(num_slots, layout.num_experts))
    return replace(plan, experts=layout).with_options(expert_cache_gib=layout.cache_bytes / GIB)


def _chunk_sizes(plan: Plan, usable_bytes: float) -> list[int]:
    """To try in turn. There is at least one."""
    options = plan.options
    if options.max_num_batched_tokens:
        return [options.max_num_batched_tokens]
    # A cache of a given size loses nothing to larger chunks.
    max_bytes = usable_bytes if options.expert_cache_gib else CHUNK_SHARE * usable_bytes
    sizes = [size for size in CHUNK_SIZES[:-1] if size * plan.bytes_per_row <= max_bytes]
    return [max(size, options.max_num_seqs or 0) for size in [*sizes, CHUNK_SIZES[-1]]]


def _reserved_pool_bytes(plan: Plan, usable_bytes: float) -> int:
    options = plan.options
    if options.kv_cache_tokens:
        return _pool_size(options, plan.model, budget_bytes=0).num_bytes
    config = plan.model.config
    context = options.max_model_len or min(MIN_CONTEXT, config.max_position_embeddings)
    num_tokens = context + choose_page_size(options, config)  # a pool has only whole pages
    one_request = options.model_copy(update={"kv_cache_tokens": num_tokens})
    request_bytes = _pool_size(one_request, plan.model, budget_bytes=0).num_bytes
    return request_bytes + max(int(KV_SHARE * usable_bytes), MIN_KV_SHARE_BYTES)


def _fit_host(plan: Plan, host_bytes: float, may_use_disk: bool) -> Plan:
    world_size = plan.options.tensor_parallel_size
    for candidate in host_placements(plan, may_use_disk):
        if candidate.host_bytes * world_size <= HOST_SHARE * host_bytes:
            return candidate
    parts = []
    if candidate.experts:
        expert_gib = candidate.experts.host_bytes * world_size / GIB
        parts.append(f"{expert_gib:.1f} GiB of experts that no GPU has room for")
    if candidate.options.engram_memory == "host":
        parts.append(f"{candidate.engram_bytes * world_size / GIB:.1f} GiB of Engram's tables")
    raise StartupError(
        f"{' and '.join(parts)} need {candidate.needed_host_gib} GiB of host memory, "
        f"but there are {host_bytes / GIB:.0f}"
    )


def host_placements(plan: Plan, may_use_disk: bool) -> Iterator[Plan]:
    """The fastest first, and the smallest last. Only the disk makes a step wait for the host."""
    by_engram = [plan]
    if may_use_disk and plan.options.engram_memory == "host":
        by_engram.append(plan.with_options(engram_memory="disk"))
    for candidate in by_engram:
        yield candidate
        if candidate.experts:
            yield replace(candidate, experts=replace(candidate.experts, swaps=True))


def _pool_size(options: EngineOptions, model: LoadedModel, budget_bytes: int) -> PoolSize:
    capacity = choose_capacity(options, META, model)
    probe = create_probe_pool(options, model, capacity, META)
    return choose_pool_size(options, capacity, probe, budget_bytes)


def _does_not_fit_gpu(plan: Plan, gpu_bytes: float, pool_bytes: int) -> StartupError:
    options = plan.options
    weights = f"a rank's {plan.weight_bytes / GIB:.1f} GiB of weights"
    if plan.experts:
        weights += f", of which {plan.experts.cache_bytes / GIB:.1f} are an expert cache,"
    needed_bytes = plan.weight_bytes + plan.step_bytes + pool_bytes
    return StartupError(
        f"the model and its cache do not fit {options.tensor_parallel_size} × "
        f"{gpu_bytes / GIB:.0f} GiB: {weights} need a GPU of more than "
        f"{needed_bytes / options.gpu_memory_utilization / GIB:.0f} GiB"
    )


def _more_ranks(
    options: EngineOptions, config: ModelConfig, gpu_bytes: float, host_bytes: float
) -> str:
    """The end of a refusal, if more GPUs would do."""
    for size in config.tensor_parallel_sizes:
        if size > options.tensor_parallel_size:
            with_size = options.model_copy(update={"tensor_parallel_size": size})
            with contextlib.suppress(StartupError):
                fit_plan(resident_plan(with_size, config), gpu_bytes, host_bytes)
                return f"; it fits with --tensor-parallel-size {size}"
    return ""
